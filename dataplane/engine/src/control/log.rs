//! Logs each change of a peer's or a path's state, and warns of dropped packets. Both are
//! rate-limited.

use std::collections::HashMap;
use std::time::Duration;

use senic_transport::{ControlToEngine, Instant, PathState, PeerId, Route};
use senic_wire::{DropReason, Fault};
use tracing::{info, warn};

use super::node::Node;
use super::report;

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
    pub(super) fn on_event(&mut self, now: Instant, node: &Node, event: &ControlToEngine) {
        let path = |peer, route: Route| {
            let (name, rail) = (node.peers.display(peer), node.network.name(route.rail));
            let worker = (route.shards != [0; 2]).then(|| format!(" (workers {:?})", route.shards));
            format!(
                "peer {name}: path {rail} to {}{}",
                route.address.ip(),
                worker.unwrap_or_default()
            )
        };
        let peer_subject = |peer| format!("peer {}:", node.peers.display(peer));
        let (subject, change, is_warning) = match *event {
            ControlToEngine::PeerUp(peer) => (peer_subject(peer), "connected".into(), false),
            ControlToEngine::PeerDown(peer, fault) => {
                (peer_subject(peer), fault.to_string(), fault == Fault::PeerSilent)
            }
            ControlToEngine::Path { peer, route, state: PathState::Up } => {
                (path(peer, route), "is up: its probe is answered".into(), false)
            }
            ControlToEngine::Path { peer, route, state: PathState::Down } => {
                let has_link = node.network.has_link(route.rail);
                let cause =
                    if has_link { "nothing is acknowledged" } else { "its rail has no link" };
                (path(peer, route), format!("is down: {cause}"), true)
            }
            ControlToEngine::PathClosed { peer, route } => {
                (path(peer, route), "is closed: the peer has given it up".into(), false)
            }
            ControlToEngine::Dropped { peer, route, reason } => {
                return self.on_dropped(now, node, peer, route, reason);
            }
            _ => return,
        };
        match self.changes.admit(now, subject, change) {
            Some(line) if is_warning => warn!("{line}"),
            Some(line) => info!("{line}"),
            None => {}
        }
    }

    fn on_dropped(
        &mut self,
        now: Instant,
        node: &Node,
        peer: Option<PeerId>,
        route: Route,
        reason: DropReason,
    ) {
        // Drops for these reasons follow from delay and restarts, and need nobody's attention.
        let is_harmless =
            matches!(reason, DropReason::Superseded | DropReason::UnknownKey | DropReason::Replay);
        if !is_harmless && self.may_warn(now, peer, reason) {
            let (prefix, cause) = match peer.and_then(|peer| node.control.peer(peer)) {
                Some(view) => {
                    (format!("peer {}: ", view.name), report::explain_drop(node, &view, reason))
                }
                None => (String::new(), reason.to_string()),
            };
            warn!("{prefix}dropped a packet from {} ({}): {cause}", route.address, reason.name());
        }
    }

    /// Logs the summaries of suppressed changes, and the count of packets from unknown sources, if
    /// that is due. Returns when to call this next.
    pub(super) fn summarize(&mut self, now: Instant, node: &Node) -> Instant {
        if self.summarize_at <= now {
            self.summarize_at = now + SUMMARIZE_EVERY;
            self.changes.take_summaries(now).for_each(|line| warn!("{line}"));
            let (total, reason) =
                (node.network.filter.drops(DropReason::UnknownSource), DropReason::UnknownSource);
            if total > self.unknown_source_drops && self.may_warn(now, None, reason) {
                let count = total - std::mem::replace(&mut self.unknown_source_drops, total);
                warn!(
                    "dropped {count} packets ({}): their source is no configured peer's address",
                    reason.name()
                );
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

/// The rate limit for state changes. The key is the subject: the words that name a peer or a path
/// in the log. The value is when the subject's period began, how many changes the period has had,
/// and the text of the latest.
#[derive(Default)]
struct ChangeLimiter(HashMap<String, (Instant, usize, String)>);

impl ChangeLimiter {
    /// Counts a change and returns its log line, or `None` if the subject has had too many lines.
    fn admit(&mut self, now: Instant, subject: String, change: String) -> Option<String> {
        let line = format!("{subject} {change}");
        let (_, count, latest) = self.0.entry(subject).or_insert((now, 0, String::new()));
        (*count, *latest) = (*count + 1, change);
        (*count <= MAX_CHANGE_LINES).then_some(line)
    }

    /// Ends the periods that are over, and returns a line for each subject whose changes were
    /// suppressed.
    fn take_summaries(&mut self, now: Instant) -> impl Iterator<Item = String> {
        let ended = self.0.extract_if(move |_, &mut (since, ..)| now >= since + RATE_LIMIT_PERIOD);
        ended.filter(|(_, (_, count, _))| *count > MAX_CHANGE_LINES).map(
            |(subject, (_, count, latest))| {
                format!(
                    "{subject} {latest} (it flaps; changes not logged: {})",
                    count - MAX_CHANGE_LINES
                )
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
        let lines = (0..100).filter_map(|turn| changes.admit(start, "r0".into(), turn.to_string()));
        assert_eq!(lines.count(), 10);
        assert_eq!(changes.admit(start, "r1".into(), "is up".into()).unwrap(), "r1 is up");
        assert_eq!(changes.take_summaries(start + RATE_LIMIT_PERIOD / 2).count(), 0);
        assert!(
            changes
                .take_summaries(start + RATE_LIMIT_PERIOD)
                .eq(["r0 99 (it flaps; changes not logged: 90)"])
        );
        assert!(changes.admit(start + RATE_LIMIT_PERIOD, "r0".into(), "is up".into()).is_some());
    }
}
