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

pub(super) struct HostWatcher {
    /// Links, addresses and routes.
    pub(super) routes: KernelTable,
    pub(super) neighbours: KernelTable,
}

pub(super) struct KernelTable {
    /// Becomes readable when the table changes.
    pub(super) monitor: Monitor,
    read_at: Instant,
}

impl HostWatcher {
    pub(super) fn new() -> io::Result<Self> {
        let table = |monitor| KernelTable { monitor, read_at: Instant(0) };
        Ok(Self { routes: table(Monitor::routes()?), neighbours: table(Monitor::neighbours()?) })
    }

    /// Checks the rails and reads the tables, as far as that is due.
    pub(super) fn advance(&mut self, now: Instant, node: &mut Node) {
        if node.network.check_at() <= now
            && node.network.check_rails(now, &node.config, &node.sampler)
        {
            node.apply_settings(now);
        }
        if self.routes.take_due(now) | node.needs_routes {
            refresh_routes(now, node);
            self.routes.read_at = self.routes.read_at.min(node.network.retry_at());
            self.neighbours.read_at = now;
        }
        if self.neighbours.take_due(now) && node.network.refresh_neighbours().is_err() {
            self.neighbours.read_at = now + RETRY;
        }
    }

    pub(super) fn deadline(&self, node: &Node) -> Instant {
        self.routes.read_at.min(self.neighbours.read_at).min(node.network.check_at())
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

/// Reopens the rails whose interfaces have changed, and tells the transport the routes to each peer.
fn refresh_routes(now: Instant, node: &mut Node) {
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
    }
    let addresses = node.config.peers.iter().flat_map(|peer| &peer.addresses);
    node.network.refresh_routes(addresses.map(|address| address.ip()));
    for peer in &node.config.peers {
        if let Some(id) = node.peers.id(peer.name) {
            node.control.set_routes(now, id, node.network.routes(&peer.addresses));
        }
    }
    node.needs_routes = false;
}
