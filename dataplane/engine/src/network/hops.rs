//! Mirrors the kernel's routes and neighbours: where each rail's packets go next.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use senic_host::{Mac, Neighbour};
use senic_nic::DpdkControl;
use senic_transport::{PeerId, Route};
use tracing::warn;

use super::Network;
use super::rail::{Driver, RailState};

impl Network {
    /// Notes the Ethernet address that a peer gives for one of its IP addresses.
    pub(crate) fn learn_mac(&mut self, peer: PeerId, address: IpAddr, mac: Mac) {
        self.claims.insert(address, (peer, mac));
    }

    pub(crate) fn forget_macs(&mut self, peers: &HashSet<PeerId>) {
        self.claims.retain(|_, (owner, _)| !peers.contains(owner));
    }

    /// Asks the kernel again for the links, and for the way to each address.
    pub(crate) fn refresh_routes(&mut self, addresses: impl Iterator<Item = IpAddr> + Clone) {
        for RailState { entry, site, driver, hops, .. } in self.rails.iter_mut().flatten() {
            if let (Driver::Dpdk(control), Some(dpdk)) = (driver, &entry.dpdk) {
                *hops = addresses.clone().filter_map(|to| Some((to, dpdk.next_hop(to)?))).collect();
                control.set_routes(hops.clone());
                continue;
            }
            match self.netlink.link(&site.interface) {
                Ok(link) if link.index == site.link.index => site.link.running = link.running,
                _ => site.link.running = false,
            }
            let hop = |to: IpAddr| {
                let from = site.facing((to, 0).into())?;
                Some((to, self.netlink.next_hop(site.link.index, from, to)?))
            };
            *hops = addresses.clone().filter(|_| site.link.running).filter_map(hop).collect();
        }
    }

    /// The routes to a peer with these addresses.
    pub(crate) fn routes(&self, addresses: &[SocketAddr]) -> Vec<Route> {
        let enabled = self.open_rails().filter(|(_, state)| state.setup.enabled);
        let routes = enabled.flat_map(|(rail, state)| {
            let reached = addresses.iter().filter(|address| state.hops.contains_key(&address.ip()));
            reached.map(move |&address| Route::new(rail, address))
        });
        routes.collect()
    }

    /// Mirrors the kernel's neighbours to the rails that bypass it, and keeps those entries
    /// alive: the kernel does not see them in use.
    pub(crate) fn refresh_neighbours(&mut self) -> io::Result<()> {
        let mut neighbours = self.netlink.neighbours()?;
        self.correct(&mut neighbours);
        for RailState { site, driver, hops, macs, .. } in self.rails.iter_mut().flatten() {
            let (link, feed) = match &*driver {
                Driver::Xdp(xdp) => (site.link.index, &xdp.control.hops),
                Driver::Dpdk(DpdkControl { kernel: Some((link, feed)), .. }) => (*link, feed),
                _ => continue,
            };
            let Some(own) = site.link.mac else { continue };
            let neighbour = |hop: IpAddr| neighbours.get(&(link, hop));
            for &hop in hops.values().collect::<HashSet<_>>() {
                if neighbour(hop).is_none_or(|entry| entry.neglected) {
                    let _ = self.netlink.resolve(link, hop);
                }
            }
            // A neighbour that has stopped answering keeps its address, so that probes find it at
            // once when its rail is repaired.
            let mac = |(&to, &hop): (&IpAddr, &IpAddr)| {
                let last = || macs.as_ref()?.1.get(&to).copied();
                Some((to, neighbour(hop).and_then(|entry| entry.mac).or_else(last)?))
            };
            let new = (own, hops.iter().filter_map(mac).collect::<HashMap<_, _>>());
            if macs.as_ref() != Some(&new) {
                feed.publish(own, new.1.clone());
                *macs = Some(new);
            }
        }
        Ok(())
    }

    /// By default Linux answers ARP on any NIC for all of its addresses. With several on one
    /// subnet, all traffic may then go to one of them.
    fn correct(&mut self, neighbours: &mut HashMap<(u32, IpAddr), Neighbour>) {
        let known: HashSet<_> = self.claims.values().collect();
        for (&(_, ip), Neighbour { mac, .. }) in neighbours {
            if let (Some(&(peer, own)), Some(answered)) = (self.claims.get(&ip), *mac)
                && answered != own
                && known.contains(&(peer, answered))
            {
                *mac = Some(own);
                if self.misdirected.insert(ip) {
                    warn!(
                        "{ip}: another of that host's NICs answers ARP for it, so only xdp rails reach \
                        the right one; set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2 there"
                    );
                }
            }
        }
    }
}
