//! The control side's state that all peers share: this node's settings and identity, its tables of
//! channels and path slots, and its outgoing messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rand::CryptoRng;
use senic_keymgr::{ControlPacket, Identity, Session};
use senic_wire::limits::MAX_PATHS;
use senic_wire::{ChannelId, ChannelParams, Message, WorkerId};
use slab::Slab;

use super::absent_peers::AbsentPeers;
use super::channels::Channels;
use super::peer_list::PeerList;
use super::{ControlToEngine, PeerId, Settings};
use crate::association::{Association, AssociationId};
use crate::channel::{OwnedChannel, Steering};
use crate::link::ControlLink;
use crate::messages::ControlToWorker;
use crate::{Instant, Rings, Route};

/// A margin that is added to the lifetime of keys, beyond what the configured times account for.
const KEY_GRACE: Duration = Duration::from_secs(10);

/// This node, as the code for each peer sees it.
pub(super) struct LocalNode<R> {
    pub(super) settings: Settings,
    pub(super) identity: Arc<Identity>,
    pub(super) rng: Box<dyn CryptoRng + Send>,
    /// Each worker's queues of received handshake and control packets, indexed by worker id.
    pub(super) links: Vec<Arc<ControlLink>>,
    pub(super) channels: Channels<R>,
    /// Messages that the engine has not taken yet.
    pub(super) for_engine: VecDeque<ControlToEngine>,
    pub(super) peer_list: PeerList,
    pub(super) absent_peers: AbsentPeers,
    /// Messages that have not been carried to their workers yet. They are held back until the
    /// engine has acted on `for_engine`.
    pub(super) for_workers: Vec<(WorkerId, ControlToWorker<R>)>,
    /// The slots that are in use in each worker's table of paths, indexed by worker id.
    path_slots: Vec<Slab<()>>,
    /// How many associations have been made, which is also the id of the latest.
    association_count: u64,
}

impl<R: Rings> LocalNode<R> {
    pub(super) fn new(
        settings: Settings,
        identity: Arc<Identity>,
        mut rng: Box<dyn CryptoRng + Send>,
        links: Vec<Arc<ControlLink>>,
    ) -> Self {
        Self {
            channels: Channels::new(rng.next_u32().into()),
            path_slots: vec![Slab::new(); settings.workers],
            settings,
            identity,
            rng,
            links,
            for_engine: VecDeque::new(),
            peer_list: PeerList::default(),
            absent_peers: AbsentPeers::default(),
            for_workers: Vec::new(),
            association_count: 0,
        }
    }

    pub(super) fn new_association(&mut self, now: Instant, peer: PeerId) -> Arc<Association> {
        self.association_count += 1;
        Arc::new(Association::new(AssociationId(self.association_count), peer, now))
    }

    /// The worker that serves the route's shard of the local rail.
    pub(super) fn worker(&self, route: Route) -> WorkerId {
        let workers = &self.settings.rails[route.rail.0].workers;
        workers[usize::from(route.shards[0]) % workers.len()]
    }

    /// How many workers share the route's rail.
    pub(super) fn shards(&self, route: Route) -> u8 {
        self.settings.rails[route.rail.0].workers.len() as u8
    }

    /// The most bytes of UDP payload that the route's local rail takes.
    pub(super) fn max_packet(&self, route: Route) -> usize {
        self.settings.rails[route.rail.0].max_packet(route.address)
    }

    /// How often an idle path is probed: several times within a `peer_timeout`.
    pub(super) fn keepalive(&self) -> Duration {
        (self.settings.peer_timeout / 4).min(Duration::from_secs(1))
    }

    /// How long keys may be used. A session or a path gets new keys well within this time, even
    /// after an outage that it survives.
    pub(super) fn key_lifetime(&self) -> Duration {
        let time = self.settings.rekey_interval.saturating_add(self.settings.peer_timeout);
        time.saturating_mul(2).saturating_add(KEY_GRACE)
    }

    /// Whether the route's local rail exists and is enabled.
    pub(super) fn is_enabled(&self, route: Route) -> bool {
        self.settings.rails.get(route.rail.0).is_some_and(|rail| rail.enabled)
    }

    pub(super) fn command(&mut self, worker: WorkerId, command: ControlToWorker<R>) {
        self.for_workers.push((worker, command));
    }

    pub(super) fn command_all(&mut self, command: impl Fn() -> ControlToWorker<R>) {
        (0..self.settings.workers).for_each(|worker| self.command(WorkerId(worker), command()));
    }

    /// Has a worker send a handshake or control packet, between the first shards of the route.
    pub(super) fn send(&mut self, route: Route, packet: &ControlPacket) {
        let route = Route::new(route.rail, route.address);
        self.command(self.worker(route), ControlToWorker::Send(route, Box::new(packet.clone())));
    }

    /// Seals a control message under the session, and sends it.
    pub(super) fn send_message(&mut self, session: &mut Session, route: Route, message: Message) {
        if let Some(packet) = session.seal(message) {
            self.send(route, &packet);
        }
    }

    /// Reserves a slot in the path table of the route's worker. Returns `None` if the table is
    /// full.
    pub(super) fn take_path_slot(&mut self, route: Route) -> Option<usize> {
        let worker = self.worker(route);
        let slots = &mut self.path_slots[worker.0];
        (slots.len() < MAX_PATHS).then(|| slots.insert(()))
    }

    /// Makes a slot available again. The worker must have been told to remove the path.
    pub(super) fn free_path_slot(&mut self, route: Route, slot: usize) {
        let worker = self.worker(route);
        self.path_slots[worker.0].try_remove(slot);
    }

    /// Makes a channel, and sends it to its owner. Returns `None` if the owner has too many
    /// channels.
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

    /// Records the peer's id for a channel, which lets the channel send.
    pub(super) fn connect(&mut self, id: ChannelId, remote: ChannelId) {
        if let Some(channel) = self.channels.get(id) {
            channel.remote.get_or_init(|| remote);
            self.command(id.owner(self.settings.workers), ControlToWorker::Connected(id));
        }
    }
}
