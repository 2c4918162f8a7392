//! Tells each peer a digest of this node's list of peers, so that both notice when theirs differ.

use std::time::Duration;

use senic_wire::{ListId, Message, PeerListDigest};

use crate::Instant;
use crate::time::Backoff;

/// The wait before an unacknowledged digest is first resent. It doubles with each resend.
const INITIAL_RESEND_INTERVAL: Duration = Duration::from_millis(200);
const MAX_RESEND_INTERVAL: Duration = Duration::from_secs(5);

/// A summary of this node's list of peers, including any entry for the node itself.
#[derive(Default)]
pub(super) struct PeerList {
    /// The exclusive or of all entries' digests, which does not depend on their order.
    combined: u64,
    /// The signed list that the entries come from, if they do.
    signed: ListId,
    /// How many times the list has changed.
    version: u64,
}

impl PeerList {
    /// Replaces the entry whose digest is `old` with one whose digest is `new`. Zero stands for no
    /// entry, so this also adds and removes entries.
    pub(super) fn replace(&mut self, old: u64, new: u64) {
        self.combined ^= old ^ new;
        self.version += u64::from(old != new);
    }

    pub(super) fn set_signed(&mut self, signed: ListId) {
        self.version += u64::from(std::mem::replace(&mut self.signed, signed) != signed);
    }

    /// Goes on above the version that an earlier instance of the node had reached.
    pub(super) fn follow_version(&mut self, earlier: u64) {
        self.version = self.version.max(earlier.saturating_add(1));
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    /// The digest to send to the peer whose entry has the digest `yours`. `own` is the digest of
    /// the entry for this node.
    pub(super) fn digest(&self, own: u64, yours: u64) -> PeerListDigest {
        PeerListDigest { own, yours, others: self.combined ^ own ^ yours, signed: self.signed }
    }
}

/// The exchange of peer list digests with one peer.
pub(super) struct PeerListExchange {
    /// The version and digest that were last sent; `None` before the first.
    ours: Option<(u64, PeerListDigest)>,
    /// The newest version and digest from the peer; `None` before the first.
    pub(super) theirs: Option<(u64, PeerListDigest)>,
    /// The timer for resending `ours`. It stops when the peer acknowledges that version.
    resend: Backoff,
    /// How many digests have been sent, including resends.
    sent: usize,
}

impl PeerListExchange {
    pub(super) fn new(theirs: Option<(u64, PeerListDigest)>) -> Self {
        let resend = Backoff::new(Instant::NEVER, INITIAL_RESEND_INTERVAL, MAX_RESEND_INTERVAL);
        Self { ours: None, theirs, resend, sent: 0 }
    }

    /// Whether both digests are known, and do not match.
    pub(super) fn differ(&self) -> bool {
        self.ours.zip(self.theirs).is_some_and(|((_, ours), (_, theirs))| !ours.matches(theirs))
    }

    /// The signed list that the peer says it has.
    pub(super) fn their_signed_list(&self) -> ListId {
        self.theirs.map(|(_, digest)| digest.signed).unwrap_or_default()
    }

    pub(super) fn deadline(&self) -> Instant {
        self.resend.at
    }

    /// Takes this node's current version and digest. Returns the message to send now, if one is
    /// due, and how many digests have been sent, with this one.
    pub(super) fn due(
        &mut self,
        now: Instant,
        version: u64,
        digest: PeerListDigest,
    ) -> Option<(Message, usize)> {
        if self.ours.replace((version, digest)) != self.ours {
            self.resend = Backoff::new(now, INITIAL_RESEND_INTERVAL, MAX_RESEND_INTERVAL);
        }
        self.resend.fire(now).then(|| {
            self.sent += 1;
            (Message::PeerListDigest { version, digest }, self.sent)
        })
    }

    /// Takes the peer's digest, and returns the acknowledgement to send.
    pub(super) fn on_digest(&mut self, version: u64, digest: PeerListDigest) -> Message {
        if self.theirs.is_none_or(|(known, _)| known < version) {
            self.theirs = Some((version, digest));
        }
        Message::PeerListAck { version }
    }

    /// Takes the peer's acknowledgement of a version.
    pub(super) fn on_ack(&mut self, version: u64) {
        if self.ours.is_some_and(|(ours, _)| ours == version) {
            self.resend.at = Instant::NEVER;
        }
    }
}
