//! The simulator's event queue: packets on their way, and threads that are due to run.

use std::collections::{BTreeMap, HashMap};

use senic_transport::Instant;

use crate::network::Packet;

/// A simulated thread, by the index of its node and, for a worker, its index on that node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Thread {
    Control { node: usize },
    Worker { node: usize, worker: usize },
}

/// Something that happens at one instant of virtual time.
pub(crate) enum Event {
    /// A packet reaches the switch's queue for its destination.
    AtSwitch(Packet),
    /// A packet reaches the receiving rail.
    AtRail(Packet),
    /// A thread runs one iteration of its loop.
    Run(Thread),
    /// The flow with this index has a message to send.
    Tick(usize),
    /// A TCP segment reaches the switch's queue.
    SegmentAtSwitch(Segment),
    /// A TCP sender learns what became of a segment.
    SegmentOutcome { segment: Segment, was_lost: bool },
}

/// A segment of cross traffic.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    /// The index of its connection.
    pub(crate) connection: usize,
    pub(crate) sent_at: Instant,
}

/// An event's time, and a sequence number that keeps events at the same instant in the order in
/// which they were added.
type Key = (Instant, u64);

/// All future events, earliest first.
#[derive(Default)]
pub(crate) struct EventQueue {
    events: BTreeMap<Key, Event>,
    /// How many events have been added, which is the latest sequence number.
    count: u64,
    /// The key of each thread's next [`Event::Run`]. A thread has at most one.
    next_runs: HashMap<Thread, Key>,
    /// The time before which a paused thread does not run. An entry stays after its pause has
    /// ended.
    paused_until: HashMap<Thread, Instant>,
}

impl EventQueue {
    pub(crate) fn add(&mut self, at: Instant, event: Event) -> Key {
        self.count += 1;
        self.events.insert((at, self.count), event);
        (at, self.count)
    }

    /// Makes the thread run at `at` or earlier. A paused thread runs when its pause ends.
    pub(crate) fn wake(&mut self, thread: Thread, at: Instant) {
        let at = self.paused_until.get(&thread).map_or(at, |&until| at.max(until));
        if at < self.next_runs.get(&thread).map_or(Instant::NEVER, |run| run.0) {
            let run = self.add(at, Event::Run(thread));
            self.next_runs.insert(thread, run).map(|later| self.events.remove(&later));
        }
    }

    /// Keeps the thread from running before `until`, as if it were descheduled.
    pub(crate) fn pause(&mut self, thread: Thread, until: Instant) {
        self.paused_until.insert(thread, until);
        if let Some(run) = self.next_runs.remove(&thread) {
            self.events.remove(&run);
            self.wake(thread, run.0);
        }
    }

    /// Takes the earliest event, unless that is later than `until`.
    pub(crate) fn next(&mut self, until: Instant) -> Option<(Instant, Event)> {
        let entry = self.events.first_entry().filter(|entry| entry.key().0 <= until)?;
        let ((at, _), event) = entry.remove_entry();
        if let Event::Run(thread) = &event {
            self.next_runs.remove(thread);
        }
        Some((at, event))
    }
}
