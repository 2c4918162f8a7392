//! The engine's share in a channel's life: its memory, the charge for that, and its coscheduling.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData};
use senic_config::Config;
use senic_ipc::control::{Failure, FailureKind};
use senic_transport::{Control, Incoming, Instant, PeerId};
use senic_wire::{ChannelId, OpenRequest, Refusal};

use super::budget::{Budget, Charge};
use crate::caller::Caller;
use crate::cosched::Coscheduler;
use crate::hand_over::memory::Owner;
use crate::rings::{ClientFiles, ClientMemory, DOORBELL_EVENTS, RegionId, SharedRings};
use crate::runtime::Runtime;

pub(super) struct Channels {
    pub(super) budget: Budget,
    /// An embedded engine has no coscheduler.
    pub(super) coscheduler: Option<Coscheduler>,
    /// The peers that a trunk has been opened to.
    pub(super) trunk_peers: HashSet<PeerId>,
}

impl Channels {
    /// Whether the engine is a daemon's, and so keeps the memfds for its successor.
    pub(super) fn is_daemon(&self) -> bool {
        self.coscheduler.is_some()
    }

    pub(super) fn owner_of(&self, region: RegionId) -> Option<Owner> {
        Some((self.budget.user_of(region)?, self.coscheduler.as_ref()?.process_of(region)))
    }

    /// Makes the memory of a channel for the local user `uid`, if the budget allows. The caller books
    /// the charge once the channel has an id.
    pub(super) fn allocate(
        &self,
        config: &Config,
        control: &Control<SharedRings>,
        uid: u32,
        peer: PeerId,
        OpenRequest { window, params, .. }: OpenRequest,
    ) -> Result<(SharedRings, ClientFiles, Charge), Failure> {
        let charge = self.budget.quote(config, Some(uid), Some(peer), window, params)?;
        let (rings, files) =
            SharedRings::new(window, params, self.is_daemon()).map_err(|error| {
                FailureKind::Exhausted
                    .with_message(format!("senicd cannot make another channel: {error}"))
            })?;
        self.write_wait_policy(control, Some(peer), &files.memory);
        Ok((rings, files, charge))
    }

    /// Sets how the application waits on a new channel with `peer`, or for `None` on a new endpoint.
    pub(super) fn write_wait_policy(
        &self,
        control: &Control<SharedRings>,
        peer: Option<PeerId>,
        memory: &ClientMemory,
    ) {
        if let Some(coscheduler) = &self.coscheduler {
            coscheduler.write_wait_policy(memory, round_trip(control, peer, &self.trunk_peers));
        }
    }

    /// Refuses a peer's request for a channel, or accepts it and books its charge.
    pub(super) fn answer(
        &mut self,
        now: Instant,
        control: &mut Control<SharedRings>,
        incoming: Incoming,
        allocated: Result<(SharedRings, Charge), Refusal>,
    ) -> Option<ChannelId> {
        match allocated {
            Ok((rings, charge)) => {
                let channel = control.answer(now, incoming, Ok(rings))?;
                self.budget.book(channel.into(), charge);
                Some(channel)
            }
            Err(refusal) => control.answer(now, incoming, Err(refusal)),
        }
    }

    /// Tells the coscheduler that the channel or endpoint belongs to the caller's process.
    pub(super) fn register(
        &mut self,
        now: Instant,
        caller: &Caller,
        region: RegionId,
        entry: (Option<PeerId>, Arc<ClientMemory>),
    ) {
        if let Some(coscheduler) = &mut self.coscheduler {
            coscheduler.register(now, (caller.user.id, caller.process), region, entry);
        }
    }

    pub(super) fn release(&mut self, region: RegionId) {
        self.budget.release(region);
        self.coscheduler.iter().for_each(|coscheduler| coscheduler.release(region));
    }

    /// Brings the applications' spin times into line with the round-trip times, if that is due.
    /// Returns when it is next due.
    pub(super) fn retune(&mut self, now: Instant, control: &Control<SharedRings>) -> Instant {
        let rtt = |peer| round_trip(control, peer, &self.trunk_peers);
        self.coscheduler.as_mut().map_or(Instant::NEVER, |coscheduler| coscheduler.retune(now, rtt))
    }

    /// Whether an application has closed a channel that still owes the peer something.
    pub(super) fn any_draining(&self, control: &Control<SharedRings>) -> bool {
        let mut doorbells = self.budget.channels().filter_map(|id| control.rings(id)?.doorbell());
        doorbells.any(|doorbell| doorbell.is_hung_up())
    }
}

/// Has the channel's doorbell wake its owner worker.
pub(super) fn watch_doorbell(
    control: &Control<SharedRings>,
    runtime: &Runtime,
    channel: ChannelId,
) {
    let Some(doorbell) = control.rings(channel).and_then(SharedRings::doorbell) else { return };
    let doorbells = &runtime.workers[channel.owner(runtime.workers.len()).0].doorbells;
    if let Err(error) =
        epoll::add(doorbells, doorbell, EventData::new_u64(channel.0), DOORBELL_EVENTS)
    {
        tracing::error!("a channel may stall, as its doorbell cannot be watched: {error}");
    }
}

/// The median round-trip time of the peer's fastest path. An endpoint has no one peer, and gets that of
/// the slowest among `trunk_peers`.
fn round_trip(
    control: &Control<SharedRings>,
    peer: Option<PeerId>,
    trunk_peers: &HashSet<PeerId>,
) -> Duration {
    let to_peer = |peer| {
        let paths = control.peer(peer).into_iter().flat_map(|view| view.paths);
        paths.map(|path| path.stats.median_rtt()).filter(|rtt| !rtt.is_zero()).min()
    };
    peer.map_or_else(|| trunk_peers.iter().copied().filter_map(to_peer).max(), to_peer)
        .unwrap_or_default()
}
