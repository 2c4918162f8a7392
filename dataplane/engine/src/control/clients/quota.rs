//! Counts each user's connections, including finished ones whose answers lie unread.

use std::collections::HashMap;
use std::time::Duration;

use senic_ipc::control::Connection;
use senic_transport::Instant;

use crate::caller::Caller;

/// Connections that a user may have beyond `channels_per_user`, so that it can still ask why.
const SPARE: usize = 64;

const SWEEP_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Quota {
    counts: HashMap<u32, usize>,
    unread: Vec<(u32, Connection)>,
    sweep_at: Instant,
}

impl Quota {
    /// If so, it must be released in the end.
    pub(super) fn admits(&mut self, caller: &Caller, channels: usize) -> bool {
        let is_full =
            |this: &Self| this.counts.get(&caller.user.id) >= Some(&channels.saturating_add(SPARE));
        if is_full(self) {
            self.sweep();
        }
        let admitted = !is_full(self);
        *self.counts.entry(caller.user.id).or_default() +=
            usize::from(admitted && !caller.is_owner());
        admitted
    }

    pub(super) fn release(&mut self, caller: &Caller, connection: Connection) {
        self.unread.extend((!caller.is_owner()).then_some((caller.user.id, connection)));
    }

    /// Returns when to call it next.
    pub(super) fn advance(&mut self, now: Instant) -> Instant {
        if self.sweep_at <= now {
            self.sweep_at = now + SWEEP_EVERY;
            self.sweep();
        }
        if self.unread.is_empty() { Instant::NEVER } else { self.sweep_at }
    }

    fn sweep(&mut self) {
        for (user, _) in self.unread.extract_if(.., |(_, connection)| !connection.has_unread()) {
            self.counts.entry(user).and_modify(|count| *count -= 1);
        }
    }
}
