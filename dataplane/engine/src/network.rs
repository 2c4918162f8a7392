//! The control thread's view of the rails: how each was opened, and where its packets go next.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use senic_config::{Backend, Config};
use senic_host::{Mac, Neighbour, Netlink};
use senic_ipc::status;
use senic_nic::{Rail, Site, TcpRail, UdpRail, XdpControl, XdpRail};
use senic_transport::{PeerId, RailSetup, Route};
use senic_wire::{RailId, WorkerId};
use tracing::{info, warn};

use crate::about;

/// IPv6's least, which every path is taken to carry.
const LEAST_MTU: usize = 1280;

pub(crate) struct Network {
    netlink: Netlink,
    rails: Vec<RailState>,
    /// The Ethernet address that each peer gives for each of its IP addresses.
    claims: HashMap<IpAddr, (PeerId, Mac)>,
    /// The addresses for which ARP was seen to give another of the same peer's NICs.
    misdirected: HashSet<IpAddr>,
}

struct RailState {
    site: Site,
    core: Option<usize>,
    xdp: Option<XdpControl>,
    tcp: bool,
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
        let peers: Vec<_> = config.peers.iter().flat_map(|peer| &peer.addresses).copied().collect();
        let open = |(place, rail): (usize, &senic_config::Rail)| {
            let opened = locate(&netlink, rail, config.port)
                .and_then(|site| RailState::open(site, rail.backend, &peers, core(place)));
            opened.map_err(|error| about(format_args!("rail {}", rail.interface), error))
        };
        let (rails, halves) =
            config.rails.iter().enumerate().map(open).collect::<io::Result<_>>()?;
        Ok((Self { netlink, rails, claims: HashMap::new(), misdirected: HashSet::new() }, halves))
    }

    pub(crate) fn setups(&self, owner: impl Fn(usize) -> WorkerId) -> Vec<RailSetup> {
        let setup = |(place, RailState { site, tcp, .. }): (usize, &RailState)| RailSetup {
            worker: owner(place),
            mtu: if *tcp { usize::MAX } else { site.link.mtu },
            mac: site.link.mac.unwrap_or_default(),
            kernel_paced: *tcp,
        };
        self.rails.iter().enumerate().map(setup).collect()
    }

    /// Notes the Ethernet address that a peer gives for one of its IP addresses.
    pub(crate) fn learn_mac(&mut self, peer: PeerId, address: IpAddr, mac: Mac) {
        self.claims.insert(address, (peer, mac));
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
                let from = site.facing((to, 0).into())?;
                Some((to, self.netlink.next_hop(site.link.index, from, to)?))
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
        let mut neighbours = self.netlink.neighbours()?;
        self.correct(&mut neighbours);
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
        peers: &[SocketAddr],
        core: Option<usize>,
    ) -> io::Result<(Self, Rail)> {
        let taken = format!("cannot bind port {} on {:?}", site.port, site.addresses);
        let (tcp, hops) = (backend == Backend::Tcp, HashMap::new());
        let mut state = Self { site, core, xdp: None, tcp, fallback: None, hops, macs: None };
        let kernel = || UdpRail::open(&state.site).map_err(|error| about(&taken, error));
        let rail = match backend {
            Backend::Tcp => Rail::Tcp(
                TcpRail::open(&state.site, peers).map_err(|error| about(&taken, error))?.into(),
            ),
            Backend::Udp => Rail::Udp(kernel()?),
            Backend::Auto | Backend::Xdp => {
                match XdpRail::open(&state.site, peers, backend == Backend::Auto, kernel()?) {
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
            None => (if self.tcp { "tcp" } else { "udp" }, "kernel"),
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
