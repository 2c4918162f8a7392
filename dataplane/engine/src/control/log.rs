//! Logs each change of a peer's or a path's state, and warns of dropped packets. Both are
//! rate-limited.

use std::collections::HashMap;
use std::time::Duration;

use senic_transport::{ControlToEngine, Instant, PathState, PeerId, Route};
use senic_wire::{DropReason, Fault};

use super::history::Severity::{Info, Warning};
use super::history::Subject;
use super::node::Node;
use super::{diagnosis, report};

/// The period of both rate limits. A drop warning for one peer and reason is logged once in this
/// time.
const RATE_LIMIT_PERIOD: Duration = Duration::from_secs(30);

/// How many state changes of one peer or path are logged in a period. One more line sums up the
/// rest.
const MAX_CHANGE_LINES: usize = 10;

/// How often to check for packets from unknown sources, and for periods that have ended.
const SUMMARIZE_EVERY: Duration = Duration::from_secs(2);

/// The state of the log's rate limits.
#[derive(Default)]
pub(super) struct Log {
    /// Until when drop warnings are suppressed, by peer and reason. The peer is `None` if unknown.
    suppressed_until: HashMap<(Option<PeerId>, DropReason), Instant>,
    changes: ChangeLimiter,
    /// The filter's count of packets from unknown sources, as of the last warning about them.
    unknown_source_drops: u64,
    /// When [`summarize`](Self::summarize) next has work.
    summarize_at: Instant,
}

impl Log {
    /// Logs an event from the transport, if it is a change of state or a dropped packet.
    pub(super) fn on_event(&mut self, now: Instant, node: &mut Node, event: &ControlToEngine) {
        let path = |peer, route: Route| {
            let worker = (route.shards != [0; 2]).then(|| format!(" (workers {:?})", route.shards));
            let to = format!("{}{}", route.address.ip(), worker.unwrap_or_default());
            Subject::path(node.peers.display(peer), &node.network.name(route.rail), to)
        };
        let peer_subject = |peer| Subject::peer(node.peers.display(peer));
        let (subject, change, severity) = match *event {
            ControlToEngine::PeerUp(peer) => (peer_subject(peer), "connected".into(), Info),
            ControlToEngine::PeerDown(peer, fault) => {
                let is_unasked = matches!(fault, Fault::PeerSilent | Fault::RemovedByPeer);
                (peer_subject(peer), fault.to_string(), if is_unasked { Warning } else { Info })
            }
            ControlToEngine::Path { peer, route, state: PathState::Up } => {
                (path(peer, route), "is up: its probe is answered".into(), Info)
            }
            ControlToEngine::Path { peer, route, state: PathState::Down } => {
                let has_link = node.network.has_link(route.rail);
                let cause =
                    if has_link { "nothing is acknowledged" } else { "its rail has no link" };
                (path(peer, route), format!("is down: {cause}"), Warning)
            }
            ControlToEngine::PathClosed { peer, route } => {
                (path(peer, route), "is closed: the peer has given it up".into(), Info)
            }
            ControlToEngine::Dropped { peer, route, reason } => {
                return self.on_dropped(now, node, peer, route, reason);
            }
            _ => return,
        };
        if self.changes.admit(now, &subject, &change) {
            node.history.log(severity, subject, &change);
        }
    }

    fn on_dropped(
        &mut self,
        now: Instant,
        node: &mut Node,
        peer: Option<PeerId>,
        route: Route,
        reason: DropReason,
    ) {
        // Drops for these reasons follow from delay and restarts, and need nobody's attention.
        let is_harmless =
            matches!(reason, DropReason::Superseded | DropReason::UnknownKey | DropReason::Replay);
        if !is_harmless && self.may_warn(now, peer, reason) {
            let (subject, cause) = match peer.and_then(|peer| node.control.peer(peer)) {
                Some(view) => {
                    (Subject::peer(view.name.as_str()), report::explain_drop(node, &view, reason))
                }
                None => (Subject::node(), reason.to_string()),
            };
            let what =
                format!("dropped a packet from {} ({}): {cause}", route.address, reason.name());
            node.history.log(Warning, subject, &what);
        }
    }

    /// Logs the summaries of suppressed changes, and the count of packets from unknown sources, if
    /// that is due. Returns when to call this next.
    pub(super) fn summarize(&mut self, now: Instant, node: &mut Node) -> Instant {
        if self.summarize_at <= now {
            self.summarize_at = now + SUMMARIZE_EVERY;
            for (subject, summary) in self.changes.take_summaries(now) {
                node.history.log(Warning, subject, &summary);
            }
            let (total, reason) =
                (node.network.filter.drops(DropReason::UnknownSource), DropReason::UnknownSource);
            diagnosis::collect_strangers(node);
            if total > self.unknown_source_drops && self.may_warn(now, None, reason) {
                let count = total - std::mem::replace(&mut self.unknown_source_drops, total);
                let latest = node.diagnosis.strangers.front();
                let what = format!(
                    "dropped {count} packets ({}): their source is no configured peer's address{}",
                    reason.name(),
                    latest.map(|ip| format!("; the latest came from {ip}")).unwrap_or_default()
                );
                node.history.log(Warning, Subject::node(), &what);
            }
        }
        self.summarize_at
    }

    /// Whether a drop warning for this peer and reason may be logged now. If so, starts a new
    /// period.
    fn may_warn(&mut self, now: Instant, peer: Option<PeerId>, reason: DropReason) -> bool {
        let until = self.suppressed_until.entry((peer, reason)).or_default();
        let is_allowed = *until <= now;
        if is_allowed {
            *until = now + RATE_LIMIT_PERIOD;
        }
        is_allowed
    }
}

/// The rate limit for state changes. For each subject it has when its period began, how many changes the
/// period has had, and the text of the latest.
#[derive(Default)]
struct ChangeLimiter(HashMap<Subject, (Instant, usize, String)>);

impl ChangeLimiter {
    /// Counts a change, and returns false if the subject has had too many lines.
    fn admit(&mut self, now: Instant, subject: &Subject, change: &str) -> bool {
        let (_, count, latest) = self.0.entry(subject.clone()).or_insert((now, 0, String::new()));
        (*count, *latest) = (*count + 1, change.into());
        *count <= MAX_CHANGE_LINES
    }

    /// Ends the periods that are over, and returns a summary for each subject whose changes were
    /// suppressed.
    fn take_summaries(&mut self, now: Instant) -> impl Iterator<Item = (Subject, String)> {
        let ended = self.0.extract_if(move |_, &mut (since, ..)| now >= since + RATE_LIMIT_PERIOD);
        ended.filter(|(_, (_, count, _))| *count > MAX_CHANGE_LINES).map(
            |(subject, (_, count, latest))| {
                let left_out = count - MAX_CHANGE_LINES;
                (subject, format!("{latest} (it flaps; changes not logged: {left_out})"))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flapping_subject_gets_ten_lines_and_then_one_with_its_last_state() {
        let (mut changes, start) = (ChangeLimiter::default(), Instant(0));
        let [r0, r1] = ["r0", "r1"].map(Subject::rail);
        assert_eq!(
            (0..100).filter(|turn| changes.admit(start, &r0, &turn.to_string())).count(),
            10
        );
        assert!(changes.admit(start, &r1, "is up"));
        assert_eq!(changes.take_summaries(start + RATE_LIMIT_PERIOD / 2).count(), 0);
        let summaries = changes.take_summaries(start + RATE_LIMIT_PERIOD);
        assert!(summaries.eq([(r0.clone(), "99 (it flaps; changes not logged: 90)".into())]));
        assert!(changes.admit(start + RATE_LIMIT_PERIOD, &r0, "is up"));
    }
}
