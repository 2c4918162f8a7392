//! The clients on the control socket, each with its one request.

mod calls;
mod commands;
mod quota;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use senic_ipc::control::{Connection, Failure, FailureKind, Reply, Request};
use senic_transport::{Instant, PathView, PeerId, Route};
use senic_wire::{Call, ChannelId, Name, Prefix};

use self::calls::pongs;
use self::commands::DONE;
use self::quota::Quota;
use super::node::Node;
use super::report;
use super::spell::{Reading, Spell};
use crate::caller::Caller;
use crate::rings::ClientFiles;

/// How long a client waits for a peer that does not answer, and we for a client's request.
const PATIENCE: Duration = Duration::from_secs(8);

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
    rotating: BTreeSet<Key>,
    quota: Quota,
}

struct Client {
    connection: Connection,
    caller: Caller,
    deadline: Instant,
    task: Task,
}

enum Task {
    Unknown,
    Listen {
        port: u16,
        from: Option<BTreeSet<Name>>,
    },
    /// Holds the client's files while the peer is being asked. Dropping them closes the channel.
    Connect {
        peer: PeerId,
        call: Call,
        files: Option<ClientFiles>,
    },
    /// Has no paths until one is up.
    Ping {
        peer: PeerId,
        paths: Vec<(Route, Option<Duration>)>,
    },
    /// Those so far, for a filter command.
    Sources(Vec<Prefix>),
    /// The peers that still have their old keys.
    Rotate(HashSet<PeerId>),
    /// A path under load, and its counts before that.
    Load(Box<(PathView, Reading)>),
    /// Is done at its deadline.
    Drain,
}

impl Clients {
    /// Their keys in `epoll` count up from zero.
    pub(super) fn new(epoll: Arc<OwnedFd>) -> Self {
        let (clients, deadlines, ports, opening, callers, rotating, quota) = Default::default();
        Self { epoll, clients, next_key: 0, deadlines, ports, opening, callers, rotating, quota }
    }

    pub(super) fn add(
        &mut self,
        now: Instant,
        node: &Node,
        connection: Connection,
        caller: Caller,
    ) {
        if !self.quota.admits(&caller, node.config.channels_per_user) {
            let cause =
                "this user's listeners and requests would pass senicd's limits.channels_per_user";
            return connection.turn_away(FailureKind::Exhausted.because(cause));
        }
        let key = self.next_key;
        self.next_key += 1;
        // If this fails, its deadline ends it.
        let _ = epoll::add(&self.epoll, &connection, EventData::new_u64(key), EventFlags::IN);
        self.clients.insert(key, Client { connection, caller, deadline: now, task: Task::Unknown });
        self.set_deadline(key, now + PATIENCE);
    }

    fn set_deadline(&mut self, key: Key, deadline: Instant) {
        if let Some(client) = self.clients.get_mut(&key) {
            self.deadlines.remove(&(std::mem::replace(&mut client.deadline, deadline), key));
            self.deadlines.insert((deadline, key));
        }
    }

    fn remove(&mut self, key: Key) {
        let Some(client) = self.clients.remove(&key) else { return };
        // Closing would not do that while the child of a fork holds a copy.
        let _ = epoll::delete(&self.epoll, &client.connection);
        self.deadlines.remove(&(client.deadline, key));

        match client.task {
            Task::Unknown | Task::Sources(_) | Task::Load(_) | Task::Drain => {}
            Task::Rotate(_) => _ = self.rotating.remove(&key),
            Task::Listen { port, .. } => _ = self.ports.remove(&port),
            Task::Connect { peer, .. } | Task::Ping { peer, .. } => {
                self.callers.entry(peer).or_default().remove(&key);
            }
        }
        self.quota.release(&client.caller, client.connection);
    }

    /// A client that cannot take its last reply has gone, so that error is nobody's concern.
    fn dismiss(&mut self, key: Key, reply: &Reply) {
        let _ = self.clients.get(&key).map(|client| client.connection.send(reply, &[]));
        self.remove(key);
    }

    fn hand_out(&mut self, key: Key, document: &impl serde::Serialize) -> Result<(), Failure> {
        let sent = self.clients.get(&key).map(|client| client.connection.send_document(document));
        sent.transpose()
            .map(|_| self.remove(key))
            .map_err(|error| FailureKind::Other.because(error))
    }

    pub(super) fn on_readable(&mut self, now: Instant, node: &mut Node, key: Key) {
        let Some(client) = self.clients.get(&key) else { return };
        let started = match (&client.task, client.connection.request()) {
            (_, Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            (Task::Unknown | Task::Sources(_), Ok(request)) => self.start(now, node, key, request),
            (Task::Unknown, Err(error)) => Err(error.downcast().unwrap_or_else(|error| {
                FailureKind::Invalid.because(format!("senicd cannot read the request: {error}"))
            })),
            _ => Err(FailureKind::Invalid.because("a connection takes one request")),
        };
        if let Err(failure) = started {
            self.dismiss(key, &Reply::Error(failure));
        }
        self.review(node);
    }

    /// Call it after any change to the configuration: the next may give removed peers' ids to
    /// others.
    pub(super) fn review(&mut self, node: &mut Node) {
        let Some(removed) = node.unreviewed.take() else { return };
        for (port, key) in self.ports.clone() {
            if let Some(Err(failure)) =
                self.clients.get(&key).map(|client| client.caller.may_use(&node.config, port))
            {
                self.dismiss(key, &Reply::Error(failure));
            }
        }
        for peer in removed {
            let failure = FailureKind::UnknownPeer
                .because(format!("peer {} has been removed", node.name(peer)));
            for key in self.callers.remove(&peer).unwrap_or_default() {
                self.dismiss(key, &Reply::Error(failure.clone()));
            }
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
        let mut deadline = None;
        let (peer, task) = match request {
            Request::Status => {
                return self.hand_out(
                    key,
                    &report::status(now, node, self.ports.keys().copied().collect()),
                );
            }
            Request::Jobs => {
                let Caller { user, .. } = client.caller;
                let only = client.caller.may_administer(&node.config).is_err().then_some(user.id);
                return self
                    .hand_out(key, &node.coscheduler.as_ref().map(|one| one.jobs(now, only)));
            }
            Request::Latency { peer } => {
                let only = peer.map(|name| node.find(&name)).transpose()?;
                return self.hand_out(key, &report::latency(now, node, only));
            }
            Request::LatencyTotals => {
                return self.hand_out(key, &report::latency_totals(now, node));
            }
            Request::Admin(command) => {
                client.caller.may_administer(&node.config)?;
                return self
                    .administer(now, node, key, command)
                    .map_err(|error| FailureKind::Other.because(error));
            }
            Request::Listen { port, from } => {
                client.caller.may_use(&node.config, port)?;
                if self.ports.contains_key(&port) {
                    return Err(FailureKind::PortInUse
                        .because(format!("port {port} has a listener already")));
                }
                let known = |name: &String| node.find(name).map(|peer| node.names[&peer]);
                let from = from.map(|names| names.iter().map(known).collect()).transpose()?;
                client
                    .connection
                    .send(&Reply::Listening, &[])
                    .map_err(|error| FailureKind::Other.because(error))?;
                client.task = Task::Listen { port, from };
                self.ports.insert(port, key);
                self.set_deadline(key, Instant::NEVER);
                return Ok(());
            }
            Request::Connect { peer, port, choices } => {
                client.caller.may_use(&node.config, port)?;
                deadline = choices.wait_ms.map(|wait| now + Duration::from_millis(wait));
                let (peer, (window, style)) = (node.find(&peer)?, node.resolve(choices)?);
                (
                    peer,
                    Task::Connect {
                        peer,
                        call: Call { port, window, style, user: client.caller.user },
                        files: None,
                    },
                )
            }
            Request::Ping { peer } => {
                node.find(&peer).map(|peer| (peer, Task::Ping { peer, paths: Vec::new() }))?
            }
        };
        client.task = task;
        self.callers.entry(peer).or_default().insert(key);
        self.set_deadline(key, deadline.unwrap_or(now + PATIENCE));
        self.call(now, node, key);
        Ok(())
    }

    /// Answers the clients whose time is up, and returns the next deadline.
    pub(super) fn expire(&mut self, now: Instant, node: &Node) -> Instant {
        while let Some(&(deadline, key)) = self.deadlines.first() {
            if deadline > now {
                return deadline.min(self.quota.advance(now));
            }
            let reply = match &self.clients[&key].task {
                Task::Ping { paths, .. } if !paths.is_empty() => pongs(node, paths),
                &(Task::Connect { peer, .. } | Task::Ping { peer, .. }) => {
                    let cause = node
                        .control
                        .peer(peer)
                        .map(|peer| report::trouble(node, &peer))
                        .unwrap_or_default();
                    let message = format!("peer {} does not answer: {cause}", node.name(peer));
                    Reply::Error(FailureKind::Unreachable.because(message))
                }
                Task::Rotate(peers) => {
                    let names: Vec<_> =
                        peers.iter().take(20).map(|&peer| node.name(peer)).collect();
                    let message = format!(
                        "no new handshake yet with {}; senicd keeps trying",
                        names.join(", ")
                    );
                    Reply::Error(FailureKind::Unreachable.because(message))
                }
                Task::Load(load) => {
                    let spell =
                        Spell::between([load.1].into_iter(), Reading::of(now, &load.0.stats));
                    Reply::Loaded { path: report::path(node, &load.0, spell).into() }
                }
                Task::Drain => DONE,
                Task::Unknown | Task::Sources(_) | Task::Listen { .. } => {
                    Reply::Error(FailureKind::Invalid.because("no request came"))
                }
            };
            self.dismiss(key, &reply);
        }
        self.quota.advance(now)
    }
}
