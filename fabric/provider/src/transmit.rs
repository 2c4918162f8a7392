//! Starts sends, remote reads and writes, and atomic operations.

use senic_messaging::{
    Atomic, Buffer, Busy, Datatype, DoneWhen, EndpointAddress, Envelope, Event, MAX_INJECT,
    Operation, RemoteMemory, Rings, SendOptions,
};

use crate::abi::*;
use crate::endpoint::Messaging;
use crate::entry::Memory;
use crate::error::{Errno, Failure, Result};
use crate::objects::lock;
use crate::progress::now;
use crate::reporting::{Pending, Reports};

/// Where an operation's flags come from, and with them its context.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    /// The call takes no flags, so the endpoint's defaults apply.
    Plain(Context),
    /// One of the `msg` calls, with its flags.
    Flags(Context, u64),
    /// One of the `inject` calls, which have no context and no completion.
    Inject,
}

/// The flags that ask for what the provider cannot do. It ignores those that are only hints.
const UNSUPPORTED_FLAGS: u64 = FI_FENCE | FI_TRIGGER | FI_COMMIT_COMPLETE;

pub(crate) fn send(
    endpoint: usize,
    call: Call,
    to: u64,
    envelope: Envelope,
    buffer: Memory,
) -> Result<()> {
    let kind = FI_SEND | if envelope.tag.is_some() { FI_TAGGED } else { FI_MSG };
    start(endpoint, call, to, (kind, buffer.size()), |messaging, to, flags, pending| {
        let options = SendOptions { done_when: done_when(flags), inject: flags & FI_INJECT != 0 };
        messaging.send(to, envelope, buffer.clone(), options, pending)
    })
}

fn done_when(flags: u64) -> DoneWhen {
    if flags & FI_MATCH_COMPLETE != 0 {
        DoneWhen::Matched
    } else if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 {
        DoneWhen::Delivered
    } else {
        DoneWhen::Sent
    }
}

pub(crate) fn write(
    endpoint: usize,
    call: Call,
    (to, target): (u64, RemoteMemory),
    data: Option<u64>,
    buffer: Memory,
) -> Result<()> {
    start(
        endpoint,
        call,
        to,
        (FI_RMA | FI_WRITE, buffer.size()),
        |messaging, to, flags, pending| {
            messaging.write((to, target), buffer.clone(), data, flags & FI_INJECT != 0, pending)
        },
    )
}

pub(crate) fn read(
    endpoint: usize,
    call: Call,
    (from, source): (u64, RemoteMemory),
    buffer: Memory,
) -> Result<()> {
    start(endpoint, call, from, (FI_RMA | FI_READ, 0), |messaging, from, _, pending| {
        messaging.read((from, source), buffer.clone(), pending)
    })
}

/// `inputs` has the operands and the compare values, as far as the operation takes them. The
/// operands give the number of elements, or the result if there are none.
pub(crate) fn atomic(
    endpoint: usize,
    call: Call,
    (to, target): (u64, RemoteMemory),
    (operation, datatype): (Operation, Datatype),
    inputs: [Option<Memory>; 2],
    result: Option<Memory>,
) -> Result<()> {
    let len = inputs[0].as_ref().or(result.as_ref()).map_or(0, Memory::size);
    Errno::MSGSIZE.unless(len <= Atomic::MAX_LEN)?;
    let atomic = Atomic { operation, datatype, count: len / datatype.size() };
    let mut operands = Vec::with_capacity(atomic.operands_len());
    for input in inputs.iter().flatten() {
        Errno::INVAL.unless(input.size() >= len)?;
        input.read(0, len, |bytes| operands.extend(bytes));
    }
    Errno::INVAL.unless(result.as_ref().is_none_or(|result| result.size() >= len))?;
    let kind = FI_ATOMIC | if result.is_some() { FI_READ } else { FI_WRITE };
    start(endpoint, call, to, (kind, len), |messaging, to, flags, pending| {
        let (operation, inject) = ((atomic, operands.clone()), flags & FI_INJECT != 0);
        messaging.atomic((to, target), operation, result.clone(), inject, pending)
    })
}

/// Starts an operation of this `kind` that sends `len` bytes, by calling `attempt` with the
/// partner, the flags and the operation's record. Fails with `FI_EAGAIN` if the endpoint is busy
/// even after progress, which a program that only retries would not otherwise make.
#[inline]
fn start(
    key: usize,
    call: Call,
    to: u64,
    (kind, len): (u64, usize),
    attempt: impl Fn(&mut Messaging, EndpointAddress, u64, Pending) -> std::result::Result<(), Busy>,
) -> Result<()> {
    let objects = &mut *lock();
    objects.waits.on_call();
    let endpoint = &mut objects.endpoints[key];
    Errno::OPBADSTATE.unless(endpoint.is_usable())?;
    let bindings = &mut endpoint.bindings;
    let to = objects.bindable.vectors[bindings.vector.ok_or(Errno::NOAV)?].lookup(to)?;
    let (context, flags, reports) = match call {
        Call::Plain(context) => (context, endpoint.tx_op_flags, None),
        Call::Flags(context, flags) => (context, flags, None),
        Call::Inject if kind & FI_SEND != 0 => (0, FI_INJECT, Some(Reports::Never)),
        Call::Inject => (0, FI_INJECT, Some(Reports::Failure)),
    };
    Errno::BADFLAGS.unless(flags & UNSUPPORTED_FLAGS == 0)?;
    Errno::MSGSIZE.unless(flags & FI_INJECT == 0 || len <= MAX_INJECT)?;
    let pending = Pending::new(context, kind, reports.unwrap_or(bindings.tx.reports(flags)));
    if kind & FI_TAGGED != 0 {
        bindings.on_tagged_message(to);
    }

    if attempt(&mut endpoint.messaging, to, flags, pending).is_err() {
        objects.check_daemon_if_due(now());
        objects.progress(key);
        let endpoint = &mut objects.endpoints[key];
        let freed = endpoint.messaging.rings().freed();
        if attempt(&mut endpoint.messaging, to, flags, pending).is_err() {
            endpoint.retry_at = Some(endpoint.attachment().half_free()).filter(|&at| at > freed);
            objects.report_events(key);
            return Err(Errno::AGAIN);
        }
    }
    objects.on_activity();

    let endpoint = &mut objects.endpoints[key];
    let mut outcome = Ok(());
    while let Some(event) = endpoint.messaging.take_event() {
        match event {
            // An inject has no context for an error entry, so it fails at once if it can.
            Event::Done(_, Err(error)) if matches!(call, Call::Inject) => {
                outcome = Err(Failure::from(error).errno());
            }
            event => objects.bindable.report(&mut endpoint.bindings, event),
        }
    }
    outcome
}
