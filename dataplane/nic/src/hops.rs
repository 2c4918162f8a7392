//! Gives workers the frame headers for each destination. Another thread resolves the next hops' MAC
//! addresses and publishes them here.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use rustc_hash::FxHashMap;
use senic_host::Mac;

use crate::RailInterface;
use crate::frame::Headers;

/// A snapshot of the MAC addresses that a rail needs to build Ethernet headers.
#[derive(Default)]
struct NextHops {
    /// The rail's own MAC address.
    own_mac: Mac,
    /// The next hop's MAC address for each peer IP address.
    next: FxHashMap<IpAddr, Mac>,
}

/// Publishes next hops to all of a rail's workers, through one queue for each worker.
#[derive(Default)]
pub struct NextHopFeed(Vec<Arc<SegQueue<Arc<NextHops>>>>);

impl NextHopFeed {
    /// Creates the header cache for the worker that runs `shard`, and adds it to the feed.
    pub(crate) fn subscribe(&mut self, shard: &RailInterface) -> HeaderCache {
        let headers = HeaderCache {
            addresses: shard.socket_addresses(),
            hops: Arc::default(),
            updates: Arc::default(),
            last: None,
        };
        self.0.push(headers.updates.clone());
        headers
    }

    /// Replaces the rail's own MAC address, and the next hop's MAC address for each peer address.
    /// Each worker applies the update at its next receive.
    pub fn publish(&self, own_mac: Mac, next: impl IntoIterator<Item = (IpAddr, Mac)>) {
        let hops = Arc::new(NextHops { own_mac, next: next.into_iter().collect() });
        self.0.iter().for_each(|queue| queue.push(hops.clone()));
    }
}

/// One worker's view of the next hops, and the header template that it last built from them.
pub(crate) struct HeaderCache {
    /// The worker's source addresses, at most one of each family.
    addresses: Vec<SocketAddr>,
    hops: Arc<NextHops>,
    /// Snapshots that the feed has published and this worker has not applied yet.
    updates: Arc<SegQueue<Arc<NextHops>>>,
    /// The most recent destination and its headers, cached because packets come in bursts.
    last: Option<(SocketAddr, Headers)>,
}

impl HeaderCache {
    /// Switches to the newest published snapshot, if there is one.
    #[inline]
    pub(crate) fn refresh(&mut self) {
        while !self.updates.is_empty()
            && let Some(hops) = self.updates.pop()
        {
            (self.hops, self.last) = (hops, None);
        }
    }

    /// The headers for packets to `to`, or `None` while its next hop is unknown.
    #[inline]
    pub(crate) fn to(&mut self, to: SocketAddr) -> Option<&Headers> {
        if self.last.as_ref().is_none_or(|(last, _)| *last != to) {
            self.last = self.build(to).map(|headers| (to, headers));
        }
        self.last.as_ref().map(|(_, headers)| headers)
    }

    fn build(&self, to: SocketAddr) -> Option<Headers> {
        let next = *self.hops.next.get(&to.ip())?;
        self.addresses.iter().find_map(|&from| Headers::new((self.hops.own_mac, from), (next, to)))
    }
}
