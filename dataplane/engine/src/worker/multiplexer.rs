//! Runs the endpoints' multiplexer on a worker, which owns the trunks too. A record thus crosses no
//! thread between an endpoint's ring and a packet.

use std::sync::atomic::Ordering::Relaxed;

use senic_mux::Mux;
use senic_transport::{Instant, Worker};
use senic_wire::{NodeId, Offset, Progress, Window};

use crate::messages::{ToControl, ToMux};
use crate::rings::{MuxRings, SharedRings, Trunk};
use crate::runtime::Runtime;

pub(super) struct Multiplexer {
    pub(super) mux: Mux<MuxRings>,
    /// The size of the rings of the trunks that this node opens.
    window: Window,
}

/// What the multiplexer acts on during one call.
struct Driver<'a> {
    now: Instant,
    window: Window,
    worker: &'a mut Worker<SharedRings>,
    runtime: &'a Runtime,
}

impl Multiplexer {
    pub(super) fn new(node: NodeId) -> Box<Self> {
        Box::new(Self { mux: Mux::new(node), window: Window::DEFAULT })
    }

    pub(super) fn on_message(
        &mut self,
        now: Instant,
        message: ToMux,
        worker: &mut Worker<SharedRings>,
        runtime: &Runtime,
    ) {
        let driver = &mut Driver { now, window: self.window, worker, runtime };
        match message {
            ToMux::Configure(settings, window) => {
                self.window = window;
                self.mux.configure(settings, driver);
            }
            ToMux::AddEndpoint(endpoint, uid) => {
                endpoint.watch(runtime);
                self.mux.add_endpoint(endpoint.number, uid, MuxRings::Endpoint(endpoint));
            }
            ToMux::AddTrunk(trunk) => {
                self.mux.add_trunk(trunk.node, MuxRings::Trunk(trunk), driver)
            }
            ToMux::TrunkRefused(node) => self.mux.mark_trunks_active(node),
        }
    }

    /// Takes an epoll event, if it is an endpoint's.
    pub(super) fn answer_doorbell(&mut self, key: u64, hung_up: bool) {
        if let Some(MuxRings::Endpoint(endpoint)) = self.mux.mark_active(key) {
            endpoint.gone.fetch_or(!endpoint.doorbell.drain() || hung_up, Relaxed);
        } else if let Some(MuxRings::Endpoint(endpoint)) = self.mux.mark_active(!key) {
            endpoint.gone.store(true, Relaxed);
        }
    }

    /// Forwards records, and returns whether there were any.
    #[inline]
    pub(super) fn poll(
        &mut self,
        now: Instant,
        worker: &mut Worker<SharedRings>,
        runtime: &Runtime,
    ) -> bool {
        worker
            .follow_up()
            .trunk_progress
            .drain(..)
            .for_each(|node| self.mux.mark_trunks_active(node));
        self.mux.poll(now - Instant(0), &mut Driver { now, window: self.window, worker, runtime })
    }

    /// Prepares for sleep, after the worker has. Returns false if there is work after all.
    pub(super) fn park(&mut self, worker: &mut Worker<SharedRings>) -> bool {
        worker.follow_up().trunk_progress.is_empty() && self.mux.park()
    }
}

impl senic_mux::Driver for Driver<'_> {
    type Rings = MuxRings;

    fn open_trunk(&mut self, node: NodeId) -> Option<MuxRings> {
        let trunk = Trunk::new(node, self.window).ok()?;
        self.runtime.send_to_control([ToControl::OpenTrunk(trunk.clone())]);
        Some(MuxRings::Trunk(trunk))
    }

    #[inline]
    fn publish(&mut self, rings: &MuxRings, read: Offset, written: Offset) {
        match rings {
            MuxRings::Endpoint(endpoint) => {
                let progress = Progress { freed: read, filled: written, ..Progress::default() };
                let request = &mut self.worker.follow_up().core_request;
                *request =
                    (*request).max(endpoint.memory.publish(self.now, progress, &endpoint.doorbell));
            }
            MuxRings::Trunk(trunk) => {
                trunk.region.control_block().set_consumed(read);
                trunk.region.control_block().set_written(written);
                trunk.id.get().map(|&id| self.worker.mark_active(id));
            }
        }
    }

    fn close(&mut self, rings: MuxRings) {
        let message = match rings {
            MuxRings::Endpoint(endpoint) => ToControl::EndpointClosed(endpoint),
            MuxRings::Trunk(trunk) => {
                trunk.gone.store(true, Relaxed);
                trunk.id.get().map(|&id| self.worker.mark_active(id));
                ToControl::Free(trunk)
            }
        };
        self.runtime.send_to_control([message]);
    }
}
