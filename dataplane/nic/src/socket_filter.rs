//! Filters received packets in user space, as the XDP program does for an `xdp` rail: a packet is
//! admitted only if it comes from a peer's address and no filter rule denies it.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};
use senic_wire::{Action, PrefixMap, Protocol, Rule};

/// A packet counter that any worker may increment. A counter is shared, so its value survives when
/// a [`SocketFilter`] is replaced.
pub type Counter = Arc<AtomicU64>;

/// The packets that socket filters have dropped, by reason.
#[derive(Clone, Default)]
pub struct DropCounters {
    /// Packets that a rule denied.
    pub filtered: Counter,
    /// Packets from an unknown source: an IP address that belongs to no peer.
    pub unknown_sources: Counter,
    /// The latest of those sources. A worker never waits for the lock.
    pub stranger: Arc<Mutex<Option<IpAddr>>>,
}

/// The peer addresses and filter rules for one local port. A filter is immutable: the control
/// thread replaces it with a new one. The default filter admits no source.
#[derive(Default)]
pub struct SocketFilter {
    /// Each peer IP address, with the rule that matches it (if any) and that rule's counter. This
    /// saves a prefix lookup for each packet.
    peers: FxHashMap<IpAddr, Option<(Rule, Counter)>>,
    /// The peers' addresses with their ports, for [`Self::is_peer`].
    addresses: FxHashSet<SocketAddr>,
    /// The highest-ranking rule for each source prefix, with its counter of matched packets.
    rules: PrefixMap<(Rule, Counter)>,
    drop_counters: DropCounters,
}

impl SocketFilter {
    /// Builds the filter for sockets of this protocol and port. Rules that name another protocol or
    /// port are left out.
    pub fn new<'a>(
        (protocol, port): (Protocol, u16),
        peers: impl Iterator<Item = SocketAddr>,
        rules: impl Iterator<Item = (Rule, &'a Counter)>,
        drop_counters: DropCounters,
    ) -> Self {
        let mut filter = Self { addresses: peers.collect(), drop_counters, ..Self::default() };
        for (rule @ Rule { selector, .. }, counter) in rules {
            if selector.protocol.is_none_or(|named| named == protocol)
                && selector.port.is_none_or(|named| named == port)
                && filter
                    .rules
                    .get(selector.source)
                    .is_none_or(|(other, _)| other.selector.rank() < selector.rank())
            {
                filter.rules.insert(selector.source, (rule, counter.clone()));
            }
        }
        filter.peers = filter
            .addresses
            .iter()
            .map(|peer| (peer.ip(), filter.rules.find(peer.ip()).cloned()))
            .collect();
        filter
    }

    /// Whether packets from `from` may be delivered. Adds `packets` to the counter of the matching
    /// rule, and to a drop counter if they are refused.
    #[inline]
    pub(crate) fn admits(&self, from: IpAddr, packets: usize) -> bool {
        let count = |counter: &Counter| _ = counter.fetch_add(packets as u64, Relaxed);
        let peer = self.peers.get(&from);
        if let Some((rule, counter)) = peer.map_or_else(|| self.rules.find(from), Option::as_ref) {
            count(counter);
            if rule.action == Action::Deny {
                count(&self.drop_counters.filtered);
                return false;
            }
        }
        if peer.is_none() {
            count(&self.drop_counters.unknown_sources);
            _ = self.drop_counters.stranger.try_lock().map(|mut latest| *latest = Some(from));
        }
        peer.is_some()
    }

    /// Whether a peer has exactly this IP address and port.
    pub(crate) fn is_peer(&self, address: SocketAddr) -> bool {
        self.addresses.contains(&address)
    }
}
