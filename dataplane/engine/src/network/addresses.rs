//! Chooses which of an interface's addresses a rail uses. This module has no I/O.

use std::net::IpAddr;

use senic_config::Config;
use senic_host::Address;

/// For how many of the peers' addresses a route is looked up, at most, to judge one local address.
pub(super) const MAX_LOOKUPS: usize = 32;

/// Chooses at most one address of each family from `assigned`, which is in the kernel's order.
///
/// Peers send to the addresses in this node's own `[[peer]]` entry, so if the interface has any of
/// those, they are the choice. Otherwise a stable address that reaches a peer is. `in_use` are the
/// addresses of the rail if it is open, and `has_route` tells whether the interface has a route from
/// one address to another.
pub(super) fn choose(
    assigned: &[Address],
    in_use: &[IpAddr],
    config: &Config,
    has_route: impl Fn(IpAddr, IpAddr) -> bool,
) -> Vec<IpAddr> {
    let peers = config.peers.iter().flat_map(|peer| &peer.addresses).map(|address| address.ip());
    let is_in_use = |own: &Address| in_use.contains(&own.net.addr());
    let is_listed = |own: &Address| {
        let mut listed = config.own_entry.iter().flat_map(|entry| &entry.addresses);
        listed.any(|address| address.ip() == own.net.addr())
    };
    let has_neighbour = |own: &Address| peers.clone().any(|peer| own.net.contains(&peer));
    let reaches_peer = |own: &Address| {
        let same_family = peers.clone().filter(|peer| peer.is_ipv4() == own.net.addr().is_ipv4());
        has_neighbour(own)
            || same_family.take(MAX_LOOKUPS).any(|peer| has_route(own.net.addr(), peer))
    };
    // An address stays in use when it is deprecated, since the peers know it.
    let rank = |own: &&Address| {
        (!own.is_global, own.is_transient && !is_in_use(own), !has_neighbour(own), !is_in_use(own))
    };
    let best_of_each_family = |is_candidate: &dyn Fn(&Address) -> bool| {
        let best = |is_ipv4| {
            let family = assigned.iter().filter(|own| own.net.addr().is_ipv4() == is_ipv4);
            family.filter(|own| is_candidate(own)).min_by_key(rank).map(|own| own.net.addr())
        };
        Some(Vec::from_iter([true, false].into_iter().filter_map(best)))
            .filter(|best| !best.is_empty())
    };
    best_of_each_family(&is_listed)
        .or_else(|| best_of_each_family(&|own| is_in_use(own) || reaches_peer(own)))
        .or_else(|| best_of_each_family(&|_| true))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice among `assigned`, in which `~` marks a transient address, `!` a link-scoped one, and
    /// `*` one in use. The own entry has the address `own`, and the one peer has `peer`.
    fn choice(assigned: &str, own: &str, peer: &str) -> String {
        let entry =
            |name, address| format!("[[peer]]\nname = '{name}'\naddresses = ['{address}']\n");
        let text = format!(
            "name = 'a'\nsecret_file = 's'\n[[rail]]\ninterface = 'r0'\n{}{}",
            entry("a", own),
            entry("b", peer)
        );
        let config = Config::parse(&text, "a.toml".as_ref()).unwrap();
        let parse = |word: &str| Address {
            net: word.trim_start_matches(['~', '!', '*']).parse().unwrap(),
            is_global: !word.contains('!'),
            is_transient: word.contains('~'),
        };
        let words = assigned.split(' ');
        let in_use = Vec::from_iter(
            words.clone().filter(|word| word.contains('*')).map(|word| parse(word).net.addr()),
        );
        let chosen = choose(&Vec::from_iter(words.map(parse)), &in_use, &config, |_, _| true);
        Vec::from_iter(chosen.iter().map(IpAddr::to_string)).join(" ")
    }

    #[test]
    fn the_listed_address_wins_and_then_a_stable_one_near_the_peers() {
        for (assigned, own, peer, expected) in [
            ("!169.254.7.7/16 10.0.0.1/24", "10.0.0.1", "10.0.0.2", "10.0.0.1"),
            ("*10.0.0.9/24 10.0.0.1/24 fd00::1/64", "10.0.0.1", "fd00::2", "10.0.0.1"),
            ("10.0.0.9/24 ~fd00::1/64", "fd00::1", "fd00::2", "fd00::1"),
            ("!*169.254.7.7/16 10.1.0.1/24", "192.0.2.1", "10.0.0.2", "10.1.0.1"),
            ("10.1.0.1/24 10.0.0.1/24", "192.0.2.1", "10.0.0.2", "10.0.0.1"),
            ("~fd00::7/64 fd00::1/64 10.0.0.1/24", "192.0.2.1", "fd00::2", "fd00::1"),
            ("fd00::7/64 ~*fd00::1/64", "192.0.2.1", "fd00::2", "fd00::1"),
            ("*10.0.0.1/24 fd00::1/64", "192.0.2.1", "10.0.0.2", "10.0.0.1"),
            ("10.0.0.1/24 fd00::1/64", "192.0.2.1", "10.0.0.2", "10.0.0.1"),
            ("fd00::1/64", "192.0.2.1", "10.0.0.2", "fd00::1"),
        ] {
            assert_eq!(choice(assigned, own, peer), expected, "{assigned}");
        }
    }
}
