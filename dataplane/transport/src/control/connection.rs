//! The control side of an association: its sessions, and the messages that travel under them.

use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::{PeerCredential, Session};
use senic_wire::{
    BootId, ChannelId, Cipher, DropReason, Fault, KeyIndex, Message, OpenRequest, PeerListDigest,
    PublicKey, Refusal, WorkerId,
};

use super::handshakes::HandshakeResult;
use super::local_node::LocalNode;
use super::opens::{Opens, Verdict};
use super::paths::Paths;
use super::peer_list::PeerListExchange;
use super::{ConnectError, ControlToEngine, Incoming};
use crate::association::Association;
use crate::messages::ControlToWorker;
use crate::{Instant, Rings, Route};

/// A responder that hears nothing under a new session for this long takes it that the initiator
/// has given up on it. The session before opens messages for as long.
const CONFIRM_WAIT: Duration = Duration::from_secs(3);

pub(super) struct Connection {
    pub(super) association: Arc<Association>,
    pub(super) peer_boot: BootId,
    pub(super) paths: Paths,
    pub(super) rekey_at: Instant,
    /// When the connection ends, if no handshake gets through.
    pub(super) expires: Instant,
    pub(super) proof: PeerCredential,
    /// This node's, when the session began.
    pub(super) own_key: PublicKey,
    /// When the connection ends, unless a session begins that the configuration still admits.
    pub(super) revoke_at: Instant,
    pub(super) peer_lists: PeerListExchange,
    /// When to give up on a session that the peer has not used yet.
    unconfirmed_until: Instant,
    session: Session,
    /// Opens messages that were on their way when the session changed.
    previous: Option<Session>,
    previous_until: Instant,
    /// This side started the session, and so keys the paths.
    initiated: bool,
    opens: Opens,
    /// Counts our channels, to spread their homes over the workers.
    turn: usize,
}

impl Connection {
    pub(super) fn new<R: Rings>(
        now: Instant,
        node: &LocalNode<R>,
        association: Arc<Association>,
        outcome: HandshakeResult,
    ) -> Self {
        let mut connection = Self {
            paths: Paths::new(association.clone()),
            association,
            peer_boot: outcome.completed.peer_boot,
            rekey_at: Instant::NEVER,
            proof: outcome.completed.proof,
            revoke_at: Instant::NEVER,
            peer_lists: PeerListExchange::new(),
            unconfirmed_until: Instant::NEVER,
            session: outcome.completed.session,
            previous: None,
            previous_until: now,
            expires: now,
            own_key: node.identity.public_key(),
            initiated: outcome.initiated,
            opens: Opens::default(),
            turn: 0,
        };
        connection.on_new_session(now, node);
        connection
    }

    pub(super) fn renew<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        outcome: HandshakeResult,
    ) {
        let old = std::mem::replace(&mut self.session, outcome.completed.session);
        let has_new_terms = self.proof != outcome.completed.proof || old.cipher() != self.cipher();
        (self.previous, self.previous_until) = (Some(old), now + CONFIRM_WAIT);
        if has_new_terms || self.revoke_at != Instant::NEVER {
            // Nothing that came from a void session may wait for the network to replace it. Only
            // the current terms are reviewed, so earlier ones count as void.
            self.previous = None;
            self.paths.remove(node, |_| true);
        }
        (self.proof, self.revoke_at) = (outcome.completed.proof, Instant::NEVER);
        self.initiated = outcome.initiated;
        self.on_new_session(now, node);
    }

    fn on_new_session<R: Rings>(&mut self, now: Instant, node: &LocalNode<R>) {
        // The responder waits a little longer, so that the two seldom cross.
        let interval = node.settings.rekey_interval;
        self.rekey_at =
            now + interval + if self.initiated { Duration::ZERO } else { interval / 10 };
        self.unconfirmed_until = if self.initiated { Instant::NEVER } else { now + CONFIRM_WAIT };
        (self.expires, self.own_key) = (now + node.key_life(), node.identity.public_key());
        self.paths.on_new_session(now);
    }

    /// The node's identity, ciphers or times have changed.
    pub(super) fn on_new_terms<R: Rings>(&mut self, now: Instant, node: &LocalNode<R>) {
        // Its silence so far was measured against another timeout.
        self.association.hear(now);
        (self.rekey_at, self.expires) = (now, self.expires.min(now + node.key_life()));
        self.paths.expire_by(self.expires);
    }

    /// When to start the next handshake.
    pub(super) fn dial_at(&self) -> Instant {
        self.rekey_at.min(self.unconfirmed_until)
    }

    pub(super) fn cipher(&self) -> Cipher {
        self.session.cipher()
    }

    pub(super) fn indexes(&self) -> [Option<KeyIndex>; 2] {
        [Some(self.session.index()), self.previous.as_ref().map(Session::index)]
    }

    pub(super) fn is_current(&self, index: KeyIndex) -> bool {
        self.session.index() == index
    }

    pub(super) fn send<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        route: Route,
        message: Message,
    ) {
        node.say(&mut self.session, route, message);
    }

    /// Gives nothing if the packet is for neither session.
    pub(super) fn open(
        &mut self,
        index: KeyIndex,
        packet: &mut [u8],
    ) -> Option<Result<Message, DropReason>> {
        if self.is_current(index) {
            return Some(
                self.session.open(packet).inspect(|_| self.unconfirmed_until = Instant::NEVER),
            );
        }
        let previous = self.previous.as_mut().filter(|previous| previous.index() == index)?;
        Some(previous.open(packet).and_then(|message| match message {
            // Their serials mean nothing in the current session.
            Message::OpenPath(_) | Message::AcceptPath { .. } => Err(DropReason::Superseded),
            other => Ok(other),
        }))
    }

    pub(super) fn on_message<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        message: Message,
    ) -> Result<(), DropReason> {
        match message {
            Message::Confirm | Message::Goodbye => {}
            Message::OpenPath(_) if self.initiated => return Err(DropReason::Malformed),
            Message::OpenPath(offer) => {
                self.paths.on_offer(now, node, &mut self.session, self.expires, route, offer)?
            }
            Message::AcceptPath { to, offer } => {
                self.paths.on_answer(now, node, &self.session, self.expires, to, offer)?
            }
            Message::ClosePath { path } => self.paths.on_close(now, node, path),
            Message::PeerListDigest { version, digest } => {
                let answer = self.peer_lists.on_theirs(version, digest);
                self.send(node, route, answer);
            }
            Message::PeerListAck { version } => self.peer_lists.on_seen(version),
            Message::OpenChannel(open) => match self.opens.on_open(&open) {
                Verdict::New => node.notices.push_back(ControlToEngine::Incoming(Incoming {
                    peer: self.association.peer,
                    request: open.request,
                    association: self.association.id,
                    sequence: open.sequence,
                    remote: open.channel,
                    route,
                })),
                Verdict::Repeat(answer) => self.send(node, route, answer),
                Verdict::Ignore => {}
            },
            Message::AnswerChannel { sequence, answer } => {
                let Some(channel) = self.opens.on_answer(sequence) else { return Ok(()) };
                match answer {
                    Ok(remote) => node.connect(channel, remote),
                    Err(_) => node.command(channel.owner(), ControlToWorker::Discard(channel)),
                }
                let result = answer.map(drop).map_err(ConnectError::Refused);
                node.notices.push_back(ControlToEngine::Opened(channel, result));
            }
        }
        Ok(())
    }

    /// Does what is due, and returns the next deadline.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        digest: PeerListDigest,
    ) -> Instant {
        self.previous.take_if(|_| self.previous_until <= now);
        let forget_at = self.previous.as_ref().map_or(Instant::NEVER, |_| self.previous_until);
        let paths_due =
            self.paths.advance(now, node, routes, self.initiated.then_some(&mut self.session));
        let version = node.peer_list.version();
        while let Some((message, turn)) =
            self.opens.next_due(now).or_else(|| self.peer_lists.due(now, version, digest))
        {
            if let Some(route) = self.route(routes, turn) {
                self.send(node, route, message);
            }
        }
        paths_due.min(forget_at).min(self.opens.deadline()).min(self.peer_lists.deadline())
    }

    /// Drops the paths on these routes, and tells the peer by the others.
    pub(super) fn close_paths<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        doomed: impl Fn(Route) -> bool,
    ) {
        for path in self.paths.remove(node, doomed) {
            for route in self.paths.working() {
                self.send(node, route, Message::ClosePath { path });
            }
        }
    }

    /// The same without loss. Their rails must go on working meanwhile.
    pub(super) fn drain_paths<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        doomed: impl Fn(Route) -> bool,
    ) {
        for (path, own) in self.paths.drain(now, node, doomed) {
            for route in self.paths.working().into_iter().chain([own]) {
                self.send(node, route, Message::ClosePath { path });
            }
        }
    }

    /// One of the routes that work, or of all if none does.
    fn route(&self, routes: &[Route], turn: usize) -> Option<Route> {
        let working = self.paths.working();
        let choice = if working.is_empty() { routes } else { &working };
        turn.checked_rem(choice.len()).map(|place| choice[place])
    }

    pub(super) fn connect<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        routes: &[Route],
        request: OpenRequest,
        owner: Option<WorkerId>,
        rings: R,
    ) -> Result<ChannelId, ConnectError> {
        let route = self.route(routes, self.turn).ok_or(ConnectError::PeerDown)?;

        let owner = owner.unwrap_or(node.worker(route));
        let installed = self
            .opens
            .has_room()
            .then(|| node.install(&self.association, owner, request.params, rings));
        let channel = installed.flatten().ok_or(ConnectError::Exhausted)?;
        self.opens.ask(channel, request);
        self.turn += 1;
        Ok(channel)
    }

    pub(super) fn answer<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        incoming: &Incoming,
        rings: Result<R, Refusal>,
    ) -> Option<ChannelId> {
        let &Incoming { sequence, route, remote, request, .. } = incoming;
        // Calls come by a rail's first shard, and their homes go round its workers.
        let shard = (sequence % u64::from(node.shards(route))) as u8;
        let owner = node.worker(Route { shards: [shard, 0], ..route });
        let install = |rings| {
            node.install(&self.association, owner, request.params, rings).ok_or(Refusal::Exhausted)
        };
        let installed = rings.and_then(install);
        match installed {
            Ok(channel) => {
                node.connect(channel, remote);
                self.opens.accept(sequence, channel, route);
            }
            Err(refusal) => {
                let answer = self.opens.answer(sequence, Err(refusal));
                self.send(node, route, answer);
            }
        }
        installed.ok()
    }

    pub(super) fn on_installed<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        channel: ChannelId,
    ) {
        if let Some((route, answer)) = self.opens.on_installed(now, channel) {
            self.send(node, route, answer);
        }
    }

    pub(super) fn end<R: Rings>(mut self, node: &mut LocalNode<R>, fault: Fault) {
        self.association.end();
        node.command_all(|| ControlToWorker::End(self.association.id, fault));
        self.paths.remove(node, |_| true);
        node.notices.push_back(ControlToEngine::PeerDown(self.association.peer, fault));
        let failed = |channel| ControlToEngine::Opened(channel, Err(ConnectError::PeerDown));
        node.notices.extend(self.opens.into_unanswered().map(failed));
    }
}
