//! Finds the interface that a rail's entry names, and opens the entry's backend on it.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use senic_config::{Backend, Config};
use senic_host::{Link, Netlink};
use senic_nic::{DpdkRail, Rail, RailInterface, Segmentation, TcpRail, UdpRail, XdpError};
use senic_wire::RailId;
use tracing::warn;

use super::Network;
use super::follow::Retry;
use super::offload::OffloadCheck;
use super::rail::{Driver, UdpState};
use super::xdp::{Opening, Refusal};
use crate::about;

/// IPv6's least, which every path is taken to carry.
const LEAST_MTU: usize = 1280;

/// `workers` is how many the node has. The addresses that the rail has `in_use` go before others.
pub(super) fn locate(
    netlink: &Netlink,
    rail: &senic_config::Rail,
    port: u16,
    workers: usize,
    in_use: &[IpAddr],
) -> io::Result<RailInterface> {
    let shards = rail.workers.min(workers);
    if let Some(dpdk) = &rail.dpdk {
        let link = Link { mtu: dpdk.mtu, running: true, ..Link::default() };
        let addresses = Vec::from_iter(rail.address);
        return Ok(RailInterface { interface: rail.to_string(), link, addresses, port, shards });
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
    Ok(RailInterface { interface, link, addresses, port, shards })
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

impl Network {
    /// Returns each worker's part too. `cores` are the workers'.
    pub(super) fn open_backend(
        &mut self,
        (id, cores): (RailId, &[usize]),
        entry: &senic_config::Rail,
        site: &RailInterface,
        config: &Config,
    ) -> io::Result<(Driver, Vec<Rail>)> {
        let taken = |site: &RailInterface, error| {
            about(format_args!("cannot bind port {} on {:?}", site.port, site.addresses), error)
        };
        if let Some(dpdk) = &entry.dpdk {
            let (rails, control) = DpdkRail::open(&dpdk.device, site, &self.netlink)?;
            return Ok((
                Driver::Dpdk(control),
                rails.into_iter().map(Box::new).map(Rail::Dpdk).collect(),
            ));
        }
        if entry.backend == Backend::Tcp {
            let rail = TcpRail::open(site).map_err(|error| taken(site, error))?;
            return Ok((Driver::Tcp, vec![Rail::Tcp(rail.into())]));
        }
        let (now, segmentation) = (self.runtime.now(), Arc::<Segmentation>::default());
        let bind =
            |site| UdpRail::open(&site, segmentation.clone()).map_err(|error| taken(&site, error));
        let mut kernel =
            (0..site.shards).map(|shard| bind(site.shard(shard))).collect::<io::Result<_>>()?;
        let is_retry = self.retry_of(entry).is_some();
        let xdp = (entry.backend != Backend::Udp).then(|| {
            let program = self.filter.program().map_err(XdpError::at("load the XDP program"))?;
            let opening = Opening { now, entry, site, config, netlink: &self.netlink, is_retry };
            self.xdp.open(opening, (id, cores), program, &mut kernel)
        });
        let refusal = match xdp.transpose() {
            Ok(Some((state, rails))) => return Ok((Driver::Xdp(state.into()), rails)),
            Ok(None) => None,
            Err(refusal) if entry.backend == Backend::Xdp => {
                let is_busy = matches!(refusal, Refusal::QueueBusy);
                let kind = if is_busy { io::ErrorKind::ResourceBusy } else { io::ErrorKind::Other };
                return Err(io::Error::new(kind, format!("{refusal}, or set backend = \"udp\"")));
            }
            Err(refusal) => {
                warn!("rail {}: using udp and not xdp: {refusal}", site.interface);
                Some(refusal)
            }
        };
        let may_pass = matches!(refusal, Some(Refusal::QueueBusy | Refusal::Occupied));
        let state = UdpState {
            fallback: refusal.as_ref().map(Refusal::to_string),
            retry: may_pass.then(|| Retry::after(self.runtime.now(), None)),
            segmentation,
            offload: OffloadCheck::default(),
        };
        Ok((Driver::Udp(state), kernel.into_iter().map(Rail::Udp).collect()))
    }
}
