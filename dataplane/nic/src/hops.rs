//! The headers for each destination, from next hops that another thread finds.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use rustc_hash::FxHashMap;
use senic_host::Mac;

use crate::RailInterface;
use crate::frame::Headers;

/// The rail's own Ethernet address, and that of the next hop towards each peer address.
#[derive(Default)]
struct Hops {
    own: Mac,
    next: FxHashMap<IpAddr, Mac>,
}

/// Tells all of a rail's workers.
#[derive(Default)]
pub struct NextHopFeed(Vec<Arc<SegQueue<Arc<Hops>>>>);

impl NextHopFeed {
    pub(crate) fn subscribe(&mut self, shard: &RailInterface) -> HeaderCache {
        let headers = HeaderCache {
            addresses: shard.addresses.iter().map(|&ip| SocketAddr::new(ip, shard.port)).collect(),
            hops: Arc::default(),
            new_hops: Arc::default(),
            last: None,
        };
        self.0.push(headers.new_hops.clone());
        headers
    }

    /// Replaces the rail's Ethernet address, and that of the next hop for each peer address. Each
    /// worker takes them at its next receive.
    pub fn publish(&self, own: Mac, next: impl IntoIterator<Item = (IpAddr, Mac)>) {
        let hops = Arc::new(Hops { own, next: next.into_iter().collect() });
        self.0.iter().for_each(|queue| queue.push(hops.clone()));
    }
}

/// One worker's.
pub(crate) struct HeaderCache {
    addresses: Vec<SocketAddr>,
    hops: Arc<Hops>,
    new_hops: Arc<SegQueue<Arc<Hops>>>,
    /// The last destination's, since packets come in runs.
    last: Option<(SocketAddr, Headers)>,
}

impl HeaderCache {
    #[inline]
    pub(crate) fn refresh(&mut self) {
        while !self.new_hops.is_empty()
            && let Some(hops) = self.new_hops.pop()
        {
            (self.hops, self.last) = (hops, None);
        }
    }

    /// Gives nothing while the next hop is unknown.
    #[inline]
    pub(crate) fn to(&mut self, to: SocketAddr) -> Option<&Headers> {
        if self.last.as_ref().is_none_or(|(last, _)| *last != to) {
            self.last = self.make(to).map(|headers| (to, headers));
        }
        self.last.as_ref().map(|(_, headers)| headers)
    }

    fn make(&self, to: SocketAddr) -> Option<Headers> {
        let next = *self.hops.next.get(&to.ip())?;
        self.addresses.iter().find_map(|&from| Headers::new((self.hops.own, from), (next, to)))
    }
}
