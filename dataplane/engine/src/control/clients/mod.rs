//! Reads the requests on the control socket, starts the work for each, and ends it at its deadline.

mod channels;
mod commands;
mod pings;
mod quota;
mod table;

use std::io;
use std::time::Duration;

use senic_ipc::control::{Failure, FailureKind, Reply, Request};
use senic_transport::{Instant, PeerId};
use senic_wire::OpenRequest;

use self::channels::resolve_options;
use self::commands::DONE;
use self::pings::pongs;
pub(super) use self::table::Clients;
use self::table::{Key, REQUEST_TIMEOUT, Task};
use super::interval::{Interval, Reading};
use super::node::Node;
use super::report;
use crate::caller::Caller;

impl Clients {
    /// Goes on with the requests that have waited for this peer to come up.
    pub(super) fn on_reachable(&mut self, now: Instant, node: &mut Node, peer: PeerId) {
        for key in self.callers.get(&peer).cloned().unwrap_or_default() {
            self.try_connect(now, node, key);
            self.try_ping(now, node, key);
        }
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
                .because(format!("peer {} has been removed", node.peers.display(peer)));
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
                return self.hand_out(
                    key,
                    &node.channels.coscheduler.as_ref().map(|one| one.jobs(now, only)),
                );
            }
            Request::Latency { peer } => {
                let only = peer.map(|name| node.peers.find(&name)).transpose()?;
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
                let known = |name: &String| node.peers.find(name).map(|peer| node.peers.name(peer));
                let from = from
                    .map(|names| names.iter().map(known).filter_map(Result::transpose).collect())
                    .transpose()?;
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
                let (peer, (window, params)) =
                    (node.peers.find(&peer)?, resolve_options(&node.config, choices)?);
                (
                    peer,
                    Task::Connect {
                        peer,
                        request: OpenRequest { port, window, params, user: client.caller.user },
                        files: None,
                    },
                )
            }
            Request::Ping { peer } => {
                node.peers.find(&peer).map(|peer| (peer, Task::Ping { peer, paths: Vec::new() }))?
            }
        };
        client.task = task;
        self.callers.entry(peer).or_default().insert(key);
        self.set_deadline(key, deadline.unwrap_or(now + REQUEST_TIMEOUT));
        self.try_connect(now, node, key);
        self.try_ping(now, node, key);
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
                    let message =
                        format!("peer {} does not answer: {cause}", node.peers.display(peer));
                    Reply::Error(FailureKind::Unreachable.because(message))
                }
                Task::Rotate(peers) => {
                    let names: Vec<_> =
                        peers.iter().take(20).map(|&peer| node.peers.display(peer)).collect();
                    let message = format!(
                        "no new handshake yet with {}; senicd keeps trying",
                        names.join(", ")
                    );
                    Reply::Error(FailureKind::Unreachable.because(message))
                }
                Task::Load(load) => {
                    let interval =
                        Interval::between([load.1].into_iter(), Reading::of(now, &load.0.stats));
                    Reply::Loaded { path: report::path(node, &load.0, interval).into() }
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
