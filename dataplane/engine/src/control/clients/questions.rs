//! Puts clients' questions to this node or to a peer, and passes the answers back.

use std::time::Duration;

use senic_ipc::admin::MAX_LOAD_TIME;
use senic_ipc::cluster::{LoadResult, LoadTest};
use senic_ipc::control::{Failure, FailureKind, Reply};
use senic_transport::{Instant, NoAnswer, QuestionId};

use super::table::{ClientId, Clients, Task};
use crate::control::diagnosis;
use crate::control::load::RunningLoad;
use crate::control::node::Node;
use crate::control::questions::{self, ANSWER_TIMEOUT, Ask};

impl Clients {
    /// Answers the client with the report of the node that has this name.
    pub(super) fn ask_for_report(
        &mut self,
        now: Instant,
        node: &mut Node,
        id: ClientId,
        name: &str,
    ) -> Result<(), Failure> {
        if name == node.config.name.as_str() {
            return self.send_document_and_close(id, &diagnosis::node_report(node, now));
        }
        self.ask_peer(now, node, id, name, (Ask::Report, ANSWER_TIMEOUT))
    }

    /// Has the node with this name run a load test, and answers the client when that ends.
    pub(super) fn ask_for_load(
        &mut self,
        now: Instant,
        node: &mut Node,
        id: ClientId,
        (name, test): (&str, LoadTest),
    ) -> Result<(), Failure> {
        if name != node.config.name.as_str() {
            let timeout = Duration::from_millis(test.lasts_ms).min(MAX_LOAD_TIME) + ANSWER_TIMEOUT;
            return self.ask_peer(now, node, id, name, (Ask::Load(test), timeout));
        }
        match RunningLoad::start(node, now, &test) {
            Ok(load) => self.set_task(id, load.until, Task::Load { load, wants_document: true }),
            Err(cause) => self.send_document_and_close(id, &LoadResult::Err(cause))?,
        }
        Ok(())
    }

    fn ask_peer(
        &mut self,
        now: Instant,
        node: &mut Node,
        id: ClientId,
        name: &str,
        (ask, timeout): (Ask, Duration),
    ) -> Result<(), Failure> {
        let peer = node.peers.find(name)?;
        let question = questions::ask(node, now, peer, &ask, timeout).map_err(failure)?;
        self.asking.insert(question, id);
        self.set_task(id, now + timeout, Task::Ask(question));
        Ok(())
    }

    /// Takes the outcome of a question, if a client waits for it.
    pub(in crate::control) fn on_answer(
        &mut self,
        question: QuestionId,
        answer: Result<Vec<u8>, NoAnswer>,
    ) {
        let Some(&id) = self.asking.get(&question) else { return };
        let sent = answer.map_err(failure).and_then(|json| {
            let document = serde_json::from_slice::<serde_json::Value>(&json);
            let document = document.map_err(|error| FailureKind::Other.with_message(error))?;
            self.send_document_and_close(id, &document)
        });
        if let Err(failure) = sent {
            self.reply_and_close(id, &Reply::Error(failure));
        }
    }
}

pub(super) fn failure(cause: NoAnswer) -> Failure {
    let kind = match cause {
        NoAnswer::PeerDown | NoAnswer::TimedOut => FailureKind::Unreachable,
        NoAnswer::TooOld | NoAnswer::Declined => FailureKind::Refused,
        NoAnswer::Busy | NoAnswer::TooLong => FailureKind::Exhausted,
    };
    kind.with_message(cause)
}
