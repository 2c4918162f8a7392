//! Limits each user's control connections. A finished connection counts until its reply has been
//! read, since the descriptors in an unread reply count against the daemon.

use std::collections::HashMap;
use std::time::Duration;

use senic_ipc::control::Connection;
use senic_transport::Instant;

use crate::caller::Caller;

/// How many connections a user may have beyond `channels_per_user`, so that a user at that limit
/// can still ask for the status.
const EXTRA_CONNECTIONS: usize = 64;

/// How often finished connections are checked for whether their replies have been read.
const SWEEP_EVERY: Duration = Duration::from_millis(100);

/// The count of control connections for each user. Root and the daemon's own user are not counted.
#[derive(Default)]
pub(super) struct Quota {
    /// How many connections each uid has, including those in `unread`.
    counts: HashMap<u32, usize>,
    /// The finished connections whose replies may still be unread, each with its uid.
    unread: Vec<(u32, Connection)>,
    /// When `unread` is next checked.
    sweep_at: Instant,
}

impl Quota {
    /// Counts a new connection and returns true, unless the user is at its limit. An admitted
    /// connection must be passed to [`release`](Self::release) in the end.
    pub(super) fn try_admit(&mut self, caller: &Caller, channels_per_user: usize) -> bool {
        let is_full = |this: &Self| {
            this.counts.get(&caller.user.id)
                >= Some(&channels_per_user.saturating_add(EXTRA_CONNECTIONS))
        };
        if is_full(self) {
            self.sweep();
        }
        let admitted = !is_full(self);
        *self.counts.entry(caller.user.id).or_default() +=
            usize::from(admitted && !caller.is_privileged());
        admitted
    }

    /// Takes a finished connection, which counts until a sweep finds that its reply has been read.
    pub(super) fn release(&mut self, caller: &Caller, connection: Connection) {
        self.unread.extend((!caller.is_privileged()).then_some((caller.user.id, connection)));
    }

    /// Sweeps the finished connections, if that is due. Returns when to call this next.
    pub(super) fn advance(&mut self, now: Instant) -> Instant {
        if self.sweep_at <= now {
            self.sweep_at = now + SWEEP_EVERY;
            self.sweep();
        }
        if self.unread.is_empty() { Instant::NEVER } else { self.sweep_at }
    }

    /// Closes the finished connections that have nothing unread, and stops counting them.
    fn sweep(&mut self) {
        for (user, _) in self.unread.extract_if(.., |(_, connection)| !connection.has_unread()) {
            self.counts.entry(user).and_modify(|count| *count -= 1);
        }
    }
}
