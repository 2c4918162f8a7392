//! Lists the paths to a peer as operators see them: those that work, and one that is down, with why,
//! for each NIC that should be in a working path and is in none.

use std::net::{IpAddr, SocketAddr};

use senic_config::{Peer, name_some};
use senic_ipc::cluster::RailReport;
use senic_ipc::status::{Path, State};
use senic_transport::{Count, PathState, PathView, PeerView};

use super::idle_nics::{Remote, pair_up};
use crate::control::node::Node;

/// A path to show.
pub(in crate::control) struct Listed<'a> {
    pub(in crate::control) rail: String,
    pub(in crate::control) address: SocketAddr,
    /// `None` if the two NICs have no path at all.
    pub(in crate::control) path: Option<&'a PathView>,
    /// `None` if the path is up.
    pub(in crate::control) trouble: Option<String>,
    /// The peer has said that it has no such address.
    pub(super) is_missing: bool,
}

impl Listed<'_> {
    pub(super) fn has_worked(&self) -> bool {
        self.path.is_some_and(|path| path.stats.counts()[Count::AckedBytes] > 0)
    }

    /// The status of a path that does not exist.
    pub(in crate::control) fn into_absent_path(self) -> Path {
        Path {
            rail: self.rail,
            worker: 0,
            address: self.address.ip(),
            port: self.address.port(),
            state: State::Down,
            packet_size: 0,
            max_packet_size: 0,
            window: None,
            limit: "network".into(),
            traffic: Default::default(),
            rtt_us: Default::default(),
            trouble: self.trouble,
            slow: false,
            lossy: false,
        }
    }
}

/// `rails` are this node's, and `peers_rails` are the peer's if it has described them.
pub(super) fn list<'a>(
    node: &Node,
    (rails, peers_rails): (&[RailReport], &[RailReport]),
    entry: &Peer,
    view: &'a PeerView,
) -> Vec<Listed<'a>> {
    let remotes = remotes(entry, view, peers_rails);
    let remote_at = |address| remotes.iter().find(|remote| remote.address == address);
    let is_up = |path: &PathView| path.stats.state() == PathState::Up;
    let peer_is_up = view.paths.iter().any(is_up);
    let trouble = |rail: &str, remote: Option<&Remote>, has_worked| {
        let outage = rails.iter().find(|own| own.name == rail).and_then(|own| own.outage.as_ref());
        match (outage, remote) {
            (Some(outage), _) => format!("its rail {outage}"),
            (_, Some(remote)) if peer_is_up => explain(remote, peers_rails, has_worked),
            _ => "the peer is down".into(),
        }
    };

    let mut paths = Vec::from_iter(&view.paths);
    paths
        .sort_by_key(|path| (!is_up(path), path.route.rail, path.route.address, path.route.shards));
    let mut listed = Vec::<Listed>::new();
    for path in paths {
        let PathView { route, .. } = path;
        let mut shown = listed.iter().filter_map(|listed| listed.path).map(|path| path.route);
        let has_new_nic =
            shown.clone().all(|it| (it.rail, it.shards[0]) != (route.rail, route.shards[0]))
                || shown.all(|it| it.destination() != route.destination());
        let (rail, address) = (node.network.name(route.rail), route.address);
        let is_missing = remote_at(address).is_some_and(|remote| remote.is_missing);
        let mut new = Listed { rail, address, path: Some(path), trouble: None, is_missing };
        if !is_up(path) {
            new.trouble = Some(trouble(&new.rail, remote_at(address), new.has_worked()));
        }
        listed.extend((is_up(path) || has_new_nic).then_some(new));
    }

    let nic_at = |address| remote_at(address).map_or(address.ip(), |remote| remote.nic);
    let nics = listed.iter().map(|listed| (&*listed.rail, nic_at(listed.address))).collect();
    let has_route = |rail: &RailReport, to: SocketAddr| node.network.has_route(&rail.name, to.ip());
    let idle = pair_up(rails, &remotes, nics, has_route).into_iter().map(|(rail, remote)| Listed {
        rail: rail.name.clone(),
        address: remote.address,
        path: None,
        is_missing: remote.is_missing,
        trouble: Some(trouble(&rail.name, Some(remote), false)),
    });
    listed.extend(Vec::from_iter(idle));
    let position = |name: &str| rails.iter().position(|rail| rail.name == name);
    listed.sort_by_key(|listed| (position(&listed.rail), listed.address));
    listed
}

fn remotes<'a>(entry: &Peer, view: &PeerView, peers_rails: &'a [RailReport]) -> Vec<Remote<'a>> {
    let rail_at = |ip: IpAddr| peers_rails.iter().find(|rail| rail.addresses.contains(&ip));
    let number_at = |address| view.rail_numbers.iter().find(|it| it.0 == address).map(|it| it.1);
    let share_a_nic = |one: SocketAddr, other: SocketAddr| {
        number_at(one).is_some_and(|number| number_at(other) == Some(number))
            || rail_at(one.ip()).is_some_and(|rail| rail.addresses.contains(&other.ip()))
    };
    // Behind NAT, the peer has none of the addresses that it is listed with.
    let has_listed_address = entry.ips().any(|ip| rail_at(ip).is_some());
    let remote = |&address: &SocketAddr| Remote {
        address,
        nic: entry.addresses.iter().find(|&&it| share_a_nic(address, it)).unwrap_or(&address).ip(),
        rail: rail_at(address.ip()),
        is_missing: has_listed_address && rail_at(address.ip()).is_none(),
    };
    entry.addresses.iter().map(remote).collect()
}

/// Why a rail that is in order does not reach this address of a peer that is up.
fn explain(remote: &Remote, peers_rails: &[RailReport], has_worked: bool) -> String {
    let outage_of = |rail: &RailReport| {
        rail.outage.as_ref().map(|outage| format!("the peer's rail {} {outage}", rail.name))
    };
    if remote.is_missing {
        let addresses = name_some(peers_rails.iter().flat_map(|rail| &rail.addresses));
        let outages = peers_rails.iter().filter_map(outage_of).map(|outage| format!("; {outage}"));
        return format!(
            "the peer has no such address, only {addresses}{}",
            String::from_iter(outages)
        );
    }
    remote.rail.and_then(outage_of).unwrap_or_else(|| match has_worked {
        true => "it has stopped answering".into(),
        false => format!(
            "it has never answered; a switch or a firewall may drop port {}, or the peer's list may \
            lack this rail's address",
            remote.address.port()
        ),
    })
}
