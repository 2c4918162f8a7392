//! One peer's life: handshakes begin a connection or renew it, and silence or a restart ends it.

use senic_keymgr::Gate;
use senic_wire::{
    ChannelId, DropReason, Fault, Header, KeyIndex, Kind, Message, Name, Refusal, Style,
};

use super::connection::Connection;
use super::handshakes::{Handshakes, Outcome};
use super::node::Node;
use super::{ConnectError, Incoming, Notice, PeerId, PeerView};
use crate::{Instant, Rings, Route};

pub(super) struct Peer {
    id: PeerId,
    name: Name,
    routes: Vec<Route>,
    handshakes: Handshakes,
    completed: u64,
    trouble: Option<DropReason>,
    connection: Option<Connection>,
}

impl Peer {
    pub(super) fn new<R: Rings>(id: PeerId, name: Name, gate: Gate, node: &mut Node<R>) -> Self {
        let handshakes = Handshakes::new(name, gate, node);
        Self {
            id,
            name,
            routes: Vec::new(),
            handshakes,
            completed: 0,
            trouble: None,
            connection: None,
        }
    }

    pub(super) fn view(&self) -> PeerView {
        PeerView {
            name: self.name,
            connected: self.connection.is_some(),
            handshakes: self.completed,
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
    pub(super) fn advance<R: Rings>(&mut self, now: Instant, node: &mut Node<R>) -> Instant {
        let timeout = node.settings.peer_timeout;
        let give_up_at = |live: &Connection| live.association.heard() + timeout;
        if self.connection.as_ref().is_some_and(|live| give_up_at(live) <= now) {
            self.disconnect(node, Fault::PeerSilent);
        }
        let dial_at = self.connection.as_ref().map_or(now, Connection::dial_at);
        let mut deadline = self.handshakes.advance(now, node, &self.routes, dial_at <= now);
        if let Some(live) = &mut self.connection {
            deadline = deadline.min(live.advance(now, node, &self.routes)).min(give_up_at(live));
        }
        if dial_at > now { deadline.min(dial_at) } else { deadline }
    }

    pub(super) fn receive<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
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
        use DropReason::{Incompatible, WrongKey, WrongName, WrongRecipient};
        if let Err(reason @ (WrongRecipient | WrongKey | WrongName | Incompatible)) = outcome {
            self.trouble = Some(reason);
        }
        outcome
    }

    fn on_completion<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
        route: Route,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        if let Some(outcome) = self.handshakes.on_completion(now, index, packet)? {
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
        node: &mut Node<R>,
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

    fn begin_session<R: Rings>(&mut self, now: Instant, node: &mut Node<R>, outcome: Outcome) {
        (self.completed, self.trouble) = (self.completed + 1, None);
        let boot = outcome.completed.peer_boot;
        // Our own boot id stays: the peer's new life knows no other.
        if let Some(old) = self.connection.take_if(|live| live.peer_boot != boot) {
            old.end(node, Fault::PeerRestarted);
        }
        match &mut self.connection {
            Some(live) => live.renew(now, node, outcome),
            None => {
                let association = node.associate(now, self.id);
                self.connection = Some(Connection::new(now, node, association, outcome));
                node.notices.push_back(Notice::PeerUp(self.id));
            }
        }
    }

    fn disconnect<R: Rings>(&mut self, node: &mut Node<R>, fault: Fault) {
        if let Some(old) = self.connection.take() {
            old.end(node, fault);
            self.handshakes.start_over(node);
        }
    }

    pub(super) fn shut_down<R: Rings>(&mut self, node: &mut Node<R>) {
        if let Some(live) = &mut self.connection {
            self.routes.iter().for_each(|&route| live.send(node, route, Message::Goodbye));
        }
        self.disconnect(node, Fault::Stopped);
    }

    pub(super) fn rekey(&mut self, now: Instant) {
        self.connection.iter_mut().for_each(|live| live.rekey_at = now);
    }

    pub(super) fn ping<R: Rings>(&self, node: &mut Node<R>) {
        self.connection.iter().for_each(|live| live.paths.ping(node));
    }

    pub(super) fn connect<R: Rings>(
        &mut self,
        node: &mut Node<R>,
        port: u16,
        style: Style,
        rings: R,
    ) -> Result<ChannelId, ConnectError> {
        self.connection.as_mut().ok_or(ConnectError::PeerDown)?.connect(
            node,
            &self.routes,
            port,
            style,
            rings,
        )
    }

    pub(super) fn answer<R: Rings>(
        &mut self,
        node: &mut Node<R>,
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
        node: &mut Node<R>,
        channel: ChannelId,
    ) {
        self.connection.iter_mut().for_each(|live| live.on_installed(now, node, channel));
    }
}
