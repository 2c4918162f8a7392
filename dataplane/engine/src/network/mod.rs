//! The control thread's view of the rails, which it opens, hands to workers and takes back.

mod checks;
mod follow;
mod hops;
mod modes;
mod offload;
mod open;
mod prober;
mod proof;
mod rail;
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
use self::follow::{Absent, Retry};
pub(crate) use self::open::start_dpdk;
pub(crate) use self::rail::RailKey;
use self::rail::{Driver, RailState, is_place_of};
use self::xdp::XdpNics;
use crate::about;
use crate::filter::Filter;
use crate::messages::ToWorker;
use crate::runtime::Runtime;

/// How long to wait for a worker to give a rail back. After that, the worker closes it itself.
const RECALL_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Network {
    pub(crate) filter: Filter,
    netlink: Netlink,
    runtime: Arc<Runtime>,
    /// By worker. An embedded engine has none.
    pub(crate) cores: Vec<usize>,
    /// By [`RailId`], which a rail keeps for as long as it is open.
    rails: [Option<RailState>; MAX_RAILS],
    absent: Vec<Absent>,
    xdp: XdpNics,
    /// When to look next for changes that come with no notice.
    poll_at: Instant,
    /// By place, so that a rail stays disabled when it is opened anew.
    disabled: Vec<RailKey>,
    /// The Ethernet address that each peer gives for each of its IP addresses.
    claims: HashMap<IpAddr, (PeerId, Mac)>,
    /// The addresses for which ARP was seen to give another of the same peer's NICs.
    misdirected: HashSet<IpAddr>,
}

impl Network {
    /// With no rail yet.
    pub(crate) fn new(
        filter: Filter,
        runtime: Arc<Runtime>,
        cores: Vec<usize>,
    ) -> io::Result<Self> {
        let (rails, absent, xdp, poll_at, disabled, claims, misdirected) = Default::default();
        Ok(Self {
            filter,
            netlink: Netlink::new()?,
            runtime,
            cores,
            rails,
            absent,
            xdp,
            poll_at,
            disabled,
            claims,
            misdirected,
        })
    }

    fn open_rails(&self) -> impl Iterator<Item = (RailId, &RailState)> {
        self.rails.iter().enumerate().filter_map(|(id, state)| Some((RailId(id), state.as_ref()?)))
    }

    fn locate(&self, entry: &senic_config::Rail, config: &Config) -> io::Result<RailInterface> {
        let open = self.open_rails().find(|(_, state)| state.entry == *entry);
        let in_use = open.map_or(&[][..], |(_, state)| &state.site.addresses);
        open::locate(&self.netlink, entry, config.port, self.runtime.workers.len(), in_use)
    }

    fn cores_of(&self, workers: &[WorkerId]) -> Vec<usize> {
        workers.iter().filter_map(|worker| self.cores.get(worker.0).copied()).collect()
    }

    /// The rail that was opened for this entry.
    pub(crate) fn id(&self, entry: &senic_config::Rail, port: u16) -> Option<RailId> {
        self.open_rails()
            .find(|(_, state)| state.entry == *entry && state.site.port == port)
            .map(|(id, _)| id)
    }

    /// Opens and closes rails until they are the configuration's, and opens anew those whose
    /// interface has changed. Whatever can be opened beside the old rails is tried before any is
    /// closed. After a failure, call [`restore`](Self::restore).
    pub(crate) fn configure(&mut self, config: &Config) -> io::Result<()> {
        let blame = |entry| move |error| about(format_args!("rail {entry}"), error);
        start_dpdk(config)?;
        let (mut waiting, mut kept) = (Vec::new(), Vec::new());
        for entry in &config.rails {
            let (open, site) = (self.id(entry, config.port), self.locate(entry, config));
            let is_at = |id: &RailId, site: &RailInterface| {
                self.rails[id.0].as_ref().is_some_and(|state| state.is_at(site))
            };
            // One whose interface is missing stays, and holds up no other change.
            if let Some(id) = open.filter(|id| site.as_ref().map_or(true, |site| is_at(id, site))) {
                kept.push(id);
                continue;
            }
            if self.absent.iter().any(|absent| absent.entry == *entry) {
                continue;
            }
            let site = site.map_err(blame(entry))?;
            let is_taken = |(_, state): (_, &RailState)| state.site.interface == site.interface;
            if self.open_rails().any(is_taken)
                || open.is_some()
                || self.open_rails().count() == MAX_RAILS
            {
                waiting.push((entry, site));
            } else {
                kept.extend(self.open_or_wait(entry, site, config).map_err(blame(entry))?);
            }
        }
        self.close_all_but(&kept);
        self.xdp.release_unwanted(config, &self.netlink);
        for (entry, site) in waiting {
            self.open_or_wait(entry, site, config).map_err(blame(entry))?;
        }
        self.disabled.retain(|place| {
            self.absent.iter().any(|absent| is_place_of(place, &absent.entry))
                || self.rails.iter().flatten().any(|state| state.place() == *place)
        });
        Ok(())
    }

    /// Closes the rails that the configuration lacks. [`open_absent`](Self::open_absent) brings the
    /// others back.
    pub(crate) fn restore(&mut self, config: &Config) {
        self.close_all_but(&Vec::from_iter(
            config.rails.iter().filter_map(|entry| self.id(entry, config.port)),
        ));
    }

    fn close_all_but(&mut self, kept: &[RailId]) {
        (0..MAX_RAILS).map(RailId).filter(|id| !kept.contains(id)).for_each(|id| self.close(id));
    }

    /// A rail whose queues the kernel has yet to release is absent until it has.
    fn open_or_wait(
        &mut self,
        entry: &senic_config::Rail,
        site: RailInterface,
        config: &Config,
    ) -> io::Result<Option<RailId>> {
        match self.open(entry, site, config) {
            Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => {
                self.note_absent(entry, &cause, Some(Retry::after(self.runtime.now(), None)));
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    fn open(
        &mut self,
        entry: &senic_config::Rail,
        site: RailInterface,
        config: &Config,
    ) -> io::Result<RailId> {
        let id =
            RailId(self.rails.iter().position(Option::is_none).ok_or(io::ErrorKind::StorageFull)?);
        let mut workers = Vec::from_iter((0..self.runtime.workers.len()).map(WorkerId));
        workers.sort_by_key(|worker| {
            self.open_rails().filter(|(_, state)| state.setup.workers.contains(worker)).count()
        });
        workers.truncate(site.shards);
        let cores = self.cores_of(&workers);
        let (driver, mut rails) = self.open_backend((id, &cores), entry, &site, config)?;
        let mut state = RailState::new(entry, site, workers, driver, &rails)?;
        for (reader, shard, guard) in state.new_socket_filters(&mut self.filter) {
            rails[reader].set_filter(shard, guard);
        }
        for (&worker, rail) in state.setup.workers.iter().zip(rails) {
            self.runtime.send_to_worker(worker, ToWorker::AddRail(id, rail));
        }
        state.setup.enabled = !self.disabled.contains(&state.place());
        self.rails[id.0] = Some(state);
        self.absent.retain(|absent| absent.entry != *entry);
        Ok(id)
    }

    fn close(&mut self, id: RailId) {
        let Some(state) = self.rails[id.0].take() else { return };
        let recall = |&worker: &WorkerId| {
            let (back, recalled) = mpsc::channel();
            self.runtime.send_to_worker(worker, ToWorker::ReturnRail(id, back));
            recalled.recv_timeout(RECALL_WAIT).ok()
        };
        let (rails, place) =
            (state.setup.workers.iter().filter_map(recall).collect(), state.place());
        info!("rail {}: closed", place.0);
        if let (Driver::Xdp(xdp), Ok(program)) = (state.driver, self.filter.program()) {
            self.xdp.close(place, state.site.link.index, *xdp, program, rails);
        }
    }

    /// Call it after the filter has changed.
    pub(crate) fn update_socket_filters(&mut self) {
        for (id, state) in self.rails.iter_mut().enumerate() {
            let Some(state) = state else { continue };
            for (reader, shard, guard) in state.new_socket_filters(&mut self.filter) {
                self.runtime.send_to_worker(
                    state.setup.workers[reader],
                    ToWorker::SetFilter { rail: RailId(id), shard, filter: guard },
                );
            }
        }
    }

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
        self.disabled.retain(|place| *place != state.place());
        self.disabled.extend((!enabled).then(|| state.place()));
    }

    pub(crate) fn setups(&self) -> Vec<RailSetup> {
        let absent = RailSetup {
            enabled: false,
            workers: vec![WorkerId(0)],
            mtu: 0,
            mac: [0; 6],
            kernel_paced: false,
        };
        self.rails
            .iter()
            .map(|state| state.as_ref().map_or(&absent, |state| &state.setup).clone())
            .collect()
    }

    /// Its interface, or its address if it shares that with another rail.
    pub(crate) fn name(&self, rail: RailId) -> String {
        let Some(RailState { site, .. }) = &self.rails[rail.0] else {
            return "a closed rail".into();
        };
        let shares =
            |(id, other): (_, &RailState)| id != rail && other.site.interface == site.interface;
        let address = site.addresses.first().filter(|_| self.open_rails().any(shares));
        address.map_or_else(|| site.interface.clone(), ToString::to_string)
    }

    pub(crate) fn has_link(&self, rail: RailId) -> bool {
        self.rails[rail.0].as_ref().is_some_and(|state| state.site.link.running)
    }

    pub(crate) fn place(&self, rail: RailId) -> RailKey {
        self.rails[rail.0].as_ref().map(RailState::place).unwrap_or_default()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RailId> {
        self.open_rails().map(|(id, _)| id)
    }

    /// Each with its workers.
    pub(crate) fn status(&self) -> impl Iterator<Item = (status::Rail, RailKey, &[WorkerId])> {
        self.open_rails().map(|(id, state)| {
            let workers = &state.setup.workers[..];
            (
                state.status(&self.netlink, self.name(id), self.cores_of(workers)),
                state.place(),
                workers,
            )
        })
    }
}
