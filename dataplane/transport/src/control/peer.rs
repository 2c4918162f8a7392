//! One configured peer. A handshake begins a connection to it or renews that, and silence or a
//! restart ends the connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use senic_wire::{
    ChannelId, DropReason, Fault, Header, Hello, KeyIndex, Kind, Message, Name, OpenRequest,
    Refusal, WorkerId,
};

use super::connection::Connection;
use super::handshakes::{HandshakeResult, Handshakes};
use super::local_node::LocalNode;
use super::{
    ConnectError, ControlToEngine, Incoming, KeyChange, Mixup, NoAnswer, PeerId, PeerSetup,
    PeerView, Question, QuestionId,
};
use crate::association::{Association, AssociationId};
use crate::messages::ControlToWorker;
use crate::snapshot::{ChannelSnapshot, PeerSnapshot};
use crate::{Instant, Load, Rings, Route};

/// How long a session goes on after its key, secret or cipher is removed from the configuration. If
/// a handshake with an allowed one completes in this time, the channels carry on.
const REVOCATION_GRACE: Duration = Duration::from_secs(5);

/// The control side's state for one peer, whether it is connected or not.
pub(super) struct Peer {
    id: PeerId,
    pub(super) name: Name,
    /// The peer's configured addresses, by which its packets are recognised.
    pub(super) addresses: Vec<SocketAddr>,
    /// The digest of this peer's entry in this node's peer list.
    digest: u64,
    /// The routes by which the peer may be reachable.
    routes: Vec<Route>,
    handshakes: Handshakes,
    /// How many handshakes have completed.
    handshake_count: u64,
    /// Why a handshake packet was last dropped, if the reason points to a mismatch of configuration
    /// or version. `None` again once a handshake completes or the peer's setup is updated.
    handshake_error: Option<DropReason>,
    /// What explains `handshake_error`, if another peer's entry does.
    pub(super) mixup: Option<Mixup>,
    /// Why the last connection ended.
    last_fault: Option<Fault>,
    /// `None` while the peer is not connected.
    connection: Option<Connection>,
    /// The node's count of absent peers includes this one.
    counted_absent: bool,
    /// The key indexes that the engine was last told of: those of the current session, the previous
    /// session, and a new session that the peer has not confirmed.
    key_indexes: [Option<KeyIndex>; 3],
}

impl Peer {
    pub(super) fn new<R: Rings>(id: PeerId, setup: PeerSetup, node: &mut LocalNode<R>) -> Self {
        let PeerSetup { name, authenticator, addresses, digest } = setup;
        node.peer_list.replace(0, digest);
        node.absent_peers.update(false, true);
        Self {
            id,
            name,
            addresses,
            digest,
            routes: Vec::new(),
            handshakes: Handshakes::new(name, authenticator, node),
            handshake_count: 0,
            handshake_error: None,
            mixup: None,
            last_fault: None,
            connection: None,
            counted_absent: true,
            key_indexes: [None; 3],
        }
    }

    /// `channels_of` gives the snapshots of an association's channels.
    pub(super) fn snapshot<H>(
        &self,
        channels_of: impl FnOnce(AssociationId) -> Vec<(H, ChannelSnapshot)>,
    ) -> PeerSnapshot<H> {
        let association = self.connection.as_ref().map(|connection| connection.association.id);
        PeerSnapshot {
            name: self.name,
            boot: self.handshakes.boot,
            ended_boots: self.handshakes.ended_boots.clone(),
            handshakes: self.handshake_count,
            association: self.connection.as_ref().map(Connection::snapshot),
            channels: association.map(channels_of).unwrap_or_default(),
        }
    }

    /// Goes on from a snapshot. The caller has restored its channels, in `association`.
    pub(super) fn restore<R: Rings, H>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        association: Arc<Association>,
        snapshot: PeerSnapshot<H>,
    ) {
        (self.handshakes.boot, self.handshakes.ended_boots) = (snapshot.boot, snapshot.ended_boots);
        self.handshakes.supersede();
        self.handshake_count = snapshot.handshakes;
        self.connection =
            snapshot.association.map(|state| Connection::restored(now, node, association, state));
        self.connection.iter().for_each(|connection| connection.report_signed_list(node));
    }

    /// Applies a new setup, and closes the paths to addresses that it no longer lists.
    pub(super) fn update<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        setup: PeerSetup,
    ) {
        node.peer_list.replace(self.digest, setup.digest);
        self.close_routes(node, |route| !setup.addresses.contains(&route.address));
        (self.addresses, self.digest, self.handshake_error) = (setup.addresses, setup.digest, None);
        self.mixup = None;
        self.handshakes.set_authenticator(setup.authenticator);
        self.check_revocation(now, node);
    }

    pub(super) fn remove<R: Rings>(mut self, node: &mut LocalNode<R>) {
        node.peer_list.replace(self.digest, 0);
        node.absent_peers.update(self.counted_absent, false);
        self.close_connection(node, Fault::Revoked);
        self.handshakes.supersede();
        self.report_key_indexes(node);
    }

    /// Forgets the `selected` routes, and removes their paths at once.
    pub(super) fn close_routes<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        selected: impl Fn(Route) -> bool,
    ) {
        self.routes.retain(|&route| !selected(route));
        self.connection.iter_mut().for_each(|connection| connection.close_paths(node, &selected));
    }

    /// Forgets the `selected` routes, and closes their paths gracefully.
    pub(super) fn drain_routes<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        selected: impl Fn(Route) -> bool,
    ) {
        self.routes.retain(|&route| !selected(route));
        self.connection
            .iter_mut()
            .for_each(|connection| connection.drain_paths(now, node, &selected));
    }

    /// Restarts the handshakes, because this node's identity, ciphers, peer timeout or rekey
    /// interval changed.
    pub(super) fn on_settings_changed<R: Rings>(&mut self, now: Instant, node: &LocalNode<R>) {
        self.handshakes.supersede();
        self.connection.iter_mut().for_each(|connection| connection.on_settings_changed(now, node));
        self.check_revocation(now, node);
    }

    /// Checks that the configuration still allows the session's credential, local key and cipher.
    /// If it does not, a handshake starts, and the connection gets [`REVOCATION_GRACE`] to complete
    /// it.
    fn check_revocation<R>(&mut self, now: Instant, node: &LocalNode<R>) {
        let Some(connection) = &mut self.connection else { return };
        let Some((credential, cipher)) = connection.credential.zip(connection.cipher()) else {
            return;
        };
        if self.handshakes.authenticator.admits(credential)
            && connection.own_key == node.identity.public_key()
            && node.settings.ciphers.contains(&cipher)
        {
            connection.revoke_at = Instant::NEVER;
        } else {
            (connection.rekey_at, connection.revoke_at) =
                (now, connection.revoke_at.min(now + REVOCATION_GRACE));
        }
    }

    /// Whether this peer has sent a handshake packet that came from the address of `sender`, or is the
    /// node that the packet is meant for.
    pub(super) fn mixup_with(&self, sender: Name, packet: &[u8]) -> Option<Mixup> {
        let authenticator = &self.handshakes.authenticator;
        match authenticator.check(packet) {
            Ok(_) => Some(Mixup::SentBy(self.name)),
            Err(_) => authenticator
                .is_for_peer([sender, self.name], packet)
                .then_some(Mixup::MeantFor(self.name)),
        }
    }

    pub(super) fn view(&self) -> PeerView {
        let connection = self.connection.as_ref();
        PeerView {
            name: self.name,
            connected: self.connection.is_some(),
            handshakes: self.handshake_count,
            cipher: connection.and_then(Connection::cipher),
            hello: self.handshakes.peer_hello.clone(),
            peer_list_differs: connection.is_some_and(|connection| connection.peer_lists.differ()),
            routes: self.routes.len(),
            handshake_error: self.handshake_error,
            mixup: self.mixup,
            last_fault: self.last_fault.filter(|_| connection.is_none()),
            signed_list: connection
                .map(|connection| connection.peer_lists.their_signed_list())
                .unwrap_or_default(),
            paths: connection.map(|connection| connection.paths.views()).unwrap_or_default(),
            rail_numbers: connection
                .map(|connection| connection.paths.rail_numbers())
                .unwrap_or_default(),
        }
    }

    pub(super) fn set_routes(&mut self, now: Instant, routes: Vec<Route>) {
        if self.routes != routes {
            self.routes = routes;
            self.handshakes.resend_now(now);
        }
    }

    /// Does what is due, and returns the next deadline.
    pub(super) fn advance<R: Rings>(&mut self, now: Instant, node: &mut LocalNode<R>) -> Instant {
        let timeout = node.settings.peer_timeout;
        // When the connection will end if nothing changes, and with which fault.
        let end_of = |connection: &Connection| match connection
            .expires
            .min(connection.association.last_heard() + timeout)
        {
            silent_at if silent_at < connection.revoke_at => (silent_at, Fault::PeerSilent),
            _ => (connection.revoke_at, Fault::Revoked),
        };
        if let Some((_, fault)) = self.connection.as_ref().map(end_of).filter(|&(at, _)| at <= now)
        {
            self.close_connection(node, fault);
        }
        let is_absent = self.connection.is_none();
        node.absent_peers.update(std::mem::replace(&mut self.counted_absent, is_absent), is_absent);
        let next_handshake_at = self.connection.as_ref().map_or(now, Connection::next_handshake_at);
        let last_credential = self.connection.as_ref().and_then(|connection| connection.credential);
        if !is_absent && last_credential.is_none() {
            self.handshakes.skip_wait();
        }
        let mut deadline = self.handshakes.advance(
            now,
            node,
            &self.routes,
            next_handshake_at <= now,
            last_credential,
        );
        if let Some(connection) = &mut self.connection {
            let digest = node.peer_list.digest(node.settings.own_digest, self.digest);
            deadline = deadline
                .min(connection.advance(now, node, &self.routes, digest))
                .min(end_of(connection).0);
        }
        self.report_key_indexes(node);
        if next_handshake_at > now { deadline.min(next_handshake_at) } else { deadline }
    }

    /// Tells the engine of any change in the sessions' key indexes, for its packet filter.
    fn report_key_indexes<R>(&mut self, node: &mut LocalNode<R>) {
        let [current, previous] =
            self.connection.as_ref().map_or([None; 2], Connection::key_indexes);
        let key_indexes = [current, previous, self.handshakes.pending_index()];
        if key_indexes != self.key_indexes {
            let begun = key_indexes.into_iter().flatten().map(KeyChange::SessionBegun);
            let ended = self.key_indexes.into_iter().flatten().map(KeyChange::SessionEnded);
            node.for_engine.extend(begun.chain(ended).map(ControlToEngine::Key));
            self.key_indexes = key_indexes;
        }
    }

    /// Handles a handshake or control packet from the peer.
    pub(super) fn receive<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        packet: &mut [u8],
    ) -> Result<(), DropReason> {
        let Header { kind, index, .. } = Header::parse(packet)?;
        let result = match kind {
            Kind::Initiation => self.handshakes.on_initiation(now, node, route, packet),
            Kind::Response => self.handshakes.on_response(now, index, packet),
            Kind::Completion => self.on_completion(now, node, route, index, packet),
            Kind::Control => return self.on_control(now, node, route, index, packet),
            Kind::Data => Err(DropReason::Malformed),
        };
        use DropReason::{Incompatible, WrongKey, WrongName, WrongRecipient, WrongSecret};
        if let Err(reason @ (WrongRecipient | WrongKey | WrongSecret | WrongName | Incompatible)) =
            result
        {
            self.handshake_error = Some(reason);
        }
        result
    }

    fn on_completion<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        if let Some(handshake) =
            self.handshakes.on_completion(now, node.settings.name, index, packet)?
        {
            self.begin_session(now, node, handshake);
        }
        // A repeated completion means that the confirmation was lost.
        if let Some(connection) =
            self.connection.as_mut().filter(|connection| connection.is_current(index))
        {
            connection.send(node, route, Message::Confirm);
        }
        Ok(())
    }

    /// Opens a control packet and acts on its message. The packet may also confirm the handshake
    /// that this node has started.
    fn on_control<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        index: KeyIndex,
        packet: &mut [u8],
    ) -> Result<(), DropReason> {
        let message =
            match self.connection.as_mut().and_then(|connection| connection.open(index, packet)) {
                Some(opened) => opened?,
                None => {
                    let (handshake, message) = self.handshakes.on_control(packet)?;
                    self.begin_session(now, node, handshake);
                    message
                }
            };
        if let Message::Goodbye(fault) = message {
            self.disconnect(node, fault);
        }
        self.connection
            .as_mut()
            .map_or(Ok(()), |connection| connection.on_message(now, node, route, message))
    }

    /// Makes a connection from a completed handshake, or renews the existing one. If the peer's
    /// boot id has changed, the old connection ends first.
    fn begin_session<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        handshake: HandshakeResult,
    ) {
        (self.handshake_count, self.handshake_error) = (self.handshake_count + 1, None);
        self.mixup = None;
        let boot = handshake.completed.peer_boot;
        if let Some(old) = self.connection.take_if(|connection| connection.peer_boot != boot) {
            let has_returned = self.handshakes.may_have_returned(old.peer_boot, boot);
            old.end(node, Fault::PeerRestarted);
            // An earlier instance of the peer learns that its channels have ended from a new boot
            // id of this node's. For a fresh instance the boot id stays, since it knows no other.
            if has_returned {
                return self.handshakes.renew_boot_id(node);
            }
        }
        match &mut self.connection {
            Some(connection) => {
                connection.renew(now, node, handshake);
                node.for_engine.push_back(ControlToEngine::Rekeyed(self.id));
            }
            None => {
                let association = node.new_association(now, self.id);
                let connection = Connection::new(now, node, association, boot);
                self.connection.insert(connection).renew(now, node, handshake);
                node.for_engine.push_back(ControlToEngine::PeerUp(self.id));
            }
        }
    }

    /// Ends the connection, and takes a new boot id so that the peer's next handshake shows it
    /// that.
    fn disconnect<R: Rings>(&mut self, node: &mut LocalNode<R>, fault: Fault) {
        if let Some(old) = self.connection.take() {
            old.end(node, fault);
            self.last_fault = Some(fault);
            self.handshakes.renew_boot_id(node);
        }
    }

    /// Disconnects, after a goodbye on every route unless the reason is the peer's silence.
    pub(super) fn close_connection<R: Rings>(&mut self, node: &mut LocalNode<R>, fault: Fault) {
        if let Some(connection) = self.connection.as_mut().filter(|_| fault != Fault::PeerSilent) {
            let is_revoked = fault == Fault::Revoked;
            let goodbye = Message::Goodbye(if is_revoked {
                Fault::RemovedByPeer
            } else {
                Fault::PeerShutDown
            });
            self.routes.iter().for_each(|&route| connection.send(node, route, goodbye));
        }
        self.disconnect(node, fault);
    }

    pub(super) fn rekey(&mut self, now: Instant) {
        self.connection.iter_mut().for_each(|connection| connection.rekey_at = now);
    }

    pub(super) fn ping<R: Rings>(&self, node: &mut LocalNode<R>) {
        self.connection
            .iter()
            .for_each(|connection| connection.paths.command(node, |_| true, ControlToWorker::Ping));
    }

    pub(super) fn load<R: Rings>(&self, node: &mut LocalNode<R>, route: Route, load: Load) {
        let load = |slot| ControlToWorker::Load(slot, load);
        self.connection
            .iter()
            .for_each(|connection| connection.paths.command(node, |other| other == route, load));
    }

    pub(super) fn ask(
        &mut self,
        now: Instant,
        id: QuestionId,
        question: Question,
    ) -> Result<(), NoAnswer> {
        let connection =
            self.connection.as_mut().filter(|connection| connection.cipher().is_some());
        let queries = &mut connection.ok_or(NoAnswer::PeerDown)?.queries;
        let has_queries = self.handshakes.peer_hello.as_ref().is_some_and(Hello::has_version_2);
        if has_queries { queries.ask(now, id, question) } else { Err(NoAnswer::TooOld) }
    }

    pub(super) fn reply<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        id: QuestionId,
        answer: Arc<[u8]>,
    ) {
        if let Some(connection) = &mut self.connection {
            connection.queries.set_answer(id, answer);
            connection.send_answer(node, id);
        }
    }

    pub(super) fn connect<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        request: OpenRequest,
        owner: Option<WorkerId>,
        rings: R,
    ) -> Result<ChannelId, ConnectError> {
        let Some(connection) = &mut self.connection else {
            self.handshakes.skip_wait();
            return Err(ConnectError::PeerDown);
        };
        connection.connect(node, &self.routes, request, owner, rings)
    }

    /// Answers an open request, unless the association that it came in has ended.
    pub(super) fn answer<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        incoming: &Incoming,
        rings: Result<R, Refusal>,
    ) -> Option<ChannelId> {
        let connection = self
            .connection
            .as_mut()
            .filter(|connection| connection.association.id == incoming.association);
        connection?.answer(node, incoming, rings)
    }

    pub(super) fn on_installed<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        channel: ChannelId,
    ) {
        self.connection
            .iter_mut()
            .for_each(|connection| connection.on_installed(now, node, channel));
    }
}
