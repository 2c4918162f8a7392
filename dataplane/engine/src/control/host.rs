//! Follows the kernel's links, routes and neighbours, and brings the node into line when they change.

use std::io;
use std::time::Duration;

use senic_host::Monitor;
use senic_transport::Instant;
use senic_wire::WorkerId;

use super::node::Node;
use crate::messages::ToWorker;
use crate::tunnel::Interface;

/// Changes to the kernel's tables come in bursts. A table is read this long after the first.
const SETTLE: Duration = Duration::from_millis(10);

/// How soon to read the neighbours again after that has failed.
const RETRY: Duration = Duration::from_secs(1);

/// The tables are read this often without an event, since the kernel does not announce every change:
/// not an IPv4 route that goes with its link or its nexthop, for example.
const REREAD_EVERY: Duration = Duration::from_secs(20);

/// The routes to this many peer addresses are looked up in one go, so that clients are served in
/// between.
const ADDRESSES_PER_STEP: usize = 512;

pub(super) struct HostWatcher {
    /// Links, addresses and routes.
    pub(super) routes: KernelTable,
    pub(super) neighbours: KernelTable,
    /// The index in the configuration of the next peer whose routes are to be looked up. `None` when
    /// all have been.
    next_peer: Option<usize>,
}

pub(super) struct KernelTable {
    /// Becomes readable when the table changes.
    pub(super) monitor: Monitor,
    read_at: Instant,
}

impl HostWatcher {
    pub(super) fn new() -> io::Result<Self> {
        let table = |monitor| KernelTable { monitor, read_at: Instant(0) };
        Ok(Self {
            routes: table(Monitor::routes()?),
            neighbours: table(Monitor::neighbours()?),
            next_peer: None,
        })
    }

    /// Checks the rails and reads the tables, as far as that is due.
    pub(super) fn advance(&mut self, now: Instant, node: &mut Node) {
        if node.network.check_at() <= now
            && node.network.check_rails(now, &node.config, &node.sampler)
        {
            node.apply_settings(now);
        }
        // An event waits for a pass that is under way, or many events would keep it from ending.
        if (self.next_peer.is_none() && self.routes.take_due(now)) | node.needs_routes {
            refresh_interfaces(now, node);
            self.routes.read_at =
                self.routes.read_at.min(node.network.retry_at()).min(now + REREAD_EVERY);
            self.next_peer = Some(0);
        }
        if let Some(first) = self.next_peer {
            self.next_peer = refresh_routes(now, node, first);
            if self.next_peer.is_none() {
                self.neighbours.read_at = now;
            }
        }
        if self.neighbours.take_due(now) && node.network.refresh_neighbours().is_err() {
            self.neighbours.read_at = now + RETRY;
        }
    }

    pub(super) fn deadline(&self, node: &Node) -> Instant {
        let routes = self.next_peer.map_or(self.routes.read_at, |_| Instant(0));
        routes.min(self.neighbours.read_at).min(node.network.check_at())
    }
}

impl KernelTable {
    /// Call it when the monitor is readable.
    pub(super) fn on_change(&mut self, now: Instant) {
        self.monitor.drain();
        self.read_soon(now);
    }

    pub(super) fn read_soon(&mut self, now: Instant) {
        self.read_at = self.read_at.min(now + SETTLE);
    }

    fn take_due(&mut self, now: Instant) -> bool {
        let due = self.read_at <= now;
        if due {
            self.read_at = Instant::NEVER;
        }
        due
    }
}

/// Looks up the routes to all peers at once, and leaves the rails as they are.
pub(super) fn look_up_routes(node: &mut Node) {
    let mut next_peer = Some(0);
    while let Some(first) = next_peer {
        next_peer = refresh_routes(node.runtime.now(), node, first);
    }
}

/// Reopens the rails whose interfaces have changed, and repairs the tunnel's.
fn refresh_interfaces(now: Instant, node: &mut Node) {
    // The transport is told twice, so that paths end even if their rail comes back with the same settings.
    if node.network.close_changed(&node.config) {
        node.apply_settings(now);
    }
    if node.network.open_absent(now, &node.config) {
        node.apply_settings(now);
    }
    let new_queues = node.tunnel.as_mut().and_then(Interface::repair).unwrap_or_default();
    for (worker, queue) in (0..).map(WorkerId).zip(new_queues) {
        node.runtime.send_to_worker(worker, ToWorker::ReplaceTunQueue(queue));
        node.revision += 1;
    }
    node.network.refresh_links();
    node.needs_routes = false;
}

/// Tells the transport the routes to some peers, from the one at index `first`. Returns the index of
/// the next, if any are left.
fn refresh_routes(now: Instant, node: &mut Node, first: usize) -> Option<usize> {
    let mut looked_up = 0;
    for (index, peer) in node.config.peers.iter().enumerate().skip(first) {
        if looked_up >= ADDRESSES_PER_STEP {
            return Some(index);
        }
        peer.addresses.iter().for_each(|address| node.network.refresh_route(address.ip()));
        looked_up += peer.addresses.len();
        if let Some(id) = node.peers.id(peer.name) {
            node.control.set_routes(now, id, node.network.routes(&peer.addresses));
        }
    }
    let addresses = node.config.peers.iter().flat_map(|peer| &peer.addresses);
    node.network.finish_routes(&addresses.map(|address| address.ip()).collect());
    None
}
