//! A client's ping of a peer, which probes every path.

use std::time::Duration;

use senic_ipc::control::Reply;
use senic_ipc::status::Pong;
use senic_transport::{Instant, PathState, PeerId, Route};

use super::table::{Client, ClientId, Clients, Task};
use crate::control::interval::microseconds;
use crate::control::node::Node;

/// How long a ping waits for the paths to answer.
const PING_TIMEOUT: Duration = Duration::from_secs(1);

impl Clients {
    /// Sends the client's ping, if it has not been sent yet and a path to the peer is up.
    pub(super) fn try_ping(&mut self, now: Instant, node: &mut Node, id: ClientId) {
        let Some(Client { task: Task::Ping { peer, paths }, .. }) = self.clients.get_mut(&id)
        else {
            return;
        };
        let known = node.control.peer(*peer).map(|peer| peer.paths).unwrap_or_default();
        if paths.is_empty() && known.iter().any(|path| path.stats.state() == PathState::Up) {
            paths.extend(known.iter().map(|path| (path.route, None)));
            paths.sort_by_key(|(route, _)| (route.rail, route.address));
            node.control.ping(now, *peer);
            self.set_deadline(id, now + PING_TIMEOUT);
        }
    }

    /// Records one path's answer for every client that pings the peer, and replies to the clients
    /// whose paths have all answered.
    pub(in crate::control) fn on_pong(
        &mut self,
        node: &Node,
        peer: PeerId,
        route: Route,
        rtt: Duration,
    ) {
        for id in self.waiting_for_peer.get(&peer).cloned().unwrap_or_default() {
            if let Some(Client { task: Task::Ping { paths, .. }, .. }) = self.clients.get_mut(&id)
                && let Some((_, answer)) = paths.iter_mut().find(|(pinged, _)| *pinged == route)
            {
                *answer = Some(rtt);
                if paths.iter().all(|(_, answer)| answer.is_some()) {
                    let reply = pongs(node, paths);
                    self.reply_and_close(id, &reply);
                }
            }
        }
    }
}

/// The reply to a ping, from each path's round-trip time. `None` means that the path has not
/// answered.
pub(super) fn pongs(node: &Node, paths: &[(Route, Option<Duration>)]) -> Reply {
    let pong = |&(route, rtt): &(Route, Option<Duration>)| Pong {
        rail: node.network.name(route.rail),
        address: route.address.ip(),
        rtt_us: rtt.map(microseconds),
    };
    Reply::Pongs { paths: paths.iter().map(pong).collect() }
}
