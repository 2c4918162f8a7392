//! One rail, as the control thread knows it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use senic_config::{Backend, Config};
use senic_host::{Link, Mac, Netlink};
use senic_ipc::status;
use senic_nic::{
    DpdkControl, DpdkRail, Gauge, Guard, Rail, Site, TcpRail, UdpRail, Vitals, XdpControl, XdpRail,
    XdpSetup,
};
use senic_transport::RailSetup;
use senic_wire::{Protocol, RailId, WorkerId};
use tracing::{info, warn};

use crate::about;
use crate::filter::Filter;

/// IPv6's least, which every path is taken to carry.
const LEAST_MTU: usize = 1280;

/// An interface and any configured address: what stays of a rail that is opened anew.
pub(crate) type Place = (String, Option<IpAddr>);

pub(super) struct RailState {
    pub(super) entry: senic_config::Rail,
    pub(super) site: Site,
    /// With the MTU that it was opened at.
    pub(super) setup: RailSetup,
    pub(super) driver: Driver,
    gauge: Gauge,
    /// By shard: the one that was last given out for its port.
    guards: Vec<Weak<Guard>>,
    /// The next hop for each peer address that has a route here.
    pub(super) hops: HashMap<IpAddr, IpAddr>,
    /// What the worker was last told: the rail's Ethernet address, and one for each peer address.
    pub(super) macs: Option<(Mac, HashMap<IpAddr, Mac>)>,
}

/// The control thread's part of a backend.
pub(super) enum Driver {
    Xdp(XdpControl),
    Dpdk(DpdkControl),
    /// With the reason, if `auto` has fallen back to it.
    Udp(Option<String>),
    Tcp,
}

/// `workers` is how many the node has. The addresses that the rail has `in_use` go before others.
pub(super) fn locate(
    netlink: &Netlink,
    rail: &senic_config::Rail,
    port: u16,
    workers: usize,
    in_use: &[IpAddr],
) -> io::Result<Site> {
    let shards = rail.workers.min(workers);
    if let Some(dpdk) = &rail.dpdk {
        let link = Link { mtu: dpdk.mtu, running: true, ..Link::default() };
        let addresses = Vec::from_iter(rail.address);
        return Ok(Site { interface: rail.to_string(), link, addresses, port, shards });
    }
    let interface = match (&rail.interface, rail.address) {
        (None, Some(ip)) => {
            netlink.owner(ip).map_err(|error| about("no interface has that address", error))?
        }
        (name, _) => name.clone().unwrap_or_default(),
    };
    if !interface.bytes().all(|byte| byte.is_ascii_graphic()) {
        let name = senic_config::quote(&interface);
        return Err(io::Error::other(format!(
            "its interface's name {name} is not plain; rename it"
        )));
    }
    let link = netlink.link(&interface).map_err(|error| about("no such interface", error))?;
    if link.mtu < LEAST_MTU {
        return Err(io::Error::other(format!("its MTU is {}; senic needs {LEAST_MTU}", link.mtu)));
    }
    let mut all = netlink.addresses(link.index)?;
    if let Some(ip) = rail.address.filter(|ip| !ip.is_loopback() && !all.contains(ip)) {
        return Err(io::Error::other(format!(
            "it lacks the address {ip}; add it with `ip address add`"
        )));
    }
    all.sort_by_key(|ip| !in_use.contains(ip));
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
    Ok(Site { interface, link, addresses, port, shards })
}

/// If any rail needs it.
pub(crate) fn start_dpdk(config: &Config) -> io::Result<()> {
    let devices =
        Vec::from_iter(config.rails.iter().flat_map(|rail| &rail.dpdk).map(|dpdk| &*dpdk.device));
    if devices.is_empty() {
        Ok(())
    } else {
        senic_nic::start_dpdk(&devices, &config.dpdk_arguments)
    }
}

/// Returns each worker's part too.
fn open_backend(
    entry: &senic_config::Rail,
    setup: &XdpSetup,
    filter: &mut Filter,
) -> io::Result<(Driver, Vec<Rail>)> {
    let site = setup.site;
    let taken = |site: &Site, error| {
        about(format_args!("cannot bind port {} on {:?}", site.port, site.addresses), error)
    };
    if let Some(dpdk) = &entry.dpdk {
        let (rails, control) = DpdkRail::open(&dpdk.device, site)?;
        return Ok((
            Driver::Dpdk(control),
            rails.into_iter().map(Box::new).map(Rail::Dpdk).collect(),
        ));
    }
    if entry.backend == Backend::Tcp {
        let rail = TcpRail::open(site).map_err(|error| taken(site, error))?;
        return Ok((Driver::Tcp, vec![Rail::Tcp(rail.into())]));
    }
    let bind = |site| UdpRail::open(&site).map_err(|error| taken(&site, error));
    let mut kernel =
        (0..site.shards).map(|shard| bind(site.shard(shard))).collect::<io::Result<_>>()?;
    let xdp = (entry.backend != Backend::Udp)
        .then(|| XdpRail::open(setup, filter.program(), &mut kernel));
    let fallback = match xdp {
        Some(Ok((rails, control))) => {
            return Ok((
                Driver::Xdp(control),
                rails.into_iter().map(Box::new).map(Rail::Xdp).collect(),
            ));
        }
        Some(Err(cause)) if entry.backend == Backend::Xdp => {
            return Err(io::Error::other(format!("{cause}, or set backend = \"udp\"")));
        }
        Some(Err(cause)) => {
            warn!("rail {}: using udp and not xdp: {cause}", site.interface);
            Some(cause.to_string())
        }
        None => None,
    };
    Ok((Driver::Udp(fallback), kernel.into_iter().map(Rail::Udp).collect()))
}

impl RailState {
    /// Returns each worker's part too. `cores` are theirs.
    pub(super) fn open(
        id: RailId,
        (workers, cores): (Vec<WorkerId>, Vec<usize>),
        entry: &senic_config::Rail,
        mut site: Site,
        filter: &mut Filter,
    ) -> io::Result<(Self, Vec<Rail>)> {
        let native = entry.backend == Backend::Auto;
        let setup = XdpSetup { id, site: &site, options: entry.xdp, cores: &cores, native };
        let (driver, rails) = open_backend(entry, &setup, filter)?;
        if let Driver::Dpdk(dpdk) = &driver {
            site.link.mac = Some(dpdk.mac);
        }
        let kernel_paced = entry.backend == Backend::Tcp;
        let mtu = if kernel_paced { usize::MAX } else { site.link.mtu };
        let mac = site.link.mac.unwrap_or_default();
        let setup = RailSetup { enabled: true, workers, mtu, mac, kernel_paced };
        let (guards, hops, macs) =
            (rails.iter().map(|_| Weak::new()).collect(), HashMap::new(), None);
        let gauge = Gauge::new(&rails)?;
        let state = Self { entry: entry.clone(), site, setup, driver, gauge, guards, hops, macs };
        let (Site { interface, link: Link { mtu, .. }, .. }, (backend, mode, _)) =
            (&state.site, state.words());
        info!("rail {interface}: {backend} ({mode}), MTU {mtu}");
        if state.site.shards < entry.workers {
            warn!(
                "rail {interface}: there are cores for only {} of its workers",
                state.site.shards
            );
        }
        Ok((state, rails))
    }

    pub(super) fn place(&self) -> Place {
        (self.site.interface.clone(), self.entry.address)
    }

    /// Whether its sockets are those that it would get now.
    pub(super) fn is_at(&self, site: &Site) -> bool {
        let terms = |site: &Site| (site.link.index, site.link.mtu, site.link.mac);
        self.entry.dpdk.is_some()
            || (terms(&self.site), &self.site.addresses) == (terms(site), &site.addresses)
    }

    /// Users name it by its interface or one of its addresses.
    pub(super) fn is_named(&self, name: &str) -> bool {
        self.site.interface == name
            || name.parse().is_ok_and(|ip| self.site.addresses.contains(&ip))
    }

    /// The guards that its workers lack: each with the shard that needs it, and the one whose port it
    /// is for.
    pub(super) fn new_guards(&mut self, filter: &mut Filter) -> Vec<(usize, usize, Arc<Guard>)> {
        let protocol =
            if self.entry.backend == Backend::Tcp { Protocol::TCP } else { Protocol::UDP };
        let mut new = Vec::new();
        for (shard, (port, known)) in self.site.ports().zip(&mut self.guards).enumerate() {
            let guard = filter.guard((protocol, port));
            if !std::mem::replace(known, Arc::downgrade(&guard)).ptr_eq(known) {
                let readers =
                    if self.entry.dpdk.is_some() { 0..self.site.shards } else { shard..shard + 1 };
                new.extend(readers.map(|reader| (reader, shard, guard.clone())));
            }
        }
        new
    }

    /// Its backend, its mode, and where rules apply.
    fn words(&self) -> (&'static str, &'static str, &'static str) {
        match &self.driver {
            Driver::Xdp(xdp) => ("xdp", if xdp.zero_copy { "zero-copy" } else { "copy" }, "xdp"),
            Driver::Dpdk(_) => ("dpdk", "poll", "worker"),
            Driver::Udp(_) => ("udp", "kernel", "socket"),
            Driver::Tcp => ("tcp", "kernel", "socket"),
        }
    }

    /// Without its load and traffic.
    pub(super) fn status(
        &self,
        netlink: &Netlink,
        name: String,
        cores: Vec<usize>,
    ) -> status::Rail {
        let (backend, mode, filter) = self.words();
        let Vitals { link_up, megabits, errors, drops, ring_drops } = match &self.driver {
            Driver::Dpdk(dpdk) => dpdk.vitals(),
            _ => self.gauge.read(netlink, &self.site),
        };
        status::Rail {
            name,
            interface: self.site.interface.clone(),
            backend: backend.into(),
            mode: mode.into(),
            core: cores.first().copied(),
            cores,
            addresses: self.site.addresses.clone(),
            mtu: self.site.link.mtu,
            fallback: if let Driver::Udp(why) = &self.driver { why.clone() } else { None },
            enabled: self.setup.enabled,
            filter: filter.into(),
            link_up,
            speed_mbit_s: megabits,
            nic_errors: errors,
            nic_drops: drops,
            ring_drops,
            load: 0.0,
            traffic: status::Traffic::default(),
        }
    }
}
