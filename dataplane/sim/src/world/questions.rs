//! Questions from one node's engine to another's. A question is a length, and its answer has that many
//! bytes.

use std::time::Duration;

use senic_transport::{Instant, NoAnswer, PeerId, Question, QuestionId};
use senic_wire::Chunk;

use super::World;
use crate::event_queue::Thread;

/// The longest answer that a node takes.
const MAX_ANSWER_BYTES: usize = 1 << 20;

impl World {
    /// Has `node` ask `peer` for an answer of `len` bytes, and runs until the question has ended. Checks
    /// every byte.
    pub fn ask(
        &mut self,
        [node, peer]: [usize; 2],
        len: u32,
        timeout: Duration,
    ) -> Result<(), NoAnswer> {
        let instance = &mut self.nodes[node];
        let (now, text) =
            (instance.local_time(self.now), Chunk::new(&len.to_be_bytes()).expect("short"));
        let question =
            Question { text, max_answer_bytes: MAX_ANSWER_BYTES, deadline: now + timeout };
        instance.control.ask(now, instance.peers[peer].expect("a peer"), question)?;
        self.event_queue.wake(Thread::Control { node }, self.now);
        self.run_until(2 * timeout, |world| world.answer.is_some());
        let answer = self.answer.take().expect("an outcome")?;
        assert!(answer == answer_of(len), "the answer has wrong bytes");
        Ok(())
    }

    pub(super) fn on_question(
        &mut self,
        now: Instant,
        node: usize,
        (peer, id): (PeerId, QuestionId),
        question: &[u8],
    ) {
        let len = u32::from_be_bytes(question.try_into().expect("a length"));
        self.nodes[node].control.reply(now, peer, id, answer_of(len).into());
    }
}

fn answer_of(len: u32) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}
