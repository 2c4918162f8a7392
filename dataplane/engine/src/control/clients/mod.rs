//! Reads the requests on the control socket, starts the work for each, and ends it at its deadline.

mod channels;
mod commands;
mod hand_over;
mod listeners;
mod local;
mod pings;
mod questions;
mod quota;
mod table;

use std::io;
use std::time::Duration;

use senic_config::name_some;
use senic_ipc::cluster::LoadResult;
use senic_ipc::control::{Failure, FailureKind, Reply, Request};
use senic_ipc::events::Events;
use senic_transport::{Instant, NoAnswer, PeerId};
use senic_wire::OpenRequest;

use self::channels::resolve_options;
use self::commands::DONE;
use self::pings::pongs;
pub(super) use self::table::Clients;
use self::table::{ClientId, REQUEST_TIMEOUT, Task};
use super::node::Node;
use super::{endpoints, report};
use crate::caller::Caller;

impl Clients {
    /// Resumes the connect and ping requests that have been waiting for this peer to come up.
    pub(super) fn on_reachable(&mut self, now: Instant, node: &mut Node, peer: PeerId) {
        for id in self.waiting_for_peer.get(&peer).cloned().unwrap_or_default() {
            self.try_connect(now, node, id);
            self.try_ping(now, node, id);
        }
    }

    /// Reads a client's request and starts it. A client that has closed its connection, or sends
    /// more while its request is in progress, is removed.
    pub(super) fn on_readable(&mut self, now: Instant, node: &mut Node, id: ClientId) {
        let Some(client) = self.clients.get(&id) else { return };
        let started = match (&client.task, client.connection.request()) {
            (_, Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            (Task::AwaitingRequest | Task::Sources(_) | Task::List(_), Ok(request)) => {
                self.start(now, node, id, request)
            }
            (Task::AwaitingRequest, Err(error)) => Err(error.downcast().unwrap_or_else(|error| {
                FailureKind::Invalid
                    .with_message(format!("senicd cannot read the request: {error}"))
            })),
            _ => Err(FailureKind::Invalid.with_message("a connection takes one request")),
        };
        if let Err(failure) = started {
            self.reply_and_close(id, &Reply::Error(failure));
        }
        self.recheck_clients(node);
    }

    /// After a change to the configuration, disconnects the listeners that have lost access to
    /// their ports, and the clients that wait for a removed peer. Call this after every change,
    /// since the next one may give a removed peer's id to another peer.
    pub(super) fn recheck_clients(&mut self, node: &mut Node) {
        let Some(removed) = node.unreviewed.take() else { return };
        for (port, id) in self.listeners.clone() {
            if let Some(Err(failure)) =
                self.clients.get(&id).map(|client| client.caller.may_use_port(&node.config, port))
            {
                self.reply_and_close(id, &Reply::Error(failure));
            }
        }
        for peer in removed {
            let failure = FailureKind::UnknownPeer
                .with_message(format!("peer {} has been removed", node.peers.display(peer)));
            for id in self.waiting_for_peer.remove(&peer).unwrap_or_default() {
                self.reply_and_close(id, &Reply::Error(failure.clone()));
            }
        }
    }

    /// Answers a request at once if it can, and otherwise records it as the client's task.
    fn start(
        &mut self,
        now: Instant,
        node: &mut Node,
        id: ClientId,
        request: Request,
    ) -> Result<(), Failure> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        let mut deadline = None;
        let (peer, task) = match request {
            Request::Status => {
                return self.send_document_and_close(
                    id,
                    &report::status(now, node, self.listeners.keys().copied().collect()),
                );
            }
            Request::Events => {
                let events = Events { version: 1, events: node.history.events() };
                return self.send_document_and_close(id, &events);
            }
            Request::Jobs => {
                let Caller { user, .. } = client.caller;
                let only = client.caller.may_administer(&node.config).is_err().then_some(user.id);
                return self.send_document_and_close(
                    id,
                    &node
                        .channels
                        .coscheduler
                        .as_ref()
                        .map(|coscheduler| coscheduler.jobs(now, only)),
                );
            }
            Request::Latency { peer } => {
                let only = peer.map(|name| node.peers.find(&name)).transpose()?;
                return self.send_document_and_close(id, &report::latency(now, node, only));
            }
            Request::LatencyTotals => {
                return self.send_document_and_close(id, &report::latency_totals(now, node));
            }
            Request::Admin(command) => {
                client.caller.may_administer(&node.config)?;
                return self.administer(now, node, id, command).map_err(|error| {
                    error.downcast().unwrap_or_else(|error| FailureKind::Other.with_message(error))
                });
            }
            Request::ProbeEndpoints => {
                self.reply_and_close(id, &DONE);
                return Ok(());
            }
            Request::OpenEndpoint => {
                let opened = endpoints::open(now, node, &client.caller, &client.connection);
                return opened.map(|()| self.remove(id));
            }
            Request::Listen { port, from } => return self.listen(node, id, Some(port), from),
            Request::ListenAny { from } => return self.listen(node, id, None, from),
            Request::Connect { peer, port, choices } => {
                client.caller.may_use_port(&node.config, port)?;
                deadline = choices.wait_ms.map(|wait| now + Duration::from_millis(wait));
                let is_local = peer == node.config.name.as_str();
                let peer = (!is_local).then(|| node.peers.find(&peer)).transpose()?;
                let (window, params) = resolve_options(&node.config, choices)?;
                let request = OpenRequest { port, window, params, user: client.caller.user };
                let Some(peer) = peer else { return self.connect_locally(node, id, request) };
                (peer, Task::Connect { peer, request, files: None })
            }
            Request::Ping { peer } => {
                node.peers.find(&peer).map(|peer| (peer, Task::Ping { peer, paths: Vec::new() }))?
            }
        };
        client.task = task;
        self.waiting_for_peer.entry(peer).or_default().insert(id);
        self.set_deadline(id, deadline.unwrap_or(now + REQUEST_TIMEOUT));
        self.try_connect(now, node, id);
        self.try_ping(now, node, id);
        Ok(())
    }

    /// Answers the clients whose time is up, and returns the next deadline.
    pub(super) fn expire(&mut self, now: Instant, node: &Node) -> Instant {
        while let Some(&(deadline, id)) = self.deadlines.first() {
            if deadline > now {
                return deadline.min(self.quota.advance(now));
            }
            let reply = match &self.clients[&id].task {
                Task::Ping { paths, .. } if !paths.is_empty() => pongs(node, paths),
                &(Task::Connect { peer, .. } | Task::Ping { peer, .. }) => {
                    let cause = node
                        .control
                        .peer(peer)
                        .map(|peer| report::unreachable_cause(node, &peer))
                        .unwrap_or_default();
                    let message =
                        format!("peer {} does not answer: {cause}", node.peers.display(peer));
                    Reply::Error(FailureKind::Unreachable.with_message(message))
                }
                Task::Rotate(peers) => {
                    let names = name_some(peers.iter().map(|&peer| node.peers.display(peer)));
                    let message = format!("no new handshake yet with {names}; senicd keeps trying");
                    Reply::Error(FailureKind::Unreachable.with_message(message))
                }
                Task::Load { load, wants_document: true } => {
                    let result = LoadResult::Ok(load.results(node, now));
                    match self.send_document_and_close(id, &result) {
                        Ok(()) => continue,
                        Err(failure) => Reply::Error(failure),
                    }
                }
                Task::Load { load, .. } => load
                    .results(node, now)
                    .pop()
                    .map_or(DONE, |path| Reply::Loaded { path: path.into() }),
                Task::Ask(_) => Reply::Error(questions::failure(NoAnswer::TimedOut)),
                Task::Drain => DONE,
                Task::AwaitingRequest
                | Task::Sources(_)
                | Task::List(_)
                | Task::Listen { .. }
                | Task::Upgrade => {
                    Reply::Error(FailureKind::Invalid.with_message("no request came"))
                }
            };
            self.reply_and_close(id, &reply);
        }
        self.quota.advance(now)
    }
}
