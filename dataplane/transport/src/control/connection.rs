//! The control side of an association: its sessions, and the control messages that they protect.
//!
//! A session holds the keys from one handshake. Each later handshake replaces the session, while
//! the association's paths and channels go on. After a hand-over, the association has neither a session
//! nor paths until the next handshake.

use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::{PeerCredential, Session};
use senic_wire::{
    BootId, ChannelId, Cipher, DropReason, Fault, KeyIndex, Message, OpenRequest, PeerListDigest,
    PublicKey, Refusal, WorkerId,
};

use super::handshakes::HandshakeResult;
use super::local_node::LocalNode;
use super::opens::{OpenAction, Opens};
use super::paths::Paths;
use super::peer_list::PeerListExchange;
use super::queries::{Outcome, Queries};
use super::{ConnectError, ControlToEngine, Incoming, QuestionId};
use crate::association::Association;
use crate::messages::ControlToWorker;
use crate::snapshot::AssociationSnapshot;
use crate::{Instant, Rings, Route};

/// A responder that receives nothing under a new session for this long assumes that the initiator
/// has abandoned the session, and starts a handshake itself. The previous session still opens
/// messages for the same time.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(3);

/// After this many resends, a request is also sent on routes that have no working path.
const RESENDS_ON_PATHS_ALONE: usize = 4;

/// The control side's state for a peer that is connected.
pub(super) struct Connection {
    pub(super) association: Arc<Association>,
    /// The boot id in the peer's handshake. A different one in a later handshake means that the
    /// peer has restarted, or has given this node up.
    pub(super) peer_boot: BootId,
    pub(super) paths: Paths,
    /// When to start a handshake for new keys.
    pub(super) rekey_at: Instant,
    /// When the connection ends, unless another handshake completes first.
    pub(super) expires: Instant,
    /// The key or secret that the peer authenticated with in the current session, if there is one.
    pub(super) credential: Option<PeerCredential>,
    /// This node's public key when the current session began.
    pub(super) own_key: PublicKey,
    /// When the connection ends because the configuration no longer allows its session's key,
    /// secret or cipher, unless an allowed session begins first. [`Instant::NEVER`] while the
    /// session is allowed.
    pub(super) revoke_at: Instant,
    pub(super) peer_lists: PeerListExchange,
    pub(super) queries: Queries,
    /// When to give up on a session that the peer has not used yet; [`Instant::NEVER`] once it has.
    unconfirmed_until: Instant,
    /// `None` from a hand-over until the next handshake.
    session: Option<Session>,
    /// The session before the current one. It opens messages that were on their way during the
    /// change.
    previous_session: Option<Session>,
    /// When the previous session is dropped.
    previous_session_until: Instant,
    /// This side started the current session's handshake, and so it opens and rekeys the paths.
    initiated: bool,
    opens: Opens,
    /// How many channels this side has opened. The count picks each new channel's route in
    /// round-robin order, which spreads the channels' owners over the workers.
    channels_opened: usize,
}

impl Connection {
    /// Makes a connection that has no session yet, and wants a handshake at once.
    pub(super) fn new<R: Rings>(
        now: Instant,
        node: &LocalNode<R>,
        association: Arc<Association>,
        peer_boot: BootId,
    ) -> Self {
        Self {
            paths: Paths::new(association.clone()),
            association,
            peer_boot,
            rekey_at: now,
            credential: None,
            revoke_at: Instant::NEVER,
            peer_lists: PeerListExchange::new(None),
            queries: Queries::default(),
            unconfirmed_until: Instant::NEVER,
            session: None,
            previous_session: None,
            previous_session_until: now,
            expires: Instant::NEVER,
            own_key: node.identity.public_key(),
            initiated: false,
            opens: Opens::default(),
            channels_opened: 0,
        }
    }

    pub(super) fn snapshot(&self) -> AssociationSnapshot {
        AssociationSnapshot {
            peer_boot: self.peer_boot,
            peer_list: self.peer_lists.theirs,
            opens: self.opens.snapshot(),
        }
    }

    /// Goes on from a snapshot. The peer has a whole `peer_timeout` to answer.
    pub(super) fn restored<R: Rings>(
        now: Instant,
        node: &LocalNode<R>,
        association: Arc<Association>,
        snapshot: AssociationSnapshot,
    ) -> Self {
        Self {
            peer_lists: PeerListExchange::new(snapshot.peer_list),
            opens: Opens::restored(now, snapshot.opens),
            ..Self::new(now, node, association, snapshot.peer_boot)
        }
    }

    /// Begins the session from a new handshake, in place of any other.
    pub(super) fn renew<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        handshake: HandshakeResult,
    ) {
        let (credential, cipher) = (Some(handshake.completed.credential), self.cipher());
        self.previous_session = self.session.replace(handshake.completed.session);
        self.previous_session_until = now + CONFIRM_TIMEOUT;
        let credential_or_cipher_changed = self.credential != credential || cipher != self.cipher();
        if credential_or_cipher_changed || self.revoke_at != Instant::NEVER {
            // Keys from a revoked session must go at once, without waiting for the network to
            // replace them. Only the current session's credential and cipher are checked against
            // the configuration, so an earlier session with other ones counts as revoked.
            self.previous_session = None;
            self.paths.remove(node, |_| true);
        }
        (self.credential, self.revoke_at) = (credential, Instant::NEVER);
        self.initiated = handshake.initiated;
        self.on_new_session(now, node);
    }

    /// Sets the timers for a session that has just begun, and has the paths rekeyed.
    fn on_new_session<R: Rings>(&mut self, now: Instant, node: &LocalNode<R>) {
        // The responder waits a little longer, so that both sides seldom start a handshake at once.
        let interval = node.settings.rekey_interval;
        self.rekey_at =
            now + interval + if self.initiated { Duration::ZERO } else { interval / 10 };
        self.unconfirmed_until =
            if self.initiated { Instant::NEVER } else { now + CONFIRM_TIMEOUT };
        (self.expires, self.own_key) = (now + node.key_lifetime(), node.identity.public_key());
        self.paths.on_new_session(now);
    }

    /// Rekeys at once, because this node's identity, ciphers, peer timeout or rekey interval
    /// changed.
    pub(super) fn on_settings_changed<R: Rings>(&mut self, now: Instant, node: &LocalNode<R>) {
        // Restart the peer timeout: the keepalives so far were timed for the old one.
        self.association.mark_heard(now);
        (self.rekey_at, self.expires) = (now, self.expires.min(now + node.key_lifetime()));
        self.paths.expire_by(self.expires);
    }

    /// When to start the next handshake.
    pub(super) fn next_handshake_at(&self) -> Instant {
        self.rekey_at.min(self.unconfirmed_until)
    }

    pub(super) fn cipher(&self) -> Option<Cipher> {
        self.session.as_ref().map(Session::cipher)
    }

    /// The key indexes of the current session and of the previous one.
    pub(super) fn key_indexes(&self) -> [Option<KeyIndex>; 2] {
        [&self.session, &self.previous_session].map(|session| session.as_ref().map(Session::index))
    }

    pub(super) fn is_current(&self, index: KeyIndex) -> bool {
        self.key_indexes()[0] == Some(index)
    }

    pub(super) fn send<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        route: Route,
        message: Message,
    ) {
        if let Some(session) = &mut self.session {
            node.send_message(session, route, message);
        }
    }

    /// Decrypts a control packet. Returns `None` if `index` names neither the current session nor
    /// the previous one.
    pub(super) fn open(
        &mut self,
        index: KeyIndex,
        packet: &mut [u8],
    ) -> Option<Result<Message, DropReason>> {
        if let Some(session) = self.session.as_mut().filter(|session| session.index() == index) {
            return Some(session.open(packet).inspect(|_| self.unconfirmed_until = Instant::NEVER));
        }
        let previous_session = self
            .previous_session
            .as_mut()
            .filter(|previous_session| previous_session.index() == index)?;
        Some(previous_session.open(packet).and_then(|message| match message {
            // The serials in these messages mean nothing in the current session.
            Message::OpenPath(_) | Message::AcceptPath { .. } => Err(DropReason::Superseded),
            other => Ok(other),
        }))
    }

    /// Acts on a control message that has arrived from the peer by `route`.
    pub(super) fn on_message<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        message: Message,
    ) -> Result<(), DropReason> {
        let session = self.session.as_mut().ok_or(DropReason::UnknownKey)?;
        match message {
            Message::Confirm | Message::Goodbye(_) => {}
            Message::OpenPath(_) if self.initiated => return Err(DropReason::Malformed),
            Message::OpenPath(offer) => {
                self.paths.on_offer(now, node, session, self.expires, route, offer)?
            }
            Message::AcceptPath { to, offer } => {
                self.paths.on_answer(now, node, session, self.expires, to, offer)?
            }
            Message::ClosePath { path } => self.paths.on_close(now, node, path),
            Message::PeerListDigest { version, digest } => {
                let answer = self.peer_lists.on_digest(version, digest);
                self.send(node, route, answer);
                self.report_signed_list(node);
            }
            Message::PeerListAck { version } => self.peer_lists.on_ack(version),
            Message::Query(query) => {
                let (peer, id) = (self.association.peer, QuestionId(query.id));
                if self.queries.on_query(now, query, route) {
                    let question = query.question.into();
                    node.for_engine.push_back(ControlToEngine::Asked { peer, id, question });
                }
                self.send_answer(node, id);
            }
            Message::AnswerChunk(chunk) => {
                node.for_engine.extend(self.queries.on_chunk(now, &chunk).map(answered))
            }
            Message::OpenChannel(open) => match self.opens.on_open(&open) {
                OpenAction::New => node.for_engine.push_back(ControlToEngine::Incoming(Incoming {
                    peer: self.association.peer,
                    request: open.request,
                    association: self.association.id,
                    sequence: open.sequence,
                    remote: open.channel,
                    route,
                })),
                OpenAction::Repeat(answer) => self.send(
                    node,
                    route,
                    Message::AnswerChannel { sequence: open.sequence, answer },
                ),
                OpenAction::Ignore => {}
            },
            Message::AnswerChannel { sequence, answer } => {
                let Some(channel) = self.opens.on_answer(sequence) else { return Ok(()) };
                match answer {
                    Ok(remote) => node.connect(channel, remote),
                    Err(_) => node.command(
                        channel.owner(node.settings.workers),
                        ControlToWorker::Discard(channel),
                    ),
                }
                let result = answer.map(drop).map_err(ConnectError::Refused);
                node.for_engine.push_back(ControlToEngine::Opened(channel, result));
            }
        }
        Ok(())
    }

    pub(super) fn report_signed_list<R>(&self, node: &mut LocalNode<R>) {
        let (peer, list) = (self.association.peer, self.peer_lists.their_signed_list());
        node.for_engine.push_back(ControlToEngine::ListAnnounced(peer, list));
    }

    /// Sends the chunks that the peer wants of the answer to its question, if there is an answer yet.
    pub(super) fn send_answer<R: Rings>(&mut self, node: &mut LocalNode<R>, id: QuestionId) {
        for (route, chunk) in self.queries.wanted_chunks(id) {
            self.send(node, route, chunk);
        }
    }

    /// Does what is due, and returns the next deadline.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        digest: PeerListDigest,
    ) -> Instant {
        let Some(session) = &mut self.session else { return Instant::NEVER };
        self.previous_session.take_if(|_| self.previous_session_until <= now);
        let forget_at =
            self.previous_session.as_ref().map_or(Instant::NEVER, |_| self.previous_session_until);
        let paths_due = self.paths.advance(now, node, routes, self.initiated.then_some(session));
        while let Some((open, resends)) = self.opens.next_due(now) {
            let counter = open.sequence as usize + resends;
            self.send_request(node, routes, Message::OpenChannel(open), counter, resends);
        }
        if let Some((message, sent)) = self.peer_lists.due(now, node.peer_list.version(), digest) {
            self.send_request(node, routes, message, sent, sent - 1);
        }
        node.for_engine.extend(self.queries.expire(now).map(answered));
        while let Some((query, resends)) = self.queries.next_due(now) {
            let counter = usize::from(query.id as u16) + resends;
            self.send_request(node, routes, Message::Query(query), counter, resends);
        }
        let requests_due = self.opens.deadline().min(self.peer_lists.deadline());
        paths_due.min(forget_at).min(requests_due).min(self.queries.deadline())
    }

    /// Sends a request on the route that `counter` picks. One that has been resent several times also
    /// takes each of `routes` in turn, because a path can be up on a route that carries no control packets:
    /// the network may have redirected its offer from a rail that the peer has disabled.
    fn send_request<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        routes: &[Route],
        message: Message,
        counter: usize,
        resends: usize,
    ) {
        let usual = self.pick_route(routes, counter);
        let other = counter.checked_rem(routes.len()).map(|index| routes[index]);
        let other = other.filter(|_| resends >= RESENDS_ON_PATHS_ALONE && other != usual);
        usual.into_iter().chain(other).for_each(|route| self.send(node, route, message));
    }

    /// Removes the paths on the `selected` routes at once, and tells the peer over the remaining
    /// paths.
    pub(super) fn close_paths<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        selected: impl Fn(Route) -> bool,
    ) {
        for path in self.paths.remove(node, selected) {
            for route in self.paths.working() {
                self.send(node, route, Message::ClosePath { path });
            }
        }
    }

    /// Closes the paths on the `selected` routes without losing packets, and tells the peer. The
    /// paths' rails must go on working for [`DRAIN_TIME`](super::DRAIN_TIME).
    pub(super) fn drain_paths<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        selected: impl Fn(Route) -> bool,
    ) {
        for (path, own_route) in self.paths.drain(now, node, selected) {
            for route in self.paths.working().into_iter().chain([own_route]) {
                self.send(node, route, Message::ClosePath { path });
            }
        }
    }

    /// Picks a route in round-robin order by `counter`: from those whose paths are up, or from
    /// `routes` if none is up. Returns `None` if there is no route at all.
    fn pick_route(&self, routes: &[Route], counter: usize) -> Option<Route> {
        let working = self.paths.working();
        let candidates = if working.is_empty() { routes } else { &working };
        counter.checked_rem(candidates.len()).map(|index| candidates[index])
    }

    /// Starts to open a channel to the peer. Without an `owner`, the channel goes to the worker of
    /// the next route in round-robin order.
    pub(super) fn connect<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        routes: &[Route],
        request: OpenRequest,
        owner: Option<WorkerId>,
        rings: R,
    ) -> Result<ChannelId, ConnectError> {
        let route = self.pick_route(routes, self.channels_opened).ok_or(ConnectError::PeerDown)?;

        let owner = owner.unwrap_or(node.worker(route));
        let installed = self
            .opens
            .has_room()
            .then(|| node.install(&self.association, owner, request.params, rings));
        let channel = installed.flatten().ok_or(ConnectError::Exhausted)?;
        self.opens.add_request(channel, request);
        self.channels_opened += 1;
        Ok(channel)
    }

    /// Accepts the peer's open request with these rings, or refuses it. Returns the new channel's
    /// id.
    pub(super) fn answer<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        incoming: &Incoming,
        rings: Result<R, Refusal>,
    ) -> Option<ChannelId> {
        let &Incoming { sequence, route, remote, request, .. } = incoming;
        // Open requests all arrive on a rail's first shard, so the sequence number spreads the
        // channels' owners over the rail's workers.
        let shard = (sequence % u64::from(node.shards(route))) as u8;
        let spread = node.worker(Route { shards: [shard, 0], ..route });
        let owner = if request.params.trunk { crate::TRUNK_OWNER } else { spread };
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
                let answer = self.opens.record_answer(sequence, Err(refusal));
                self.send(node, route, answer);
            }
        }
        installed.ok()
    }

    /// The channel's owner has it now, so the open request or the answer for it may be sent.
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

    /// Ends the association: removes its paths, fails its channels and tells the engine.
    pub(super) fn end<R: Rings>(mut self, node: &mut LocalNode<R>, fault: Fault) {
        self.association.end();
        node.command_all(|| ControlToWorker::End(self.association.id, fault));
        self.paths.remove(node, |_| true);
        node.for_engine.push_back(ControlToEngine::PeerDown(self.association.peer, fault));
        let failed = |channel| ControlToEngine::Opened(channel, Err(ConnectError::PeerDown));
        node.for_engine.extend(self.opens.into_unanswered().map(failed));
        node.for_engine.extend(self.queries.into_unanswered().map(answered));
    }
}

fn answered((id, answer): Outcome) -> ControlToEngine {
    ControlToEngine::Answered(id, answer)
}
