//! Posts and cancels receives, and peeks at, claims and discards messages.

use senic_messaging::{Filter, TagFilter};

use crate::abi::*;
use crate::completions::Completion;
use crate::entry::Memory;
use crate::error::{Errno, Failure, Result};
use crate::objects::{Locked, lock};
use crate::reporting::{Pending, Reports};
use crate::waiting::after_empty_poll;

/// The key under which a message is claimed for the moment that it takes to discard it. Other
/// claims have the address of their context as their key.
const DISCARD_KEY: u64 = u64::MAX;

/// A receive, as the application has asked for it.
pub(crate) struct Receive {
    pub(crate) context: Context,
    /// An index in the address vector, or `FI_ADDR_UNSPEC`.
    pub(crate) source: u64,
    pub(crate) tag: Option<TagFilter>,
    /// `None` stands for the endpoint's defaults.
    pub(crate) flags: Option<u64>,
}

#[inline]
pub(crate) fn receive(key: usize, receive: Receive, buffer: Memory) -> Result<()> {
    let mut locked = lock();
    let objects = &mut *locked;
    let endpoint = &mut objects.endpoints[key];
    Errno::OPBADSTATE.unless(endpoint.is_usable())?;
    let (bindings, Receive { context, source, tag, flags }) = (&endpoint.bindings, receive);
    let defaults = endpoint.rx_op_flags & if tag.is_some() { !FI_MULTI_RECV } else { u64::MAX };
    let flags = flags.unwrap_or(defaults);
    let unsupported = if tag.is_some() { 0 } else { FI_PEEK | FI_CLAIM };
    Errno::BADFLAGS.unless(flags & (unsupported | FI_TRIGGER) == 0)?;
    Errno::BADFLAGS.unless(flags & FI_DISCARD == 0 || flags & (FI_PEEK | FI_CLAIM) != 0)?;
    let kind = FI_RECV | if tag.is_some() { FI_TAGGED } else { FI_MSG };
    let mut pending = Pending::new(context, kind, bindings.rx.reports(flags));
    pending.discards = flags & FI_DISCARD != 0;

    if flags & (FI_PEEK | FI_CLAIM) == FI_CLAIM {
        let buffer = if pending.discards { Memory::EMPTY } else { buffer };
        endpoint.messaging.receive_claimed(context as u64, buffer, pending);
    } else {
        let is_directed = bindings.caps & FI_DIRECTED_RECV != 0 && source != FI_ADDR_UNSPEC;
        let vector = &objects.bindable.vectors[bindings.vector.ok_or(Errno::NOAV)?];
        let filter =
            Filter { source: is_directed.then(|| vector.lookup(source)).transpose()?, tag };
        if flags & FI_PEEK != 0 {
            return peek(
                locked,
                key,
                &filter,
                flags,
                Pending { reports: Reports::Always, ..pending },
            );
        }
        pending.takes_many = flags & FI_MULTI_RECV != 0;
        if pending.takes_many {
            Errno::INVAL.unless(buffer.is_contiguous())?;
            endpoint.messaging.receive_many(filter, buffer, endpoint.min_multi_recv, pending)
        } else {
            endpoint.messaging.receive(filter, buffer, pending)
        }
    }
    objects.report_events(key);
    objects.on_activity();
    Ok(())
}

/// Reports the message that passes the filter, or else `FI_ENOMSG`. A program that waits in a probe
/// peeks in a loop, so a miss is an empty poll.
fn peek(
    mut locked: Locked,
    key: usize,
    filter: &Filter,
    flags: u64,
    pending: Pending,
) -> Result<()> {
    locked.waits.on_call();
    locked.progress(key);
    let claim = if pending.discards { DISCARD_KEY } else { pending.context as u64 };
    let look = |locked: &mut Locked| {
        let messaging = &mut locked.endpoints[key].messaging;
        let is_claim = flags & (FI_CLAIM | FI_DISCARD) != 0;
        if is_claim { messaging.claim(filter, claim) } else { messaging.peek(filter) }
    };
    let mut found = look(&mut locked);
    if found == Ok(None) {
        locked = after_empty_poll(locked, |objects| &mut objects.waits.peeks);
        found = look(&mut locked);
    }

    let objects = &mut *locked;
    let endpoint = &mut objects.endpoints[key];
    let failed = |failure| Some(Completion::new(pending.context, pending.kind, Some(failure)));
    let completion = match found {
        Ok(Some(_)) if pending.discards => {
            endpoint.messaging.receive_claimed(claim, Memory::EMPTY, pending);
            None
        }
        Ok(Some(message)) => Some(objects.bindable.describe(&endpoint.bindings, pending, &message)),
        Ok(None) => failed(Failure::NoMessage),
        Err(error) => failed(error.into()),
    };
    completion.inspect(|&completion| objects.bindable.push(endpoint.bindings.rx, completion));
    objects.report_events(key);
    objects.sleepers.wake();
    Ok(())
}

/// Cancels the oldest posted receive with this context. As in libfabric's own providers, finding
/// none is no error: the receive has matched, and its completion follows.
pub(crate) fn cancel(key: usize, context: Context) -> Result<()> {
    let mut objects = lock();
    let endpoint = &mut objects.endpoints[key];
    Errno::OPBADSTATE.unless(endpoint.is_usable())?;
    if endpoint.messaging.cancel(|pending| pending.context == context) {
        objects.report_events(key);
        objects.on_activity();
    }
    Ok(())
}
