//! The clients on the control socket, each with its one request.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use senic_ipc::control::{Connection, Failure, FailureKind, Reply, Request};
use senic_ipc::status::Pong;
use senic_transport::{ConnectError, Incoming, Instant, PathState, PeerId, Route};
use senic_wire::{ChannelId, Refusal, Style, Window};

use super::node::Node;
use super::report;
use crate::rings::ClientFiles;

/// How long a client waits for a peer that does not answer, and we for a client's request.
const PATIENCE: Duration = Duration::from_secs(8);

/// How long a ping waits for each path.
const PING_WAIT: Duration = Duration::from_secs(1);

/// Never repeats, so a stale one finds nothing.
type Key = u64;

pub(super) struct Clients {
    epoll: Arc<OwnedFd>,
    clients: HashMap<Key, Client>,
    next_key: Key,
    deadlines: BTreeSet<(Instant, Key)>,
    ports: HashMap<u16, Key>,
    opening: HashMap<ChannelId, Key>,
    /// The clients that connect to each peer, or ping it.
    callers: HashMap<PeerId, BTreeSet<Key>>,
}

struct Client {
    connection: Connection,
    user: u32,
    deadline: Instant,
    task: Task,
}

enum Task {
    Unknown,
    Listen(u16),
    /// Holds the client's files while the peer is being asked. Dropping them closes the channel.
    Connect {
        peer: PeerId,
        port: u16,
        window: Window,
        style: Style,
        files: Option<ClientFiles>,
    },
    /// Has no paths until one is up.
    Ping {
        peer: PeerId,
        paths: Vec<(Route, Option<Duration>)>,
    },
}

impl Clients {
    /// Their keys in `epoll` count up from zero.
    pub(super) fn new(epoll: Arc<OwnedFd>) -> Self {
        let (clients, deadlines, ports, opening, callers) = Default::default();
        Self { epoll, clients, next_key: 0, deadlines, ports, opening, callers }
    }

    pub(super) fn add(&mut self, now: Instant, connection: Connection) {
        let key = self.next_key;
        self.next_key += 1;
        if let Ok(user) = connection.user()
            && epoll::add(&self.epoll, &connection, EventData::new_u64(key), EventFlags::IN).is_ok()
        {
            self.clients
                .insert(key, Client { connection, user, deadline: now, task: Task::Unknown });
            self.set_deadline(key, now + PATIENCE);
        }
    }

    fn set_deadline(&mut self, key: Key, deadline: Instant) {
        if let Some(client) = self.clients.get_mut(&key) {
            self.deadlines.remove(&(std::mem::replace(&mut client.deadline, deadline), key));
            self.deadlines.insert((deadline, key));
        }
    }

    fn remove(&mut self, key: Key) -> Option<Client> {
        let client = self.clients.remove(&key)?;
        // Closing would not do that while the child of a fork holds a copy.
        let _ = epoll::delete(&self.epoll, &client.connection);
        self.deadlines.remove(&(client.deadline, key));
        match client.task {
            Task::Unknown => {}
            Task::Listen(port) => _ = self.ports.remove(&port),
            Task::Connect { peer, .. } | Task::Ping { peer, .. } => {
                self.callers.entry(peer).or_default().remove(&key);
            }
        }
        Some(client)
    }

    /// A client that cannot take its last reply has gone, so that error is nobody's concern.
    fn dismiss(&mut self, key: Key, reply: &Reply) {
        let _ = self.remove(key).map(|client| client.connection.send(reply, &[]));
    }

    pub(super) fn on_readable(&mut self, now: Instant, node: &mut Node, key: Key) {
        let Some(client) = self.clients.get(&key) else { return };
        let started =
            match (&client.task, client.connection.request()) {
                (_, Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
                (Task::Unknown, Ok(request)) => self.start(now, node, key, request),
                (Task::Unknown, Err(error)) => Err(FailureKind::Invalid
                    .because(format!("senicd cannot read the request: {error}"))),
                _ => Err(FailureKind::Invalid.because("a connection takes one request")),
            };
        if let Err(failure) = started {
            self.dismiss(key, &Reply::Error(failure));
        }
    }

    fn start(
        &mut self,
        now: Instant,
        node: &mut Node,
        key: Key,
        request: Request,
    ) -> Result<(), Failure> {
        let Some(client) = self.clients.get_mut(&key) else { return Ok(()) };
        let (peer, task) = match request {
            Request::Status => {
                let status = report::status(node, self.ports.keys().copied().collect());
                let sent = client.connection.send_document(&status);
                return sent
                    .map(|()| _ = self.remove(key))
                    .map_err(|error| FailureKind::Other.because(error));
            }
            Request::Listen { port } if self.ports.contains_key(&port) => {
                return Err(
                    FailureKind::PortInUse.because(format!("port {port} has a listener already"))
                );
            }
            Request::Listen { port } => {
                client
                    .connection
                    .send(&Reply::Listening, &[])
                    .map_err(|error| FailureKind::Other.because(error))?;
                client.task = Task::Listen(port);
                self.ports.insert(port, key);
                self.set_deadline(key, Instant::NEVER);
                return Ok(());
            }
            Request::Connect { peer, port, choices } => {
                let (peer, (window, style)) = (node.find(&peer)?, node.resolve(choices)?);
                (peer, Task::Connect { peer, port, window, style, files: None })
            }
            Request::Ping { peer } => {
                node.find(&peer).map(|peer| (peer, Task::Ping { peer, paths: Vec::new() }))?
            }
        };
        client.task = task;
        self.callers.entry(peer).or_default().insert(key);
        self.call(now, node, key);
        Ok(())
    }

    pub(super) fn on_reachable(&mut self, now: Instant, node: &mut Node, peer: PeerId) {
        for key in self.callers.get(&peer).cloned().unwrap_or_default() {
            self.call(now, node, key);
        }
    }

    /// Asks the peer on a client's behalf, if that is possible and not under way.
    fn call(&mut self, now: Instant, node: &mut Node, key: Key) {
        let Some(Client { task, user, .. }) = self.clients.get_mut(&key) else { return };
        match task {
            &mut Task::Connect { peer, port, window, style, files: ref mut kept @ None }
                if node.control.peer(peer).is_some_and(|peer| peer.connected) =>
            {
                let (rings, files, charge) = match node.new_rings(*user, peer, window, style) {
                    Ok(parts) => parts,
                    Err(failure) => return self.dismiss(key, &Reply::Error(failure)),
                };
                match node.control.connect(now, peer, port, style, rings) {
                    Ok(channel) => {
                        *kept = Some(files);
                        node.budget.book(channel, charge);
                        self.opening.insert(channel, key);
                    }
                    Err(error) => self.on_refused(node, key, error),
                }
            }
            Task::Ping { peer, paths } if paths.is_empty() => {
                let known = node.control.peer(*peer).map(|peer| peer.paths).unwrap_or_default();
                if known.iter().any(|path| path.stats.state() == PathState::Up) {
                    paths.extend(known.iter().map(|path| (path.route, None)));
                    paths.sort_by_key(|(route, _)| (route.rail, route.address));
                    node.control.ping(now, *peer);
                    self.set_deadline(key, now + PING_WAIT);
                }
            }
            _ => {}
        }
    }

    pub(super) fn on_opened(
        &mut self,
        now: Instant,
        node: &mut Node,
        channel: ChannelId,
        outcome: Result<(), ConnectError>,
    ) {
        let Some(key) = self.opening.remove(&channel) else { return };
        let Some(Client { connection, task: Task::Connect { peer, files, .. }, .. }) =
            self.clients.get_mut(&key)
        else {
            return;
        };
        match (outcome, files.take()) {
            (Ok(()), Some(files)) => {
                let _ = hand_over(connection, node.name(*peer), &files);
                self.remove(key);
            }
            // The peer may have restarted, and be connected again already.
            (Err(ConnectError::PeerDown), _) | (Ok(()), None) => self.call(now, node, key),
            (Err(error), _) => self.on_refused(node, key, error),
        }
    }

    fn on_refused(&mut self, node: &Node, key: Key, error: ConnectError) {
        let kind = match error {
            ConnectError::PeerDown => return,
            ConnectError::Exhausted => FailureKind::Exhausted,
            ConnectError::Refused(_) => FailureKind::Refused,
        };
        if let Some(&Client { task: Task::Connect { peer, port, .. }, .. }) = self.clients.get(&key)
        {
            let failure = kind.because(format!("peer {}, port {port}: {error}", node.name(peer)));
            self.dismiss(key, &Reply::Error(failure));
        }
    }

    pub(super) fn on_incoming(&mut self, now: Instant, node: &mut Node, incoming: Incoming) {
        let listener = self.ports.get(&incoming.port).and_then(|key| self.clients.get(key));
        let made = listener.ok_or(Refusal::NoListener).and_then(|listener| {
            let made =
                node.new_rings(listener.user, incoming.peer, incoming.window, incoming.style);
            let (rings, files, charge) = made.or(Err(Refusal::Exhausted))?;
            // The listener's socket is its backlog.
            hand_over(&listener.connection, node.name(incoming.peer), &files).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                        Refusal::NoListener
                    }
                    _ => Refusal::Backlog,
                }
            })?;
            Ok((rings, charge))
        });
        match made {
            Ok((rings, charge)) => {
                if let Some(channel) = node.control.answer(now, incoming, Ok(rings)) {
                    node.budget.book(channel, charge);
                }
            }
            Err(refusal) => _ = node.control.answer(now, incoming, Err(refusal)),
        }
    }

    pub(super) fn on_pong(&mut self, node: &Node, peer: PeerId, route: Route, rtt: Duration) {
        for key in self.callers.get(&peer).cloned().unwrap_or_default() {
            if let Some(Client { task: Task::Ping { paths, .. }, .. }) = self.clients.get_mut(&key)
                && let Some((_, answer)) = paths.iter_mut().find(|(asked, _)| *asked == route)
            {
                *answer = Some(rtt);
                if paths.iter().all(|(_, answer)| answer.is_some()) {
                    let reply = pongs(node, paths);
                    self.dismiss(key, &reply);
                }
            }
        }
    }

    /// Answers the clients whose time is up, and returns the next deadline.
    pub(super) fn expire(&mut self, now: Instant, node: &Node) -> Instant {
        while let Some(&(deadline, key)) = self.deadlines.first() {
            if deadline > now {
                return deadline;
            }
            let reply = match &self.clients[&key].task {
                Task::Ping { paths, .. } if !paths.is_empty() => pongs(node, paths),
                &(Task::Connect { peer, .. } | Task::Ping { peer, .. }) => {
                    let cause = node
                        .control
                        .peer(peer)
                        .map(|peer| report::trouble(&peer))
                        .unwrap_or_default();
                    let message = format!("peer {} does not answer: {cause}", node.name(peer));
                    Reply::Error(FailureKind::Unreachable.because(message))
                }
                Task::Unknown | Task::Listen(_) => {
                    Reply::Error(FailureKind::Invalid.because("no request came"))
                }
            };
            self.dismiss(key, &reply);
        }
        Instant::NEVER
    }
}

fn hand_over(connection: &Connection, peer: &str, files: &ClientFiles) -> io::Result<()> {
    connection.send(
        &Reply::Channel { peer: peer.into(), max_message: files.max_message },
        &[files.memory.as_fd(), files.bell.as_fd()],
    )
}

fn pongs(node: &Node, paths: &[(Route, Option<Duration>)]) -> Reply {
    let pong = |&(route, rtt): &(Route, Option<Duration>)| Pong {
        rail: node.network.interface(route.rail).into(),
        address: route.address.ip(),
        rtt_us: rtt.map(report::microseconds),
    };
    Reply::Pongs { paths: paths.iter().map(pong).collect() }
}
