//! The control thread: one epoll loop around the transport's control side, the kernel's tables
//! and the clients.

mod admin;
mod budget;
mod clients;
mod configure;
mod ducts;
mod log;
mod node;
mod report;
mod spell;
mod watch;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use senic_config::Config;
use senic_host::Monitor;
use senic_transport::{Instant, Notice, PathState, Worker};

use self::clients::Clients;
use self::log::Log;
use self::node::Node;
use crate::cosched::Coscheduler;
use crate::crew::{Crew, Order};
use crate::filter::Filter;
use crate::network::Network;
use crate::rings::SharedRings;

/// Changes to the kernel's tables come in bursts, which are waited out.
const SETTLE: Duration = Duration::from_millis(10);

/// At a stop, how long channels that were closed may take to drain, and how often to look.
const LINGER: Duration = Duration::from_secs(1);
const LINGER_STEP: Duration = Duration::from_millis(2);

/// Epoll's keys. All below these are clients.
const ALARM: u64 = u64::MAX;
const ROUTES: u64 = ALARM - 1;
const NEIGHBOURS: u64 = ALARM - 2;

pub(crate) struct ControlThread {
    epoll: Arc<OwnedFd>,
    orders: Receiver<Order>,
    node: Node,
    clients: Clients,
    log: Log,
    routes: Table,
    neighbours: Table,
}

/// One of the kernel's tables, and when to read it again.
struct Table {
    monitor: Monitor,
    due: Instant,
}

impl ControlThread {
    pub(crate) fn new(
        config: &Config,
        network: Network,
        coscheduler: Option<Coscheduler>,
        crew: Arc<Crew>,
        orders: Receiver<Order>,
    ) -> io::Result<(Self, Vec<Worker<SharedRings>>)> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let (routes, neighbours) = (Monitor::routes()?, Monitor::neighbours()?);
        for (fd, key) in [
            (crew.control.0.as_fd(), ALARM),
            (routes.as_fd(), ROUTES),
            (neighbours.as_fd(), NEIGHBOURS),
        ] {
            epoll::add(&epoll, fd, EventData::new_u64(key), EventFlags::IN)?;
        }
        let [routes, neighbours] =
            [routes, neighbours].map(|monitor| Table { monitor, due: Instant(0) });
        let (node, workers) = Node::new(config, network, coscheduler, crew)?;
        let (clients, log) = (Clients::new(epoll.clone()), Log::default());
        Ok((Self { epoll, orders, node, clients, log, routes, neighbours }, workers))
    }

    pub(crate) fn crew(&self) -> Arc<Crew> {
        self.node.crew.clone()
    }

    pub(crate) fn filter(&self) -> &Filter {
        &self.node.network.filter
    }

    pub(crate) fn run(mut self) {
        let mut stop_by = Instant::NEVER;
        loop {
            let now = self.node.crew.now();
            for order in self.orders.try_iter() {
                match order {
                    Order::Serve(connection, caller) => {
                        self.clients.add(now, &self.node, connection, caller)
                    }
                    Order::Reload => {
                        let _ = self.node.reload(now);
                        self.clients.review(&mut self.node);
                    }
                    Order::Open(home, duct) => self.node.open_duct(now, home, duct),
                    Order::Dispose(_) => {}
                    Order::Stop => stop_by = now + LINGER,
                }
            }
            // A reload takes a while.
            let now = self.node.crew.now();
            let mut deadline = self.work(now);
            if stop_by != Instant::NEVER {
                if now >= stop_by || !self.node.has_draining_channels() {
                    self.node.control.shut_down();
                    return self.node.crew.wake(self.node.control.take_wakes());
                }
                deadline = deadline.min(now + LINGER_STEP);
            }
            self.wait(deadline);
        }
    }

    /// Does what is due, and returns the next deadline.
    fn work(&mut self, now: Instant) -> Instant {
        if self.node.network.filter.deadline() <= now {
            self.node.network.filter.expire(now);
            self.node.network.deliver_guards();
        }
        if self.node.network.check_at() <= now {
            self.node.check_rails(now);
        }
        if self.routes.take_due(now) | std::mem::take(&mut self.node.needs_routes) {
            self.node.refresh_routes(now);
            (self.routes.due, self.neighbours.due) =
                (self.routes.due.min(self.node.network.retry_at()), now);
            self.node.needs_routes = false;
        }
        if self.neighbours.take_due(now) && self.node.network.refresh_neighbours().is_err() {
            self.neighbours.due = now + Duration::from_secs(1);
        }
        self.node.control.poll(now);
        while let Some(notice) = self.node.control.notice() {
            self.log.notice(now, &self.node, &notice);
            self.on_notice(now, notice);
        }
        let others = self.clients.expire(now, &self.node).min(self.log.review(now, &self.node));
        self.node.crew.wake(self.node.control.take_wakes());
        let tables = self.routes.due.min(self.neighbours.due);
        others
            .min(tables)
            .min(self.node.watch.tick(now, &self.node.crew))
            .min(self.node.retune(now))
            .min(self.node.control.deadline())
            .min(self.node.network.check_at())
            .min(self.node.network.filter.deadline())
    }

    fn on_notice(&mut self, now: Instant, notice: Notice) {
        let (clients, node) = (&mut self.clients, &mut self.node);
        match notice {
            Notice::PeerUp(peer) => clients.on_reachable(now, node, peer),
            Notice::Path { peer, state: PathState::Up, .. } => {
                clients.on_reachable(now, node, peer);
                for path in node.control.peer(peer).into_iter().flat_map(|view| view.paths) {
                    node.network.learn_mac(peer, path.route.address.ip(), path.mac);
                    node.watch.adopt(now, path.stats, node.network.place(path.route.rail));
                }
                self.neighbours.due = self.neighbours.due.min(now + SETTLE);
            }
            Notice::Incoming(incoming) if incoming.call.style.tunnel => {
                node.accept_duct(now, incoming)
            }
            Notice::Incoming(incoming) => clients.on_incoming(now, node, incoming),
            Notice::Installed(channel) => node.watch_bell(channel),
            Notice::Opened(channel, outcome) => clients.on_opened(now, node, channel, outcome),
            Notice::Released(channel) => {
                node.budget.release(channel);
                node.coscheduler.iter().for_each(|coscheduler| coscheduler.release(channel));
            }
            Notice::Pong { peer, route, rtt } => clients.on_pong(node, peer, route, rtt),
            Notice::Key(change) => node.network.filter.on_key(change),
            Notice::Renewed(peer) | Notice::PeerDown(peer, _) => clients.on_session_end(peer),
            Notice::Path { .. } | Notice::PathClosed { .. } | Notice::Dropped { .. } => {}
        }
    }

    fn wait(&mut self, deadline: Instant) {
        let mut events = [MaybeUninit::uninit(); 64];
        let limit =
            Timespec::try_from((deadline - self.node.crew.now()).min(Duration::from_secs(60)));
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, limit.as_ref().ok()) else {
            return;
        };
        let now = self.node.crew.now();
        for &mut epoll::Event { data, .. } in events {
            match data.u64() {
                ALARM => self.node.crew.control.reset(),
                ROUTES => self.routes.on_change(now),
                NEIGHBOURS => self.neighbours.on_change(now),
                client => self.clients.on_readable(now, &mut self.node, client),
            }
        }
    }
}

impl Table {
    fn on_change(&mut self, now: Instant) {
        self.monitor.drain();
        self.due = self.due.min(now + SETTLE);
    }

    fn take_due(&mut self, now: Instant) -> bool {
        let due = self.due <= now;
        if due {
            self.due = Instant::NEVER;
        }
        due
    }
}
