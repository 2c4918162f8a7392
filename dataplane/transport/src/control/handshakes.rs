//! The handshakes under way with one peer: the outgoing one that this node has started, and the
//! incoming ones that the peer (or a replay of its packets) has started.
//!
//! A handshake is an initiation, a response and a completion. The responder then confirms it with a
//! control packet under the new keys. Nothing here changes an established connection: a handshake
//! that completes only yields a [`HandshakeResult`].

use std::collections::VecDeque;
use std::time::Duration;

use senic_keymgr::{
    Attempt, Completed, ControlPacket, Initiator, PeerAuthenticator, PeerCredential, Responder,
};
use senic_wire::{BootId, DropReason, Hello, KeyIndex, Message, Name};

use super::local_node::LocalNode;
use crate::time::Backoff;
use crate::{Instant, Rings, Route};

/// How long each stage of an outgoing handshake is retried before the handshake starts afresh.
const STAGE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long an incoming handshake is remembered: long enough for both of the initiator's stages.
const INCOMING_TIMEOUT: Duration = Duration::from_secs(4);

/// The wait before a handshake packet is first resent. It doubles with each resend.
const INITIAL_RESEND_INTERVAL: Duration = Duration::from_millis(50);
const MAX_RESEND_INTERVAL: Duration = Duration::from_secs(1);

/// How many incoming handshakes are kept at a time. More than one is, as any may be a replay.
const MAX_INCOMING: usize = 8;

/// How many of the peer's restarts are remembered: the attempt series of each, to detect replays,
/// and the boot id of each, to detect an earlier instance of the peer that comes back.
const REMEMBERED_RESTARTS: usize = 256;

/// A peer may cause one Diffie-Hellman computation in this time, on average. One takes about 0.2
/// ms, and is needed for each initiation and for each later message that fails. A packet with wrong
/// MACs is dropped first, and does not count.
const RATE_LIMIT_INTERVAL: Duration = Duration::from_millis(4);
/// How much unused allowance a rate limiter saves up, for computations that come in a burst.
const RATE_LIMIT_BURST: Duration = Duration::from_millis(256);

/// A handshake that has completed.
pub(super) struct HandshakeResult {
    /// The new session, and what the handshake has shown of the peer.
    pub(super) completed: Completed,
    /// This node was the initiator.
    pub(super) initiated: bool,
}

/// All handshake state for one peer.
pub(super) struct Handshakes {
    /// Makes and checks the MACs on handshake packets, and knows which keys and secrets the peer
    /// may use.
    pub(super) authenticator: PeerAuthenticator,
    peer: Name,
    /// The boot id that this node shows the peer. A new one tells the peer that all channels
    /// between them have ended.
    pub(super) boot: BootId,
    /// The peer's earlier boot ids, whose channels have ended while this node's boot id stayed the
    /// same.
    pub(super) ended_boots: Vec<BootId>,
    /// Limits the initiations that are answered.
    initiation_limiter: RateLimiter,
    /// Limits the responses and completions that fail. It is separate because replayed initiations
    /// can use up `initiation_limiter`.
    failure_limiter: RateLimiter,
    /// The handshake that this node has started, if one is under way.
    outgoing: Option<OutgoingHandshake>,
    /// When the next handshake may start while the peer is not connected. `None` until that time has
    /// been drawn.
    start_at: Option<Instant>,
    /// The key index of the last outgoing handshake, whose response may still arrive by slower
    /// routes.
    last_outgoing_index: Option<KeyIndex>,
    /// The handshakes that the peer has started, oldest first.
    incoming: VecDeque<IncomingHandshake>,
    /// The number that this node's next initiation carries.
    next_attempt: Attempt,
    /// The peer's highest attempt in each series, newest series first. An initiation that is not
    /// above it is a replay.
    seen: VecDeque<Attempt>,
    /// The last hello that the peer is known to have sent, even in a handshake that failed.
    pub(super) peer_hello: Option<Hello>,
}

/// A leaky-bucket limit on Diffie-Hellman computations. It holds the time at which the work so far
/// would end, if each computation took [`RATE_LIMIT_INTERVAL`].
#[derive(Default)]
struct RateLimiter(Instant);

impl RateLimiter {
    fn check(&self, now: Instant) -> Result<(), DropReason> {
        if self.0 > now + RATE_LIMIT_BURST { Err(DropReason::Throttled) } else { Ok(()) }
    }

    fn spend(&mut self, now: Instant) {
        self.0 = self.0.max(now) + RATE_LIMIT_INTERVAL;
    }

    /// Runs `work` if the limit allows, and counts it against the limit only if it fails.
    fn run_counting_failure<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce() -> Result<T, DropReason>,
    ) -> Result<T, DropReason> {
        self.check(now)?;
        work().inspect_err(|_| self.spend(now))
    }
}

/// A handshake that this node has started.
struct OutgoingHandshake {
    stage: Stage,
    /// The packets that this stage sends and resends. There is one initiation for each MAC key that
    /// the peer may hold. The first is the likeliest to be accepted, so it is tried once alone.
    packets: Vec<ControlPacket>,
    /// The first packet has been sent, so each resend sends all of `packets`.
    sent_first: bool,
    resend: Backoff,
    /// When this stage is given up.
    expires: Instant,
}

/// How far an outgoing handshake has come.
enum Stage {
    /// The initiation is being sent, and the response is awaited.
    Initiating(Box<Initiator>),
    /// The completion is being sent. The peer's first control packet under the new session shows
    /// that the peer has accepted it.
    Completing(Box<Completed>),
}

/// A handshake that the peer has started, and that this node has responded to.
struct IncomingHandshake {
    /// The initiation's number, by which a repeat of it is recognised.
    attempt: Attempt,
    /// The key index that this node chose, which the completion carries.
    index: KeyIndex,
    /// When the handshake is forgotten.
    expires: Instant,
    state: IncomingState,
}

/// How far an incoming handshake has come.
enum IncomingState {
    /// The completion is awaited. The packet is the response, which is resent if the initiation is
    /// repeated.
    Waiting(Box<(Responder, ControlPacket)>),
    /// The handshake has produced a session.
    Completed,
    /// Another session has begun or the settings have changed since this handshake began, so it may
    /// no longer complete.
    Superseded,
}

impl Handshakes {
    pub(super) fn new<R: Rings>(
        peer: Name,
        authenticator: PeerAuthenticator,
        node: &mut LocalNode<R>,
    ) -> Self {
        let (incoming, seen, initiation_limiter, failure_limiter) = Default::default();
        let (boot, next_attempt) =
            (new_boot(node), Attempt { series: node.rng.next_u32(), count: 0 });
        Self {
            authenticator,
            peer,
            boot,
            ended_boots: Vec::new(),
            initiation_limiter,
            failure_limiter,
            outgoing: None,
            start_at: None,
            last_outgoing_index: None,
            incoming,
            next_attempt,
            seen,
            peer_hello: None,
        }
    }

    /// Replaces the keys and secrets that the peer may use, and abandons the handshakes under way.
    pub(super) fn set_authenticator(&mut self, authenticator: PeerAuthenticator) {
        self.authenticator = authenticator;
        // Whoever held the old MAC keys may have forged an attempt count that the peer will never
        // reach.
        self.seen.clear();
        self.supersede();
    }

    /// The key index of the session that the outgoing handshake has made, while the peer has not
    /// used that session yet.
    pub(super) fn pending_index(&self) -> Option<KeyIndex> {
        match &self.outgoing.as_ref()?.stage {
            Stage::Initiating(_) => None,
            Stage::Completing(completed) => Some(completed.session.index()),
        }
    }

    fn hello<R>(&self, node: &LocalNode<R>) -> Hello {
        Hello::new(self.boot, node.settings.name, self.peer, &node.settings.ciphers)
    }

    /// Takes a new boot id, which tells the peer that its channels have ended, and abandons the
    /// handshakes under way.
    pub(super) fn renew_boot_id<R: Rings>(&mut self, node: &mut LocalNode<R>) {
        self.boot = new_boot(node);
        self.ended_boots.clear();
        self.supersede();
    }

    /// Records that the peer's boot id has changed from `old` to `new`. Returns whether `new` may
    /// belong to an earlier instance of the peer, which a copy of the peer had displaced. Such an
    /// instance believes that its channels are still open.
    pub(super) fn may_have_returned(&mut self, old: BootId, new: BootId) -> bool {
        self.ended_boots.push(old);
        self.ended_boots.contains(&new) || self.ended_boots.len() >= REMEMBERED_RESTARTS
    }

    /// Abandons every handshake that has not completed, in both directions.
    pub(super) fn supersede(&mut self) {
        (self.outgoing, self.start_at) = (None, None);
        for handshake in &mut self.incoming {
            if matches!(handshake.state, IncomingState::Waiting(_)) {
                handshake.state = IncomingState::Superseded;
            }
        }
    }

    /// Starts an outgoing handshake if one is `wanted`, and sends what is due. Returns the next
    /// deadline. `last_credential` is the key or secret that the peer used in the current session,
    /// and `None` if the peer is not connected.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        wanted: bool,
        last_credential: Option<PeerCredential>,
    ) -> Instant {
        let expired = self.outgoing.take_if(|outgoing| outgoing.expires <= now).is_some();
        let is_due = wanted && self.outgoing.is_none() && !routes.is_empty();
        if is_due && last_credential.is_none() {
            let draw = || node.absent_peers.start_at(now, expired, &mut *node.rng);
            let start_at = self.start_at.take().unwrap_or_else(draw);
            if now < start_at {
                return *self.start_at.insert(start_at);
            }
        }
        if is_due
            && let Ok((initiator, packets)) = Initiator::start(
                &node.identity,
                &self.authenticator,
                last_credential,
                self.hello(node),
                self.next_attempt,
                &mut *node.rng,
            )
        {
            self.next_attempt.count = self.next_attempt.count.wrapping_add(1);
            self.last_outgoing_index = Some(initiator.index());
            self.outgoing =
                Some(OutgoingHandshake::new(now, Stage::Initiating(initiator.into()), packets));
        }
        let Some(outgoing) = &mut self.outgoing else { return Instant::NEVER };
        if outgoing.resend.fire(now) {
            let count =
                if std::mem::replace(&mut outgoing.sent_first, true) { usize::MAX } else { 1 };
            for packet in outgoing.packets.iter().take(count) {
                routes.iter().for_each(|&route| node.send(route, packet));
            }
        }
        outgoing.resend.at.min(outgoing.expires)
    }

    /// Resends the outgoing handshake at once and resets its backoff, because the peer may have
    /// just become reachable.
    pub(super) fn resend_now(&mut self, now: Instant) {
        self.start_at = None;
        if let Some(outgoing) = &mut self.outgoing {
            outgoing.resend = Backoff::new(now, INITIAL_RESEND_INTERVAL, MAX_RESEND_INTERVAL);
        }
    }

    /// Ends the wait for the next handshake, because a program or a channel waits for the peer.
    pub(super) fn skip_wait(&mut self) {
        self.start_at = Some(Instant(0));
    }

    /// Responds to an initiation. A repeated one gets the same response again.
    pub(super) fn on_initiation<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        let attempt = Attempt::of(&self.authenticator, packet)?;
        self.incoming.retain(|handshake| now < handshake.expires);
        if let Some(known) = self.incoming.iter().find(|handshake| handshake.attempt == attempt) {
            if let IncomingState::Waiting(waiting) = &known.state {
                node.send(route, &waiting.1);
            }
            return Ok(());
        }
        self.check_initiation(now, attempt)?;
        let (responder, response) = Responder::start(
            &node.identity,
            &self.authenticator,
            self.hello(node),
            packet,
            &mut *node.rng,
        )?;
        node.send(route, &response);
        if self.incoming.len() == MAX_INCOMING {
            self.incoming.pop_front();
        }
        let (index, expires) = (responder.index(), now + INCOMING_TIMEOUT);
        let state = IncomingState::Waiting(Box::new((responder, response)));
        self.incoming.push_back(IncomingHandshake { attempt, index, expires, state });
        Ok(())
    }

    /// Checks a new initiation against replay and against the rate limit, and records it if it
    /// passes.
    fn check_initiation(&mut self, now: Instant, attempt: Attempt) -> Result<(), DropReason> {
        match self.seen.iter_mut().find(|seen| seen.series == attempt.series) {
            Some(seen) if seen.count >= attempt.count => return Err(DropReason::Replay),
            _ if self.initiation_limiter.check(now).is_err() => return Err(DropReason::Throttled),
            Some(seen) => *seen = attempt,
            None => {
                self.seen.push_front(attempt);
                self.seen.truncate(REMEMBERED_RESTARTS);
            }
        }
        self.initiation_limiter.spend(now);
        Ok(())
    }

    /// Takes the response to the outgoing handshake, and moves that on to sending its completion.
    pub(super) fn on_response(
        &mut self,
        now: Instant,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        self.authenticator.check(packet)?;
        if self.last_outgoing_index != Some(index) {
            return Err(DropReason::UnknownKey);
        }
        if let Some(OutgoingHandshake { stage: Stage::Initiating(initiator), .. }) =
            &mut self.outgoing
        {
            let result = self
                .failure_limiter
                .run_counting_failure(now, || initiator.complete(&self.authenticator, packet));
            self.peer_hello = initiator.peer_hello().or(self.peer_hello.as_ref()).cloned();
            let (completed, completion) = result?;
            self.outgoing = Some(OutgoingHandshake::new(
                now,
                Stage::Completing(Box::new(completed)),
                vec![completion],
            ));
        }
        Ok(())
    }

    /// Takes the completion of an incoming handshake. Returns `None` if the handshake has completed
    /// before, is superseded, or loses to this node's outgoing one.
    pub(super) fn on_completion(
        &mut self,
        now: Instant,
        own_name: Name,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<Option<HandshakeResult>, DropReason> {
        self.authenticator.check(packet)?;
        let handshake = self
            .incoming
            .iter_mut()
            .find(|handshake| handshake.index == index && now < handshake.expires);
        let handshake = handshake.ok_or(DropReason::UnknownKey)?;
        // When both sides complete a handshake at once, the one from the node with the lower name
        // wins. The peer may have accepted this node's completion already.
        let completing =
            matches!(self.outgoing, Some(OutgoingHandshake { stage: Stage::Completing(_), .. }));
        let outgoing_wins = completing && own_name < self.peer;
        let (IncomingState::Waiting(waiting), false) = (&mut handshake.state, outgoing_wins) else {
            return Ok(None);
        };
        let result = self
            .failure_limiter
            .run_counting_failure(now, || waiting.0.complete(&self.authenticator, packet));
        self.peer_hello = waiting.0.peer_hello().or(self.peer_hello.as_ref()).cloned();
        let completed = result?;
        handshake.state = IncomingState::Completed;
        self.supersede();
        Ok(Some(HandshakeResult { completed, initiated: false }))
    }

    /// Takes a control packet that no established session knows. If it opens under the outgoing
    /// handshake's keys, the peer has accepted that handshake, which is returned with the message.
    pub(super) fn on_control(
        &mut self,
        packet: &mut [u8],
    ) -> Result<(HandshakeResult, Message), DropReason> {
        let Some(OutgoingHandshake { stage: Stage::Completing(completed), .. }) =
            &mut self.outgoing
        else {
            return Err(DropReason::UnknownKey);
        };
        let message = completed.session.open(packet)?;
        let Some(OutgoingHandshake { stage: Stage::Completing(completed), .. }) =
            self.outgoing.take()
        else {
            return Err(DropReason::UnknownKey);
        };
        self.supersede();
        Ok((HandshakeResult { completed: *completed, initiated: true }, message))
    }
}

impl OutgoingHandshake {
    fn new(now: Instant, stage: Stage, packets: Vec<ControlPacket>) -> Self {
        let resend = Backoff::new(now, INITIAL_RESEND_INTERVAL, MAX_RESEND_INTERVAL);
        Self { stage, packets, sent_first: false, resend, expires: now + STAGE_TIMEOUT }
    }
}

fn new_boot<R>(node: &mut LocalNode<R>) -> BootId {
    let mut boot = BootId([0; 16]);
    node.rng.fill_bytes(&mut boot.0);
    boot
}
