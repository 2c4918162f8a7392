//! The control thread: one epoll loop around the transport's control side, the kernel's tables
//! and the clients.

mod admin;
mod budget;
mod channels;
mod clients;
mod configure;
mod diagnosis;
mod endpoints;
mod history;
mod host;
mod interval;
mod load;
mod local_channels;
mod log;
mod membership;
mod node;
mod peer_commands;
mod peer_names;
mod questions;
mod report;
mod sampler;
mod settings;
mod snapshot;
mod take_over;
mod trunks;
mod tunnel_channels;
mod upgrade;

use std::io;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use senic_config::Config;
use senic_transport::{ControlToEngine, Instant, PathState, Worker};
use senic_wire::ListId;

use self::clients::Clients;
use self::host::HostWatcher;
pub(crate) use self::local_channels::EndState;
use self::local_channels::LocalChannels;
use self::log::Log;
use self::node::Node;
use self::questions::Answers;
use self::take_over::TakeOver;
use self::trunks::WaitingTrunks;
use self::upgrade::Upgrade;
use crate::cosched::Coscheduler;
use crate::filter::Filter;
use crate::hand_over::Supervised;
use crate::hand_over::format::Inventory;
use crate::messages::ToControl;
use crate::network::Network;
use crate::rings::{RegionId, SharedRings};
use crate::runtime::Runtime;
use crate::worker::WorkerLoop;

/// When the engine stops, how long channels that applications have closed may take to drain.
const LINGER: Duration = Duration::from_secs(1);
/// How often to check during that time whether the channels have drained.
const LINGER_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The epoll key of the control thread's waker. Keys below the constants here are those of clients and
/// local channels.
const WAKER_KEY: u64 = u64::MAX;
/// The epoll key of the netlink monitor for links, addresses and routes.
const ROUTES_KEY: u64 = WAKER_KEY - 1;
/// The epoll key of the netlink monitor for neighbours.
const NEIGHBOURS_KEY: u64 = WAKER_KEY - 2;
/// The epoll key of the socket to the daemon that is to take over.
const SUCCESSOR_KEY: u64 = WAKER_KEY - 3;
/// The epoll key of the pidfd of the daemon that has handed over.
const PREDECESSOR_KEY: u64 = WAKER_KEY - 4;

/// Everything that the control thread owns.
pub(crate) struct ControlThread {
    /// The epoll set that the thread sleeps on. `clients` adds its connections to the set.
    epoll: Arc<OwnedFd>,
    inbox: Receiver<ToControl>,
    node: Node,
    clients: Clients,
    trunks: WaitingTrunks,
    answers: Answers,
    log: Log,
    host: HostWatcher,
    /// Gives each pinned thread its worker, at the start and after a pause.
    worker_threads: Vec<Sender<WorkerLoop>>,
    /// `None` if the engine cannot be upgraded.
    supervised: Option<Supervised>,
    /// The hand-over to a new daemon, while that prepares.
    upgrade: Option<Upgrade>,
    /// The hand-over from the previous daemon, until this one carries all traffic.
    take_over: Option<TakeOver>,
}

impl ControlThread {
    /// Opens the rails and the tunnel. Returns the transport's state for each worker too.
    pub(crate) fn new(
        start_from: (&Config, Option<&Inventory>),
        network: Network,
        coscheduler: Option<Coscheduler>,
        runtime: Arc<Runtime>,
        inbox: Receiver<ToControl>,
    ) -> io::Result<(Self, Vec<Worker<SharedRings>>)> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let host = HostWatcher::new()?;
        for (fd, key) in [
            (runtime.control_waker.as_fd(), WAKER_KEY),
            (host.routes.monitor.as_fd(), ROUTES_KEY),
            (host.neighbours.monitor.as_fd(), NEIGHBOURS_KEY),
        ] {
            epoll::add(&epoll, fd, EventData::new_u64(key), EventFlags::IN)?;
        }
        let (node, workers) = configure::start(
            start_from,
            network,
            coscheduler,
            (runtime, LocalChannels::new(epoll.clone())),
        )?;
        let (clients, (trunks, answers, log)) = (Clients::new(epoll.clone()), Default::default());
        let (worker_threads, supervised, upgrade, take_over) = Default::default();
        let thread = Self {
            epoll,
            inbox,
            node,
            clients,
            trunks,
            answers,
            log,
            host,
            worker_threads,
            supervised,
            upgrade,
            take_over,
        };
        Ok((thread, workers))
    }

    /// Gives each of a daemon's pinned threads its worker.
    pub(crate) fn start_workers(
        &mut self,
        threads: Vec<Sender<WorkerLoop>>,
        workers: Vec<WorkerLoop>,
        supervised: Option<Supervised>,
    ) {
        (self.worker_threads, self.supervised) = (threads, supervised);
        self.resume_workers(workers);
    }

    fn resume_workers(&self, workers: Vec<WorkerLoop>) {
        self.worker_threads
            .iter()
            .zip(workers)
            .for_each(|(thread, worker)| _ = thread.send(worker));
    }

    pub(crate) fn runtime(&self) -> Arc<Runtime> {
        self.node.runtime.clone()
    }

    pub(crate) fn filter(&self) -> &Filter {
        &self.node.network.filter
    }

    /// Runs until a new daemon has the node, or until a `Stop` message has come and the closed channels
    /// have drained or timed out.
    pub(crate) fn run(mut self) {
        let mut stop_by = Instant::NEVER;
        loop {
            let now = self.node.runtime.now();
            while let Ok(message) = self.inbox.try_recv() {
                if matches!(message, ToControl::Stop) {
                    stop_by = now + LINGER;
                }
                self.on_message(now, message);
            }
            // Read the clock again, since a reload among those messages takes a while.
            let now = self.node.runtime.now();
            let mut deadline = self.run_due_work(now);
            match self.advance_upgrade(now, stop_by != Instant::NEVER) {
                ControlFlow::Continue(due) => deadline = deadline.min(due),
                ControlFlow::Break(workers) => return self.retire(workers),
            }
            if stop_by != Instant::NEVER {
                let Node { channels, local_channels, control, .. } = &self.node;
                if now >= stop_by
                    || !(channels.any_draining(control) || local_channels.any_draining())
                {
                    self.node.control.shut_down();
                    return self.node.runtime.forward(self.node.control.take_for_workers());
                }
                deadline = deadline.min(now + LINGER_POLL_INTERVAL);
            }
            self.wait(deadline);
        }
    }

    fn on_message(&mut self, now: Instant, message: ToControl) {
        match message {
            ToControl::Transport(message) => {
                self.node.control.on_worker_message(self.node.runtime.now(), message)
            }
            ToControl::OpenTunnelChannel(owner, channel) => {
                tunnel_channels::open(&mut self.node, now, owner, channel)
            }
            ToControl::OpenTrunk(trunk) => self.trunks.open(now, &mut self.node, trunk),
            ToControl::EndpointClosed(endpoint) => {
                self.node.channels.release(RegionId::Endpoint(endpoint.number))
            }
            ToControl::Client(connection, caller) => {
                self.clients.add(now, &self.node.config, connection, caller)
            }
            ToControl::Reload => {
                let _ = admin::reload(&mut self.node, now);
                self.clients.recheck_clients(&mut self.node);
            }
            ToControl::Free(_) | ToControl::Stop => {}
        }
    }

    /// Polls the transport's control side, acts on its events, and sends its messages to the workers.
    fn run_transport(&mut self, now: Instant) {
        self.node.control.poll(now);
        self.act_on_transport(now);
    }

    fn act_on_transport(&mut self, now: Instant) {
        while let Some(event) = self.node.control.take_for_engine() {
            self.log.on_event(now, &mut self.node, &event);
            diagnosis::on_event(&mut self.node, now, &event);
            self.take_over.iter_mut().for_each(|take_over| take_over.on_event(&event));
            self.on_event(now, event);
        }
        self.node.runtime.forward(self.node.control.take_for_workers());
    }

    /// Does what is due, and returns the next deadline.
    fn run_due_work(&mut self, now: Instant) -> Instant {
        if self.node.network.filter.deadline() <= now {
            self.node.network.filter.expire(now);
            self.node.network.update_socket_filters();
        }
        self.host.advance(now, &mut self.node);
        self.run_transport(now);
        let lists_due = membership::advance(&mut self.node, now);
        self.clients.recheck_clients(&mut self.node);
        let questions_due = lists_due
            .min(diagnosis::advance(&mut self.node, now))
            .min(self.answers.advance(&mut self.node, now));
        self.act_on_transport(now);
        self.clients
            .expire(now, &self.node)
            .min(questions_due)
            .min(self.serve_local_channels(now))
            .min(self.log.summarize(now, &mut self.node))
            .min(self.advance_take_over(now))
            .min(self.trunks.expire(now, &self.node))
            .min(self.host.deadline(&self.node))
            .min(self.node.sampler.tick(now, &self.node.runtime))
            .min(self.node.channels.retune(now, &self.node.control))
            .min(self.node.control.deadline())
            .min(self.node.network.filter.deadline())
    }

    /// Returns when to call this next.
    fn serve_local_channels(&mut self, now: Instant) -> Instant {
        let Node { local_channels, channels, runtime, .. } = &mut self.node;
        if local_channels.has_work() {
            local_channels
                .serve(now)
                .into_iter()
                .for_each(|end| channels.release(RegionId::Local(end)));
            // An application of an embedded engine waits in the worker's loop.
            runtime
                .workers
                .iter()
                .filter(|_| !channels.is_daemon())
                .for_each(|worker| worker.waker.wake());
        }
        if local_channels.has_work() { now } else { Instant::NEVER }
    }

    /// Passes an event from the transport's control side to the parts of the engine that it
    /// concerns.
    fn on_event(&mut self, now: Instant, event: ControlToEngine) {
        let (clients, node) = (&mut self.clients, &mut self.node);
        match event {
            ControlToEngine::PeerUp(peer) => {
                clients.on_reachable(now, node, peer);
                self.trunks.on_peer_up(now, node);
            }
            ControlToEngine::Path { peer, state: PathState::Up, .. } => {
                clients.on_reachable(now, node, peer);
                for path in node.control.peer(peer).into_iter().flat_map(|view| view.paths) {
                    node.network.learn_mac(peer, path.route.address.ip(), path.mac);
                    node.sampler.add_path(now, path.stats, node.network.rail_key(path.route.rail));
                }
                self.host.neighbours.read_soon(now);
            }
            ControlToEngine::Incoming(incoming) if incoming.request.params.trunk => {
                trunks::accept(node, now, incoming)
            }
            ControlToEngine::Incoming(incoming) if incoming.request.params.tunnel => {
                tunnel_channels::accept(node, now, incoming)
            }
            ControlToEngine::Incoming(incoming) => clients.on_incoming(now, node, incoming),
            ControlToEngine::Installed(channel) => {
                channels::watch_doorbell(&node.control, &node.runtime, channel)
            }
            ControlToEngine::Opened(channel, outcome) => {
                match (node.control.rings(channel), outcome) {
                    (Some(SharedRings::Trunk(trunk)), Err(error)) => {
                        trunks::refuse(node, trunk, trunks::cause_of(error))
                    }
                    _ => clients.on_opened(now, node, channel, outcome),
                }
            }
            ControlToEngine::Released(channel) => node.channels.release(channel.into()),
            ControlToEngine::Pong { peer, route, rtt } => clients.on_pong(node, peer, route, rtt),
            ControlToEngine::Key(change) => node.network.filter.on_key_change(change),
            ControlToEngine::Rekeyed(peer) => {
                clients.on_session_end(peer);
                // After a hand-over, only this handshake shows whether the peer has endpoints.
                self.trunks.on_peer_up(now, node);
            }
            ControlToEngine::PeerDown(peer, _) => {
                clients.on_session_end(peer);
                membership::on_announced(node, now, peer, ListId::default());
            }
            ControlToEngine::ListAnnounced(peer, list) => {
                membership::on_announced(node, now, peer, list)
            }
            ControlToEngine::Asked { peer, id, question } => {
                self.answers.on_question(node, now, (peer, id), question.bytes())
            }
            ControlToEngine::Answered(id, answer) => {
                membership::on_answer(node, now, id, &answer);
                clients.on_answer(id, answer);
            }
            ControlToEngine::Path { .. }
            | ControlToEngine::PathClosed { .. }
            | ControlToEngine::Dropped { .. } => {}
        }
    }

    /// Sleeps until `deadline` or until a descriptor is readable, and handles the readable ones.
    fn wait(&mut self, deadline: Instant) {
        let mut events = [MaybeUninit::uninit(); 64];
        let timeout =
            Timespec::try_from((deadline - self.node.runtime.now()).min(Duration::from_secs(60)));
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref().ok()) else {
            return;
        };
        let now = self.node.runtime.now();
        for &mut epoll::Event { data, flags, .. } in events {
            match data.u64() {
                WAKER_KEY => self.node.runtime.control_waker.reset(),
                ROUTES_KEY => self.host.routes.on_change(now),
                NEIGHBOURS_KEY => self.host.neighbours.on_change(now),
                // The next round of the loop reads this socket.
                SUCCESSOR_KEY => {}
                PREDECESSOR_KEY => self.on_predecessor_exit(now),
                key @ local_channels::FIRST_KEY.. => {
                    let hung_up = flags.contains(EventFlags::RDHUP);
                    self.node.local_channels.on_doorbell(key - local_channels::FIRST_KEY, hung_up)
                }
                client => self.clients.on_readable(now, &mut self.node, client),
            }
        }
    }
}
