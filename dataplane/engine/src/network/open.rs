//! Finds the interface that a rail's configuration entry names, and opens the entry's backend on
//! it.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use senic_config::{Backend, Config};
use senic_host::{Link, Netlink};
use senic_nic::{DpdkRail, Rail, RailInterface, Segmentation, TcpRail, UdpRail, XdpError};
use senic_wire::RailId;
use tracing::warn;

use super::Network;
use super::addresses::MAX_LOOKUPS;
use super::follow::Retry;
use super::offload::OffloadCheck;
use super::rail::{BackendState, UdpState};
use super::xdp::{OpenContext, XdpUnavailable, has_subnet_conflict};
use crate::with_context;

/// The smallest MTU that a rail may have. This is IPv6's minimum, which every path is assumed to
/// carry.
const MIN_MTU: usize = 1280;

/// Looks up and checks the interface of a rail, and chooses at most one address of each family.
/// If the rail is `open`, what it has is preferred, so that it stays open. `workers` is the node's
/// number of workers, which limits the rail's shards.
pub(super) fn find_interface(
    netlink: &Netlink,
    rail: &senic_config::Rail,
    config: &Config,
    workers: usize,
    open: Option<&RailInterface>,
) -> io::Result<RailInterface> {
    let (port, shards) = (config.port, rail.workers.min(workers));
    if let Some(dpdk) = &rail.dpdk {
        let link = Link { mtu: dpdk.mtu, running: true, ..Link::default() };
        let addresses = Vec::from_iter(rail.address);
        return Ok(RailInterface {
            interface: rail.to_string(),
            link,
            addresses,
            port,
            shards,
            lets_kernel_choose: false,
        });
    }
    let interface = match (&rail.interface, rail.address) {
        (None, Some(ip)) => {
            netlink.interface_with_address(ip).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => {
                    io::Error::new(error.kind(), "no interface has that address")
                }
                _ => error,
            })?
        }
        (name, _) => name.clone().unwrap_or_default(),
    };
    if !interface.bytes().all(|byte| byte.is_ascii_graphic()) {
        let name = senic_config::quote(&interface);
        return Err(io::Error::other(format!(
            "its interface's name {name} is not plain; rename it"
        )));
    }
    let link =
        netlink.link(&interface).map_err(|error| with_context("no such interface", error))?;
    if link.mtu < MIN_MTU {
        return Err(io::Error::other(format!("its MTU is {}; senic needs {MIN_MTU}", link.mtu)));
    }
    let assigned = netlink.addresses(link.index)?;
    let is_assigned = |ip| assigned.iter().any(|own| own.net.addr() == ip);
    if let Some(ip) = rail.address.filter(|&ip| !ip.is_loopback() && !is_assigned(ip)) {
        return Err(io::Error::other(format!(
            "it lacks the address {ip}; add it with `ip address add`"
        )));
    }
    let has_route = |from, to| !netlink.next_hops(link.index, from, to).is_empty();
    let in_use = open.map_or(&[][..], |open| &open.addresses);
    let choose = || super::addresses::choose(&assigned, in_use, config, has_route);
    let addresses = rail.address.map_or_else(choose, |ip| vec![ip]);
    if addresses.is_empty() {
        return Err(io::Error::other("it has no IP address; add one with `ip address add`"));
    }
    let does_already = open.is_some_and(|open| open.lets_kernel_choose);
    let may_choose = |&from: &IpAddr| {
        from.is_ipv4() && kernel_may_choose(netlink, (link.index, from), config, does_already)
    };
    let lets_kernel_choose = addresses.iter().any(may_choose);
    Ok(RailInterface { interface, link, addresses, port, shards, lets_kernel_choose })
}

/// Whether the kernel's routes from `from` leave only by the link, for each peer that the link reaches,
/// and one of them has several gateways. The latter need not hold if the kernel `does_already` choose.
/// The first [`MAX_LOOKUPS`] addresses stand for all.
fn kernel_may_choose(
    netlink: &Netlink,
    (link, from): (u32, IpAddr),
    config: &Config,
    does_already: bool,
) -> bool {
    let peers = config.peers.iter().flat_map(|peer| &peer.addresses).map(|address| address.ip());
    let with_hops = |to| (to, netlink.next_hops(link, from, to).len());
    let peers = Vec::from_iter(peers.filter(IpAddr::is_ipv4).take(MAX_LOOKUPS).map(with_hops));
    (does_already || peers.iter().any(|&(_, hops)| hops > 1))
        && peers.iter().all(|&(to, hops)| hops == 0 || netlink.leaves_only_by(link, from, to))
}

/// Starts DPDK, if any rail has that backend.
pub(crate) fn start_dpdk(config: &Config) -> io::Result<()> {
    let devices =
        Vec::from_iter(config.rails.iter().flat_map(|rail| &rail.dpdk).map(|dpdk| &*dpdk.device));
    if devices.is_empty() {
        Ok(())
    } else {
        senic_nic::start_dpdk(&devices, &config.dpdk_arguments)
    }
}

fn bind_error(
    RailInterface { port, addresses, .. }: &RailInterface,
    error: io::Error,
) -> io::Error {
    let remedy = match error.kind() {
        io::ErrorKind::AddrInUse => format!(
            "; another program or another senicd has the port: find it with `ss -tulpn sport = :{port}`, \
            or set another `port`"
        ),
        _ => String::new(),
    };
    io::Error::new(
        error.kind(),
        format!("cannot bind port {port} on {addresses:?}: {error}{remedy}"),
    )
}

impl Network {
    /// Opens the entry's backend, and returns the control thread's part and each worker's part.
    /// `cores` are the cores of the rail's workers. The backend `auto` tries XDP, and otherwise uses
    /// UDP sockets behind the tc program.
    pub(super) fn open_backend(
        &mut self,
        (id, cores): (RailId, &[usize]),
        entry: &senic_config::Rail,
        interface: &RailInterface,
        config: &Config,
    ) -> io::Result<(BackendState, Vec<Rail>)> {
        if let Some(dpdk) = &entry.dpdk {
            let (rails, control) = DpdkRail::open(&dpdk.device, interface, &self.netlink)?;
            return Ok((
                BackendState::Dpdk(control),
                rails.into_iter().map(Box::new).map(Rail::Dpdk).collect(),
            ));
        }
        let inherited = self.inherited.as_ref().and_then(|old| old.sockets(interface.link.index));
        let awaits_xdp = inherited.is_some() && entry.backend != Backend::Udp;
        let inherited = inherited.unwrap_or_default();
        if entry.backend == Backend::Tcp {
            let rail = TcpRail::open(interface, inherited)
                .map_err(|error| bind_error(interface, error))?;
            return Ok((BackendState::Tcp, vec![Rail::Tcp(rail.into())]));
        }
        let (now, segmentation) = (self.runtime.now(), Arc::<Segmentation>::default());
        let bind = |interface| {
            UdpRail::open(&interface, inherited, segmentation.clone())
                .map_err(|error| bind_error(&interface, error))
        };
        let mut kernel_sockets: Vec<_> = (0..interface.shards)
            .map(|shard| bind(interface.shard(shard)))
            .collect::<io::Result<_>>()?;
        if awaits_xdp {
            self.xdp.assign_idle(interface, entry);
        }
        let is_retry = self.retry_of(entry).is_some();
        let xdp = (entry.backend != Backend::Udp && !awaits_xdp).then(|| {
            let program = self.filter.program().map_err(XdpError::at("load the XDP program"))?;
            let context =
                OpenContext { now, entry, interface, config, netlink: &self.netlink, is_retry };
            self.xdp.open(context, (id, cores), program, &mut kernel_sockets)
        });
        let unavailable = match xdp.transpose() {
            Ok(Some((state, rails))) => return Ok((BackendState::Xdp(state.into()), rails)),
            Ok(None) => None,
            Err(unavailable) if entry.backend == Backend::Xdp => {
                let is_busy = matches!(unavailable, XdpUnavailable::QueueBusy);
                let kind = if is_busy { io::ErrorKind::ResourceBusy } else { io::ErrorKind::Other };
                return Err(io::Error::new(
                    kind,
                    format!("{unavailable}, or set backend = \"udp\""),
                ));
            }
            Err(XdpUnavailable::NoZeroCopy) => None,
            Err(unavailable) => {
                warn!("rail {}: using udp and not xdp: {unavailable}", interface.interface);
                Some(unavailable)
            }
        };
        let program = self.filter.program().ok().filter(|_| entry.backend == Backend::Auto);
        let tc = program.map(|program| {
            self.tc.open((entry, interface), program, &mut kernel_sockets, awaits_xdp).map_err(
                |error| {
                    let cause = format!("cannot attach the filter to tc: {error}");
                    warn!(
                        "rail {}: the rules guard only senic's own port: {cause}",
                        interface.interface
                    );
                    cause
                },
            )
        });
        let is_temporary = unavailable.as_ref().is_some_and(XdpUnavailable::is_temporary);
        let state = UdpState {
            tc,
            had_subnet_conflict: has_subnet_conflict(&self.netlink, config, &interface.interface),
            fallback: unavailable.as_ref().map(XdpUnavailable::to_string),
            retry: is_temporary.then(|| Retry::after(self.runtime.now(), None)),
            awaits_xdp,
            segmentation,
            offload: OffloadCheck::default(),
        };
        Ok((BackendState::Udp(state), kernel_sockets.into_iter().map(Rail::Udp).collect()))
    }
}
