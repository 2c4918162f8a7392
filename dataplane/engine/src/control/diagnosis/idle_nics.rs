//! Finds the NICs of this node and of a peer that should be in a working path and are in none, and
//! pairs them up so that each shows as one path that is down.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use senic_ipc::cluster::RailReport;

/// One of the peer's addresses, with what is known of the NIC behind it.
pub(super) struct Remote<'a> {
    pub(super) address: SocketAddr,
    /// The same for two addresses of one NIC.
    pub(super) nic: IpAddr,
    /// The peer's own description of the rail, if it has given one.
    pub(super) rail: Option<&'a RailReport>,
    /// The peer has said which addresses it has, and this is none of them.
    pub(super) is_missing: bool,
}

/// Returns the pairs of a rail and an address to show. `listed` are the NICs of the paths that are shown
/// already, and `has_route` tells whether a rail has a route to an address.
///
/// A NIC without a route is left out, since two nodes need not share all of their networks. That does
/// not hold for a rail with an outage, which has no routes, or for an address that the peer lacks.
pub(super) fn pair_up<'a>(
    rails: &'a [RailReport],
    remotes: &'a [Remote],
    mut listed: Vec<(&'a str, IpAddr)>,
    has_route: impl Fn(&RailReport, SocketAddr) -> bool,
) -> Vec<(&'a RailReport, &'a Remote<'a>)> {
    let remotes = remotes.iter().filter(|remote| remote.rail.is_none_or(|rail| !rail.disabled));
    let with_remotes = |rail| {
        let has_route = &has_route;
        remotes.clone().map(move |remote| (rail, remote, has_route(rail, remote.address)))
    };
    let mut candidates =
        Vec::from_iter(rails.iter().filter(|rail| !rail.disabled).flat_map(with_remotes));
    candidates.sort_by_key(|&(rail, remote, is_routed)| {
        Reverse((is_routed, common_prefix(&rail.addresses, remote.address.ip())))
    });
    let mut pairs = Vec::new();
    for needs_both_idle in [true, false] {
        for &(rail, remote, is_routed) in &candidates {
            let rail_is_idle = listed.iter().all(|&(name, _)| name != rail.name);
            let remote_is_idle = listed.iter().all(|&(_, nic)| nic != remote.nic);
            let is_due = rail_is_idle && (is_routed || rail.outage.is_some())
                || remote_is_idle && (is_routed || remote.is_missing);
            if is_due && (!needs_both_idle || rail_is_idle && remote_is_idle) {
                listed.push((&rail.name, remote.nic));
                pairs.push((rail, remote));
            }
        }
    }
    pairs
}

/// How many leading bits `to` shares with the closest of `addresses`.
fn common_prefix(addresses: &[IpAddr], to: IpAddr) -> Option<u32> {
    let shared = |&from| match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => Some((from.to_bits() ^ to.to_bits()).leading_zeros()),
        (IpAddr::V6(from), IpAddr::V6(to)) => Some((from.to_bits() ^ to.to_bits()).leading_zeros()),
        _ => None,
    };
    addresses.iter().filter_map(shared).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This node has the address 10.0.N.1 on the rail rN, and reaches only 10.0.N.x by it.
    fn rail(net: u8) -> RailReport {
        let addresses = vec![[10, 0, net, 1].into()];
        RailReport { name: format!("r{net}"), addresses, ..RailReport::default() }
    }

    fn remote<'a>(net: u8, host: u8) -> Remote<'a> {
        let address = SocketAddr::from(([10, 0, net, host], 7364));
        Remote { address, nic: address.ip(), rail: None, is_missing: false }
    }

    /// The pairs to show beside a working path from r0 to 10.0.0.2.
    fn shown(second_rail: RailReport, second_remote: Remote) -> Vec<String> {
        let (rails, remotes) = ([rail(0), second_rail], [remote(0, 2), second_remote]);
        let has_route = |rail: &RailReport, to: SocketAddr| {
            rail.outage.is_none() && common_prefix(&rail.addresses, to.ip()) >= Some(24)
        };
        let pairs = pair_up(&rails, &remotes, vec![("r0", remotes[0].nic)], has_route);
        pairs.iter().map(|(rail, remote)| format!("{} {}", rail.name, remote.nic)).collect()
    }

    #[test]
    fn each_nic_that_should_work_is_shown_once() {
        assert_eq!(shown(rail(1), remote(1, 2)), ["r1 10.0.1.2"]);
        assert_eq!(shown(rail(5), remote(0, 3)), ["r0 10.0.0.3"]);
        assert_eq!(shown(rail(1), Remote { is_missing: true, ..remote(9, 2) }), ["r1 10.0.9.2"]);
        let without_link = RailReport { outage: Some("has no link".into()), ..rail(1) };
        assert_eq!(shown(without_link, remote(1, 2)), ["r1 10.0.1.2"]);
    }

    #[test]
    fn a_nic_that_is_disabled_or_on_another_network_is_not_shown() {
        let disabled = RailReport { disabled: true, ..rail(1) };
        assert!(shown(rail(1), remote(2, 2)).is_empty());
        assert!(shown(disabled.clone(), remote(1, 2)).is_empty());
        assert!(shown(rail(1), Remote { rail: Some(&disabled), ..remote(1, 2) }).is_empty());
        assert!(shown(rail(5), Remote { nic: remote(0, 2).nic, ..remote(0, 3) }).is_empty());
    }
}
