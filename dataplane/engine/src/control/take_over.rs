//! The new daemon's side of a hand-over.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use senic_config::name_some;
use senic_host::TunQueue;
use senic_ipc::control::{FailureKind, Reply};
use senic_ipc::hand_over::{FileRef, Report};
use senic_transport::{ControlToEngine, Instant, PathState, PeerId};
use senic_wire::RELEASE;

use super::history::{Severity, Subject};
use super::snapshot::{restore_channels, restore_endpoints, restore_local_ends};
use super::{ControlThread, PREDECESSOR_KEY, configure, endpoints, host};
use crate::hand_over::Predecessor;
use crate::hand_over::format::{Counters, Snapshot};
use crate::hand_over::memory::Importer;
use crate::with_context;
use crate::worker::WorkerLoop;

/// How long the old daemon may take to exit, and the peers to answer this one.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(10);

/// A hand-over that is past its point of no return, and whose client has not been answered.
pub(super) struct TakeOver {
    /// The old daemon's release.
    from: String,
    /// A pidfd of the old daemon, until that has exited.
    predecessor: Option<Arc<OwnedFd>>,
    /// The peers that the old daemon reached, and to which no path is up yet.
    awaited: HashSet<PeerId>,
    has_reached_a_peer: bool,
    deadline: Instant,
    /// What has failed since the point of no return.
    failures: Vec<String>,
}

impl TakeOver {
    pub(super) fn on_event(&mut self, event: &ControlToEngine) {
        if let ControlToEngine::Path { peer, state: PathState::Up, .. } = event {
            self.awaited.remove(peer);
            self.has_reached_a_peer = true;
        }
    }
}

impl ControlThread {
    /// Takes the node over, before any of this engine's threads runs. After an error, the old daemon can
    /// go on.
    pub(crate) fn take_over(
        &mut self,
        mut predecessor: Predecessor,
        workers: &mut [WorkerLoop],
    ) -> io::Result<()> {
        let Predecessor { inventory, files, process, .. } = &mut predecessor;
        let mut queue = |[reader, writer]: [FileRef; 2]| {
            Ok(TunQueue { reader: files.take(reader)?, writer: files.take(writer)? })
        };
        let tunnel = match inventory.tunnel.take() {
            Some((name, queues)) => {
                Some((name, queues.into_iter().map(&mut queue).collect::<io::Result<_>>()?))
            }
            None => None,
        };
        epoll::add(&self.epoll, process, EventData::new_u64(PREDECESSOR_KEY), EventFlags::IN)?;
        self.node.channels.coscheduler.iter().for_each(|coscheduler| coscheduler.hold_boosts(true));
        host::look_up_routes(&mut self.node);
        workers.iter_mut().for_each(|worker| _ = worker.drain_queues());

        let (snapshot, files) = predecessor.ask_for_snapshot()?;
        let Snapshot { transport, mux, mux_records, trunks, local_ends, .. } = snapshot;
        let (now, node) = (self.node.runtime.now(), &mut self.node);
        let restore = || {
            let mut importer = Importer::new(files, trunks, node.config.tunnel.is_some())?;
            let mux = (mux, importer.files.take(mux_records)?.into());
            restore_channels(now, node, transport, &mut importer, workers)?;
            restore_endpoints(now, node, mux, &mut importer, workers)?;
            restore_local_ends(node, local_ends, &mut importer)?;
            let waiting = snapshot.waiting_trunks.iter().map(|&index| importer.trunk(index));
            Ok((waiting.collect::<io::Result<Vec<_>>>()?, importer.files))
        };
        let (waiting_trunks, mut files) =
            restore().map_err(|error| with_context("cannot read the hand-over", error))?;

        predecessor.report(Report::TakingOver)?;
        self.node.network.take_over_programs();
        let _ = predecessor.report(Report::Running);
        workers.iter_mut().for_each(WorkerLoop::mark_all_active);

        self.node.history.inherit(snapshot.events);
        let peers =
            snapshot.reachable_peers.into_iter().filter_map(|name| self.node.peers.id(name));
        let awaited = peers.collect();
        let outcomes = [
            self.inherit_counters(now, snapshot.counters),
            configure::open_tunnel(&mut self.node, tunnel),
            self.open_dpdk_rails(&predecessor.process),
        ];
        let now = self.node.runtime.now();
        endpoints::configure(&self.node);
        waiting_trunks.into_iter().for_each(|trunk| self.trunks.open(now, &mut self.node, trunk));
        self.clients.restore(now, &mut self.node, snapshot.clients, &mut files);
        self.take_over = Some(TakeOver {
            from: predecessor.inventory.release,
            predecessor: Some(predecessor.process),
            awaited,
            has_reached_a_peer: false,
            deadline: now + COMPLETION_TIMEOUT,
            failures: outcomes
                .iter()
                .filter_map(|outcome| Some(outcome.as_ref().err()?.to_string()))
                .collect(),
        });
        Ok(())
    }

    fn inherit_counters(&mut self, now: Instant, counters: Counters) -> io::Result<()> {
        let Counters { drops, rules, rails, paths, jobs } = counters;
        self.node.earlier_drops.extend(drops);
        self.node.sampler.inherit(rails, paths);
        if let Some(coscheduler) = &self.node.channels.coscheduler {
            coscheduler.inherit_counters(jobs);
        }
        self.node.network.filter.take_over(now, &rules)
    }

    /// Opens the `dpdk` rails once the old daemon has let go of their devices. That takes capabilities
    /// which no thread keeps, so the other rails wait too.
    fn open_dpdk_rails(&mut self, predecessor: &OwnedFd) -> io::Result<()> {
        let node = &mut self.node;
        if !node.network.waits_for_dpdk()
            || node.config.rails.iter().all(|rail| rail.dpdk.is_none())
        {
            return Ok(());
        }
        Predecessor::wait_for_exit(predecessor, COMPLETION_TIMEOUT);
        node.network.on_predecessor_exit(node.runtime.now());
        let opened = node.network.configure(&node.config);
        node.apply_settings(node.runtime.now());
        opened
    }

    pub(super) fn on_predecessor_exit(&mut self, now: Instant) {
        let Some(take_over) = &mut self.take_over else { return };
        take_over.predecessor.take().inspect(|process| _ = epoll::delete(&self.epoll, process));
        self.node.network.on_predecessor_exit(now);
        self.node.needs_routes = true;
        self.node
            .channels
            .coscheduler
            .iter()
            .for_each(|coscheduler| coscheduler.hold_boosts(false));
    }

    /// Answers the client that has asked for the upgrade, once this daemon carries the traffic or the time
    /// is up. Returns when to call this again.
    pub(super) fn advance_take_over(&mut self, now: Instant) -> Instant {
        let Some(take_over) = &self.take_over else { return Instant::NEVER };
        let is_complete = take_over.predecessor.is_none()
            && take_over.awaited.is_empty()
            && !self.node.network.is_taking_over();
        if !is_complete && now < take_over.deadline {
            return take_over.deadline;
        }
        if let Some(process) = &take_over.predecessor {
            Predecessor::wait_for_exit(process, Duration::ZERO);
            self.on_predecessor_exit(now);
        }
        let Some(TakeOver { from, awaited, has_reached_a_peer, mut failures, .. }) =
            self.take_over.take()
        else {
            return Instant::NEVER;
        };
        let summary = format!("senicd {RELEASE} has taken over from {from}");
        let names = awaited.iter().map(|&peer| self.node.peers.display(peer));
        let mut warning =
            (!awaited.is_empty()).then(|| format!("no path is up yet to {}", name_some(names)));
        failures.extend(warning.take_if(|_| !has_reached_a_peer));
        failures.extend(self.node.network.xdp_failures());
        let reply = if failures.is_empty() {
            self.node.history.log(Severity::Info, Subject::node(), &format!("upgrade: {summary}"));
            Reply::Done { warning, summary: Some(summary) }
        } else {
            let message = format!("{summary}, but: {}", failures.join("; "));
            self.node.history.log(
                Severity::Warning,
                Subject::node(),
                &format!("upgrade: {message}"),
            );
            Reply::Error(FailureKind::Other.with_message(message))
        };
        self.clients.answer_upgrade(&reply);
        now
    }
}
