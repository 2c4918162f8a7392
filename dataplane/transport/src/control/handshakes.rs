//! The handshakes under way with one peer: ours, and those that it (or a replay) has started.
//!
//! Nothing that is live changes here. A handshake that completes yields an [`Outcome`].

use std::collections::VecDeque;
use std::time::Duration;

use senic_keymgr::{Attempt, Completed, ControlPacket, Gate, Initiator, Responder};
use senic_wire::{BootId, DropReason, Hello, KeyIndex, Message, Name};

use super::node::Node;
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

/// Lives of the peer whose initiations are known for replays without being answered.
const REMEMBERED: usize = 256;

pub(super) struct Outcome {
    pub(super) completed: Completed,
    pub(super) initiated: bool,
}

pub(super) struct Handshakes {
    gate: Gate,
    hello: Hello,
    dial: Option<Dial>,
    /// The index of our last handshake, whose response may still arrive by slower routes.
    last_dial: Option<KeyIndex>,
    /// Oldest first.
    answers: VecDeque<Answer>,
    /// Our next attempt.
    attempt: Attempt,
    /// The peer's latest attempt in each series.
    seen: VecDeque<Attempt>,
}

struct Dial {
    stage: Stage,
    packet: ControlPacket,
    resend: Backoff,
    expires: Instant,
}

enum Stage {
    Initiating(Initiator),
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
    pub(super) fn new<R: Rings>(peer: Name, gate: Gate, node: &mut Node<R>) -> Self {
        let hello = Hello::new(new_boot(node), node.settings.name, peer);
        let (answers, seen) = Default::default();
        let attempt = Attempt { series: node.rng.next_u32(), count: 0 };
        Self { gate, hello, dial: None, last_dial: None, answers, attempt, seen }
    }

    /// Takes a new boot id, which tells the peer that its channels are void.
    pub(super) fn start_over<R: Rings>(&mut self, node: &mut Node<R>) {
        self.hello.boot = new_boot(node);
        self.supersede();
    }

    fn supersede(&mut self) {
        self.dial = None;
        for answer in &mut self.answers {
            if matches!(answer.state, AnswerState::Waiting(_)) {
                answer.state = AnswerState::Superseded;
            }
        }
    }

    /// Starts our handshake if it is `wanted`, and sends what is due. Returns the next deadline.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
        routes: &[Route],
        wanted: bool,
    ) -> Instant {
        self.dial.take_if(|dial| dial.expires <= now);
        if wanted
            && self.dial.is_none()
            && !routes.is_empty()
            && let Ok((initiator, packet)) = Initiator::start(
                &node.identity,
                &self.gate,
                self.hello.clone(),
                self.attempt,
                &mut *node.rng,
            )
        {
            self.attempt.count = self.attempt.count.wrapping_add(1);
            self.last_dial = Some(initiator.index());
            self.dial = Some(Dial::new(now, Stage::Initiating(initiator), packet));
        }
        let Some(dial) = &mut self.dial else { return Instant::NEVER };
        if dial.resend.fire(now) {
            routes.iter().for_each(|&route| node.send(route, &dial.packet));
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
        node: &mut Node<R>,
        route: Route,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        let attempt = Attempt::of(&self.gate, packet)?;
        self.answers.retain(|answer| now < answer.expires);
        if let Some(known) = self.answers.iter().find(|answer| answer.attempt == attempt) {
            if let AnswerState::Waiting(waiting) = &known.state {
                node.send(route, &waiting.1);
            }
            return Ok(());
        }
        self.admit(attempt)?;
        let (responder, response) = Responder::start(
            &node.identity,
            &self.gate,
            self.hello.clone(),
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

    fn admit(&mut self, attempt: Attempt) -> Result<(), DropReason> {
        match self.seen.iter_mut().find(|seen| seen.series == attempt.series) {
            Some(seen) if seen.count >= attempt.count => return Err(DropReason::Replay),
            Some(seen) => *seen = attempt,
            None => {
                self.seen.push_front(attempt);
                self.seen.truncate(REMEMBERED);
            }
        }
        Ok(())
    }

    pub(super) fn on_response(
        &mut self,
        now: Instant,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        self.gate.check(packet)?;
        if self.last_dial != Some(index) {
            return Err(DropReason::UnknownKey);
        }
        if let Some(Dial { stage: Stage::Initiating(initiator), .. }) = &mut self.dial {
            let (completed, completion) = initiator.complete(&self.gate, packet)?;
            self.dial = Some(Dial::new(now, Stage::Completing(Box::new(completed)), completion));
        }
        Ok(())
    }

    /// Gives nothing for a handshake that has completed before, or has lost to another.
    pub(super) fn on_completion(
        &mut self,
        now: Instant,
        index: KeyIndex,
        packet: &[u8],
    ) -> Result<Option<Outcome>, DropReason> {
        self.gate.check(packet)?;
        let answer = self.answers.iter_mut().find(|one| one.index == index && now < one.expires);
        let answer = answer.ok_or(DropReason::UnknownKey)?;
        // When two cross, the lower name's wins. The peer may have taken our completion already.
        let completing = matches!(self.dial, Some(Dial { stage: Stage::Completing(_), .. }));
        let outranked = completing && self.hello.from < self.hello.to;
        let (AnswerState::Waiting(waiting), false) = (&mut answer.state, outranked) else {
            return Ok(None);
        };
        let completed = waiting.0.complete(&self.gate, packet)?;
        answer.state = AnswerState::Completed;
        self.supersede();
        Ok(Some(Outcome { completed, initiated: false }))
    }

    /// Takes a control packet that no live session knows. If it opens under our pending
    /// handshake's keys, the peer has completed that.
    pub(super) fn on_control(
        &mut self,
        packet: &mut [u8],
    ) -> Result<(Outcome, Message), DropReason> {
        let Some(Dial { stage: Stage::Completing(completed), .. }) = &mut self.dial else {
            return Err(DropReason::UnknownKey);
        };
        let message = completed.session.open(packet)?;
        let Some(Dial { stage: Stage::Completing(completed), .. }) = self.dial.take() else {
            return Err(DropReason::UnknownKey);
        };
        self.supersede();
        Ok((Outcome { completed: *completed, initiated: true }, message))
    }
}

impl Dial {
    fn new(now: Instant, stage: Stage, packet: ControlPacket) -> Self {
        let resend = Backoff::new(now, FIRST_RESEND, SLOWEST_RESEND);
        Self { stage, packet, resend, expires: now + STAGE_LIFE }
    }
}

fn new_boot<R>(node: &mut Node<R>) -> BootId {
    let mut boot = BootId([0; 16]);
    node.rng.fill_bytes(&mut boot.0);
    boot
}
