//! The rules in force: the configuration's, and live ones, which cover those with their selector.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use senic_nic::Counter;
use senic_transport::Instant;
use senic_wire::{Action, Rule, Selector};

#[derive(Default)]
pub(super) struct Rulebook {
    entries: BTreeMap<Selector, Entry>,
    /// Each live rule, by when it ends.
    expiries: BTreeSet<(Instant, Selector)>,
    changes: Vec<Change>,
}

#[derive(Default)]
pub(super) struct Entry {
    configured: Option<Action>,
    pub(super) live: Option<(Action, Instant)>,
    /// What kernel sockets have counted.
    pub(super) counter: Counter,
}

pub(super) struct Change {
    pub(super) selector: Selector,
    pub(super) before: Option<Action>,
    pub(super) after: Option<Action>,
}

impl Entry {
    fn action(&self) -> Option<Action> {
        self.live.map(|(action, _)| action).or(self.configured)
    }

    /// None if it lasts.
    pub(super) fn time_left(&self, now: Instant) -> Option<Duration> {
        self.live.filter(|&(_, until)| until != Instant::NEVER).map(|(_, until)| until - now)
    }
}

impl Rulebook {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn live_count(&self) -> usize {
        self.expiries.len()
    }

    pub(super) fn get(&self, selector: Selector) -> Option<&Entry> {
        self.entries.get(&selector)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Rule, &Entry)> {
        self.entries.iter().filter_map(|(&selector, entry)| {
            Some((Rule { action: entry.action()?, selector }, entry))
        })
    }

    pub(super) fn configure(&mut self, rules: &[Rule]) {
        let mut wanted: BTreeMap<_, _> =
            self.entries.keys().map(|&selector| (selector, None)).collect();
        wanted.extend(rules.iter().map(|rule| (rule.selector, Some(rule.action))));
        for (selector, action) in wanted {
            self.change(selector, |entry| entry.configured = action);
        }
    }

    pub(super) fn set_live(&mut self, selector: Selector, live: Option<(Action, Instant)>) {
        if let Some((_, until)) =
            self.change(selector, |entry| std::mem::replace(&mut entry.live, live))
        {
            self.expiries.remove(&(until, selector));
        }
        self.expiries.extend(live.map(|(_, until)| (until, selector)));
    }

    pub(super) fn deadline(&self) -> Instant {
        self.expiries.first().map_or(Instant::NEVER, |&(until, _)| until)
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(&(_, selector)) = self.expiries.first().filter(|&&(until, _)| until <= now) {
            self.set_live(selector, None);
        }
    }

    fn change<T>(&mut self, selector: Selector, change: impl FnOnce(&mut Entry) -> T) -> T {
        let entry = self.entries.entry(selector).or_default();
        let (before, result) = (entry.action(), change(entry));
        let after = entry.action();
        if before != after {
            entry.counter = Counter::default();
            self.changes.push(Change { selector, before, after });
        }
        if after.is_none() {
            self.entries.remove(&selector);
        }
        result
    }

    /// In an order that never drops, in passing, a packet that the rules before and after allow.
    /// Call it before any selector changes twice.
    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        self.changes.sort_by_key(|change| match (change.before, change.after) {
            (_, Some(Action::Allow)) => 0,
            (_, Some(Action::Deny)) => 1,
            (Some(Action::Deny), None) => 2,
            (_, None) => 3,
        });
        std::mem::take(&mut self.changes)
    }
}
