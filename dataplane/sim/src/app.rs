//! Applications that write a known stream, and check each byte of the one that they read.

use std::sync::LazyLock;
use std::time::Duration;

use rand::prelude::*;
use senic_transport::{ConnectError, Instant};
use senic_wire::{ChannelId, ChannelParams, End, Fault, Offset, Window};

use crate::memory::{Inner, Memory};
use crate::messages::{Mailbox, Messages};

/// Every stream repeats this, from a start of its own. The length is prime, so that bytes which
/// land a window or a packet from their place do not match.
pub(crate) static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| SmallRng::seed_from_u64(0).random_iter().take(100_003).collect());

/// One channel, which `nodes[0]` opens to `nodes[1]` as soon as they are connected.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub nodes: [usize; 2],
    /// How much each side writes.
    pub bytes: [u64; 2],
    /// In place of streams, the opener sends these.
    pub messages: Option<Messages>,
    pub params: ChannelParams,
    pub window: Window,
    pub listened_for: bool,
}

impl Flow {
    pub fn one_way(from: usize, to: usize, bytes: u64) -> Self {
        Self {
            nodes: [from, to],
            bytes: [bytes, 0],
            messages: None,
            params: ChannelParams::default(),
            window: Window::DEFAULT,
            listened_for: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It has read the whole stream, and the other side has read all of its own.
    Complete,
    /// The other application went away first.
    CutOff,
    Failed(Fault),
    NotOpened(ConnectError),
    /// Its own node restarted, or the test killed it.
    Killed,
}

/// The application at one side of a flow.
#[derive(Default)]
pub struct FlowEnd {
    pub outcome: Option<Outcome>,
    pub written: u64,
    pub received: u64,
    /// The longest time between two reads that gave bytes.
    pub longest_stall: Duration,
    pub(crate) mailbox: Mailbox,
    pub(crate) stopped_reading: bool,
    last_read: Option<Instant>,
    pub(crate) channel: Option<(ChannelId, Memory)>,
}

impl FlowEnd {
    pub fn has_started(&self) -> bool {
        self.channel.is_some() || self.outcome.is_some()
    }

    /// How long each message that has arrived took, from when it was due to be sent.
    pub fn delays(&self) -> &[Duration] {
        &self.mailbox.delays
    }

    /// Does all that it can. Returns its channel if the worker has to be roused.
    pub(crate) fn step(
        &mut self,
        now: Instant,
        flow: &Flow,
        index: usize,
        side: usize,
    ) -> Option<ChannelId> {
        let (id, memory) = self.channel.clone()?;
        let inner = &mut *memory.inner.borrow_mut();
        let (progress, before) = (inner.progress, (inner.written, inner.state));
        let written_all = match flow.messages {
            _ if self.outcome.is_some() => false,
            Some(messages) => {
                self.mailbox.read(now, inner, flow.params.unreliable);
                side == 1 || self.mailbox.write(now, inner, messages)
            }
            None => self.move_streams(now, inner, flow.bytes[side], index, side),
        };
        if written_all {
            inner.state.end = Some(End { at: inner.written, complete: true });
        }

        let end = progress.peer.end.filter(|end| end.at == inner.state.consumed);
        if end.is_some_and(|end| end.complete) && self.outcome.is_none() {
            assert_eq!(self.received, flow.bytes[1 - side], "flow {index}: a false end");
            inner.state.read_all = true;
        }
        self.outcome = self.outcome.or(match progress.fault {
            _ if inner.state.read_all && progress.peer.read_all => Some(Outcome::Complete),
            Some(fault) => Some(Outcome::Failed(fault)),
            None => (progress.peer.gone && end.is_some()).then_some(Outcome::CutOff),
        });
        if self.outcome.is_some() {
            inner.state.gone = true;
            self.channel = None;
        }
        let changed = before != (inner.written, inner.state);
        (changed && std::mem::take(&mut inner.parked)).then_some(id)
    }

    /// Returns whether all `len` bytes are written.
    fn move_streams(
        &mut self,
        now: Instant,
        inner: &mut Inner,
        len: u64,
        index: usize,
        side: usize,
    ) -> bool {
        let progress = inner.progress;
        let stream = |side: usize| (2 * index + side) as u64 * 7919;

        let may_write_to = (progress.freed + inner.send.len()).0.min(len);
        while self.written < may_write_to {
            let (ring, expected) =
                pieces(&mut inner.send, stream(side), self.written, may_write_to);
            ring.copy_from_slice(expected);
            self.written += ring.len() as u64;
        }
        inner.written = Offset(self.written);

        while !self.stopped_reading && self.received < progress.filled.0 {
            let (ring, expected) =
                pieces(&mut inner.receive, stream(1 - side), self.received, progress.filled.0);
            assert!(ring == expected, "flow {index}: a wrong byte after {}", self.received);
            self.received += ring.len() as u64;
            let stall = now - self.last_read.replace(now).unwrap_or(now);
            self.longest_stall = self.longest_stall.max(stall);
        }
        inner.state.consumed = Offset(self.received);
        self.written == len
    }
}

/// The longest run from `from` towards `to` that wraps neither in the ring nor in the pattern.
fn pieces(ring: &mut [u8], stream: u64, from: u64, to: u64) -> (&mut [u8], &'static [u8]) {
    let start = from as usize % ring.len();
    let (ring, pattern) =
        (&mut ring[start..], &PATTERN[(stream + from) as usize % PATTERN.len()..]);
    let len = ((to - from) as usize).min(ring.len()).min(pattern.len());
    (&mut ring[..len], &pattern[..len])
}
