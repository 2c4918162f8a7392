//! Decides from whom a node fetches a newer membership list, and how often it serves its own.
//!
//! Each node announces the id of its list to its peers. An announcement is only a hint, since the
//! caller has yet to check the list's signature. A node fetches from one peer at random among those
//! that claim a newer list. It serves only a few copies at once, so the list spreads as a tree, and no
//! node sends it to everybody.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rand::Rng;
use rand::seq::IteratorRandom;
use senic_wire::ListId;

use crate::time::Backoff;
use crate::{Instant, PeerId};

/// How many copies of its list a node serves before the rate limit applies.
const BURST_COPIES: u32 = 8;
/// The rate limit, as the time for each byte: 1 MB/s. One peer gets at most an eighth of that.
const TIME_PER_BYTE: Duration = Duration::from_micros(1);

/// The pause after a fetch that has brought nothing.
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// The wait before the same peer is asked again. It doubles each time.
const FIRST_PEER_WAIT: Duration = Duration::from_millis(100);
const MAX_PEER_WAIT: Duration = Duration::from_secs(2);

/// A fetch that takes this long is joined by one from another peer, so that a peer which stalls
/// cannot hold a list back.
const HEDGE_AFTER: Duration = Duration::from_millis(500);
const MAX_FETCHES: usize = 4;

/// How many refused lists are remembered, so that they are not fetched from every peer in turn.
const REMEMBERED_REFUSALS: usize = 16;

#[derive(Default)]
pub struct Gossip {
    own: ListId,
    /// The peers that claim a newer list than `own`, each with when it may be asked.
    claims: BTreeMap<PeerId, (ListId, Backoff)>,
    fetching_from: Vec<PeerId>,
    /// No fetch starts before this time.
    pause_until: Instant,
    /// No peer in `claims` may be asked before this time.
    claims_due: Instant,
    refused: VecDeque<ListId>,
    /// When the copies that have been served would have been sent at the rate limit.
    served_until: Instant,
    /// The peers that have had a copy lately, each with when it may have another.
    served: Vec<(PeerId, Instant)>,
}

impl Gossip {
    /// Records that the node has this list, or trusts other signers, and forgets what it has refused. If
    /// the list is not newer than the last, the caller must repeat the peers' announcements.
    pub fn reset(&mut self, own: ListId) {
        (self.own, self.served_until) = (own, Instant(0));
        self.claims.retain(|_, (claimed, _)| *claimed > own);
        self.refused.clear();
        self.served.clear();
    }

    /// Takes a peer's announcement. A peer that has gone announces the default id.
    pub fn on_announced(&mut self, now: Instant, peer: PeerId, list: ListId) {
        if list <= self.own || self.refused.contains(&list) {
            self.claims.remove(&peer);
            return;
        }
        let retry = Backoff::new(now, FIRST_PEER_WAIT, MAX_PEER_WAIT);
        let (claimed, retry) = self.claims.entry(peer).or_insert((list, retry));
        (*claimed, self.claims_due) = (list, self.claims_due.min(retry.at));
    }

    /// Records that a fetched list with this id is not acceptable.
    pub fn on_refused(&mut self, list: ListId) {
        self.refused.push_front(list);
        self.refused.truncate(REMEMBERED_REFUSALS);
        self.claims.retain(|_, (claimed, _)| *claimed != list);
    }

    /// When to call [`next_fetch`](Self::next_fetch).
    pub fn deadline(&self) -> Instant {
        let may_fetch = !self.claims.is_empty() && self.fetching_from.len() < MAX_FETCHES;
        if may_fetch { self.pause_until.max(self.claims_due) } else { Instant::NEVER }
    }

    /// The peer to fetch the list from now. [`on_fetch_ended`](Self::on_fetch_ended) must follow.
    pub fn next_fetch(&mut self, now: Instant, rng: &mut impl Rng) -> Option<PeerId> {
        if now < self.deadline() {
            return None;
        }
        let idle = self.claims.iter().filter(|(peer, _)| !self.fetching_from.contains(peer));
        let waits = idle.map(|(&peer, (_, retry))| (peer, retry.at));
        let Some((peer, _)) = waits.clone().filter(|&(_, at)| at <= now).choose(rng) else {
            self.claims_due = waits.map(|(_, at)| at).min().unwrap_or(Instant::NEVER);
            return None;
        };
        self.fetching_from.push(peer);
        self.pause_until = now + HEDGE_AFTER;
        Some(peer)
    }

    pub fn on_fetch_ended(&mut self, now: Instant, peer: PeerId) {
        self.fetching_from.retain(|&other| other != peer);
        (self.pause_until, self.claims_due) = (now + RETRY_PAUSE, now);
        self.claims.entry(peer).and_modify(|(_, retry)| _ = retry.fire(now));
    }

    /// Whether to serve a copy of the node's list, which has this many bytes. Counts it if so.
    pub fn may_serve(&mut self, now: Instant, peer: PeerId, bytes: usize) -> bool {
        self.served.retain(|&(_, until)| now < until);
        let cost = TIME_PER_BYTE.saturating_mul(bytes.try_into().unwrap_or(u32::MAX));
        let served_until = self.served_until.max(now) + cost;
        let is_allowed = served_until <= now + cost * BURST_COPIES
            && self.served.iter().all(|&(served, _)| served != peer);
        if is_allowed {
            self.served.push((peer, now + cost * BURST_COPIES));
            self.served_until = served_until;
        }
        is_allowed
    }
}
