//! The node's state, in the words and JSON that users see.

use std::time::Duration;

use senic_ipc::status::{Path, Peer, Percentiles, State, Status};
use senic_transport::{PathState, PathView, PeerView};
use senic_wire::DropReason;

use super::node::Node;

pub(super) fn status(node: &Node, mut listeners: Vec<u16>) -> Status {
    listeners.sort_unstable();
    let drops = |reason: DropReason| {
        (reason.name().into(), node.control.drops(reason) + node.network.filter.drops(reason))
    };
    let peer = |entry: &senic_config::Peer| {
        Some(peer(node, entry, node.control.peer(*node.by_name.get(&entry.name)?)?))
    };
    Status {
        version: 1,
        name: node.config.name.to_string(),
        public_key: node.credentials.identity.public_key().to_string(),
        channels: node.budget.channels().count(),
        listeners,
        rules: node.network.filter.rule_count(),
        rails: node.network.status(),
        absent_rails: node.network.absent(),
        peers: node.config.peers.iter().filter_map(peer).collect(),
        drops: DropReason::ALL.map(drops).into(),
    }
}

fn peer(node: &Node, entry: &senic_config::Peer, mut view: PeerView) -> Peer {
    view.paths.sort_by_key(|path| (path.route.rail, path.route.address, path.route.shards));
    let paths: Vec<_> = view.paths.iter().map(|view| path(node, view)).collect();
    let up = paths.iter().any(|path| path.state == State::Up);
    Peer {
        name: view.name.to_string(),
        state: if up { State::Up } else { State::Down },
        handshakes: view.handshakes,
        cipher: view.cipher.map(|cipher| cipher.name().into()),
        peer_list_differs: view.roster_differs,
        public_keys: entry.public_keys.iter().map(ToString::to_string).collect(),
        addresses: entry.addresses.clone(),
        tunnel_ips: entry.tunnel_ips.iter().map(ToString::to_string).collect(),
        trouble: (!up).then(|| trouble(&view)),
        paths,
    }
}

fn path(node: &Node, PathView { route, stats, .. }: &PathView) -> Path {
    let [p50, p99, p999] = stats.rtt([0.5, 0.99, 0.999]).map(microseconds);
    Path {
        rail: node.network.interface(route.rail).into(),
        worker: route.shards[0].into(),
        address: route.address.ip(),
        state: if stats.state() == PathState::Up { State::Up } else { State::Down },
        packet_size: stats.packet_size(),
        tx_bytes: stats.tx_bytes(),
        rx_bytes: stats.rx_bytes(),
        retransmits: stats.retransmits(),
        rtt_us: Percentiles { p50, p99, p999 },
    }
}

/// To a tenth.
pub(super) fn microseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e7).round() / 10.0
}

/// Why a peer does not answer, or the likely causes.
pub(super) fn trouble(peer: &PeerView) -> String {
    match peer.trouble {
        _ if peer.routes == 0 => "no rail that is up has a route to any of its addresses".into(),
        _ if peer.connected => {
            "all of its paths are silent: it has died, or the network has".into()
        }
        Some(reason) => format!("its handshake is dropped because {reason}"),
        None => "senicd may not run there, a firewall may block its port, or its configuration \
            may lack this node's address or public key; its log names a wrong one"
            .into(),
    }
}
