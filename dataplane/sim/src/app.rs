//! Simulated applications that write a known stream, and check each byte of the stream that they
//! read.

use std::sync::LazyLock;
use std::time::Duration;

use rand::prelude::*;
use senic_transport::{ConnectError, Instant};
use senic_wire::{ChannelId, ChannelParams, End, Fault, Offset, Window};

use crate::memory::{MemoryRings, SharedState};
use crate::messages::{MessageLog, Messages};

/// Random bytes that every stream repeats, each from a start of its own. The length is prime, so
/// that bytes which land a window or a packet away from their offset do not match.
pub(crate) static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| SmallRng::seed_from_u64(0).random_iter().take(100_003).collect());

/// One channel and its traffic. `nodes[0]` opens it to `nodes[1]` as soon as they are connected.
/// Side 0 of a flow is the opener, and side 1 the acceptor.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub nodes: [usize; 2],
    /// How many bytes each side writes.
    pub bytes: [u64; 2],
    /// If set, the opener sends these messages in place of a stream, and `bytes` must be `[0, 0]`.
    pub messages: Option<Messages>,
    pub params: ChannelParams,
    pub window: Window,
    /// Whether the acceptor listens on the flow's port. If not, the channel is refused.
    pub has_listener: bool,
}

impl Flow {
    pub fn one_way(from: usize, to: usize, bytes: u64) -> Self {
        Self {
            nodes: [from, to],
            bytes: [bytes, 0],
            messages: None,
            params: ChannelParams::default(),
            window: Window::DEFAULT,
            has_listener: true,
        }
    }
}

/// How a flow ended for the application at one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The application has read the whole stream, and the other side has read all that it wrote.
    Complete,
    /// The other application went away first.
    CutOff,
    /// The transport failed the channel.
    Failed(Fault),
    /// The channel never opened.
    NotOpened(ConnectError),
    /// The application's own node restarted, or the test killed the application.
    Killed,
}

/// The application at one side of a flow.
#[derive(Default)]
pub struct FlowEnd {
    /// `None` until the application has finished.
    pub outcome: Option<Outcome>,
    /// How many bytes of its stream the application has written.
    pub written: u64,
    /// How many bytes of the other side's stream the application has read and checked.
    pub received: u64,
    /// The longest time between two reads that gave bytes.
    pub longest_stall: Duration,
    /// The state of a flow that sends messages instead of streams.
    pub(crate) message_log: MessageLog,
    /// The test has told the application not to read its stream.
    pub(crate) stopped_reading: bool,
    /// When a read last gave bytes.
    last_read: Option<Instant>,
    /// The channel's id and rings; `None` before it is opened and after the application has
    /// finished.
    pub(crate) channel: Option<(ChannelId, MemoryRings)>,
}

impl FlowEnd {
    pub fn has_started(&self) -> bool {
        self.channel.is_some() || self.outcome.is_some()
    }

    /// How long each message that has arrived took, from when it was due to be sent.
    pub fn delays(&self) -> &[Duration] {
        &self.message_log.delays
    }

    /// Writes and reads all that the application can. `index` is the flow's index in the world.
    /// Returns the channel's id if the channel is parked and its doorbell must be rung.
    pub(crate) fn step(
        &mut self,
        now: Instant,
        flow: &Flow,
        index: usize,
        side: usize,
    ) -> Option<ChannelId> {
        let (id, memory) = self.channel.clone()?;
        let shared = &mut *memory.shared.borrow_mut();
        let (progress, before) = (shared.progress, (shared.written, shared.state));
        let written_all = match flow.messages {
            _ if self.outcome.is_some() => false,
            Some(messages) => {
                self.message_log.read(now, shared, flow.params.unreliable);
                side == 1 || self.message_log.write(now, shared, messages)
            }
            None => self.transfer_streams(now, shared, flow.bytes[side], index, side),
        };
        if written_all {
            shared.state.end = Some(End { at: shared.written, complete: true });
        }

        let end = progress.peer.end.filter(|end| end.at == shared.state.consumed);
        if end.is_some_and(|end| end.complete) && self.outcome.is_none() {
            assert_eq!(self.received, flow.bytes[1 - side], "flow {index}: a false end");
            shared.state.read_all = true;
        }
        self.outcome = self.outcome.or(match progress.fault {
            _ if shared.state.read_all && progress.peer.read_all => Some(Outcome::Complete),
            Some(fault) => Some(Outcome::Failed(fault)),
            None => (progress.peer.gone && end.is_some()).then_some(Outcome::CutOff),
        });
        if self.outcome.is_some() {
            shared.state.gone = true;
            self.channel = None;
        }
        let changed = before != (shared.written, shared.state);
        (changed && std::mem::take(&mut shared.parked)).then_some(id)
    }

    /// Writes this side's stream, and reads and checks the other side's. Returns whether all `len`
    /// bytes are written.
    fn transfer_streams(
        &mut self,
        now: Instant,
        shared: &mut SharedState,
        len: u64,
        index: usize,
        side: usize,
    ) -> bool {
        let progress = shared.progress;
        let stream = |side: usize| (2 * index + side) as u64 * 7919;

        let may_write_to = (progress.freed + shared.send.len()).0.min(len);
        while self.written < may_write_to {
            let (ring, expected) =
                contiguous_run(&mut shared.send, stream(side), self.written, may_write_to);
            ring.copy_from_slice(expected);
            self.written += ring.len() as u64;
        }
        shared.written = Offset(self.written);

        while !self.stopped_reading && self.received < progress.filled.0 {
            let (ring, expected) = contiguous_run(
                &mut shared.receive,
                stream(1 - side),
                self.received,
                progress.filled.0,
            );
            assert!(ring == expected, "flow {index}: a wrong byte after {}", self.received);
            self.received += ring.len() as u64;
            let stall = now - self.last_read.replace(now).unwrap_or(now);
            self.longest_stall = self.longest_stall.max(stall);
        }
        shared.state.consumed = Offset(self.received);
        self.written == len
    }
}

/// The longest run from offset `from` towards `to` that wraps neither in the ring nor in the
/// pattern: its bytes in the ring, and the bytes that belong there. `stream` is where the stream
/// starts in the pattern.
fn contiguous_run(ring: &mut [u8], stream: u64, from: u64, to: u64) -> (&mut [u8], &'static [u8]) {
    let start = from as usize % ring.len();
    let (ring, pattern) =
        (&mut ring[start..], &PATTERN[(stream + from) as usize % PATTERN.len()..]);
    let len = ((to - from) as usize).min(ring.len()).min(pattern.len());
    (&mut ring[..len], &pattern[..len])
}
