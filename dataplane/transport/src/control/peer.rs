//! One peer's life: handshakes begin a connection or renew it, and silence or a restart ends it.

use std::net::SocketAddr;
use std::time::Duration;

use senic_wire::{
    ChannelId, DropReason, Fault, Header, KeyIndex, Kind, Message, Name, OpenRequest, Refusal,
    WorkerId,
};

use super::connection::Connection;
use super::handshakes::{HandshakeResult, Handshakes};
use super::local_node::LocalNode;
use super::{ConnectError, ControlToEngine, Incoming, KeyChange, PeerId, PeerSetup, PeerView};
use crate::messages::ControlToWorker;
use crate::{Instant, Load, Rings, Route};

/// How long a session outlives the key, secret or cipher that it began with. Within this, a
/// handshake with its successor carries the channels over.
const REVOCATION_GRACE: Duration = Duration::from_secs(5);

pub(super) struct Peer {
    id: PeerId,
    name: Name,
    pub(super) addresses: Vec<SocketAddr>,
    digest: u64,
    routes: Vec<Route>,
    handshakes: Handshakes,
    completed: u64,
    trouble: Option<DropReason>,
    connection: Option<Connection>,
    /// The indexes of its sessions, as last told in notices.
    indexes: [Option<KeyIndex>; 3],
}

impl Peer {
    pub(super) fn new<R: Rings>(id: PeerId, setup: PeerSetup, node: &mut LocalNode<R>) -> Self {
        let PeerSetup { name, authenticator, addresses, digest } = setup;
        node.peer_list.replace(0, digest);
        Self {
            id,
            name,
            addresses,
            digest,
            routes: Vec::new(),
            handshakes: Handshakes::new(name, authenticator, node),
            completed: 0,
            trouble: None,
            connection: None,
            indexes: [None; 3],
        }
    }

    pub(super) fn update<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        setup: PeerSetup,
    ) {
        node.peer_list.replace(self.digest, setup.digest);
        self.close_routes(node, |route| !setup.addresses.contains(&route.address));
        (self.addresses, self.digest, self.trouble) = (setup.addresses, setup.digest, None);
        self.handshakes.set_gate(setup.authenticator);
        self.review(now, node);
    }

    pub(super) fn remove<R: Rings>(mut self, node: &mut LocalNode<R>) {
        node.peer_list.replace(self.digest, 0);
        self.take_leave(node, Fault::Revoked);
        self.handshakes.supersede();
        self.report_indexes(node);
    }

    pub(super) fn close_routes<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        doomed: impl Fn(Route) -> bool,
    ) {
        self.routes.retain(|&route| !doomed(route));
        self.connection.iter_mut().for_each(|live| live.close_paths(node, &doomed));
    }

    pub(super) fn drain_routes<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        doomed: impl Fn(Route) -> bool,
    ) {
        self.routes.retain(|&route| !doomed(route));
        self.connection.iter_mut().for_each(|live| live.drain_paths(now, node, &doomed));
    }

    /// The node's identity, ciphers or times have changed.
    pub(super) fn on_new_terms<R: Rings>(&mut self, now: Instant, node: &LocalNode<R>) {
        self.handshakes.supersede();
        self.connection.iter_mut().for_each(|live| live.on_new_terms(now, node));
        self.review(now, node);
    }

    /// Gives notice to a session that could not begin now.
    fn review<R>(&mut self, now: Instant, node: &LocalNode<R>) {
        let Some(live) = &mut self.connection else { return };
        if self.handshakes.admits(live.proof)
            && live.own_key == node.identity.public_key()
            && node.settings.ciphers.contains(&live.cipher())
        {
            live.revoke_at = Instant::NEVER;
        } else {
            (live.rekey_at, live.revoke_at) = (now, live.revoke_at.min(now + REVOCATION_GRACE));
        }
    }

    pub(super) fn view(&self) -> PeerView {
        PeerView {
            name: self.name,
            connected: self.connection.is_some(),
            handshakes: self.completed,
            cipher: self.connection.as_ref().map(Connection::cipher),
            hello: self.handshakes.peer_hello.clone(),
            peer_list_differs: self
                .connection
                .as_ref()
                .is_some_and(|live| live.peer_lists.differ()),
            routes: self.routes.len(),
            trouble: self.trouble,
            paths: self.connection.as_ref().map(|live| live.paths.views()).unwrap_or_default(),
        }
    }

    pub(super) fn set_routes(&mut self, now: Instant, routes: Vec<Route>) {
        if self.routes != routes {
            self.routes = routes;
            self.handshakes.hurry(now);
        }
    }

    /// Does what is due, and returns the next deadline.
    pub(super) fn advance<R: Rings>(&mut self, now: Instant, node: &mut LocalNode<R>) -> Instant {
        let timeout = node.settings.peer_timeout;
        let end = |live: &Connection| match live.expires.min(live.association.heard() + timeout) {
            silent_at if silent_at < live.revoke_at => (silent_at, Fault::PeerSilent),
            _ => (live.revoke_at, Fault::Revoked),
        };
        if let Some((_, fault)) = self.connection.as_ref().map(end).filter(|&(at, _)| at <= now) {
            self.take_leave(node, fault);
        }
        let dial_at = self.connection.as_ref().map_or(now, Connection::dial_at);
        let last = self.connection.as_ref().map(|live| live.proof);
        let mut deadline = self.handshakes.advance(now, node, &self.routes, dial_at <= now, last);
        if let Some(live) = &mut self.connection {
            let digest = node.peer_list.digest(node.settings.own_digest, self.digest);
            deadline = deadline.min(live.advance(now, node, &self.routes, digest)).min(end(live).0);
        }
        self.report_indexes(node);
        if dial_at > now { deadline.min(dial_at) } else { deadline }
    }

    fn report_indexes<R>(&mut self, node: &mut LocalNode<R>) {
        let [current, previous] = self.connection.as_ref().map_or([None; 2], Connection::indexes);
        let indexes = [current, previous, self.handshakes.pending_index()];
        if indexes != self.indexes {
            let begun = indexes.into_iter().flatten().map(KeyChange::SessionBegun);
            let ended = self.indexes.into_iter().flatten().map(KeyChange::SessionEnded);
            node.notices.extend(begun.chain(ended).map(ControlToEngine::Key));
            self.indexes = indexes;
        }
    }

    pub(super) fn receive<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        packet: &mut [u8],
    ) -> Result<(), DropReason> {
        let Header { kind, index, .. } = Header::parse(packet)?;
        let outcome = match kind {
            Kind::Initiation => self.handshakes.on_initiation(now, node, route, packet),
            Kind::Response => self.handshakes.on_response(now, index, packet),
            Kind::Completion => self.on_completion(now, node, route, index, packet),
            Kind::Control => return self.on_control(now, node, route, index, packet),
            Kind::Data => Err(DropReason::Malformed),
        };
        use DropReason::{Incompatible, WrongKey, WrongName, WrongRecipient, WrongSecret};
        if let Err(reason @ (WrongRecipient | WrongKey | WrongSecret | WrongName | Incompatible)) =
            outcome
        {
            self.trouble = Some(reason);
        }
        outcome
    }

    fn on_completion<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        if let Some(outcome) =
            self.handshakes.on_completion(now, node.settings.name, index, packet)?
        {
            self.begin_session(now, node, outcome);
        }
        // A repeated completion means that the confirmation was lost.
        if let Some(live) = self.connection.as_mut().filter(|live| live.is_current(index)) {
            live.send(node, route, Message::Confirm);
        }
        Ok(())
    }

    fn on_control<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        index: KeyIndex,
        packet: &mut [u8],
    ) -> Result<(), DropReason> {
        let message = match self.connection.as_mut().and_then(|live| live.open(index, packet)) {
            Some(opened) => opened?,
            None => {
                let (outcome, message) = self.handshakes.on_control(packet)?;
                self.begin_session(now, node, outcome);
                message
            }
        };
        if message == Message::Goodbye {
            self.disconnect(node, Fault::PeerStopped);
        }
        self.connection.as_mut().map_or(Ok(()), |live| live.on_message(now, node, route, message))
    }

    fn begin_session<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        outcome: HandshakeResult,
    ) {
        (self.completed, self.trouble) = (self.completed + 1, None);
        let boot = outcome.completed.peer_boot;
        if let Some(old) = self.connection.take_if(|live| live.peer_boot != boot) {
            let has_returned = self.handshakes.may_have_returned(old.peer_boot, boot);
            old.end(node, Fault::PeerRestarted);
            // Otherwise our own boot id stays: the peer's new life knows no other.
            if has_returned {
                return self.handshakes.start_over(node);
            }
        }
        match &mut self.connection {
            Some(live) => {
                live.renew(now, node, outcome);
                node.notices.push_back(ControlToEngine::Renewed(self.id));
            }
            None => {
                let association = node.associate(now, self.id);
                self.connection = Some(Connection::new(now, node, association, outcome));
                node.notices.push_back(ControlToEngine::PeerUp(self.id));
            }
        }
    }

    fn disconnect<R: Rings>(&mut self, node: &mut LocalNode<R>, fault: Fault) {
        if let Some(old) = self.connection.take() {
            old.end(node, fault);
            self.handshakes.start_over(node);
        }
    }

    pub(super) fn take_leave<R: Rings>(&mut self, node: &mut LocalNode<R>, fault: Fault) {
        if let Some(live) = self.connection.as_mut().filter(|_| fault != Fault::PeerSilent) {
            self.routes.iter().for_each(|&route| live.send(node, route, Message::Goodbye));
        }
        self.disconnect(node, fault);
    }

    pub(super) fn rekey(&mut self, now: Instant) {
        self.connection.iter_mut().for_each(|live| live.rekey_at = now);
    }

    pub(super) fn ping<R: Rings>(&self, node: &mut LocalNode<R>) {
        self.connection
            .iter()
            .for_each(|live| live.paths.command(node, |_| true, ControlToWorker::Ping));
    }

    pub(super) fn load<R: Rings>(&self, node: &mut LocalNode<R>, route: Route, load: Load) {
        let load = |slot| ControlToWorker::Load(slot, load);
        self.connection.iter().for_each(|live| live.paths.command(node, |one| one == route, load));
    }

    pub(super) fn connect<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        request: OpenRequest,
        owner: Option<WorkerId>,
        rings: R,
    ) -> Result<ChannelId, ConnectError> {
        self.connection.as_mut().ok_or(ConnectError::PeerDown)?.connect(
            node,
            &self.routes,
            request,
            owner,
            rings,
        )
    }

    pub(super) fn answer<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        incoming: &Incoming,
        rings: Result<R, Refusal>,
    ) -> Option<ChannelId> {
        let live =
            self.connection.as_mut().filter(|live| live.association.id == incoming.association);
        live?.answer(node, incoming, rings)
    }

    pub(super) fn on_installed<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        channel: ChannelId,
    ) {
        self.connection.iter_mut().for_each(|live| live.on_installed(now, node, channel));
    }
}
