//! A worker carries out what the control side has decided.

use senic_wire::WorkerId;

use super::dispatcher::Dispatcher;
use super::{PathSlot, Worker};
use crate::messages::{ControlToWorker, WorkerToControl, WorkerToWorker};
use crate::path::Path;
use crate::{Instant, Nic, Rings};

impl<R: Rings> Worker<R> {
    /// Call it before [`receive`](Self::receive): a path's new keys must be in place before the
    /// peer, which another worker may tell of them, uses them.
    pub fn on_control_message(
        &mut self,
        now: Instant,
        message: ControlToWorker<R>,
        nic: &mut impl Nic,
    ) {
        let Dispatcher { channels, outbox } = &mut self.dispatcher;
        match message {
            ControlToWorker::Send(route, packet) => nic.send(route, packet.len(), |buffer| {
                buffer.copy_from_slice(&packet);
                Some(packet.len())
            }),
            ControlToWorker::AddPath(slot, path) => {
                if slot >= self.paths.len() {
                    self.paths.resize_with(slot + 1, || None);
                }
                let peer = self.scheduler.index_of(path.association.id);
                self.scheduler.peers[peer].paths.push(slot);
                self.paths[slot] = Some(PathSlot { association: path.association.id, path, peer });
            }
            ControlToWorker::AdoptKeys(slot, keys, expiry) => {
                self.change_path(slot, |path| path.adopt_keys(now, keys, expiry))
            }
            ControlToWorker::OfferKeys(slot, keys, expiry) => {
                self.change_path(slot, |path| path.offer_keys(keys, expiry))
            }
            ControlToWorker::Ping(slot) => self.change_path(slot, |path| path.ping(now)),
            ControlToWorker::Load(slot, load) => self.change_path(slot, |path| path.load(load)),
            ControlToWorker::DrainPath(slot) => {
                if let Some(Some(PathSlot { path, peer, .. })) = self.paths.get_mut(slot) {
                    path.drain(&mut self.dispatcher);
                    self.scheduler.activate(*peer);
                }
            }
            ControlToWorker::RemovePath(slot) => {
                if let Some(PathSlot { mut path, peer, .. }) = self.remove_path(slot) {
                    self.scheduler.peers[peer].paths.retain(|&other| other != slot);
                    path.retire(&mut self.dispatcher);
                }
            }
            ControlToWorker::Keepalive(interval) => {
                for slot in 0..self.paths.len() {
                    self.change_path(slot, |path| path.set_keepalive(interval));
                }
            }
            ControlToWorker::Install(owned) => {
                outbox.for_control.push(WorkerToControl::Installed(owned.channel.id));
                channels.install(owned);
            }
            ControlToWorker::Connected(channel) => _ = channels.mark_active(channel),
            ControlToWorker::Discard(channel) => {
                channels.discard(channel, &mut self.scheduler, outbox)
            }
            ControlToWorker::End(association, fault) => {
                for slot in
                    self.scheduler.remove(association).into_iter().flat_map(|peer| peer.paths)
                {
                    self.remove_path(slot);
                }
                let Dispatcher { channels, outbox } = &mut self.dispatcher;
                for worker in (0..outbox.workers.count()).map(WorkerId) {
                    outbox.workers.send(worker, WorkerToWorker::Ended(association, fault));
                }
                channels.on_ended(now, association, fault, &mut self.scheduler, outbox);
            }
        }
    }

    /// Applies `change` to the path in this slot, and gives the path a turn at sending.
    fn change_path(&mut self, slot: usize, change: impl FnOnce(&mut Path)) {
        if let Some(Some(PathSlot { path, peer, .. })) = self.paths.get_mut(slot) {
            change(path);
            self.scheduler.activate(*peer);
        }
    }

    fn remove_path(&mut self, slot: usize) -> Option<PathSlot> {
        self.timers.set(slot, Instant::NEVER);
        self.paths.get_mut(slot)?.take()
    }
}
