//! The questions that daemons ask each other, and this daemon's answers to them.

use std::sync::Arc;
use std::time::Duration;

use senic_config::SignedList;
use senic_ipc::cluster::{LoadResult, LoadTest};
use senic_transport::{Instant, NoAnswer, PeerId, Question, QuestionId};
use senic_wire::Chunk;
use serde::{Deserialize, Serialize};

use super::diagnosis::{self, Marks};
use super::load::RunningLoad;
use super::membership;
use super::node::Node;

/// How long a peer has to answer a question that takes no time itself.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);

/// How long one report answers all peers that ask. With many peers, a report is slow to make.
const REPORT_LIFETIME: Duration = Duration::from_millis(250);

/// How many load tests peers may have running on this node.
const MAX_LOADS: usize = 16;

/// A question, which is sent as JSON. A daemon declines one that it does not know.
#[derive(Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub(super) enum Ask {
    /// Answered by the text of the signed list.
    List,
    /// Answered by a [`NodeReport`](senic_ipc::cluster::NodeReport).
    Report,
    /// Answered by the `rails` of a report.
    Rails,
    /// Answered by a [`LoadResult`].
    Load(LoadTest),
    /// Tells the peer what is wrong with the path that it knows by this id. The answer is empty.
    Mark { path: u64, marks: Marks },
}

impl Ask {
    fn max_answer_bytes(&self) -> usize {
        match self {
            Self::List => SignedList::MAX_LEN,
            Self::Report | Self::Load(_) => 1 << 20,
            Self::Rails | Self::Mark { .. } => 16 << 10,
        }
    }
}

/// Unless this fails, the transport reports the outcome within `timeout`.
pub(super) fn ask(
    node: &mut Node,
    now: Instant,
    peer: PeerId,
    ask: &Ask,
    timeout: Duration,
) -> Result<QuestionId, NoAnswer> {
    let text = Chunk::new(&to_json(ask)).ok_or(NoAnswer::TooLong)?;
    let question =
        Question { text, max_answer_bytes: ask.max_answer_bytes(), deadline: now + timeout };
    node.control.ask(now, peer, question)
}

/// The answers that are not ready yet, or may be given again.
#[derive(Default)]
pub(super) struct Answers {
    loads: Vec<(PeerId, QuestionId, RunningLoad)>,
    report: Cached,
    rails: Cached,
}

/// An answer, and until when it may be given again.
#[derive(Default)]
struct Cached(Instant, Arc<[u8]>);

impl Answers {
    pub(super) fn on_question(
        &mut self,
        node: &mut Node,
        now: Instant,
        (peer, id): (PeerId, QuestionId),
        question: &[u8],
    ) {
        let answer = match serde_json::from_slice(question) {
            Ok(Ask::List) => membership::serve(node, now, peer),
            Ok(Ask::Report) => self.report.get(now, || diagnosis::node_report(node, now)),
            Ok(Ask::Rails) => self.rails.get(now, || node.network.rail_reports()),
            Ok(Ask::Load(test)) if self.loads.len() < MAX_LOADS => {
                match RunningLoad::start(node, now, &test) {
                    Ok(load) => return self.loads.push((peer, id, load)),
                    Err(cause) => to_json(&LoadResult::Err(cause)),
                }
            }
            Ok(Ask::Mark { path, marks }) => {
                node.diagnosis.on_peers_marks(now, peer, path, marks);
                Arc::default()
            }
            Ok(Ask::Load(_)) | Err(_) => Arc::default(),
        };
        node.control.reply(now, peer, id, answer);
    }

    /// Answers for the load tests that have ended, and returns when the next ends.
    pub(super) fn advance(&mut self, node: &mut Node, now: Instant) -> Instant {
        for (peer, id, load) in self.loads.extract_if(.., |(.., load)| load.until <= now) {
            let answer = to_json(&LoadResult::Ok(load.results(node, now)));
            node.control.reply(now, peer, id, answer);
        }
        self.loads.iter().map(|(.., load)| load.until).min().unwrap_or(Instant::NEVER)
    }
}

impl Cached {
    fn get<T: Serialize>(&mut self, now: Instant, make: impl FnOnce() -> T) -> Arc<[u8]> {
        if self.0 <= now {
            *self = Self(now + REPORT_LIFETIME, to_json(&make()));
        }
        self.1.clone()
    }
}

fn to_json(document: &impl Serialize) -> Arc<[u8]> {
    serde_json::to_vec(document).unwrap_or_default().into()
}
