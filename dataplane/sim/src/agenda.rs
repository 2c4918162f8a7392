//! What happens next: packets on their way, and threads that are due to run.

use std::collections::{BTreeMap, HashMap};

use senic_transport::Instant;

use crate::network::Packet;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Thread {
    Control { node: usize },
    Worker { node: usize, worker: usize },
}

pub(crate) enum Event {
    AtSwitch(Packet),
    AtRail(Packet),
    Run(Thread),
    /// A flow has a message to send.
    Tick(usize),
}

/// Events at the same instant keep their order.
type Key = (Instant, u64);

#[derive(Default)]
pub(crate) struct Agenda {
    events: BTreeMap<Key, Event>,
    count: u64,
    /// Each thread's next turn.
    turns: HashMap<Thread, Key>,
    paused_until: HashMap<Thread, Instant>,
}

impl Agenda {
    pub(crate) fn add(&mut self, at: Instant, event: Event) -> Key {
        self.count += 1;
        self.events.insert((at, self.count), event);
        (at, self.count)
    }

    /// Makes the thread run at `at` or earlier, unless it is paused.
    pub(crate) fn wake(&mut self, thread: Thread, at: Instant) {
        let at = self.paused_until.get(&thread).map_or(at, |&until| at.max(until));
        if at < self.turns.get(&thread).map_or(Instant::NEVER, |turn| turn.0) {
            let turn = self.add(at, Event::Run(thread));
            self.turns.insert(thread, turn).map(|later| self.events.remove(&later));
        }
    }

    pub(crate) fn pause(&mut self, thread: Thread, until: Instant) {
        self.paused_until.insert(thread, until);
        if let Some(turn) = self.turns.remove(&thread) {
            self.events.remove(&turn);
            self.wake(thread, turn.0);
        }
    }

    pub(crate) fn next(&mut self, until: Instant) -> Option<(Instant, Event)> {
        let entry = self.events.first_entry().filter(|entry| entry.key().0 <= until)?;
        let ((at, _), event) = entry.remove_entry();
        if let Event::Run(thread) = &event {
            self.turns.remove(thread);
        }
        Some((at, event))
    }
}
