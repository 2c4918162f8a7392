//! Finds what is wrong with the node's rails, paths and configuration, beyond what the transport
//! reports by itself. It looks once a second.

mod idle_nics;
mod marks;
mod node_report;
mod paths;
mod peer;

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use senic_ipc::cluster::RailReport;
use senic_transport::{ControlToEngine, Instant, PathState, PathView, PeerId, PeerView};
use senic_wire::limits::MAX_RAILS;

pub(super) use self::marks::Marks;
pub(super) use self::node_report::node_report;
pub(super) use self::paths::Listed;
use self::peer::PeerWatch;
use super::history::{Severity, Subject};
use super::node::Node;

const TICK: Duration = Duration::from_secs(1);

/// How many strangers' addresses are kept.
const STRANGERS: usize = 8;

/// The most characters that are kept of a peer's name for a rail, or of its words for an outage.
const MAX_PEERS_WORDS: usize = 200;

#[derive(Default)]
pub(super) struct Diagnosis {
    /// The peers that are connected.
    peers: HashMap<PeerId, PeerWatch>,
    /// This node's rails at the last tick.
    rails: Vec<RailReport>,
    /// The latest sources of senic packets that are no peer's address, newest first.
    pub(super) strangers: VecDeque<IpAddr>,
    /// The mistakes in the configuration, and the node's revision when they were looked for.
    mistakes: (Vec<String>, u64),
    tick_at: Instant,
}

impl Diagnosis {
    pub(super) fn connected_peers(&self) -> usize {
        self.peers.len()
    }

    pub(super) fn marks(&self, now: Instant, peer: PeerId, path: &PathView) -> Marks {
        let watch = self.peers.get(&peer).and_then(|peer| peer.paths.get(&path.ids[0]));
        watch.map(|watch| watch.marks.get(now)).unwrap_or_default()
    }

    /// Takes the marks that a peer has set on the path that this node knows by this id.
    pub(super) fn on_peers_marks(&mut self, now: Instant, peer: PeerId, path: u64, marks: Marks) {
        if let Some(watch) = self.peers.get_mut(&peer).and_then(|peer| peer.paths.get_mut(&path)) {
            watch.marks.set(now, marks);
        }
    }

    fn add_stranger(&mut self, address: IpAddr) {
        self.strangers.retain(|&known| known != address);
        self.strangers.push_front(address);
        self.strangers.truncate(STRANGERS);
    }
}

/// The paths to show for a peer. `rails` are this node's.
pub(super) fn list_paths<'a>(
    node: &Node,
    rails: &[RailReport],
    (peer, entry): (PeerId, &senic_config::Peer),
    view: &'a PeerView,
) -> Vec<Listed<'a>> {
    let peers_rails = node.diagnosis.peers.get(&peer).map_or(&[][..], |watch| &watch.rails);
    paths::list(node, (rails, peers_rails), entry, view)
}

/// What is wrong with the node's configuration, or with its list.
pub(super) fn mistakes(node: &Node) -> Vec<String> {
    node.diagnosis.mistakes.0.iter().cloned().chain(node.lists.mistakes()).collect()
}

pub(super) fn on_event(node: &mut Node, now: Instant, event: &ControlToEngine) {
    let peers = &mut node.diagnosis.peers;
    match *event {
        ControlToEngine::PeerUp(peer) | ControlToEngine::Rekeyed(peer) => {
            peers.entry(peer).or_default();
        }
        ControlToEngine::PeerDown(peer, _) => _ = peers.remove(&peer),
        ControlToEngine::Path { peer, state: PathState::Up, .. } => {
            peers.entry(peer).and_modify(PeerWatch::on_path_change);
        }
        ControlToEngine::Path { peer, .. } | ControlToEngine::PathClosed { peer, .. } => {
            with_watch(node, peer, |watch, node| {
                watch.on_path_change();
                watch.ask_for_rails(node, now, peer);
            });
        }
        ControlToEngine::Dropped { peer: None, route, .. } => {
            node.diagnosis.add_stranger(route.address.ip())
        }
        ControlToEngine::Answered(id, ref answer) => {
            let Some(watch) = peers.values_mut().find(|watch| watch.asking == Some(id)) else {
                return;
            };
            watch.asking = None;
            if let Some(rails) =
                answer.as_ref().ok().and_then(|json| serde_json::from_slice(json).ok())
            {
                watch.rails = made_safe(rails);
            }
        }
        _ => {}
    }
}

/// Bounds a peer's description of its rails, and makes its words safe for the log and a terminal.
fn made_safe(rails: Vec<RailReport>) -> Vec<RailReport> {
    let safe = |words: String| format!("{:.MAX_PEERS_WORDS$}", senic_config::plain(words));
    let rail = |rail: RailReport| RailReport {
        name: safe(rail.name),
        outage: rail.outage.map(safe),
        host_fault: None,
        ..rail
    };
    rails.into_iter().take(MAX_RAILS).map(rail).collect()
}

fn with_watch(node: &mut Node, peer: PeerId, change: impl FnOnce(&mut PeerWatch, &mut Node)) {
    if let Some(mut watch) = node.diagnosis.peers.remove(&peer) {
        change(&mut watch, node);
        node.diagnosis.peers.insert(peer, watch);
    }
}

/// Does what is due, and returns the next deadline.
pub(super) fn advance(node: &mut Node, now: Instant) -> Instant {
    if node.diagnosis.mistakes.1 != node.revision {
        find_mistakes(node);
        record_rails(node);
    }
    if now < node.diagnosis.tick_at {
        return node.diagnosis.tick_at;
    }
    node.diagnosis.tick_at = now + TICK;
    record_rails(node);
    let rails = node.diagnosis.rails.clone();
    if !node.diagnosis.peers.is_empty() {
        for index in 0..node.config.peers.len() {
            let Some(peer) = node.peers.id(node.config.peers[index].name) else { continue };
            with_watch(node, peer, |watch, node| watch.tick(node, now, &rails, (peer, index)));
        }
    }
    node.diagnosis.tick_at
}

/// Adds the strangers whose packets the filter has dropped lately.
pub(super) fn collect_strangers(node: &mut Node) {
    let strangers = node.network.filter.take_strangers();
    strangers.into_iter().for_each(|address| node.diagnosis.add_stranger(address));
}

fn find_mistakes(node: &mut Node) {
    let (config, own_key) = (&node.config, node.credentials.identity.public_key());
    let own_key = config.key_file.as_ref().map(|_| own_key);
    let mistakes = config.mistakes(own_key, &node.network.host_addresses());
    let mistakes = Vec::from_iter(mistakes.into_iter().map(|mistake| mistake.text));
    for new in mistakes.iter().filter(|mistake| !node.diagnosis.mistakes.0.contains(mistake)) {
        node.history.log(Severity::Warning, Subject::node(), new);
    }
    node.diagnosis.mistakes = (mistakes, node.revision);
    let is_peer = |ip| config.peers.iter().flat_map(senic_config::Peer::ips).any(|own| own == ip);
    node.diagnosis.strangers.retain(|&ip| !is_peer(ip));
}

/// Records an event for each rail whose state has changed.
fn record_rails(node: &mut Node) {
    let state = |rail: &RailReport| match (&rail.outage, rail.disabled) {
        (_, true) => (Severity::Info, "is disabled".into()),
        (Some(outage), _) => (Severity::Warning, outage.clone()),
        (None, false) => (Severity::Info, "is up".into()),
    };
    let earlier = std::mem::replace(&mut node.diagnosis.rails, node.network.rail_reports());
    for rail in &node.diagnosis.rails {
        let (severity, what) = state(rail);
        if earlier.iter().find(|old| old.name == rail.name).is_none_or(|old| state(old).1 != what) {
            node.history.record(severity, Subject::rail(&rail.name), &what);
        }
    }
    for old in earlier {
        if node.diagnosis.rails.iter().all(|rail| rail.name != old.name) {
            node.history.record(Severity::Info, Subject::rail(&old.name), "is removed");
        }
    }
}
