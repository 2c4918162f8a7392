//! The filter rules in force. They come from the configuration, or are *live*: added at run time. A
//! live rule overrides the configuration's rule with the same selector.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use senic_nic::Counter;
use senic_transport::Instant;
use senic_wire::{Action, Rule, Selector};

/// The rules by selector, with a record of the changes that have yet to be enforced.
#[derive(Default)]
pub(super) struct RuleTable {
    entries: BTreeMap<Selector, Entry>,
    /// Every live rule, in order of expiry. A permanent rule has the time `NEVER`.
    expiries: BTreeSet<(Instant, Selector)>,
    /// The changes since the last call of `take_changes`.
    changes: Vec<Change>,
}

/// The rules for one selector. At least one of `configured` and `live` is set.
#[derive(Default)]
pub(super) struct Entry {
    /// The action of the configuration's rule, if there is one.
    configured: Option<Action>,
    /// The action of the live rule and when it expires, if there is one.
    pub(super) live: Option<(Action, Instant)>,
    /// The packets that have matched in socket filters since the action last changed. The XDP
    /// program counts its own.
    pub(super) counter: Counter,
}

/// A change of the action in force for a selector. `None` means that there is no rule.
pub(super) struct Change {
    pub(super) selector: Selector,
    pub(super) before: Option<Action>,
    pub(super) after: Option<Action>,
}

impl Entry {
    /// The action in force: the live rule's, or else the configuration's.
    pub(super) fn action(&self) -> Option<Action> {
        self.live.map(|(action, _)| action).or(self.configured)
    }

    /// The time until the live rule expires. `None` if it is permanent, or if there is no live
    /// rule.
    pub(super) fn time_left(&self, now: Instant) -> Option<Duration> {
        self.live.filter(|&(_, until)| until != Instant::NEVER).map(|(_, until)| until - now)
    }
}

impl RuleTable {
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

    /// Replaces the configuration's rules, and leaves the live ones alone.
    pub(super) fn configure(&mut self, rules: &[Rule]) {
        let mut wanted: BTreeMap<_, _> =
            self.entries.keys().map(|&selector| (selector, None)).collect();
        wanted.extend(rules.iter().map(|rule| (rule.selector, Some(rule.action))));
        for (selector, action) in wanted {
            self.change(selector, |entry| entry.configured = action);
        }
    }

    /// Sets the selector's live action and its expiry time, or removes the live rule for `None`.
    pub(super) fn set_live(&mut self, selector: Selector, live: Option<(Action, Instant)>) {
        if let Some((_, until)) =
            self.change(selector, |entry| std::mem::replace(&mut entry.live, live))
        {
            self.expiries.remove(&(until, selector));
        }
        self.expiries.extend(live.map(|(_, until)| (until, selector)));
    }

    /// When the next live rule expires.
    pub(super) fn deadline(&self) -> Instant {
        self.expiries.first().map_or(Instant::NEVER, |&(until, _)| until)
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(&(_, selector)) = self.expiries.first().filter(|&&(until, _)| until <= now) {
            self.set_live(selector, None);
        }
    }

    /// Edits the selector's entry, records any change of its action, and removes the entry if no
    /// rule is left.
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

    /// Takes the pending changes. Applied in the order given, they never drop a packet, even for a
    /// moment, that both the old and the new rules allow. Call this before any selector changes a
    /// second time.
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
