//! One line for each change of a peer's or a path's state, and a few for what is dropped.

use std::collections::HashMap;
use std::time::Duration;

use senic_transport::{ControlToEngine, Instant, PathState, PeerId, Route};
use senic_wire::{DropReason, Fault};
use tracing::{info, warn};

use super::node::Node;
use super::report;

/// How long the same complaint is not repeated.
const QUIET: Duration = Duration::from_secs(30);

/// A peer or a path gets so many lines in that time, and then one for all the rest.
const CHANGES: usize = 10;

/// How often to look for packets from strangers, and for quiet times that have ended.
const REVIEW: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Log {
    quiet_until: HashMap<(Option<PeerId>, DropReason), Instant>,
    changes: Changes,
    strangers: u64,
    review_at: Instant,
}

impl Log {
    pub(super) fn notice(&mut self, now: Instant, node: &Node, notice: &ControlToEngine) {
        let path = |peer, route: Route| {
            let (name, rail) = (node.peers.display(peer), node.network.name(route.rail));
            let worker = (route.shards != [0; 2]).then(|| format!(" (workers {:?})", route.shards));
            format!(
                "peer {name}: path {rail} to {}{}",
                route.address.ip(),
                worker.unwrap_or_default()
            )
        };
        let whole = |peer| format!("peer {}:", node.peers.display(peer));
        let (subject, news, is_bad) = match *notice {
            ControlToEngine::PeerUp(peer) => (whole(peer), "connected".into(), false),
            ControlToEngine::PeerDown(peer, fault) => {
                (whole(peer), fault.to_string(), fault == Fault::PeerSilent)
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
                return self.dropped(now, node, peer, route, reason);
            }
            _ => return,
        };
        match self.changes.admit(now, subject, news) {
            Some(line) if is_bad => warn!("{line}"),
            Some(line) => info!("{line}"),
            None => {}
        }
    }

    fn dropped(
        &mut self,
        now: Instant,
        node: &Node,
        peer: Option<PeerId>,
        route: Route,
        reason: DropReason,
    ) {
        // These follow from delay and restarts, and need nobody's attention.
        let is_usual =
            matches!(reason, DropReason::Superseded | DropReason::UnknownKey | DropReason::Replay);
        if !is_usual && self.may_complain(now, peer, reason) {
            let (who, why) = match peer.and_then(|peer| node.control.peer(peer)) {
                Some(view) => {
                    (format!("peer {}: ", view.name), report::explain(node, &view, reason))
                }
                None => (String::new(), reason.to_string()),
            };
            warn!("{who}dropped a packet from {} ({}): {why}", route.address, reason.name());
        }
    }

    /// Returns when to call it next.
    pub(super) fn review(&mut self, now: Instant, node: &Node) -> Instant {
        if self.review_at <= now {
            self.review_at = now + REVIEW;
            self.changes.sum_up(now).for_each(|line| warn!("{line}"));
            let (total, reason) =
                (node.network.filter.drops(DropReason::UnknownSource), DropReason::UnknownSource);
            if total > self.strangers && self.may_complain(now, None, reason) {
                let count = total - std::mem::replace(&mut self.strangers, total);
                warn!(
                    "dropped {count} packets ({}): their source is no configured peer's address",
                    reason.name()
                );
            }
        }
        self.review_at
    }

    fn may_complain(&mut self, now: Instant, peer: Option<PeerId>, reason: DropReason) -> bool {
        let until = self.quiet_until.entry((peer, reason)).or_default();
        let may = *until <= now;
        if may {
            *until = now + QUIET;
        }
        may
    }
}

/// By subject: when its count began, that count, and the latest news.
#[derive(Default)]
struct Changes(HashMap<String, (Instant, usize, String)>);

impl Changes {
    /// Returns the line, unless the subject has had too many.
    fn admit(&mut self, now: Instant, subject: String, news: String) -> Option<String> {
        let line = format!("{subject} {news}");
        let (_, count, latest) = self.0.entry(subject).or_insert((now, 0, String::new()));
        (*count, *latest) = (*count + 1, news);
        (*count <= CHANGES).then_some(line)
    }

    fn sum_up(&mut self, now: Instant) -> impl Iterator<Item = String> {
        let ended = self.0.extract_if(move |_, &mut (since, ..)| now >= since + QUIET);
        ended.filter(|(_, (_, count, _))| *count > CHANGES).map(|(subject, (_, count, latest))| {
            format!("{subject} {latest} (it flaps; changes not logged: {})", count - CHANGES)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_flaps_gets_ten_lines_and_then_one_with_its_last_state() {
        let (mut changes, start) = (Changes::default(), Instant(0));
        let lines = (0..100).filter_map(|turn| changes.admit(start, "r0".into(), turn.to_string()));
        assert_eq!(lines.count(), 10);
        assert_eq!(changes.admit(start, "r1".into(), "is up".into()).unwrap(), "r1 is up");
        assert_eq!(changes.sum_up(start + QUIET / 2).count(), 0);
        assert!(changes.sum_up(start + QUIET).eq(["r0 99 (it flaps; changes not logged: 90)"]));
        assert!(changes.admit(start + QUIET, "r0".into(), "is up".into()).is_some());
    }
}
