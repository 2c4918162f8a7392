//! Writes the two documents of a hand-over, and rebuilds the node's channels from the second.

use std::fs::File;
use std::io::{self, BufReader, Seek};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use senic_ipc::admin::ListedRule;
use senic_ipc::hand_over::DocumentSender;
use senic_transport::{Instant, RestoredChannel, Rings, TRUNK_OWNER};
use senic_wire::{ChannelParams, RELEASE};

use super::budget::{Charge, THIS_NODE};
use super::channels::Channels;
use super::local_channels::{EndState, LocalEnd};
use super::node::Node;
use super::{ControlThread, report};
use crate::hand_over::format::{ApplicationRecord, Counters, Inventory, MemoryRecord, Snapshot};
use crate::hand_over::memory::{Exporter, Importer};
use crate::rings::{MuxRings, RegionId, SharedRings};
use crate::worker::WorkerLoop;

impl ControlThread {
    pub(super) fn send_inventory(
        &self,
        now: Instant,
        format: u32,
        mut sender: DocumentSender,
    ) -> io::Result<()> {
        let Node { config, credentials, network, channels, .. } = &self.node;
        let listeners = &self.supervised.as_ref().ok_or(io::ErrorKind::Unsupported)?.listeners;
        // The kernel releases a dead process's lowest descriptor last, and a daemon that starts waits for
        // this one.
        let control_socket =
            (listeners.control.0.clone().into(), sender.attach(&listeners.control.1)?);
        let metrics = match &listeners.metrics {
            Some((address, socket)) => Some((*address, sender.attach(socket)?)),
            None => None,
        };
        let tunnel = match config.tunnel.as_ref().zip(self.node.tunnel.as_ref()) {
            Some((settings, interface)) => {
                let queues = interface.open_queues.iter();
                let queues = queues.map(|queue| sender.attach_pair(&queue.reader, &queue.writer));
                Some((settings.interface.clone(), queues.collect::<io::Result<_>>()?))
            }
            None => None,
        };
        let inventory = Inventory {
            format,
            release: RELEASE.into(),
            name: config.name,
            public_key: config
                .key_file
                .as_ref()
                .map(|_| credentials.identity.public_key().to_string()),
            process: sender.attach(pidfd_open(getpid(), PidfdFlags::empty())?)?,
            descriptors: 2 * channels.budget.len() + self.clients.len(),
            control_socket,
            metrics,
            network: network.inventory(&mut sender)?,
            tunnel,
            live_rules: network.filter.live_rules(now).collect(),
            filter_file: config.filter_file.clone().into(),
            unsaved_removals: self.node.unsaved_removals.clone(),
        };
        sender.finish(&inventory)
    }

    /// No message may be left between this thread and the paused `workers`.
    pub(super) fn send_snapshot(
        &mut self,
        workers: &mut [WorkerLoop],
        rules: Vec<ListedRule>,
        mut sender: DocumentSender,
    ) -> io::Result<()> {
        let node = &self.node;
        let clients = self.clients.snapshot(node.runtime.now(), node, &mut sender)?;
        let mut exporter = Exporter::new(sender, |region| node.channels.owner_of(region));
        let transports = workers.iter_mut().map(|worker| &mut worker.worker);
        let transport =
            node.control.snapshot(transports, |id, rings, end| exporter.channel(id, rings, end))?;
        let mut records = File::from(memfd_create("senic-records", MemfdFlags::CLOEXEC)?);
        let mux = mux_of(workers)?.snapshot(|rings| exporter.mux_rings(rings), &mut records)?;
        records.rewind()?;
        let waiting = self.trunks.iter().map(|trunk| exporter.trunk(trunk, Default::default()));
        let waiting_trunks = waiting.collect::<io::Result<_>>()?;
        let local_end = |(&number, LocalEnd { memory, doorbell, state }): (_, &LocalEnd)| {
            Ok((
                number,
                exporter.application(RegionId::Local(number), memory, doorbell, false)?,
                *state,
            ))
        };
        let local_ends =
            node.local_channels.ends.iter().map(local_end).collect::<io::Result<_>>()?;

        let (mut paths, mut reachable_peers) = (Vec::new(), Vec::new());
        for peer in node.peers.ids().filter_map(|peer| node.control.peer(peer)) {
            reachable_peers.extend(report::is_up(&peer).then_some(peer.name));
            for path in peer.paths {
                let key = report::path_key(node, path.route);
                let totals = node.sampler.path_totals(&key, &path.stats);
                paths.push((key, totals));
            }
        }
        let counters = Counters {
            drops: node.drops().into(),
            rules: rules.into_iter().map(|listed| (listed.rule, listed.packets)).collect(),
            rails: node.sampler.rail_counters(),
            paths,
            jobs: node.channels.coscheduler.iter().flat_map(|jobs| jobs.counters()).collect(),
        };
        let Exporter { mut sender, trunks, .. } = exporter;
        let mux_records = sender.attach(records)?;
        sender.finish(&Snapshot {
            transport,
            mux,
            mux_records,
            trunks,
            waiting_trunks,
            clients,
            counters,
            reachable_peers,
            local_ends,
            events: node.history.events(),
        })
    }
}

/// Maps the channels, and books each against its user and its peer. No limit is checked: a lower one
/// only keeps new channels from opening.
pub(super) fn restore_channels(
    now: Instant,
    node: &mut Node,
    snapshot: senic_transport::Snapshot<MemoryRecord>,
    importer: &mut Importer,
    workers: &mut [WorkerLoop],
) -> io::Result<()> {
    let Channels { budget, coscheduler, trunk_peers } = &mut node.channels;
    let mut tunnel_channels = Vec::new();
    let import = |record, RestoredChannel { id, peer, params }| {
        let (rings, owner) = importer.channel(id, record)?;
        budget
            .book(id.into(), Charge::new(owner.map(|(uid, _)| uid), peer, rings.window(), params));
        match (&rings, coscheduler.as_mut().zip(owner)) {
            (SharedRings::Client { memory, .. }, Some((coscheduler, owner))) => {
                coscheduler.register(now, owner, id.into(), (peer, memory.clone()))
            }
            (SharedRings::Trunk(_), _) => trunk_peers.extend(peer),
            _ => tunnel_channels.push(id),
        }
        Ok(rings)
    };
    node.control.restore(
        now,
        snapshot,
        workers.iter_mut().map(|worker| &mut worker.worker),
        import,
    )?;
    // Packets may wait in the receive rings.
    for id in tunnel_channels {
        workers[id.owner(workers.len()).0].worker.follow_up().tunnel_arrivals.push(id);
    }
    Ok(())
}

/// Maps the endpoints, and books each against its user.
pub(super) fn restore_endpoints(
    now: Instant,
    node: &mut Node,
    (snapshot, records): (senic_mux::Snapshot<MemoryRecord>, File),
    importer: &mut Importer,
    workers: &mut [WorkerLoop],
) -> io::Result<()> {
    let import = |record| {
        let (rings, owner) = importer.mux_rings(record)?;
        if let (MuxRings::Endpoint(endpoint), Some(owner @ (uid, _))) = (&rings, owner) {
            let (id, window) =
                (RegionId::Endpoint(endpoint.number), endpoint.memory.region.window());
            node.channels
                .budget
                .book(id, Charge::new(Some(uid), None, window, ChannelParams::default()));
            if let Some(coscheduler) = &mut node.channels.coscheduler {
                coscheduler.register(now, owner, id, (None, endpoint.memory.clone()));
            }
            endpoint.watch(&node.runtime);
        }
        Ok(rings)
    };
    mux_of(workers)?.restore(snapshot, import, &mut BufReader::new(records))
}

/// Maps the channels within this node, and books each end against its user.
pub(super) fn restore_local_ends(
    node: &mut Node,
    records: Vec<(u64, ApplicationRecord, EndState)>,
    importer: &mut Importer,
) -> io::Result<()> {
    for (number, record, state) in records {
        let (memory, doorbell) = importer.application(&record)?;
        let charge = Charge::new(
            Some(record.uid),
            Some(THIS_NODE),
            memory.region.window(),
            ChannelParams::default(),
        );
        node.channels.budget.book(RegionId::Local(number), charge);
        node.local_channels.insert(number, LocalEnd { memory, doorbell, state });
    }
    Ok(())
}

fn mux_of(workers: &mut [WorkerLoop]) -> io::Result<&mut senic_mux::Mux<MuxRings>> {
    Ok(workers.get_mut(TRUNK_OWNER.0).and_then(WorkerLoop::mux).ok_or(io::ErrorKind::NotFound)?)
}
