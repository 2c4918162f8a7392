//! Tells each peer a digest of this node's list of peers, so that both notice when theirs differ.

use std::time::Duration;

use senic_wire::{Message, PeerListDigest};

use crate::Instant;
use crate::time::Backoff;

const FIRST_RESEND: Duration = Duration::from_millis(200);
const SLOWEST_RESEND: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct PeerList {
    /// The exclusive or of all entries' digests, which their order does not change.
    sum: u64,
    version: u64,
}

impl PeerList {
    /// A digest of zero is no entry.
    pub(super) fn replace(&mut self, old: u64, new: u64) {
        self.sum ^= old ^ new;
        self.version += u64::from(old != new);
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    /// As told to the peer whose entry is `yours`.
    pub(super) fn digest(&self, own: u64, yours: u64) -> PeerListDigest {
        PeerListDigest { own, yours, others: self.sum ^ own ^ yours }
    }
}

/// The exchange with one peer.
pub(super) struct PeerListExchange {
    ours: Option<(u64, PeerListDigest)>,
    theirs: Option<(u64, PeerListDigest)>,
    resend: Backoff,
    sent: usize,
}

impl PeerListExchange {
    pub(super) fn new() -> Self {
        let resend = Backoff::new(Instant::NEVER, FIRST_RESEND, SLOWEST_RESEND);
        Self { ours: None, theirs: None, resend, sent: 0 }
    }

    pub(super) fn differ(&self) -> bool {
        self.ours.zip(self.theirs).is_some_and(|((_, ours), (_, theirs))| !ours.matches(theirs))
    }

    pub(super) fn deadline(&self) -> Instant {
        self.resend.at
    }

    /// The message to send now, and a number to choose its route by.
    pub(super) fn due(
        &mut self,
        now: Instant,
        version: u64,
        digest: PeerListDigest,
    ) -> Option<(Message, usize)> {
        if self.ours.replace((version, digest)) != self.ours {
            self.resend = Backoff::new(now, FIRST_RESEND, SLOWEST_RESEND);
        }
        self.resend.fire(now).then(|| {
            self.sent += 1;
            (Message::PeerListDigest { version, digest }, self.sent)
        })
    }

    pub(super) fn on_theirs(&mut self, version: u64, digest: PeerListDigest) -> Message {
        if self.theirs.is_none_or(|(known, _)| known < version) {
            self.theirs = Some((version, digest));
        }
        Message::PeerListAck { version }
    }

    pub(super) fn on_seen(&mut self, version: u64) {
        if self.ours.is_some_and(|(ours, _)| ours == version) {
            self.resend.at = Instant::NEVER;
        }
    }
}
