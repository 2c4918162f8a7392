//! What the dealings with all peers have in common: who this node is, and the way to its workers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rand::CryptoRng;
use senic_keymgr::{ControlPacket, Identity, Session};
use senic_wire::limits::{MAX_PACKET, MAX_PATHS, MIN_PACKET};
use senic_wire::{ChannelId, ChannelParams, Message, WorkerId};
use slab::Slab;

use super::channels::Channels;
use super::peer_list::PeerList;
use super::{ControlToEngine, PeerId, Settings};
use crate::association::{Association, AssociationId};
use crate::channel::{OwnedChannel, Steering};
use crate::link::ControlLink;
use crate::messages::ControlToWorker;
use crate::{Instant, Rings, Route};

/// What keys may outlive their time by, beyond what timeouts explain.
const KEY_GRACE: Duration = Duration::from_secs(10);

pub(super) struct LocalNode<R> {
    pub(super) settings: Settings,
    pub(super) identity: Arc<Identity>,
    pub(super) rng: Box<dyn CryptoRng + Send>,
    pub(super) links: Vec<Arc<ControlLink>>,
    pub(super) channels: Channels<R>,
    pub(super) notices: VecDeque<ControlToEngine>,
    pub(super) peer_list: PeerList,
    /// Held back until the notices before them have been acted on.
    pub(super) commands: Vec<(WorkerId, ControlToWorker<R>)>,
    /// By worker.
    path_slots: Vec<Slab<()>>,
    associations: u64,
}

impl<R: Rings> LocalNode<R> {
    pub(super) fn new(
        settings: Settings,
        identity: Arc<Identity>,
        mut rng: Box<dyn CryptoRng + Send>,
        links: Vec<Arc<ControlLink>>,
    ) -> Self {
        Self {
            channels: Channels::new(settings.workers, rng.next_u32().into()),
            path_slots: vec![Slab::new(); settings.workers],
            settings,
            identity,
            rng,
            links,
            notices: VecDeque::new(),
            peer_list: PeerList::default(),
            commands: Vec::new(),
            associations: 0,
        }
    }

    pub(super) fn associate(&mut self, now: Instant, peer: PeerId) -> Arc<Association> {
        self.associations += 1;
        Arc::new(Association::new(AssociationId(self.associations), peer, now))
    }

    pub(super) fn worker(&self, route: Route) -> WorkerId {
        let workers = &self.settings.rails[route.rail.0].workers;
        workers[usize::from(route.shards[0]) % workers.len()]
    }

    /// How many workers share the route's rail.
    pub(super) fn shards(&self, route: Route) -> u8 {
        self.settings.rails[route.rail.0].workers.len() as u8
    }

    /// Bytes of UDP payload that the route's rail takes.
    pub(super) fn max_packet(&self, route: Route) -> usize {
        let headers = if route.address.is_ipv4() { 20 + 8 } else { 40 + 8 };
        self.settings.rails[route.rail.0].mtu.saturating_sub(headers).clamp(MIN_PACKET, MAX_PACKET)
    }

    /// How often an idle path is probed: several times within a `peer_timeout`.
    pub(super) fn keepalive(&self) -> Duration {
        (self.settings.peer_timeout / 4).min(Duration::from_secs(1))
    }

    /// A session or a path gets new keys well within this, even after an outage that it survives.
    pub(super) fn key_life(&self) -> Duration {
        let time = self.settings.rekey_interval.saturating_add(self.settings.peer_timeout);
        time.saturating_mul(2).saturating_add(KEY_GRACE)
    }

    pub(super) fn is_enabled(&self, route: Route) -> bool {
        self.settings.rails.get(route.rail.0).is_some_and(|rail| rail.enabled)
    }

    pub(super) fn command(&mut self, worker: WorkerId, command: ControlToWorker<R>) {
        self.commands.push((worker, command));
    }

    pub(super) fn command_all(&mut self, command: impl Fn() -> ControlToWorker<R>) {
        (0..self.settings.workers).for_each(|worker| self.command(WorkerId(worker), command()));
    }

    pub(super) fn send(&mut self, route: Route, packet: &ControlPacket) {
        let route = Route::new(route.rail, route.address);
        self.command(self.worker(route), ControlToWorker::Send(route, Box::new(packet.clone())));
    }

    pub(super) fn say(&mut self, session: &mut Session, route: Route, message: Message) {
        if let Some(packet) = session.seal(message) {
            self.send(route, &packet);
        }
    }

    pub(super) fn take_path_slot(&mut self, route: Route) -> Option<usize> {
        let worker = self.worker(route);
        let slots = &mut self.path_slots[worker.0];
        (slots.len() < MAX_PATHS).then(|| slots.insert(()))
    }

    /// The worker must have been told to drop the path.
    pub(super) fn free_path_slot(&mut self, route: Route, slot: usize) {
        let worker = self.worker(route);
        self.path_slots[worker.0].try_remove(slot);
    }

    pub(super) fn install(
        &mut self,
        association: &Arc<Association>,
        owner: WorkerId,
        params: ChannelParams,
        rings: R,
    ) -> Option<ChannelId> {
        let steering = Steering::new(params, &self.settings.groups);
        let channel = self.channels.add(owner, association.clone(), steering, rings)?;
        let id = channel.id;
        self.command(owner, ControlToWorker::Install(OwnedChannel::new(channel)));
        Some(id)
    }

    /// Lets a channel send.
    pub(super) fn connect(&mut self, id: ChannelId, remote: ChannelId) {
        if let Some(channel) = self.channels.get(id) {
            channel.remote.get_or_init(|| remote);
            self.command(id.owner(), ControlToWorker::Connected(id));
        }
    }
}
