//! The control thread's view of the rails: how each was opened, and where its packets go next.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use senic_config::{Backend, Config};
use senic_host::{Mac, Netlink};
use senic_ipc::status;
use senic_nic::{Rail, Site, UdpRail, XdpControl, XdpRail};
use senic_transport::Route;
use senic_wire::RailId;
use tracing::{info, warn};

use crate::about;

/// IPv6's least, which every path is taken to carry.
const LEAST_MTU: usize = 1280;

pub(crate) struct Network {
    netlink: Netlink,
    rails: Vec<RailState>,
}

struct RailState {
    site: Site,
    core: Option<usize>,
    xdp: Option<XdpControl>,
    fallback: Option<String>,
    /// The next hop for each peer address that has a route here.
    hops: HashMap<IpAddr, IpAddr>,
    /// What the worker was last told: the rail's Ethernet address, and one for each peer address.
    macs: Option<(Mac, HashMap<IpAddr, Mac>)>,
}

impl Network {
    /// Returns the workers' halves too.
    pub(crate) fn open(
        config: &Config,
        core: impl Fn(usize) -> Option<usize>,
    ) -> io::Result<(Self, Vec<Rail>)> {
        let netlink = Netlink::new()?;
        let peers: Vec<_> =
            config.peers.iter().flat_map(|peer| &peer.addresses).map(SocketAddr::ip).collect();
        let open = |(place, rail): (usize, &senic_config::Rail)| {
            let opened = locate(&netlink, rail, config.port)
                .and_then(|site| RailState::open(site, rail.backend, &peers, core(place)));
            opened.map_err(|error| about(format_args!("rail {}", rail.interface), error))
        };
        let (rails, halves) =
            config.rails.iter().enumerate().map(open).collect::<io::Result<_>>()?;
        Ok((Self { netlink, rails }, halves))
    }

    pub(crate) fn mtus(&self) -> impl Iterator<Item = usize> {
        self.rails.iter().map(|rail| rail.site.link.mtu)
    }

    pub(crate) fn interface(&self, rail: RailId) -> &str {
        &self.rails[rail.0].site.interface
    }

    /// Asks the kernel again for the links, and for the way to each address.
    pub(crate) fn refresh_routes(&mut self, addresses: impl Iterator<Item = IpAddr> + Clone) {
        for RailState { site, hops, .. } in &mut self.rails {
            match self.netlink.link(&site.interface) {
                Ok(link) if link.index == site.link.index => site.link = link,
                _ => site.link.running = false,
            }
            let hop = |to: IpAddr| {
                let from = site.addresses.iter().find(|from| from.is_ipv4() == to.is_ipv4())?;
                Some((to, self.netlink.next_hop(site.link.index, *from, to)?))
            };
            *hops = addresses.clone().filter(|_| site.link.running).filter_map(hop).collect();
        }
    }

    /// The routes to a peer with these addresses.
    pub(crate) fn routes(&self, addresses: &[SocketAddr]) -> Vec<Route> {
        let all = (0..self.rails.len()).flat_map(|rail| {
            addresses.iter().map(move |&address| Route { rail: RailId(rail), address })
        });
        all.filter(|route| self.rails[route.rail.0].hops.contains_key(&route.address.ip()))
            .collect()
    }

    /// Mirrors the kernel's neighbours to the `xdp` rails, and keeps those entries alive: the
    /// kernel does not see them in use.
    pub(crate) fn refresh_neighbours(&mut self) -> io::Result<()> {
        if self.rails.iter().all(|rail| rail.xdp.is_none()) {
            return Ok(());
        }
        let neighbours = self.netlink.neighbours()?;
        for RailState { site, xdp, hops, macs, .. } in &mut self.rails {
            let (Some(xdp), Some(own)) = (xdp, site.link.mac) else { continue };
            let neighbour = |hop: IpAddr| neighbours.get(&(site.link.index, hop));
            for &hop in hops.values().collect::<HashSet<_>>() {
                if neighbour(hop).is_none_or(|entry| entry.neglected) {
                    let _ = self.netlink.resolve(site.link.index, hop);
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
                xdp.set_hops(own, new.1.clone());
                *macs = Some(new);
            }
        }
        Ok(())
    }

    /// Packets that XDP has dropped because they came from no peer.
    pub(crate) fn strangers(&self) -> u64 {
        self.rails.iter().filter_map(|rail| rail.xdp.as_ref()?.program.strangers().ok()).sum()
    }

    pub(crate) fn status(&self) -> Vec<status::Rail> {
        self.rails.iter().map(RailState::status).collect()
    }
}

fn locate(netlink: &Netlink, rail: &senic_config::Rail, port: u16) -> io::Result<Site> {
    let link = netlink.link(&rail.interface).map_err(|error| about("no such interface", error))?;
    if link.mtu < LEAST_MTU {
        return Err(io::Error::other(format!("its MTU is {}; senic needs {LEAST_MTU}", link.mtu)));
    }
    let all = netlink.addresses(link.index)?;
    let first = |v4: bool| all.iter().copied().find(|ip| ip.is_ipv4() == v4);
    let addresses = Vec::from_iter(
        rail.address
            .map_or([first(true), first(false)], |ip| [Some(ip), None])
            .into_iter()
            .flatten(),
    );
    if addresses.is_empty() {
        return Err(io::Error::other("it has no IP address; add one with `ip address add`"));
    }
    Ok(Site { interface: rail.interface.clone(), link, addresses, port })
}

impl RailState {
    fn open(
        site: Site,
        backend: Backend,
        peers: &[IpAddr],
        core: Option<usize>,
    ) -> io::Result<(Self, Rail)> {
        let kernel = UdpRail::open(&site).map_err(|error| {
            about(format_args!("cannot bind UDP port {} on {:?}", site.port, site.addresses), error)
        })?;
        let mut state =
            Self { site, core, xdp: None, fallback: None, hops: HashMap::new(), macs: None };
        let rail = match backend {
            Backend::Udp => Rail::Udp(kernel),
            Backend::Auto | Backend::Xdp => {
                match XdpRail::open(&state.site, peers, backend == Backend::Auto, kernel) {
                    Ok((rail, xdp)) => {
                        state.xdp = Some(xdp);
                        Rail::Xdp(rail)
                    }
                    Err((cause, _)) if backend == Backend::Xdp => {
                        return Err(io::Error::other(format!("{cause}, or set backend = \"udp\"")));
                    }
                    Err((cause, kernel)) => {
                        warn!("rail {}: using udp and not xdp: {cause}", state.site.interface);
                        state.fallback = Some(cause.to_string());
                        Rail::Udp(kernel)
                    }
                }
            }
        };
        let status::Rail { interface, backend, mode, mtu, .. } = state.status();
        info!("rail {interface}: {backend} ({mode}), MTU {mtu}");
        Ok((state, rail))
    }

    fn status(&self) -> status::Rail {
        let (backend, mode) = match &self.xdp {
            Some(xdp) => ("xdp", if xdp.zero_copy { "zero-copy" } else { "copy" }),
            None => ("udp", "kernel"),
        };
        status::Rail {
            interface: self.site.interface.clone(),
            backend: backend.into(),
            mode: mode.into(),
            core: self.core,
            addresses: self.site.addresses.clone(),
            mtu: self.site.link.mtu,
            fallback: self.fallback.clone(),
        }
    }
}
