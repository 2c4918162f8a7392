//! Channels between two applications on this node. Each has memory of its own, as on any channel, and the
//! control thread plays the worker's part for both: it copies from one's send ring to the other's receive
//! ring. No packet is made, and no worker is involved.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::epoll::{self, EventData};
use senic_ipc::{Doorbell, Ring};
use senic_transport::Instant;
use senic_wire::{ChannelState, End, Fault, Offset, Progress};
use serde::{Deserialize, Serialize};

use crate::rings::{ClientMemory, DOORBELL_EVENTS};

/// The epoll key of an end's doorbell is this plus the end's number.
pub(super) const FIRST_KEY: u64 = 1 << 62;

/// The most bytes that one direction copies before the control thread does its other work.
const BYTES_PER_TURN: usize = 256 << 10;

/// How many channels are served before that.
const CHANNELS_PER_TURN: usize = 16;

/// The two ends of a channel have numbers that differ only in their lowest bit.
pub(super) struct LocalChannels {
    epoll: Arc<OwnedFd>,
    pub(super) ends: HashMap<u64, LocalEnd>,
    next_number: u64,
    /// The channels that may have work, by the numbers of their even ends.
    due: BTreeSet<u64>,
    /// Channels take turns in the order of their numbers, from this one.
    next_turn: u64,
}

pub(super) struct LocalEnd {
    pub(super) memory: Arc<ClientMemory>,
    pub(super) doorbell: Doorbell,
    pub(super) state: EndState,
}

/// What the daemon knows of one end. The application cannot change this copy.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct EndState {
    written: Offset,
    application: ChannelState,
    /// What the application has been told.
    published: Progress,
    /// The application's end of the doorbell has closed.
    has_hung_up: bool,
}

impl LocalChannels {
    pub(super) fn new(epoll: Arc<OwnedFd>) -> Self {
        let (ends, next_number, due, next_turn) = Default::default();
        Self { epoll, ends, next_number, due, next_turn }
    }

    /// The numbers for the two ends of a new channel.
    pub(super) fn new_numbers(&mut self) -> [u64; 2] {
        self.next_number += 2;
        [self.next_number - 2, self.next_number - 1]
    }

    pub(super) fn insert(&mut self, number: u64, mut end: LocalEnd) {
        let key = EventData::new_u64(FIRST_KEY + number);
        end.state.has_hung_up |=
            epoll::add(&self.epoll, &end.doorbell, key, DOORBELL_EVENTS).is_err();
        self.next_number = self.next_number.max((number | 1) + 1);
        self.due.insert(number & !1);
        self.ends.insert(number, end);
    }

    /// `hung_up` is whether epoll has reported a hang-up.
    pub(super) fn on_doorbell(&mut self, number: u64, hung_up: bool) {
        if let Some(end) = self.ends.get_mut(&number) {
            end.state.has_hung_up |= !end.doorbell.drain() || hung_up;
            self.due.insert(number & !1);
        }
    }

    /// Whether an application has closed an end whose bytes have not all been copied.
    pub(super) fn any_draining(&self) -> bool {
        self.ends.values().any(|end| end.doorbell.is_hung_up())
    }

    pub(super) fn has_work(&self) -> bool {
        !self.due.is_empty()
    }

    /// Gives some of the channels that have work a turn. Returns the ends that have closed.
    pub(super) fn serve(&mut self, now: Instant) -> Vec<u64> {
        let in_turn = self.due.range(self.next_turn..).chain(self.due.range(..self.next_turn));
        let mut closed = Vec::new();
        for even in Vec::from_iter(in_turn.copied().take(CHANNELS_PER_TURN)) {
            self.next_turn = even + 1;
            let mut ends = self.ends.get_disjoint_mut([&even, &(even + 1)]);
            ends.iter_mut().flatten().for_each(|end| end.read_application());
            let has_more = match &mut ends {
                [Some(one), Some(other)] => exchange(now, one, other),
                _ => false,
            };
            if !has_more {
                self.due.remove(&even);
            }
            let done =
                (even..).zip(ends).filter(|(_, end)| end.as_ref().is_some_and(|end| end.is_done()));
            closed.extend(done.map(|(number, _)| number));
        }
        for end in closed.iter().filter_map(|number| self.ends.remove(number)) {
            // A child of this process may hold a copy, which would keep it in the epoll set.
            let _ = epoll::delete(&self.epoll, &end.doorbell);
        }
        closed
    }
}

/// Copies in both directions, and tells both applications. Returns whether there may be more to copy.
fn exchange(now: Instant, one: &mut LocalEnd, other: &mut LocalEnd) -> bool {
    let [sent, received] = [one.copy_to(other), other.copy_to(one)];
    let states = [one.state.application, other.state.application];
    one.publish(now, sent, received, states[1]);
    other.publish(now, received, sent, states[0]);
    sent.max(received) == BYTES_PER_TURN
}

impl LocalEnd {
    /// Reads what the application has done, and fails its end if that is impossible.
    fn read_application(&mut self) {
        let EndState { written, application, published, has_hung_up } = &mut self.state;
        if application.gone {
            return;
        }
        let (control_block, window) =
            (self.memory.region.control_block(), self.memory.region.window());
        control_block.park();
        let (new_written, new) = control_block.application();
        let may_write_to = application.end.map_or(published.freed + window.bytes(), |end| end.at);
        if (*written..=may_write_to).contains(&new_written)
            && (application.consumed..=published.filled).contains(&new.consumed)
        {
            *written = new_written;
            application.merge(ChannelState { gone: false, ..new });
        } else {
            published.fault = Some(Fault::Corrupted);
        }
        if *has_hung_up || published.fault.is_some() {
            application.end.get_or_insert(End { at: *written, complete: false });
            application.gone = true;
        }
    }

    /// Returns how many bytes it has copied.
    fn copy_to(&self, to: &Self) -> usize {
        let (at, region) = (self.state.published.freed, &to.memory.region);
        let room = to.state.application.consumed + region.window().bytes() - at;
        let len = (self.state.written - at).min(room).min(BYTES_PER_TURN);
        if to.state.application.gone {
            return 0;
        }
        region.copy_from((Ring::Receive, at), &self.memory.region, (Ring::Send, at), len);
        len
    }

    fn publish(&mut self, now: Instant, sent: usize, received: usize, peer: ChannelState) {
        let Progress { freed, filled, fault, .. } = self.state.published;
        self.state.published =
            Progress { freed: freed + sent, filled: filled + received, peer, fault };
        self.memory.publish(now, self.state.published, &self.doorbell);
    }

    /// Whether the application is gone, and the other one has all its bytes or is gone too.
    fn is_done(&self) -> bool {
        let EndState { written, application, published, .. } = self.state;
        application.gone && (published.freed == written || published.peer.gone)
    }
}
