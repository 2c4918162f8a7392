//! One worker's parts of the rails, used as one NIC.

use std::sync::Arc;
use std::time::Duration;

use senic_nic::{Rail, SocketFilter};
use senic_transport::{Instant, Nic, Route, Worker};
use senic_wire::RailId;

use crate::rings::SharedRings;

/// How soon to flush again a rail that has not taken everything: at first, and at the latest. A rail
/// whose link is down never takes it.
const FIRST_FLUSH_RETRY: Duration = Duration::from_micros(50);
const SLOWEST_FLUSH_RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Rails {
    /// Indexed by [`RailId`]. A rail that other workers serve has no entry.
    rails: Vec<Option<Rail>>,
    /// Since when some rail has had packets that it could not send.
    stuck_since: Option<Instant>,
}

impl Rails {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Rail> {
        self.rails.iter().flatten()
    }

    pub(super) fn add(&mut self, id: RailId, rail: Rail) {
        self.rails.resize_with(self.rails.len().max(id.0 + 1), || None);
        self.rails[id.0] = Some(rail);
    }

    pub(super) fn remove(&mut self, id: RailId) -> Option<Rail> {
        self.rails.get_mut(id.0)?.take()
    }

    #[inline]
    fn get(&mut self, id: RailId) -> Option<&mut Rail> {
        self.rails.get_mut(id.0)?.as_mut()
    }

    /// Returns the filter that the shard's port had before.
    pub(super) fn set_filter(
        &mut self,
        id: RailId,
        shard: usize,
        filter: Arc<SocketFilter>,
    ) -> Option<Arc<SocketFilter>> {
        self.get(id).map(|rail| rail.set_filter(shard, filter))
    }

    pub(super) fn send_frame(&mut self, id: RailId, frame: &[u8]) {
        if let Some(Rail::Xdp(rail)) = self.get(id) {
            rail.send_frame(frame);
        }
    }

    /// Gives the worker one batch from each rail, and returns how many packets that was. `poll_all`
    /// is as for [`Rail::receive`].
    #[inline]
    pub(super) fn receive(
        &mut self,
        now: Instant,
        poll_all: bool,
        worker: &mut Worker<SharedRings>,
    ) -> usize {
        let mut packets = 0;
        for (id, rail) in self.rails.iter_mut().enumerate() {
            let Some(rail) = rail else { continue };
            packets += rail.receive(poll_all, |address, marked, packet| {
                worker.receive(now, Route::new(RailId(id), address), marked, packet);
            });
        }
        packets
    }

    /// Sends what is queued. `has_received` shows that a link is alive, which resets the back-off.
    #[inline]
    pub(super) fn flush(&mut self, now: Instant, has_received: bool) {
        let flushed = self.rails.iter_mut().flatten().fold(true, |all, rail| rail.flush() & all);
        self.stuck_since =
            (!flushed).then(|| self.stuck_since.filter(|_| !has_received).unwrap_or(now));
    }

    /// When to flush again although nothing has happened.
    pub(super) fn flush_deadline(&self, now: Instant) -> Instant {
        let retry = |since| now + (now - since).clamp(FIRST_FLUSH_RETRY, SLOWEST_FLUSH_RETRY);
        self.stuck_since.map_or(Instant::NEVER, retry)
    }
}

impl Nic for Rails {
    #[inline]
    fn room(&mut self, route: Route, size: usize) -> usize {
        self.get(route.rail).map_or(0, |rail| rail.room(route.destination(), size))
    }

    #[inline]
    fn send(&mut self, route: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        if let Some(rail) = self.get(route.rail) {
            rail.send(route.destination(), size, fill);
        }
    }
}
