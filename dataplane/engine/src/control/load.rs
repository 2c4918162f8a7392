//! Load tests, which fill paths with padding and measure what they carry.

use std::net::SocketAddr;
use std::time::Duration;

use senic_ipc::admin::MAX_LOAD_TIME;
use senic_ipc::cluster::LoadTest;
use senic_ipc::status::Path;
use senic_transport::{Instant, Load, PathState, PathView};

use super::interval::{Interval, Reading};
use super::node::Node;
use super::report;

/// A load test that is under way.
pub(super) struct RunningLoad {
    pub(super) until: Instant,
    /// Each path, with its counters from before the test.
    paths: Vec<(PathView, Reading)>,
}

impl RunningLoad {
    pub(super) fn start(node: &mut Node, now: Instant, test: &LoadTest) -> Result<Self, String> {
        let peer = node.peers.find(&test.peer).map_err(|failure| failure.message)?;
        let only = |(rail, worker, to): &(String, usize, SocketAddr)| {
            node.network.find(rail).map(|rail| (rail, *worker, *to))
        };
        let only = test.path.as_ref().map(only).transpose().map_err(|error| error.to_string())?;
        let mut paths = node.control.peer(peer).map(|view| view.paths).unwrap_or_default();
        paths.retain(|PathView { route, stats, .. }| match only {
            Some(only) => only == (route.rail, route.shards[0].into(), route.destination()),
            None => stats.state() == PathState::Up,
        });
        paths.sort_by_key(|path| (path.route.rail, path.route.address, path.route.shards));
        if let Some((.., to)) = only.filter(|_| paths.is_empty()) {
            return Err(format!("the path to {to} has closed"));
        }
        let until = now + Duration::from_millis(test.lasts_ms).min(MAX_LOAD_TIME);
        let start = |path: PathView| {
            let load = Load::new(until, Duration::from_nanos(test.gap_ns));
            node.control.load(now, peer, path.route, load);
            let before = Reading::of(now, &path.stats);
            (path, before)
        };
        Ok(Self { until, paths: paths.into_iter().map(start).collect() })
    }

    /// The paths' statistics for the time since the start.
    pub(super) fn results(&self, node: &Node, now: Instant) -> Vec<Path> {
        let result = |(path, before): &(PathView, Reading)| {
            let interval = Interval::between([*before].into_iter(), Reading::of(now, &path.stats));
            report::path(node, path, interval)
        };
        self.paths.iter().map(result).collect()
    }
}
