//! Mirrors the kernel's routes and neighbours: where each rail's packets go next.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use senic_config::shell_word;
use senic_host::{Link, Mac, Neighbour, Netlink};
use senic_nic::{DpdkControl, RailInterface};
use senic_transport::{PeerId, Route};
use tracing::warn;

use super::Network;
use super::addresses::MAX_LOOKUPS;
use super::rail::{BackendState, RailState};

impl Network {
    /// Records the Ethernet address that a peer advertises for one of its IP addresses.
    pub(crate) fn learn_mac(&mut self, peer: PeerId, address: IpAddr, mac: Mac) {
        self.advertised_macs.insert(address, (peer, mac));
    }

    pub(crate) fn forget_macs(&mut self, peers: &HashSet<PeerId>) {
        self.advertised_macs.retain(|_, (owner, _)| !peers.contains(owner));
    }

    /// Asks the kernel again for each rail's link state.
    pub(crate) fn refresh_links(&mut self) {
        for RailState { entry, interface, .. } in self.rails.iter_mut().flatten() {
            let is_running = |link: Link| link.index == interface.link.index && link.running;
            interface.link.running = entry.dpdk.is_some()
                || self.netlink.link(&interface.interface).is_ok_and(is_running);
        }
    }

    /// Asks the kernel again for each rail's next hops to a peer's address. A `dpdk` rail's next hops
    /// come from its configuration.
    pub(crate) fn refresh_route(&mut self, to: IpAddr) {
        for RailState { entry, interface, next_hops, gateways, .. } in
            self.rails.iter_mut().flatten()
        {
            let (link, from) = (&interface.link, interface.local_address_for((to, 0).into()));
            let mut hops = match (&entry.dpdk, from.filter(|_| link.running)) {
                (Some(dpdk), _) => Vec::from_iter(dpdk.next_hop(to)),
                (None, Some(from)) => self.netlink.next_hops(link.index, from, to),
                (None, None) => Vec::new(),
            };
            if let Some(from) = from.filter(|_| hops.len() > 1) {
                let chosen = self.netlink.chosen_hop(link.index, from, to);
                hops.sort_by_key(|&hop| Some(hop) != chosen);
            }
            match hops.first() {
                Some(&hop) => next_hops.insert(to, hop),
                None => next_hops.remove(&to),
            };
            if hops.len() > 1 {
                gateways.insert(to, hops)
            } else {
                gateways.remove(&to)
            };
        }
    }

    /// Call it when the routes to all of the peers' `addresses` have been refreshed. Forgets any
    /// others, and looks for settings of the host that drop the rails' packets.
    pub(crate) fn finish_routes(&mut self, addresses: &HashSet<IpAddr>) {
        for RailState { interface, backend, next_hops, gateways, host_fault, .. } in
            self.rails.iter_mut().flatten()
        {
            next_hops.retain(|to, _| addresses.contains(to));
            gateways.retain(|to, _| addresses.contains(to));
            let fault = match backend {
                BackendState::Udp(_) | BackendState::Tcp => {
                    reverse_path_fault(&self.netlink, interface, next_hops)
                }
                BackendState::Xdp(_) => None,
                BackendState::Dpdk(control) => {
                    control.set_routes(next_hops.clone());
                    None
                }
            };
            if let Some(fault) = fault.as_ref().filter(|_| fault != *host_fault) {
                warn!("rail {}: {fault}", interface.interface);
            }
            *host_fault = fault;
        }
    }

    /// The routes to a peer with these addresses: one for each enabled rail and each address to
    /// which that rail has a next hop.
    pub(crate) fn routes(&self, addresses: &[SocketAddr]) -> Vec<Route> {
        let enabled = self.open_rails().filter(|(_, state)| state.setup.enabled);
        let routes = enabled.flat_map(|(rail, state)| {
            let reached =
                addresses.iter().filter(|address| state.next_hops.contains_key(&address.ip()));
            reached.map(move |&address| Route::new(rail, address))
        });
        routes.collect()
    }

    /// Copies the kernel's neighbour table to the rails that bypass the kernel. Also has the kernel
    /// resolve their next hops again, since it does not see those entries in use.
    pub(crate) fn refresh_neighbours(&mut self) -> io::Result<()> {
        let mut neighbours = self.netlink.neighbours()?;
        self.correct_arp_flux(&mut neighbours);
        for RailState { interface, backend, next_hops, gateways, hop_macs, macs, .. } in
            self.rails.iter_mut().flatten()
        {
            let (link, feed) = match &*backend {
                BackendState::Xdp(xdp) => (interface.link.index, &xdp.control.hops),
                BackendState::Dpdk(DpdkControl { kernel: Some((link, feed)), .. }) => (*link, feed),
                _ => continue,
            };
            let Some(own_mac) = interface.link.mac else { continue };
            let neighbour = |hop: IpAddr| neighbours.get(&(link, hop));
            for &hop in
                next_hops.values().chain(gateways.values().flatten()).collect::<HashSet<_>>()
            {
                if neighbour(hop).is_none_or(|entry| entry.needs_refresh) {
                    let _ = self.netlink.resolve(link, hop);
                }
            }
            for (&to, gateways) in &*gateways {
                let answers =
                    |&&hop: &&IpAddr| neighbour(hop).is_some_and(|entry| entry.mac.is_some());
                next_hops.extend(gateways.iter().find(answers).map(|&hop| (to, hop)));
            }
            // A neighbour that has stopped answering keeps its last Ethernet address, so that
            // probes reach it at once when its rail is repaired.
            let mac = |&hop: &IpAddr| {
                let last = || hop_macs.get(&hop).copied();
                Some((hop, neighbour(hop).and_then(|entry| entry.mac).or_else(last)?))
            };
            *hop_macs = next_hops.values().filter_map(mac).collect();
            let by_peer = next_hops.iter().filter_map(|(&to, hop)| Some((to, *hop_macs.get(hop)?)));
            let new = (own_mac, HashMap::from_iter(by_peer));
            if macs.as_ref() != Some(&new) {
                feed.publish(own_mac, new.1.clone());
                *macs = Some(new);
            }
        }
        Ok(())
    }

    /// Replaces a neighbour's Ethernet address with the one that the peer advertises, if ARP has
    /// given another NIC of the same peer. By default Linux answers ARP on any NIC for all of its
    /// addresses, so with several NICs on one subnet, all traffic could go to one of them.
    fn correct_arp_flux(&mut self, neighbours: &mut HashMap<(u32, IpAddr), Neighbour>) {
        let known: HashSet<_> = self.advertised_macs.values().collect();
        for (&(_, ip), Neighbour { mac, .. }) in neighbours {
            if let (Some(&(peer, advertised)), Some(answered)) =
                (self.advertised_macs.get(&ip), *mac)
                && answered != advertised
                && known.contains(&(peer, answered))
            {
                *mac = Some(advertised);
                if self.wrong_arp_logged.insert(ip) {
                    warn!(
                        "{ip}: another of that host's NICs answers ARP for it, so only xdp rails reach \
                        the right one; set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2 there"
                    );
                }
            }
        }
    }
}

/// Explains it if the kernel's `rp_filter` drops packets from peer addresses that the rail reaches.
fn reverse_path_fault(
    netlink: &Netlink,
    rail @ RailInterface { interface, link, .. }: &RailInterface,
    next_hops: &HashMap<IpAddr, IpAddr>,
) -> Option<String> {
    let own = *rail
        .addresses
        .iter()
        .find(|own| own.is_ipv4())
        .filter(|_| senic_host::has_strict_rp_filter(interface))?;
    let peers = BTreeSet::from_iter(next_hops.keys().copied().filter(IpAddr::is_ipv4));
    let peer = peers
        .into_iter()
        .take(MAX_LOOKUPS)
        .find(|&peer| netlink.fails_reverse_path(link.index, peer, own))?;
    let setting = shell_word(&format!("net/ipv4/conf/{interface}/rp_filter=2"));
    Some(format!(
        "the kernel's rp_filter drops packets from {peer} there, as its route back leaves by another \
        interface; run `sysctl {setting}`"
    ))
}
