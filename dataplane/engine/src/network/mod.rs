//! The control thread's view of the rails, which it opens, hands to workers and takes back.
//!
//! A rail's *entry* is its `[[rail]]` table in the configuration.

mod addresses;
mod checks;
mod follow;
mod hand_over;
mod hops;
mod modes;
mod offload;
mod open;
mod prober;
mod rail;
mod reports;
mod tc;
mod validation;
mod xdp;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use senic_config::Config;
use senic_host::{Mac, Netlink};
use senic_ipc::status;
use senic_nic::RailInterface;
use senic_transport::{Instant, PeerId, RailSetup};
use senic_wire::limits::MAX_RAILS;
use senic_wire::{RailId, WorkerId};
use tracing::info;

pub(crate) use self::checks::RailPaths;
use self::follow::{AbsentRail, Retry};
use self::hand_over::Inherited;
pub(crate) use self::modes::ModeHistory;
pub(crate) use self::open::start_dpdk;
pub(crate) use self::rail::RailKey;
use self::rail::{BackendState, RailState, key_matches};
use self::tc::TcNics;
use self::xdp::XdpNics;
use crate::filter::Filter;
use crate::messages::ToWorker;
use crate::runtime::Runtime;
use crate::with_context;

/// How long to wait for a worker to return its part of a rail that is being closed. A worker that
/// is later than this closes its part itself.
const RETURN_TIMEOUT: Duration = Duration::from_secs(2);

/// All of the node's rails, open or not, and the packet filter in front of them.
pub(crate) struct Network {
    pub(crate) filter: Filter,
    netlink: Netlink,
    runtime: Arc<Runtime>,
    /// The core of each worker, indexed by [`WorkerId`]. Empty in an embedded engine.
    pub(crate) cores: Vec<usize>,
    /// The open rails, indexed by [`RailId`]. A rail keeps its id for as long as it is open.
    rails: [Option<RailState>; MAX_RAILS],
    /// The configured rails that could not be opened.
    absent: Vec<AbsentRail>,
    /// The XDP state that outlasts a rail: devices kept for reuse, and modes that have failed.
    xdp: XdpNics,
    tc: TcNics,
    /// When to poll next for the changes to NICs that netlink does not announce.
    poll_at: Instant,
    /// The rails that an administrator has disabled. They are listed by key and not by id, so that
    /// a rail stays disabled when it is reopened.
    disabled: Vec<RailKey>,
    /// The Ethernet address that a peer has advertised for each of its IP addresses, with that
    /// peer.
    advertised_macs: HashMap<IpAddr, (PeerId, Mac)>,
    /// The peer addresses for which ARP has given another NIC of the same peer. Each is logged
    /// once.
    wrong_arp_logged: HashSet<IpAddr>,
    /// What the previous daemon holds, until that has exited.
    inherited: Option<Inherited>,
}

impl Network {
    /// Makes a network with no open rail. [`configure`](Self::configure) opens them.
    pub(crate) fn new(
        filter: Filter,
        runtime: Arc<Runtime>,
        cores: Vec<usize>,
    ) -> io::Result<Self> {
        let (rails, absent, xdp, tc, poll_at, disabled, advertised_macs, wrong_arp_logged) =
            Default::default();
        Ok(Self {
            filter,
            netlink: Netlink::new()?,
            runtime,
            cores,
            rails,
            absent,
            xdp,
            tc,
            poll_at,
            disabled,
            advertised_macs,
            wrong_arp_logged,
            inherited: None,
        })
    }

    fn open_rails(&self) -> impl Iterator<Item = (RailId, &RailState)> {
        self.rails.iter().enumerate().filter_map(|(id, state)| Some((RailId(id), state.as_ref()?)))
    }

    /// Looks up the current state of the interface that `entry` names. If the rail is open, the
    /// addresses that it uses are preferred.
    fn find_interface(
        &self,
        entry: &senic_config::Rail,
        config: &Config,
    ) -> io::Result<RailInterface> {
        let open = self.open_rails().find(|(_, state)| state.entry == *entry);
        let open = open.map(|(_, state)| &state.interface);
        open::find_interface(&self.netlink, entry, config, self.runtime.workers.len(), open)
    }

    fn cores_of(&self, workers: &[WorkerId]) -> Vec<usize> {
        workers.iter().filter_map(|worker| self.cores.get(worker.0).copied()).collect()
    }

    /// The id of the rail that is open for this entry and port, if there is one.
    pub(crate) fn id(&self, entry: &senic_config::Rail, port: u16) -> Option<RailId> {
        self.open_rails()
            .find(|(_, state)| state.entry == *entry && state.interface.port == port)
            .map(|(id, _)| id)
    }

    /// Opens and closes rails until they match the configuration, and reopens those whose interface
    /// has changed. Every rail that can be opened beside the old ones is tried before any is
    /// closed. After a failure, call [`restore`](Self::restore).
    pub(crate) fn configure(&mut self, config: &Config) -> io::Result<()> {
        let name_rail = |entry| move |error| with_context(format_args!("rail {entry}"), error);
        let may_use_dpdk = !self.waits_for_dpdk();
        if may_use_dpdk {
            start_dpdk(config)?;
        }
        let (mut deferred, mut kept) = (Vec::new(), Vec::new());
        for entry in config.rails.iter().filter(|entry| may_use_dpdk || entry.dpdk.is_none()) {
            let (open, interface) =
                (self.id(entry, config.port), self.find_interface(entry, config));
            let matches_interface = |id: &RailId, interface: &RailInterface| {
                self.rails[id.0].as_ref().is_some_and(|state| {
                    state.matches_interface(interface)
                        && !state.has_new_subnet_conflict(&self.netlink, config)
                })
            };
            // An open rail is kept if its interface is unchanged. One whose interface is missing is
            // kept too, so that it does not block other changes.
            if let Some(id) = open.filter(|id| {
                interface.as_ref().map_or(true, |interface| matches_interface(id, interface))
            }) {
                kept.push(id);
                continue;
            }
            if self.absent.iter().any(|absent| absent.entry == *entry) {
                continue;
            }
            let interface = interface.map_err(name_rail(entry))?;
            let is_taken =
                |(_, state): (_, &RailState)| state.interface.interface == interface.interface;
            if self.open_rails().any(is_taken)
                || open.is_some()
                || self.open_rails().count() == MAX_RAILS
            {
                deferred.push((entry, interface));
            } else {
                kept.extend(self.open_or_wait(entry, interface, config).map_err(name_rail(entry))?);
            }
        }
        self.close_all_but(&kept);
        self.release_unwanted_xdp(config);
        for (entry, interface) in deferred {
            self.open_or_wait(entry, interface, config).map_err(name_rail(entry))?;
        }
        self.release_unwanted_tc(config);
        self.disabled.retain(|key| {
            self.absent.iter().any(|absent| key_matches(key, &absent.entry))
                || self.rails.iter().flatten().any(|state| state.key() == *key)
        });
        Ok(())
    }

    /// Undoes a failed `configure` by closing the rails that `config` lacks.
    /// [`open_absent`](Self::open_absent) then reopens the rails that were closed.
    pub(crate) fn restore(&mut self, config: &Config) {
        self.close_all_but(&Vec::from_iter(
            config.rails.iter().filter_map(|entry| self.id(entry, config.port)),
        ));
    }

    fn release_unwanted_xdp(&mut self, config: &Config) {
        if !self.is_taking_over() {
            self.xdp.release_unwanted(config, &self.netlink);
        }
    }

    fn close_all_but(&mut self, kept: &[RailId]) {
        (0..MAX_RAILS).map(RailId).filter(|id| !kept.contains(id)).for_each(|id| self.close(id));
    }

    /// Opens a rail. If the kernel has yet to release the NIC's queues, records the rail as absent
    /// for a later retry, and returns `None`.
    fn open_or_wait(
        &mut self,
        entry: &senic_config::Rail,
        interface: RailInterface,
        config: &Config,
    ) -> io::Result<Option<RailId>> {
        match self.open(entry, interface, config) {
            Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => {
                self.record_absent(entry, &cause, Some(Retry::after(self.runtime.now(), None)));
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// Opens a rail, and hands its shards to the workers that serve the fewest rails.
    fn open(
        &mut self,
        entry: &senic_config::Rail,
        mut interface: RailInterface,
        config: &Config,
    ) -> io::Result<RailId> {
        self.inherited.iter().for_each(|inherited| inherited.describe_sockets(&mut interface));
        let id =
            RailId(self.rails.iter().position(Option::is_none).ok_or(io::ErrorKind::StorageFull)?);
        let mut workers = Vec::from_iter((0..self.runtime.workers.len()).map(WorkerId));
        workers.sort_by_key(|worker| {
            self.open_rails().filter(|(_, state)| state.setup.workers.contains(worker)).count()
        });
        workers.truncate(interface.shards);
        let cores = self.cores_of(&workers);
        let (backend, mut rails) = self.open_backend((id, &cores), entry, &interface, config)?;
        let mut state = RailState::new(entry, interface, workers, backend, &rails)?;
        for (reader, shard, socket_filter) in state.new_socket_filters(&mut self.filter) {
            rails[reader].set_filter(shard, socket_filter);
        }
        for (&worker, rail) in state.setup.workers.iter().zip(rails) {
            self.runtime.send_to_worker(worker, ToWorker::AddRail(id, rail));
        }
        state.setup.enabled = !self.disabled.contains(&state.key());
        self.rails[id.0] = Some(state);
        self.absent.retain(|absent| absent.entry != *entry);
        Ok(id)
    }

    /// Takes a rail back from its workers and closes it. An `xdp` rail's device is kept for reuse.
    fn close(&mut self, id: RailId) {
        let Some(state) = self.rails[id.0].take() else { return };
        let take_back = |&worker: &WorkerId| {
            let (sender, receiver) = mpsc::channel();
            self.runtime.send_to_worker(worker, ToWorker::ReturnRail(id, sender));
            receiver.recv_timeout(RETURN_TIMEOUT).ok()
        };
        let (rails, key) =
            (state.setup.workers.iter().filter_map(take_back).collect(), state.key());
        info!("rail {}: closed", key.0);
        match (state.backend, self.filter.program()) {
            (BackendState::Xdp(xdp), Ok(program)) => {
                self.xdp.close(key, state.interface.link.index, *xdp, program, rails)
            }
            (BackendState::Udp(_), Ok(program)) => tc::close(&state.interface, program),
            _ => {}
        }
    }

    /// Sends the workers their new socket filters. Call this after the rules or the peers have
    /// changed.
    pub(crate) fn update_socket_filters(&mut self) {
        for (id, state) in self.rails.iter_mut().enumerate() {
            let Some(state) = state else { continue };
            for (reader, shard, socket_filter) in state.new_socket_filters(&mut self.filter) {
                self.runtime.send_to_worker(
                    state.setup.workers[reader],
                    ToWorker::SetFilter { rail: RailId(id), shard, filter: socket_filter },
                );
            }
        }
    }

    /// Finds the open rail that a user has named by its interface or by one of its addresses.
    pub(crate) fn find(&self, name: &str) -> io::Result<RailId> {
        let mut named = self.open_rails().filter(|(_, state)| state.is_named(name));
        let quoted = senic_config::quote(name);
        match (named.next(), named.next()) {
            (Some((id, _)), None) => Ok(id),
            (Some(_), Some(_)) => Err(io::Error::other(format!(
                "several rails are on {name}; name one by its address"
            ))),
            (None, _) => Err(io::Error::other(format!(
                "no rail is named {quoted}; `senicctl status` lists them"
            ))),
        }
    }

    pub(crate) fn set_enabled(&mut self, id: RailId, enabled: bool) {
        let Some(state) = &mut self.rails[id.0] else { return };
        state.setup.enabled = enabled;
        self.disabled.retain(|key| *key != state.key());
        self.disabled.extend((!enabled).then(|| state.key()));
    }

    /// The transport's settings for each [`RailId`]. An unused id gets a disabled placeholder.
    pub(crate) fn setups(&self) -> Vec<RailSetup> {
        let unused = RailSetup {
            enabled: false,
            workers: vec![WorkerId(0)],
            mtu: 0,
            mac: [0; 6],
            kernel_paced: false,
        };
        self.rails
            .iter()
            .map(|state| state.as_ref().map_or(&unused, |state| &state.setup).clone())
            .collect()
    }

    /// The rail's name for users: its interface, or its address if another rail is on that
    /// interface.
    pub(crate) fn name(&self, rail: RailId) -> String {
        let Some(RailState { interface, .. }) = &self.rails[rail.0] else {
            return "a closed rail".into();
        };
        let shares_interface = |(id, other): (_, &RailState)| {
            id != rail && other.interface.interface == interface.interface
        };
        let address =
            interface.addresses.first().filter(|_| self.open_rails().any(shares_interface));
        address.map_or_else(|| interface.interface.clone(), ToString::to_string)
    }

    pub(crate) fn has_link(&self, rail: RailId) -> bool {
        self.rails[rail.0].as_ref().is_some_and(|state| state.interface.link.running)
    }

    /// The key of an open rail, or an empty key if the rail is closed.
    pub(crate) fn rail_key(&self, rail: RailId) -> RailKey {
        self.rails[rail.0].as_ref().map(RailState::key).unwrap_or_default()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RailId> {
        self.open_rails().map(|(id, _)| id)
    }

    /// The status of each open rail, with the rail's key and its workers.
    pub(crate) fn status(&self) -> impl Iterator<Item = (status::Rail, RailKey, &[WorkerId])> {
        self.open_rails().map(|(id, state)| {
            let workers = &state.setup.workers[..];
            (
                state.status(&self.netlink, self.name(id), self.cores_of(workers)),
                state.key(),
                workers,
            )
        })
    }
}
