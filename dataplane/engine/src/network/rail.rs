//! One rail, as the control thread knows it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use senic_config::Backend;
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
use super::xdp::XdpState;
use crate::filter::Filter;

pub(super) const SEGMENTATION_FAULT: &str = "UDP segmentation offload is off, because it lost packets; \
    `ethtool -K` with `tx-udp-segmentation off` and a restart have the kernel segment them, which is faster";

/// An interface and any configured address: what stays of a rail that is opened anew.
pub(crate) type RailKey = (String, Option<IpAddr>);

pub(super) struct RailState {
    pub(super) entry: senic_config::Rail,
    pub(super) site: RailInterface,
    /// With the MTU that it was opened at.
    pub(super) setup: RailSetup,
    pub(super) driver: Driver,
    stats_reader: StatsReader,
    /// By shard: the one that was last given out for its port.
    guards: Vec<Weak<SocketFilter>>,
    /// The next hop for each peer address that has a route here.
    pub(super) hops: HashMap<IpAddr, IpAddr>,
    /// What the worker was last told: the rail's Ethernet address, and one for each peer address.
    pub(super) macs: Option<(Mac, HashMap<IpAddr, Mac>)>,
}

/// The control thread's part of a backend.
pub(super) enum Driver {
    Xdp(Box<XdpState>),
    Dpdk(DpdkControl),
    Udp(UdpState),
    Tcp,
}

pub(super) struct UdpState {
    /// Why `auto` has fallen back to it.
    pub(super) fallback: Option<String>,
    /// When to try XDP again, if the cause may pass.
    pub(super) retry: Option<Retry>,
    pub(super) segmentation: Arc<Segmentation>,
    pub(super) offload: OffloadCheck,
}

/// Whether a rail for this entry would be at that place.
pub(super) fn is_place_of((interface, address): &RailKey, entry: &senic_config::Rail) -> bool {
    entry.address == *address && entry.interface.as_ref().is_none_or(|named| named == interface)
}

impl RailState {
    /// For a backend that has been opened with these `rails`, one for each worker.
    pub(super) fn new(
        entry: &senic_config::Rail,
        mut site: RailInterface,
        workers: Vec<WorkerId>,
        driver: Driver,
        rails: &[Rail],
    ) -> io::Result<Self> {
        if let Driver::Dpdk(dpdk) = &driver {
            site.link.mac = Some(dpdk.mac);
        }
        let kernel_paced = entry.backend == Backend::Tcp;
        let mtu = if kernel_paced { usize::MAX } else { site.link.mtu };
        let mac = site.link.mac.unwrap_or_default();
        let setup = RailSetup { enabled: true, workers, mtu, mac, kernel_paced };
        let (guards, hops, macs) =
            (rails.iter().map(|_| Weak::new()).collect(), HashMap::new(), None);
        let stats_reader = StatsReader::new(rails)?;
        let state =
            Self { entry: entry.clone(), site, setup, driver, stats_reader, guards, hops, macs };
        let (RailInterface { interface, link: Link { mtu, .. }, .. }, (backend, mode, _)) =
            (&state.site, state.words());
        info!("rail {interface}: {backend} ({mode}), MTU {mtu}");
        if let Driver::Xdp(xdp) = &state.driver {
            xdp.zero_copy_failure
                .iter()
                .for_each(|why| warn!("rail {interface}: using copy mode: {why}"));
        }
        if state.site.shards < entry.workers {
            warn!(
                "rail {interface}: there are cores for only {} of its workers",
                state.site.shards
            );
        }
        Ok(state)
    }

    pub(super) fn place(&self) -> RailKey {
        (self.site.interface.clone(), self.entry.address)
    }

    /// Whether its sockets are those that it would get now.
    pub(super) fn is_at(&self, site: &RailInterface) -> bool {
        let terms = |site: &RailInterface| (site.link.index, site.link.mtu, site.link.mac);
        self.entry.dpdk.is_some()
            || (terms(&self.site), &self.site.addresses) == (terms(site), &site.addresses)
    }

    /// Whether its NIC has changed in a way of which netlink gives no notice.
    pub(super) fn is_stale(&self) -> bool {
        match &self.driver {
            Driver::Xdp(xdp) => xdp.control.device.is_outgrown(&self.site),
            Driver::Dpdk(dpdk) => dpdk.needs_reset(),
            Driver::Udp(_) | Driver::Tcp => false,
        }
    }

    /// Users name it by its interface or one of its addresses.
    pub(super) fn is_named(&self, name: &str) -> bool {
        self.site.interface == name
            || name.parse().is_ok_and(|ip| self.site.addresses.contains(&ip))
    }

    /// The guards that its workers lack: each with the shard that needs it, and the one whose port it
    /// is for.
    pub(super) fn new_socket_filters(
        &mut self,
        filter: &mut Filter,
    ) -> Vec<(usize, usize, Arc<SocketFilter>)> {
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
            Driver::Xdp(xdp) => {
                ("xdp", if xdp.control.is_zero_copy() { "zero-copy" } else { "copy" }, "xdp")
            }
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
        let NicStats { link_up, megabits, errors, drops, ring_drops } = match &self.driver {
            Driver::Dpdk(dpdk) => dpdk.stats(),
            _ => self.stats_reader.read(netlink, &self.site),
        };
        let udp = if let Driver::Udp(udp) = &self.driver { Some(udp) } else { None };
        status::Rail {
            name,
            interface: self.site.interface.clone(),
            backend: backend.into(),
            mode: mode.into(),
            core: cores.first().copied(),
            cores,
            addresses: self.site.addresses.clone(),
            mtu: self.site.link.mtu,
            fallback: udp.and_then(|udp| udp.fallback.clone()),
            offload_fault: udp
                .filter(|udp| udp.offload.has_failed())
                .map(|_| SEGMENTATION_FAULT.into()),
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
        let Driver::Xdp(xdp) = &self.driver else { return None };
        Some(status::Xdp {
            proven: xdp.prober.as_ref().is_none_or(|prober| prober.proof.is_proven()),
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
