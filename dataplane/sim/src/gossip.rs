//! Many nodes that pass a membership list on, under the real [`Gossip`]. The transport is left out, since a
//! thousand nodes would need half a million handshakes: an announcement, a query and an answer each take a
//! fixed time here, and their bytes are counted.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::prelude::*;
use senic_transport::{Gossip, Instant, PeerId};
use senic_wire::ListId;

/// The step of the clock, and the time that an announcement takes.
const STEP: Duration = Duration::from_millis(1);

/// Bytes in a control packet without a list in it, with its IP and UDP headers.
const PACKET_BYTES: u64 = 120;

/// How fast a list is fetched: a burst of 5,120 bytes for each round trip of 200 µs.
const BYTES_PER_STEP: usize = 25_600;

/// Nodes that are all peers of each other.
pub struct Members {
    now: Instant,
    rng: SmallRng,
    list_bytes: usize,
    nodes: Vec<Member>,
    /// The fetches that are under way, by when they end: who fetches, from whom, and what is sent.
    fetches: BTreeMap<Instant, Vec<(usize, usize, Option<ListId>)>>,
}

#[derive(Default)]
struct Member {
    gossip: Gossip,
    /// The stored list, which outlasts a restart.
    list: ListId,
    /// A liar announces this list, and never finishes sending it.
    lie: Option<ListId>,
    has_news: bool,
    /// Nodes reach each other if they are in one partition. A node that is off is in none.
    partition: Option<usize>,
    /// Bytes sent and received.
    traffic: u64,
}

impl Members {
    pub fn new(seed: u64, count: usize, list_bytes: usize) -> Self {
        let nodes =
            (0..count).map(|_| Member { partition: Some(0), ..Member::default() }).collect();
        let rng = SmallRng::seed_from_u64(seed);
        Self { now: Instant(0), rng, list_bytes, nodes, fetches: BTreeMap::new() }
    }

    /// Puts a list in force on a node, if it is newer than the node's.
    pub fn apply(&mut self, node: usize, list: ListId) {
        let member = &mut self.nodes[node];
        if list > member.list {
            (member.list, member.has_news) = (list, true);
            member.gossip.reset(list);
        }
    }

    pub fn lie(&mut self, node: usize, list: ListId) {
        (self.nodes[node].lie, self.nodes[node].has_news) = (Some(list), true);
    }

    /// Moves a node to another partition, or with `None` switches it off, so that it keeps only its list.
    pub fn set_partition(&mut self, node: usize, partition: Option<usize>) {
        for peer in self.reachable(node) {
            self.nodes[peer].gossip.on_announced(self.now, PeerId(node), ListId::default());
            self.nodes[node].gossip.on_announced(self.now, PeerId(peer), ListId::default());
        }
        let member = &mut self.nodes[node];
        member.partition = partition;
        if partition.is_none() {
            member.gossip = Gossip::default();
            member.gossip.reset(member.list);
        }
        for peer in self.reachable(node) {
            self.announce(node, peer);
            self.announce(peer, node);
        }
    }

    /// Runs until `done` is true, for at most `limit`, and returns the time taken.
    pub fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Duration {
        let start = self.now;
        while !done(self) && self.now - start < limit {
            self.now = self.now + STEP;
            for (node, peer, list) in self.fetches.remove(&self.now).unwrap_or_default() {
                self.nodes[node].gossip.on_fetch_ended(self.now, PeerId(peer));
                let list = list.filter(|_| self.can_reach(node, peer));
                list.into_iter().for_each(|list| self.apply(node, list));
            }
            (0..self.nodes.len()).for_each(|node| self.step(node));
        }
        self.now - start
    }

    /// How many nodes have this list.
    pub fn holders(&self, list: ListId) -> usize {
        self.nodes.iter().filter(|member| member.list == list).count()
    }

    /// The most bytes that any node has sent and received.
    pub fn most_traffic(&self) -> u64 {
        self.nodes.iter().map(|member| member.traffic).max().unwrap_or(0)
    }

    fn step(&mut self, node: usize) {
        if std::mem::take(&mut self.nodes[node].has_news) {
            self.reachable(node).into_iter().for_each(|peer| self.announce(node, peer));
        }
        while let Some(PeerId(peer)) = self.nodes[node].gossip.next_fetch(self.now, &mut self.rng) {
            let server = &mut self.nodes[peer];
            let (steps, list) = match server.lie {
                Some(_) => (60_000, None),
                None if server.gossip.may_serve(self.now, PeerId(node), self.list_bytes) => {
                    (1 + self.list_bytes / BYTES_PER_STEP, Some(server.list))
                }
                None => (1, None),
            };
            self.count([node, peer], 2 * PACKET_BYTES + list.map_or(0, |_| self.list_bytes as u64));
            self.fetches
                .entry(self.now + STEP * steps as u32)
                .or_default()
                .push((node, peer, list));
        }
    }

    fn announce(&mut self, from: usize, to: usize) {
        let list = self.nodes[from].lie.unwrap_or(self.nodes[from].list);
        self.nodes[to].gossip.on_announced(self.now + STEP, PeerId(from), list);
        self.count([from, to], 2 * PACKET_BYTES);
    }

    fn count(&mut self, nodes: [usize; 2], bytes: u64) {
        nodes.into_iter().for_each(|node| self.nodes[node].traffic += bytes);
    }

    fn can_reach(&self, node: usize, peer: usize) -> bool {
        let [own, other] = [node, peer].map(|node| self.nodes[node].partition);
        node != peer && own.is_some() && own == other
    }

    fn reachable(&self, node: usize) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&peer| self.can_reach(node, peer)).collect()
    }
}
