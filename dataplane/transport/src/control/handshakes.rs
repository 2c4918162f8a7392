//! The handshakes under way with one peer: ours, and those that it (or a replay) has started.
//!
//! Nothing that is live changes here. A handshake that completes yields an [`HandshakeResult`].

use std::collections::VecDeque;
use std::time::Duration;

use senic_keymgr::{
    Attempt, Completed, ControlPacket, Initiator, PeerAuthenticator, PeerCredential, Responder,
};
use senic_wire::{BootId, DropReason, Hello, KeyIndex, Message, Name};

use super::local_node::LocalNode;
use crate::time::Backoff;
use crate::{Instant, Rings, Route};

/// How long each stage of our handshake is tried before it starts afresh.
const STAGE_LIFE: Duration = Duration::from_secs(2);

/// How long the peer's handshake is remembered: both of its stages.
const ANSWER_LIFE: Duration = Duration::from_secs(4);

const FIRST_RESEND: Duration = Duration::from_millis(50);
const SLOWEST_RESEND: Duration = Duration::from_secs(1);

/// The peer's handshakes that are answered at once. More than one, as any may be a replay.
const ANSWERS: usize = 8;

/// Lives of the peer that are known again: by their series, and by their boot ids.
const REMEMBERED: usize = 256;

/// Diffie-Hellman costs about 0.2 ms for each initiation, and for each later message that fails.
/// A peer gets one in this time, and up to a burst's worth at once. A forgery uses up nothing.
const ANSWER_PACE: Duration = Duration::from_millis(4);
const ANSWER_BURST: Duration = Duration::from_millis(256);

pub(super) struct HandshakeResult {
    pub(super) completed: Completed,
    pub(super) initiated: bool,
}

pub(super) struct Handshakes {
    authenticator: PeerAuthenticator,
    peer: Name,
    boot: BootId,
    /// The peer's, whose channels have ended without a change of ours.
    ended_boots: Vec<BootId>,
    /// Apart, since replayed initiations can use theirs up.
    answer_budget: Budget,
    failure_budget: Budget,
    dial: Option<Dial>,
    /// The index of our last handshake, whose response may still arrive by slower routes.
    last_dial: Option<KeyIndex>,
    /// Oldest first.
    answers: VecDeque<Answer>,
    /// Our next attempt.
    attempt: Attempt,
    /// The peer's latest attempt in each series.
    seen: VecDeque<Attempt>,
    /// The last that the peer is known to have sent.
    pub(super) peer_hello: Option<Hello>,
}

/// When the work so far would end, if it had kept to its pace.
#[derive(Default)]
struct Budget(Instant);

impl Budget {
    fn check(&self, now: Instant) -> Result<(), DropReason> {
        if self.0 > now + ANSWER_BURST { Err(DropReason::Throttled) } else { Ok(()) }
    }

    fn spend(&mut self, now: Instant) {
        self.0 = self.0.max(now) + ANSWER_PACE;
    }

    fn attempt<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce() -> Result<T, DropReason>,
    ) -> Result<T, DropReason> {
        self.check(now)?;
        work().inspect_err(|_| self.spend(now))
    }
}

struct Dial {
    stage: Stage,
    /// The first is the likeliest to pass the peer's gate, and gets one try alone.
    packets: Vec<ControlPacket>,
    tried: bool,
    resend: Backoff,
    expires: Instant,
}

enum Stage {
    Initiating(Box<Initiator>),
    /// The peer may or may not have taken the completion. Its first control packet tells.
    Completing(Box<Completed>),
}

struct Answer {
    attempt: Attempt,
    index: KeyIndex,
    expires: Instant,
    state: AnswerState,
}

enum AnswerState {
    Waiting(Box<(Responder, ControlPacket)>),
    Completed,
    /// Another session began after this handshake did, so the peer has moved on from it.
    Superseded,
}

impl Handshakes {
    pub(super) fn new<R: Rings>(
        peer: Name,
        authenticator: PeerAuthenticator,
        node: &mut LocalNode<R>,
    ) -> Self {
        let (answers, seen, answer_budget, failure_budget) = Default::default();
        let (boot, attempt) = (new_boot(node), Attempt { series: node.rng.next_u32(), count: 0 });
        Self {
            authenticator,
            peer,
            boot,
            ended_boots: Vec::new(),
            answer_budget,
            failure_budget,
            dial: None,
            last_dial: None,
            answers,
            attempt,
            seen,
            peer_hello: None,
        }
    }

    pub(super) fn set_gate(&mut self, authenticator: PeerAuthenticator) {
        self.authenticator = authenticator;
        // Whoever could pass the old gate may have forged a count that the peer will never reach.
        self.seen.clear();
        self.supersede();
    }

    pub(super) fn admits(&self, proof: PeerCredential) -> bool {
        self.authenticator.admits(proof)
    }

    /// That of the session which our handshake has made, while the peer has not used it.
    pub(super) fn pending_index(&self) -> Option<KeyIndex> {
        match &self.dial.as_ref()?.stage {
            Stage::Initiating(_) => None,
            Stage::Completing(completed) => Some(completed.session.index()),
        }
    }

    fn hello<R>(&self, node: &LocalNode<R>) -> Hello {
        Hello::new(self.boot, node.settings.name, self.peer, &node.settings.ciphers)
    }

    /// Takes a new boot id, which tells the peer that its channels are void.
    pub(super) fn start_over<R: Rings>(&mut self, node: &mut LocalNode<R>) {
        self.boot = new_boot(node);
        self.ended_boots.clear();
        self.supersede();
    }

    /// Notes that the peer's boot id has changed. Returns whether the `new` one may be of a life
    /// that a copy of the peer has displaced, and that still counts on its channels.
    pub(super) fn may_have_returned(&mut self, old: BootId, new: BootId) -> bool {
        self.ended_boots.push(old);
        self.ended_boots.contains(&new) || self.ended_boots.len() >= REMEMBERED
    }

    pub(super) fn supersede(&mut self) {
        self.dial = None;
        for answer in &mut self.answers {
            if matches!(answer.state, AnswerState::Waiting(_)) {
                answer.state = AnswerState::Superseded;
            }
        }
    }

    /// Starts our handshake if it is `wanted`, and sends what is due. Returns the next deadline.
    /// `last` is what the peer has shown before.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        wanted: bool,
        last: Option<PeerCredential>,
    ) -> Instant {
        self.dial.take_if(|dial| dial.expires <= now);
        if wanted
            && self.dial.is_none()
            && !routes.is_empty()
            && let Ok((initiator, packets)) = Initiator::start(
                &node.identity,
                &self.authenticator,
                last,
                self.hello(node),
                self.attempt,
                &mut *node.rng,
            )
        {
            self.attempt.count = self.attempt.count.wrapping_add(1);
            self.last_dial = Some(initiator.index());
            self.dial = Some(Dial::new(now, Stage::Initiating(initiator.into()), packets));
        }
        let Some(dial) = &mut self.dial else { return Instant::NEVER };
        if dial.resend.fire(now) {
            let count = if std::mem::replace(&mut dial.tried, true) { usize::MAX } else { 1 };
            for packet in dial.packets.iter().take(count) {
                routes.iter().for_each(|&route| node.send(route, packet));
            }
        }
        dial.resend.at.min(dial.expires)
    }

    /// Sends at once whatever waits for its turn: the peer has just shown that it is there.
    pub(super) fn hurry(&mut self, now: Instant) {
        if let Some(dial) = &mut self.dial {
            dial.resend = Backoff::new(now, FIRST_RESEND, SLOWEST_RESEND);
        }
    }

    pub(super) fn on_initiation<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        let attempt = Attempt::of(&self.authenticator, packet)?;
        self.answers.retain(|answer| now < answer.expires);
        if let Some(known) = self.answers.iter().find(|answer| answer.attempt == attempt) {
            if let AnswerState::Waiting(waiting) = &known.state {
                node.send(route, &waiting.1);
            }
            return Ok(());
        }
        self.admit(now, attempt)?;
        let (responder, response) = Responder::start(
            &node.identity,
            &self.authenticator,
            self.hello(node),
            packet,
            &mut *node.rng,
        )?;
        node.send(route, &response);
        if self.answers.len() == ANSWERS {
            self.answers.pop_front();
        }
        let (index, expires) = (responder.index(), now + ANSWER_LIFE);
        let state = AnswerState::Waiting(Box::new((responder, response)));
        self.answers.push_back(Answer { attempt, index, expires, state });
        Ok(())
    }

    fn admit(&mut self, now: Instant, attempt: Attempt) -> Result<(), DropReason> {
        match self.seen.iter_mut().find(|seen| seen.series == attempt.series) {
            Some(seen) if seen.count >= attempt.count => return Err(DropReason::Replay),
            _ if self.answer_budget.check(now).is_err() => return Err(DropReason::Throttled),
            Some(seen) => *seen = attempt,
            None => {
                self.seen.push_front(attempt);
                self.seen.truncate(REMEMBERED);
            }
        }
        self.answer_budget.spend(now);
        Ok(())
    }

    pub(super) fn on_response(
        &mut self,
        now: Instant,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        self.authenticator.check(packet)?;
        if self.last_dial != Some(index) {
            return Err(DropReason::UnknownKey);
        }
        if let Some(Dial { stage: Stage::Initiating(initiator), .. }) = &mut self.dial {
            let outcome = self
                .failure_budget
                .attempt(now, || initiator.complete(&self.authenticator, packet));
            self.peer_hello = initiator.peer_hello().or(self.peer_hello.as_ref()).cloned();
            let (completed, completion) = outcome?;
            self.dial =
                Some(Dial::new(now, Stage::Completing(Box::new(completed)), vec![completion]));
        }
        Ok(())
    }

    /// Gives nothing for a handshake that has completed before, or has lost to another.
    pub(super) fn on_completion(
        &mut self,
        now: Instant,
        own: Name,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<Option<HandshakeResult>, DropReason> {
        self.authenticator.check(packet)?;
        let answer = self.answers.iter_mut().find(|one| one.index == index && now < one.expires);
        let answer = answer.ok_or(DropReason::UnknownKey)?;
        // When two cross, the lower name's wins. The peer may have taken our completion already.
        let completing = matches!(self.dial, Some(Dial { stage: Stage::Completing(_), .. }));
        let outranked = completing && own < self.peer;
        let (AnswerState::Waiting(waiting), false) = (&mut answer.state, outranked) else {
            return Ok(None);
        };
        let outcome =
            self.failure_budget.attempt(now, || waiting.0.complete(&self.authenticator, packet));
        self.peer_hello = waiting.0.peer_hello().or(self.peer_hello.as_ref()).cloned();
        let completed = outcome?;
        answer.state = AnswerState::Completed;
        self.supersede();
        Ok(Some(HandshakeResult { completed, initiated: false }))
    }

    /// Takes a control packet that no live session knows. If it opens under our pending
    /// handshake's keys, the peer has completed that.
    pub(super) fn on_control(
        &mut self,
        packet: &mut [u8],
    ) -> Result<(HandshakeResult, Message), DropReason> {
        let Some(Dial { stage: Stage::Completing(completed), .. }) = &mut self.dial else {
            return Err(DropReason::UnknownKey);
        };
        let message = completed.session.open(packet)?;
        let Some(Dial { stage: Stage::Completing(completed), .. }) = self.dial.take() else {
            return Err(DropReason::UnknownKey);
        };
        self.supersede();
        Ok((HandshakeResult { completed: *completed, initiated: true }, message))
    }
}

impl Dial {
    fn new(now: Instant, stage: Stage, packets: Vec<ControlPacket>) -> Self {
        let resend = Backoff::new(now, FIRST_RESEND, SLOWEST_RESEND);
        Self { stage, packets, tried: false, resend, expires: now + STAGE_LIFE }
    }
}

fn new_boot<R>(node: &mut LocalNode<R>) -> BootId {
    let mut boot = BootId([0; 16]);
    node.rng.fill_bytes(&mut boot.0);
    boot
}
