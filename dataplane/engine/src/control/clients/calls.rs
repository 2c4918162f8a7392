//! Clients' dealings with peers: channels in both directions, and pings.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use senic_ipc::control::{Connection, FailureKind, Particulars, Reply};
use senic_ipc::status::Pong;
use senic_transport::{ConnectError, Incoming, Instant, PathState, PeerId, Route};
use senic_wire::{Call, ChannelId, Protection, Refusal, User};

use super::{Client, Clients, Key, Task};
use crate::control::node::Node;
use crate::control::report;
use crate::rings::ClientFiles;

/// How long a ping waits for each path.
const PING_WAIT: Duration = Duration::from_secs(1);

impl Clients {
    pub(in crate::control) fn on_reachable(&mut self, now: Instant, node: &mut Node, peer: PeerId) {
        for key in self.callers.get(&peer).cloned().unwrap_or_default() {
            self.call(now, node, key);
        }
    }

    /// Asks the peer on a client's behalf, if that is possible and not under way.
    pub(super) fn call(&mut self, now: Instant, node: &mut Node, key: Key) {
        let Some(Client { task, caller, .. }) = self.clients.get_mut(&key) else { return };
        match task {
            &mut Task::Connect { peer, call, files: ref mut kept @ None }
                if node.control.peer(peer).is_some_and(|peer| peer.connected) =>
            {
                let (rings, files, charge) =
                    match node.new_rings(call.user.id, peer, call.window, call.style) {
                        Ok(parts) => parts,
                        Err(failure) => return self.dismiss(key, &Reply::Error(failure)),
                    };
                match node.control.connect(now, peer, call, None, rings) {
                    Ok(channel) => {
                        let entry = (peer, kept.insert(files).mailbox.clone());
                        node.register(now, caller, channel, entry);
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

    pub(in crate::control) fn on_opened(
        &mut self,
        now: Instant,
        node: &mut Node,
        channel: ChannelId,
        outcome: Result<(), ConnectError>,
    ) {
        let Some(key) = self.opening.remove(&channel) else { return };
        let Some(Client { connection, task: Task::Connect { peer, call, files }, .. }) =
            self.clients.get_mut(&key)
        else {
            return;
        };
        match (outcome, files.take()) {
            (Ok(()), Some(files)) => {
                match hand_over(connection, node, *peer, *call, None, &files) {
                    Ok(()) => self.remove(key),
                    Err(error) => {
                        let failure = FailureKind::Exhausted
                            .because(format!("senicd cannot hand the channel over: {error}"));
                        self.dismiss(key, &Reply::Error(failure));
                    }
                }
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
            ConnectError::Refused(Refusal::Denied | Refusal::Unprotected) => FailureKind::Denied,
            ConnectError::Refused(_) => FailureKind::Refused,
        };
        if let Some(&Client { task: Task::Connect { peer, call: Call { port, .. }, .. }, .. }) =
            self.clients.get(&key)
        {
            let failure = kind.because(format!("peer {}, port {port}: {error}", node.name(peer)));
            self.dismiss(key, &Reply::Error(failure));
        }
    }

    pub(in crate::control) fn on_incoming(
        &mut self,
        now: Instant,
        node: &mut Node,
        incoming: Incoming,
    ) {
        let Incoming { peer, call, .. } = incoming;
        let mut owner = None;
        let made = self.listener_for(node, peer, call).and_then(|listener| {
            let made = node.new_rings(listener.caller.user.id, peer, call.window, call.style);
            let (rings, files, charge) = made.or(Err(Refusal::Exhausted))?;
            // The listener's socket is its backlog.
            hand_over(&listener.connection, node, peer, call, Some(call.user), &files).map_err(
                |error| match error.kind() {
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                        Refusal::NoListener
                    }
                    _ => Refusal::Backlog,
                },
            )?;
            owner = Some((&listener.caller, files.mailbox));
            Ok((rings, charge))
        });
        if let Some((channel, (caller, mailbox))) = node.answer(now, incoming, made).zip(owner) {
            node.register(now, caller, channel, (peer, mailbox));
        }
    }

    /// A peer that a port's rules keep out does not learn whether anything listens there.
    fn listener_for(&self, node: &Node, peer: PeerId, call: Call) -> Result<&Client, Refusal> {
        let (access, name) = (node.config.access(call.port), node.names.get(&peer));
        let name = name.ok_or(Refusal::Denied)?;
        if access
            .and_then(|access| access.peers.as_ref())
            .is_some_and(|peers| !peers.contains(name))
        {
            return Err(Refusal::Denied);
        }
        if !call
            .style
            .protection
            .meets(access.map_or(Protection::Encrypt, |access| access.protection))
        {
            return Err(Refusal::Unprotected);
        }
        let listener = self.ports.get(&call.port).and_then(|key| self.clients.get(key));
        match listener {
            Some(Client { task: Task::Listen { from: Some(from), .. }, .. })
                if !from.contains(name) =>
            {
                Err(Refusal::Denied)
            }
            listener => listener.ok_or(Refusal::NoListener),
        }
    }

    pub(in crate::control) fn on_pong(
        &mut self,
        node: &Node,
        peer: PeerId,
        route: Route,
        rtt: Duration,
    ) {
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
}

fn hand_over(
    connection: &Connection,
    node: &Node,
    peer: PeerId,
    call: Call,
    user: Option<User>,
    files: &ClientFiles,
) -> io::Result<()> {
    let particulars = Particulars {
        peer: node.name(peer).into(),
        uid: user.map(|user| user.id),
        user: user.and_then(|user| user.name).map(|name| name.to_string()),
        protection: call.style.protection,
        max_message: files.max_message,
        worker_cores: node.network.cores.clone(),
    };
    connection.send(&Reply::Channel(particulars), &[files.memory.as_fd(), files.bell.as_fd()])
}

pub(super) fn pongs(node: &Node, paths: &[(Route, Option<Duration>)]) -> Reply {
    let pong = |&(route, rtt): &(Route, Option<Duration>)| Pong {
        rail: node.network.name(route.rail),
        address: route.address.ip(),
        rtt_us: rtt.map(report::microseconds),
    };
    Reply::Pongs { paths: paths.iter().map(pong).collect() }
}
