//! What XDP does for an `xdp` rail, done for a kernel socket: it admits peers alone, and only if
//! no rule denies them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};
use senic_wire::{Action, PrefixMap, Protocol, Rule};

/// Packets, counted by any worker. It outlives the guards that count in it.
pub type Counter = Arc<AtomicU64>;

#[derive(Clone, Default)]
pub struct DropCounters {
    pub filtered: Counter,
    pub strangers: Counter,
}

/// Never changes: the control thread makes a new one. The default admits nobody.
#[derive(Default)]
pub struct SocketFilter {
    /// Each with the rule that decides about it.
    peers: FxHashMap<IpAddr, Option<(Rule, Counter)>>,
    addresses: FxHashSet<SocketAddr>,
    rules: PrefixMap<(Rule, Counter)>,
    drop_counters: DropCounters,
}

impl SocketFilter {
    /// For the sockets of this protocol and port.
    pub fn new<'a>(
        (protocol, port): (Protocol, u16),
        peers: impl Iterator<Item = SocketAddr>,
        rules: impl Iterator<Item = (Rule, &'a Counter)>,
        drop_counters: DropCounters,
    ) -> Self {
        let mut guard = Self { addresses: peers.collect(), drop_counters, ..Self::default() };
        for (rule @ Rule { selector, .. }, counter) in rules {
            if selector.protocol.is_none_or(|named| named == protocol)
                && selector.port.is_none_or(|named| named == port)
                && guard
                    .rules
                    .get(selector.source)
                    .is_none_or(|(other, _)| other.selector.rank() < selector.rank())
            {
                guard.rules.insert(selector.source, (rule, counter.clone()));
            }
        }
        guard.peers = guard
            .addresses
            .iter()
            .map(|peer| (peer.ip(), guard.rules.find(peer.ip()).cloned()))
            .collect();
        guard
    }

    /// Counts the packets under their rule, and under the reason if they are to be dropped.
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
            count(&self.drop_counters.strangers);
        }
        peer.is_some()
    }

    pub(crate) fn is_peer(&self, address: SocketAddr) -> bool {
        self.addresses.contains(&address)
    }
}
