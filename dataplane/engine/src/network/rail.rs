//! One rail, as the control thread knows it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use senic_config::Backend;
use senic_host::{Mac, Netlink};
use senic_ipc::status;
use senic_nic::{Guard, Rail, Site, TcpRail, UdpRail, XdpControl, XdpRail};
use senic_transport::RailSetup;
use senic_wire::{Protocol, RailId, WorkerId};
use tracing::{info, warn};

use crate::about;
use crate::filter::Filter;

/// IPv6's least, which every path is taken to carry.
const LEAST_MTU: usize = 1280;

pub(super) struct RailState {
    pub(super) entry: senic_config::Rail,
    pub(super) site: Site,
    /// With the MTU that it was opened at.
    pub(super) setup: RailSetup,
    pub(super) xdp: Option<XdpControl>,
    fallback: Option<String>,
    /// The one that its worker was last given.
    guard: Weak<Guard>,
    /// The next hop for each peer address that has a route here.
    pub(super) hops: HashMap<IpAddr, IpAddr>,
    /// What the worker was last told: the rail's Ethernet address, and one for each peer address.
    pub(super) macs: Option<(Mac, HashMap<IpAddr, Mac>)>,
}

pub(super) fn locate(netlink: &Netlink, rail: &senic_config::Rail, port: u16) -> io::Result<Site> {
    let interface = match (&rail.interface, rail.address) {
        (None, Some(ip)) => {
            netlink.owner(ip).map_err(|error| about("no interface has that address", error))?
        }
        (name, _) => name.clone().unwrap_or_default(),
    };
    let link = netlink.link(&interface).map_err(|error| about("no such interface", error))?;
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
    Ok(Site { interface, link, addresses, port })
}

impl RailState {
    /// Returns the worker's half too.
    pub(super) fn open(
        id: RailId,
        worker: WorkerId,
        entry: &senic_config::Rail,
        site: Site,
        filter: &mut Filter,
    ) -> io::Result<(Self, Rail)> {
        let taken = format!("cannot bind port {} on {:?}", site.port, site.addresses);
        let kernel = || UdpRail::open(&site).map_err(|error| about(&taken, error));
        let (rail, xdp, fallback) = match entry.backend {
            Backend::Tcp => (
                Rail::Tcp(TcpRail::open(&site).map_err(|error| about(&taken, error))?.into()),
                None,
                None,
            ),
            Backend::Udp => (Rail::Udp(kernel()?), None, None),
            backend @ (Backend::Auto | Backend::Xdp) => {
                match XdpRail::open(
                    id,
                    &site,
                    filter.program(),
                    backend == Backend::Auto,
                    kernel()?,
                ) {
                    Ok((rail, xdp)) => (Rail::Xdp(rail), Some(xdp), None),
                    Err((cause, _)) if backend == Backend::Xdp => {
                        return Err(io::Error::other(format!("{cause}, or set backend = \"udp\"")));
                    }
                    Err((cause, kernel)) => {
                        warn!("rail {}: using udp and not xdp: {cause}", site.interface);
                        (Rail::Udp(*kernel), None, Some(cause.to_string()))
                    }
                }
            }
        };
        let kernel_paced = entry.backend == Backend::Tcp;
        let mtu = if kernel_paced { usize::MAX } else { site.link.mtu };
        let setup = RailSetup {
            enabled: true,
            worker,
            mtu,
            mac: site.link.mac.unwrap_or_default(),
            kernel_paced,
        };
        let (guard, hops, macs) = Default::default();
        let state = Self { entry: entry.clone(), site, setup, xdp, fallback, guard, hops, macs };
        let status::Rail { interface, backend, mode, mtu, .. } = state.status(None);
        info!("rail {interface}: {backend} ({mode}), MTU {mtu}");
        Ok((state, rail))
    }

    pub(super) fn place(&self) -> (String, Option<IpAddr>) {
        (self.site.interface.clone(), self.entry.address)
    }

    /// Whether its sockets are those that it would get now.
    pub(super) fn is_at(&self, site: &Site) -> bool {
        (self.site.link.index, &self.site.addresses) == (site.link.index, &site.addresses)
    }

    /// Users name it by its interface or one of its addresses.
    pub(super) fn is_named(&self, name: &str) -> bool {
        self.site.interface == name
            || name.parse().is_ok_and(|ip| self.site.addresses.contains(&ip))
    }

    /// Gives nothing if its worker has the current one.
    pub(super) fn new_guard(&mut self, filter: &mut Filter) -> Option<Arc<Guard>> {
        let protocol =
            if self.entry.backend == Backend::Tcp { Protocol::TCP } else { Protocol::UDP };
        let guard = filter.guard((protocol, self.site.port));
        let is_known =
            std::mem::replace(&mut self.guard, Arc::downgrade(&guard)).ptr_eq(&self.guard);
        (!is_known).then_some(guard)
    }

    pub(super) fn status(&self, core: Option<usize>) -> status::Rail {
        let (backend, mode, filter) = match &self.xdp {
            Some(xdp) => ("xdp", if xdp.zero_copy { "zero-copy" } else { "copy" }, "xdp"),
            None => {
                (if self.entry.backend == Backend::Tcp { "tcp" } else { "udp" }, "kernel", "socket")
            }
        };
        status::Rail {
            interface: self.site.interface.clone(),
            backend: backend.into(),
            mode: mode.into(),
            core,
            addresses: self.site.addresses.clone(),
            mtu: self.site.link.mtu,
            fallback: self.fallback.clone(),
            enabled: self.setup.enabled,
            filter: filter.into(),
        }
    }
}
