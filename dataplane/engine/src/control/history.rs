//! The node's recent events, for `senicctl events`.

use std::collections::VecDeque;
use std::time::SystemTime;

use senic_ipc::events::Event;
use tracing::{info, warn};

/// How many warnings are kept, and how many other events. Routine events thus push out no warning.
const KEPT: usize = 1000;

/// What an event is about: a peer, one of this node's rails, a path between the two, or the node.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Subject {
    pub(super) peer: Option<String>,
    pub(super) rail: Option<String>,
    /// The words that start each line about it.
    pub(super) title: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Severity {
    Info,
    Warning,
}

#[derive(Default)]
pub(super) struct History {
    /// Indexed by [`Severity`]. Each event has its number in the order of all events.
    events: [VecDeque<(u64, Event)>; 2],
    count: u64,
}

impl Subject {
    pub(super) fn node() -> Self {
        Self::default()
    }

    pub(super) fn peer(name: &str) -> Self {
        Self { peer: Some(name.into()), rail: None, title: format!("peer {name}: ") }
    }

    pub(super) fn rail(name: &str) -> Self {
        Self { peer: None, rail: Some(name.into()), title: format!("rail {name}: ") }
    }

    pub(super) fn path(peer: &str, rail: &str, to: impl std::fmt::Display) -> Self {
        let title = format!("peer {peer}: path {rail} to {to} ");
        Self { peer: Some(peer.into()), rail: Some(rail.into()), title }
    }
}

impl History {
    /// Records an event, and writes it to the log.
    pub(super) fn log(&mut self, severity: Severity, subject: Subject, what: &str) {
        match severity {
            Severity::Info => info!("{}{what}", subject.title),
            Severity::Warning => warn!("{}{what}", subject.title),
        }
        self.record(severity, subject, what);
    }

    /// Records an event that the log has in other words.
    pub(super) fn record(&mut self, severity: Severity, subject: Subject, what: &str) {
        let Subject { peer, rail, title } = subject;
        let time_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let (warning, text) = (severity == Severity::Warning, senic_config::plain(title + what));
        self.push(Event { time_ms, warning, peer, rail, text });
    }

    /// Puts the previous daemon's events before this one's.
    pub(super) fn inherit(&mut self, earlier: Vec<Event>) {
        let own = std::mem::take(self).events();
        earlier.into_iter().chain(own).for_each(|event| self.push(event));
    }

    /// All kept events, oldest first.
    pub(super) fn events(&self) -> Vec<Event> {
        let mut events = Vec::from_iter(self.events.iter().flatten());
        events.sort_by_key(|(number, _)| number);
        events.into_iter().map(|(_, event)| event.clone()).collect()
    }

    fn push(&mut self, event: Event) {
        let events = &mut self.events[usize::from(event.warning)];
        if events.len() == KEPT {
            events.pop_front();
        }
        self.count += 1;
        events.push_back((self.count, event));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_is_bounded_and_routine_events_push_out_no_warning() {
        let mut history = History::default();
        history.record(Severity::Warning, Subject::rail("r0"), "has no link");
        (0..3 * KEPT).for_each(|_| history.record(Severity::Info, Subject::peer("b"), "connected"));
        let events = history.events();
        assert_eq!((events.len(), &*events[0].text), (KEPT + 1, "rail r0: has no link"));
    }
}
