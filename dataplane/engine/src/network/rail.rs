//! One rail, as the control thread knows it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use senic_config::{Backend, Config};
use senic_host::{Link, Mac, Netlink};
use senic_ipc::status;
use senic_nic::{
    DpdkControl, NicStats, Rail, RailInterface, Segmentation, SocketFilter, StatsReader,
};
use senic_transport::RailSetup;
use senic_wire::{Protocol, WorkerId};
use tracing::{info, warn};

use super::follow::Retry;
use super::offload::OffloadCheck;
use super::xdp::{XdpState, has_subnet_conflict};
use crate::filter::Filter;

/// What the log and the status report say when a rail has turned its segmentation offload off.
pub(super) const SEGMENTATION_FAULT: &str = "UDP segmentation offload is off, because it lost packets; \
    `ethtool -K` with `tx-udp-segmentation off` and a restart have the kernel segment them, which is faster";

/// A rail's interface name and its configured address, if any. Unlike a `RailId`, the key stays the
/// same when the rail is closed and reopened.
pub(crate) type RailKey = (String, Option<IpAddr>);

/// The control thread's record of an open rail.
pub(super) struct RailState {
    /// The rail's entry in the configuration.
    pub(super) entry: senic_config::Rail,
    /// The interface, addresses and ports on which the rail was opened.
    pub(super) interface: RailInterface,
    /// What the transport is told of the rail. The MTU in it is the one at which the rail was
    /// opened.
    pub(super) setup: RailSetup,
    pub(super) backend: BackendState,
    stats_reader: StatsReader,
    /// Duplicates of the sockets that hold the rail's ports, for the next daemon.
    pub(super) sockets: Vec<OwnedFd>,
    /// The socket filter that was last handed out for each shard's port, indexed by shard.
    socket_filters: Vec<Weak<SocketFilter>>,
    /// The next hop for each peer address to which this rail has a route.
    pub(super) next_hops: HashMap<IpAddr, IpAddr>,
    /// All the gateways on this rail, for each peer address whose route has several. The kernel's
    /// own choice is the first.
    pub(super) gateways: HashMap<IpAddr, Vec<IpAddr>>,
    /// Which of the host's settings drops the rail's packets, and the remedy.
    pub(super) host_fault: Option<String>,
    /// The last known Ethernet address of each next hop. Empty on rails that send through the kernel.
    pub(super) hop_macs: HashMap<IpAddr, Mac>,
    /// The Ethernet addresses that the workers were last given: the rail's own, and the next hop's
    /// for each peer address. `None` until then, and on rails that send through the kernel.
    pub(super) macs: Option<(Mac, HashMap<IpAddr, Mac>)>,
}

/// The control thread's part of a backend.
pub(super) enum BackendState {
    Xdp(Box<XdpState>),
    Dpdk(DpdkControl),
    Udp(UdpState),
    Tcp,
}

/// The control thread's part of a `udp` rail.
pub(super) struct UdpState {
    /// Whether the tc program is in front of the rail's sockets, or why it could not be attached.
    /// `None` if that was not tried.
    pub(super) tc: Option<Result<(), String>>,
    /// Whether the rail was opened although its interface had a [subnet conflict](super::xdp::has_subnet_conflict).
    pub(super) had_subnet_conflict: bool,
    /// What has kept the backend `auto` from XDP. `None` if `udp` was configured, or if the NIC only
    /// lacks zero-copy mode.
    pub(super) fallback: Option<String>,
    /// When to try XDP again. `None` unless the cause of the fallback may go away.
    pub(super) retry: Option<Retry>,
    /// The rail has yet to try XDP, because the previous daemon may still hold the NIC's queues.
    pub(super) awaits_xdp: bool,
    /// The switch and the byte counter of segmentation offload, shared with the workers.
    pub(super) segmentation: Arc<Segmentation>,
    /// Decides whether segmentation offload stays on.
    pub(super) offload: OffloadCheck,
}

impl UdpState {
    /// What has kept the rail from XDP and from the tc program, for the status report.
    fn fallback_text(&self) -> Option<String> {
        let tc_failure = self.tc.clone().and_then(Result::err);
        self.fallback.clone().into_iter().chain(tc_failure).reduce(|xdp, tc| format!("{xdp}; {tc}"))
    }
}

/// Whether a rail that is opened for `entry` could have this key.
pub(super) fn key_matches((interface, address): &RailKey, entry: &senic_config::Rail) -> bool {
    entry.address == *address && entry.interface.as_ref().is_none_or(|named| named == interface)
}

impl RailState {
    /// Records and logs a rail whose backend has just been opened. `rails` has one part for each of
    /// `workers`.
    pub(super) fn new(
        entry: &senic_config::Rail,
        mut interface: RailInterface,
        workers: Vec<WorkerId>,
        backend: BackendState,
        rails: &[Rail],
    ) -> io::Result<Self> {
        if let BackendState::Dpdk(dpdk) = &backend {
            interface.link.mac = Some(dpdk.mac);
        }
        let kernel_paced = entry.backend == Backend::Tcp;
        let mtu = if kernel_paced { usize::MAX } else { interface.link.mtu };
        let mac = interface.link.mac.unwrap_or_default();
        let setup = RailSetup { enabled: true, workers, mtu, mac, kernel_paced };
        let (socket_filters, next_hops, macs) =
            (rails.iter().map(|_| Weak::new()).collect(), HashMap::new(), None);
        let stats_reader = StatsReader::new(rails)?;
        let sockets = rails.iter().flat_map(Rail::bound_sockets).map(|fd| fd.try_clone_to_owned());
        let state = Self {
            entry: entry.clone(),
            interface,
            setup,
            backend,
            stats_reader,
            sockets: sockets.collect::<io::Result<_>>()?,
            socket_filters,
            next_hops,
            gateways: HashMap::new(),
            host_fault: None,
            hop_macs: HashMap::new(),
            macs,
        };
        let (RailInterface { interface, link: Link { mtu, .. }, .. }, (backend, mode, _)) =
            (&state.interface, state.labels());
        info!("rail {interface}: {backend} ({mode}), MTU {mtu}");
        if let BackendState::Xdp(xdp) = &state.backend {
            xdp.zero_copy_failure
                .iter()
                .for_each(|cause| warn!("rail {interface}: using copy mode: {cause}"));
        }
        if state.interface.shards < entry.workers {
            warn!(
                "rail {interface}: there are cores for only {} of its workers",
                state.interface.shards
            );
        }
        Ok(state)
    }

    pub(super) fn key(&self) -> RailKey {
        (self.interface.interface.clone(), self.entry.address)
    }

    /// Whether the tc program is in front of the rail's sockets.
    pub(super) fn has_tc(&self) -> bool {
        matches!(self.backend, BackendState::Udp(UdpState { tc: Some(Ok(())), .. }))
    }

    /// Whether the rail has taken kernel sockets in place of copy mode, and its interface has since
    /// come to have a subnet conflict.
    pub(super) fn has_new_subnet_conflict(&self, netlink: &Netlink, config: &Config) -> bool {
        matches!(
            self.backend,
            BackendState::Udp(UdpState { tc: Some(_), had_subnet_conflict: false, .. })
        ) && has_subnet_conflict(netlink, config, &self.interface.interface)
    }

    /// Whether the rail was opened with the index, MTU, addresses and kind of routing that
    /// `interface` has now. Always true of a `dpdk` rail.
    pub(super) fn matches_interface(&self, interface: &RailInterface) -> bool {
        let uses_kernel = matches!(self.backend, BackendState::Udp(_) | BackendState::Tcp);
        let link_identity = |interface: &RailInterface| {
            let Link { index, mtu, mac, is_in_vrf, .. } = interface.link;
            (index, mtu, mac, is_in_vrf, uses_kernel && interface.lets_kernel_choose)
        };
        self.entry.dpdk.is_some()
            || (link_identity(&self.interface), &self.interface.addresses)
                == (link_identity(interface), &interface.addresses)
    }

    /// Whether the rail's NIC has changed in a way that netlink does not announce.
    pub(super) fn needs_reopening(&self) -> bool {
        match &self.backend {
            BackendState::Xdp(xdp) => xdp.control.device.needs_rebind(&self.interface),
            BackendState::Dpdk(dpdk) => dpdk.needs_reset(),
            BackendState::Udp(_) | BackendState::Tcp => false,
        }
    }

    /// Whether `name` is the rail's interface or one of its addresses.
    pub(super) fn is_named(&self, name: &str) -> bool {
        self.interface.interface == name
            || name.parse().is_ok_and(|ip| self.interface.addresses.contains(&ip))
    }

    /// Returns the socket filters that have changed since the last call. Each comes as the shard
    /// whose worker needs it, the shard whose port it is for, and the filter. The two shards differ
    /// only on a `dpdk` rail, where every worker gets the filters of all ports.
    pub(super) fn new_socket_filters(
        &mut self,
        filter: &mut Filter,
    ) -> Vec<(usize, usize, Arc<SocketFilter>)> {
        let protocol =
            if self.entry.backend == Backend::Tcp { Protocol::TCP } else { Protocol::UDP };
        let mut new = Vec::new();
        for (shard, (port, previous)) in
            self.interface.ports().zip(&mut self.socket_filters).enumerate()
        {
            let socket_filter = filter.socket_filter((protocol, port));
            if !std::mem::replace(previous, Arc::downgrade(&socket_filter)).ptr_eq(previous) {
                let readers = if self.entry.dpdk.is_some() {
                    0..self.interface.shards
                } else {
                    shard..shard + 1
                };
                new.extend(readers.map(|reader| (reader, shard, socket_filter.clone())));
            }
        }
        new
    }

    /// The names that the status report gives to the rail's backend, to its mode, and to the place
    /// where filter rules are enforced.
    fn labels(&self) -> (&'static str, &'static str, &'static str) {
        match &self.backend {
            BackendState::Xdp(xdp) => {
                ("xdp", if xdp.control.is_zero_copy() { "zero-copy" } else { "copy" }, "xdp")
            }
            BackendState::Dpdk(_) => ("dpdk", "poll", "worker"),
            BackendState::Udp(_) => ("udp", "kernel", if self.has_tc() { "tc" } else { "socket" }),
            BackendState::Tcp => ("tcp", "kernel", "socket"),
        }
    }

    /// The rail's status. The caller fills in `load` and `traffic`.
    pub(super) fn status(
        &self,
        netlink: &Netlink,
        name: String,
        cores: Vec<usize>,
    ) -> status::Rail {
        let (backend, mode, filter) = self.labels();
        let NicStats { link_up, megabits, errors, drops, ring_drops } = match &self.backend {
            BackendState::Dpdk(dpdk) => dpdk.stats(),
            _ => self.stats_reader.read(netlink, &self.interface),
        };
        let udp = if let BackendState::Udp(udp) = &self.backend { Some(udp) } else { None };
        status::Rail {
            name,
            interface: self.interface.interface.clone(),
            backend: backend.into(),
            mode: mode.into(),
            core: cores.first().copied(),
            cores,
            addresses: self.interface.addresses.clone(),
            mtu: self.interface.link.mtu,
            fallback: udp.and_then(UdpState::fallback_text),
            offload_fault: udp
                .filter(|udp| udp.offload.has_failed())
                .map(|_| SEGMENTATION_FAULT.into()),
            host_fault: self.host_fault.clone(),
            xdp: self.xdp_status(),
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

    fn xdp_status(&self) -> Option<status::Xdp> {
        let BackendState::Xdp(xdp) = &self.backend else { return None };
        Some(status::Xdp {
            proven: xdp.prober.as_ref().is_none_or(|prober| prober.validation.is_proven()),
            zero_copy_fallback: xdp.zero_copy_failure.clone(),
            kernel_packets: xdp.control.kernel_packets(),
            statistics: self
                .stats_reader
                .xdp_statistics()
                .map(|(name, count)| (name.into(), count))
                .into(),
        })
    }
}
