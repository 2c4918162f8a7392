//! Watches one connected peer: marks its slow and lossy paths, logs the paths that never come up, and
//! asks the peer about its rails while one of them is idle.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use senic_ipc::cluster::RailReport;
use senic_ipc::comparison::Measured;
use senic_transport::{Instant, PathState, PathStats, PathView, PeerId, PeerView, QuestionId};

use super::marks::{Marks, PathMarks};
use super::paths;
use crate::control::history::{Severity, Subject};
use crate::control::interval::{Interval, Reading, traffic};
use crate::control::node::Node;
use crate::control::questions::{self, ANSWER_TIMEOUT, Ask};

/// The time between two questions about the peer's rails. It doubles from the first to the last.
const FIRST_ASK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_ASK_INTERVAL: Duration = Duration::from_secs(8);

/// A path that has not come up is logged at this tick, when it is no longer just starting.
const TICKS_TO_LOG: u8 = 3;

#[derive(Default)]
pub(super) struct PeerWatch {
    /// The peer's rails, as it has last described them. Empty while all of its addresses work.
    pub(super) rails: Vec<RailReport>,
    /// The question about those that is under way.
    pub(super) asking: Option<QuestionId>,
    ask_at: Instant,
    ask_interval: Duration,
    /// By this node's id for the path.
    pub(super) paths: HashMap<u64, PathWatch>,
    /// For how many ticks each path that has never worked has been listed.
    never_up: HashMap<(String, SocketAddr), u8>,
}

#[derive(Default)]
pub(super) struct PathWatch {
    pub(super) marks: PathMarks,
    /// The marks as of the last line in the log.
    logged: Marks,
    last_tick: Option<Reading>,
    /// The counters that `last_tick` was read from. A path that is set up again keeps its id, but its
    /// counters are new.
    counters: Weak<PathStats>,
}

impl PeerWatch {
    /// Has the peer asked about its rails at the next tick, if one of them is idle then.
    pub(super) fn on_path_change(&mut self) {
        (self.ask_at, self.ask_interval) = Default::default();
    }

    pub(super) fn ask_for_rails(&mut self, node: &mut Node, now: Instant, peer: PeerId) {
        if self.asking.is_none() && self.ask_at <= now {
            self.asking = questions::ask(node, now, peer, &Ask::Rails, ANSWER_TIMEOUT).ok();
            self.ask_interval = (2 * self.ask_interval).clamp(FIRST_ASK_INTERVAL, MAX_ASK_INTERVAL);
            self.ask_at = now + self.ask_interval;
        }
    }

    /// `rails` are this node's, and `index` is the peer's in the configuration.
    pub(super) fn tick(
        &mut self,
        node: &mut Node,
        now: Instant,
        rails: &[RailReport],
        (peer, index): (PeerId, usize),
    ) {
        let Some(view) = node.control.peer(peer) else { return };
        let entry = &node.config.peers[index];
        let is_working = |address: &SocketAddr| {
            let mut paths = view.paths.iter().filter(|path| path.route.address == *address);
            paths.any(|path| path.stats.state() == PathState::Up)
        };
        let has_idle_address = !entry.addresses.iter().all(is_working);
        let earlier = std::mem::take(&mut self.never_up);
        for listed in paths::list(node, (rails, &self.rails), entry, &view) {
            let Some(trouble) = listed.trouble.as_ref().filter(|_| !listed.has_worked()) else {
                continue;
            };
            let key = (listed.rail.clone(), listed.address);
            let ticks = earlier.get(&key).unwrap_or(&0).saturating_add(1);
            if ticks == TICKS_TO_LOG {
                let subject = Subject::path(view.name.as_str(), &listed.rail, listed.address.ip());
                node.history.log(Severity::Warning, subject, &format!("is down: {trouble}"));
            }
            self.never_up.insert(key, ticks);
        }
        if has_idle_address {
            self.ask_for_rails(node, now, peer);
        } else {
            self.rails.clear();
        }
        self.mark_paths(node, now, rails, (peer, &view));
    }

    fn mark_paths(
        &mut self,
        node: &mut Node,
        now: Instant,
        rails: &[RailReport],
        (peer, view): (PeerId, &PeerView),
    ) {
        self.paths.retain(|id, _| view.paths.iter().any(|path| path.ids[0] == *id));
        let measure = |path| {
            let (measured, was_saturated) = self.measure(node, now, rails, path)?;
            Some((measured, (path, was_saturated)))
        };
        let (all, paths): (Vec<_>, Vec<_>) = view.paths.iter().filter_map(measure).unzip();
        for (measured, (PathView { ids: [own_id, peers_id], .. }, was_saturated)) in
            all.iter().zip(paths)
        {
            let watch = self.paths.entry(*own_id).or_default();
            if let Some(marks) = watch.marks.judge(now, (measured, &all), was_saturated) {
                let tell = Ask::Mark { path: *peers_id, marks };
                let _ = questions::ask(node, now, peer, &tell, 4 * ANSWER_TIMEOUT);
            }
            let marks = watch.marks.get(now);
            for (severity, what) in changes(std::mem::replace(&mut watch.logged, marks), marks) {
                let subject = Subject::path(view.name.as_str(), &measured.rail, measured.address);
                node.history.log(severity, subject, what);
            }
        }
    }

    /// What a path has carried since the last tick, and whether the network has limited that. `None` if
    /// the path has not been up for so long.
    fn measure(
        &mut self,
        node: &Node,
        now: Instant,
        rails: &[RailReport],
        PathView { ids, route, stats, .. }: &PathView,
    ) -> Option<(Measured, bool)> {
        let watch = self.paths.entry(ids[0]).or_default();
        if !std::mem::replace(&mut watch.counters, Arc::downgrade(stats)).ptr_eq(&watch.counters) {
            watch.last_tick = None;
        }
        let reading = (stats.state() == PathState::Up).then(|| Reading::of(now, stats));
        let Some((before, after)) = std::mem::replace(&mut watch.last_tick, reading).zip(reading)
        else {
            watch.marks.on_down();
            return None;
        };
        let interval = Interval::between([before].into_iter(), after);
        let was_saturated = interval.limit() == "network";
        let (recent, rail) =
            (traffic(stats.counts(), &[interval]).recent, node.network.name(route.rail));
        let measured = Measured {
            link_mbit_s: rails.iter().find(|own| own.name == rail).and_then(|own| own.speed_mbit_s),
            rail,
            address: route.address.ip(),
            mbit_s: recent.tx_mbit_s,
            loss: watch.marks.add_loss(recent.loss),
        };
        Some((measured, was_saturated))
    }
}

/// The log's words for a change of marks.
fn changes(old: Marks, new: Marks) -> impl Iterator<Item = (Severity, &'static str)> {
    let change = |was, is, [set, cleared]: [&'static str; 2]| match (was, is) {
        (false, true) => Some((Severity::Warning, set)),
        (true, false) => Some((Severity::Info, cleared)),
        _ => None,
    };
    let slow =
        ["is slow: another path carries over four times as much", "has not been slow lately"];
    let lossy = ["is lossy: it keeps losing packets", "has not been lossy lately"];
    change(old.slow, new.slow, slow).into_iter().chain(change(old.lossy, new.lossy, lossy))
}
