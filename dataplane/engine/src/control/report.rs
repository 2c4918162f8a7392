//! Builds the status and latency reports, and the explanations of faults that users see.

use std::collections::HashMap;
use std::time::Duration;

use senic_ipc::cluster::RailReport;
use senic_ipc::latency::{Latency, RailLatency, quantile};
use senic_ipc::status::{List, Path, Peer, Percentiles, Rail, State, Status};
use senic_transport::{Instant, Mixup, PathState, PathView, PeerId, PeerView, Route};
use senic_wire::{Cipher, DropReason, Fault, Hello, RELEASE, RailId, WorkerId};

use super::diagnosis::{self, Listed, Marks};
use super::interval::{Interval, microseconds, traffic};
use super::node::Node;
use super::sampler::RttHistogram;
use crate::hand_over::format::PathKey;

/// With more peers than this that are not connected, the status shows no paths for them. Those would
/// double its size and the number of metrics, and say nothing new.
const MAX_ABSENT_PEERS_WITH_PATHS: usize = 256;

/// The report for `senicctl status`. `listeners` are the ports on which clients listen.
pub(super) fn status(now: Instant, node: &Node, mut listeners: Vec<u16>) -> Status {
    listeners.sort_unstable();
    let (rails, membership) = (node.network.rail_reports(), &node.config.membership);
    let absent_peers = node.config.peers.len().saturating_sub(node.diagnosis.connected_peers());
    let peer = |entry: &senic_config::Peer| {
        let id = node.peers.id(entry.name)?;
        let view = node.control.peer(id)?;
        let has_paths = view.connected || absent_peers <= MAX_ABSENT_PEERS_WITH_PATHS;
        let paths = has_paths.then(|| paths(now, node, &rails, (id, entry), &view));
        Some(peer(node, entry, &view, paths.unwrap_or_default()))
    };
    let tunnel_addresses = node.config.tunnel.iter().flat_map(|tunnel| &tunnel.addresses);
    let rail = |(rail, key, workers): (Rail, _, &[WorkerId])| {
        let loads = workers.iter().map(|&worker| node.sampler.load(now, &node.runtime, worker));
        let (totals, intervals) = node.sampler.rail(now, &key);
        Rail { load: loads.fold(0.0, f64::max), traffic: traffic(totals, &intervals), ..rail }
    };
    Status {
        version: 1,
        name: node.config.name.to_string(),
        release: RELEASE.into(),
        public_key: node.credentials.identity.public_key().to_string(),
        cipher_library: node.cipher_library.name().into(),
        channels: node.channels.budget.channels().count() + node.local_channels.ends.len(),
        listeners,
        rules: node.network.filter.rule_count(),
        rails: node.network.status().map(rail).collect(),
        absent_rails: node.network.absent(),
        peers: node.config.peers.iter().filter_map(peer).collect(),
        drops: node.drops().into(),
        percentile_window_s: node.sampler.percentile_window(now).as_secs_f64(),
        tunnel_addresses: tunnel_addresses.map(|net| net.addr()).collect(),
        list: membership.list.as_ref().and_then(|list| List::of(list.id())),
        blocked: membership.blocked.iter().map(ToString::to_string).collect(),
        strangers: node.diagnosis.strangers.iter().copied().collect(),
        mistakes: diagnosis::mistakes(node),
    }
}

fn paths(
    now: Instant,
    node: &Node,
    rails: &[RailReport],
    (peer, entry): (PeerId, &senic_config::Peer),
    view: &PeerView,
) -> Vec<Path> {
    let status = |listed: Listed| {
        let Some(view) = listed.path else { return listed.into_absent_path() };
        let Marks { slow, lossy } = node.diagnosis.marks(now, peer, view);
        let path = path(node, view, node.sampler.recent_interval(now, &view.stats));
        Path { trouble: listed.trouble.filter(|_| path.state == State::Down), slow, lossy, ..path }
    };
    diagnosis::list_paths(node, rails, (peer, entry), view).into_iter().map(status).collect()
}

pub(super) fn is_up(peer: &PeerView) -> bool {
    peer.paths.iter().any(|path| path.stats.state() == PathState::Up)
}

fn peer(node: &Node, entry: &senic_config::Peer, view: &PeerView, paths: Vec<Path>) -> Peer {
    let (up, hello) = (paths.iter().any(|path| path.state == State::Up), view.hello.as_ref());
    Peer {
        name: view.name.to_string(),
        state: if up { State::Up } else { State::Down },
        handshakes: view.handshakes,
        cipher: view.cipher.map(|cipher| cipher.name().into()),
        release: hello.map(|hello| hello.release.to_string()),
        protocol: hello.and_then(|hello| Hello::VERSIONS.highest_shared(hello.versions)),
        peer_list_differs: view.peer_list_differs,
        list: List::of(view.signed_list),
        public_keys: entry.public_keys.iter().map(ToString::to_string).collect(),
        addresses: entry.addresses.clone(),
        tunnel_ips: entry.tunnel_ips.iter().map(ToString::to_string).collect(),
        trouble: (!up).then(|| unreachable_cause(node, view)),
        paths,
    }
}

/// The status of one path, with its rates taken from `interval`.
pub(super) fn path(
    node: &Node,
    PathView { route, stats, .. }: &PathView,
    interval: Interval,
) -> Path {
    let mut rtts = RttHistogram::new();
    node.sampler.add_recent_rtts(stats, &mut rtts);
    let rtts = Vec::from_iter(rtts);
    let [p50, p99, p999] =
        [0.5, 0.99, 0.999].map(|share| microseconds(Duration::from_nanos(quantile(&rtts, share))));
    let is_up = stats.state() == PathState::Up;
    Path {
        rail: node.network.name(route.rail),
        worker: route.shards[0].into(),
        address: route.address.ip(),
        port: route.destination().port(),
        state: if is_up { State::Up } else { State::Down },
        packet_size: stats.packet_size(),
        max_packet_size: stats.max_packet_size,
        window: Some(stats.window()).filter(|&bytes| bytes > 0),
        limit: if is_up { interval.limit() } else { "network" }.into(),
        traffic: traffic(node.sampler.path_totals(&path_key(node, *route), stats), &[interval]),
        rtt_us: Percentiles { p50, p99, p999 },
        trouble: None,
        slow: false,
        lossy: false,
    }
}

pub(super) fn path_key(node: &Node, route: Route) -> PathKey {
    (node.network.rail_key(route.rail), route.shards[0], route.destination())
}

/// The recent round-trip times by rail, over the paths that exist now. `only` limits the report to
/// one peer.
pub(super) fn latency(now: Instant, node: &Node, only: Option<PeerId>) -> Latency {
    let mut rails = HashMap::<_, RttHistogram>::new();
    let peers = node.peers.ids().filter(|&peer| only.is_none_or(|only| only == peer));
    for path in peers.filter_map(|peer| node.control.peer(peer)).flat_map(|view| view.paths) {
        node.sampler.add_recent_rtts(&path.stats, rails.entry(path.route.rail).or_default());
    }
    by_rail(node, node.sampler.percentile_window(now), |rail| {
        rails.remove(&rail).unwrap_or_default()
    })
}

/// The round-trip times by rail since the engine started, closed paths included.
pub(super) fn latency_totals(now: Instant, node: &Node) -> Latency {
    by_rail(node, now - Instant(0), |rail| node.sampler.all_rtts(&node.network.rail_key(rail)))
}

/// A latency report with a histogram for each open rail. `window` is the time that they cover.
fn by_rail(node: &Node, window: Duration, mut rtts: impl FnMut(RailId) -> RttHistogram) -> Latency {
    let rail = |id| RailLatency { rail: node.network.name(id), rtt_ns: Vec::from_iter(rtts(id)) };
    Latency {
        version: 1,
        window_s: window.as_secs_f64(),
        rails: node.network.ids().map(rail).collect(),
    }
}

/// Why a peer does not answer, or the likely causes.
pub(super) fn unreachable_cause(node: &Node, peer: &PeerView) -> String {
    match peer.handshake_error {
        _ if peer.routes == 0 => "no rail that is up has a route to any of its addresses".into(),
        _ if peer.connected => {
            "all of its paths are silent: it has died, or the network has".into()
        }
        Some(reason) => {
            format!("its handshake is dropped because {}", explain_drop(node, peer, reason))
        }
        None if peer.last_fault == Some(Fault::RemovedByPeer) => {
            "it has removed this node, or its key, from its list".into()
        }
        None if peer.last_fault == Some(Fault::PeerShutDown) => {
            "its senicd has shut down, and has not come back with this node in its list".into()
        }
        None => "senicd may not run there, a firewall may block its port, or its configuration \
            may lack this node's address or public key; its log names a wrong one"
            .into(),
    }
}

/// Why one of the peer's packets was dropped.
pub(super) fn explain_drop(node: &Node, peer: &PeerView, reason: DropReason) -> String {
    let name = peer.name;
    match (&peer.hello, peer.mixup.filter(|_| reason.blames_key_or_name())) {
        (_, Some(Mixup::SentBy(other))) => format!(
            "it comes from {other}: this node lists {other}'s address for {name}; are their addresses \
            swapped?"
        ),
        (_, Some(Mixup::MeantFor(other))) => format!(
            "it is meant for {other}: {name} lists this node's address for {other}; are their addresses \
            swapped there?"
        ),
        (Some(hello), _) if reason == DropReason::Incompatible => {
            format!("{reason}: {}", describe_offers(&node.config.ciphers, hello))
        }
        _ => reason.to_string(),
    }
}

/// Describes the protocol versions and ciphers that each side offers, for a peer that is
/// incompatible. `ciphers` are this node's.
fn describe_offers(ciphers: &[Cipher], hello: &Hello) -> String {
    let names = |is_offered: &dyn Fn(Cipher) -> bool| {
        let known = Cipher::ALL.into_iter().filter(|&cipher| is_offered(cipher)).map(Cipher::name);
        known.map(String::from).reduce(|all, cipher| format!("{all} or {cipher}"))
    };
    let [own_ciphers, peers_ciphers] =
        [names(&|cipher| ciphers.contains(&cipher)), names(&|cipher| hello.offers(cipher))]
            .map(|names| names.unwrap_or("other ciphers".into()));
    let Hello { release, versions, .. } = hello;
    format!(
        "it runs senic {release} and offers {versions} with {peers_ciphers}; this node runs senic {RELEASE} and offers {} with {own_ciphers}",
        Hello::VERSIONS
    )
}

#[cfg(test)]
mod tests {
    use senic_wire::{BootId, Versions};

    use super::*;

    #[test]
    fn a_peer_with_no_shared_version_is_named_with_both() {
        let [name, release] = ["b", "9.0.0"].map(|text| text.parse().unwrap());
        let usual = Hello::new(BootId([0; 16]), name, name, &[Cipher::Aes128]);
        assert_eq!(
            describe_offers(&Cipher::ALL, &Hello { versions: Versions(0b1100), release, ..usual }),
            format!(
                "it runs senic 9.0.0 and offers versions 3, 4 with aes-128-gcm; \
                this node runs senic {RELEASE} and offers versions 1, 2 with aes-256-gcm or aes-128-gcm"
            )
        );
    }
}
