//! Passes the clients, with their requests, from one daemon to the next.

use std::collections::HashMap;
use std::io;

use senic_ipc::control::{FailureKind, Reply};
use senic_ipc::hand_over::{DocumentSender, Files};
use senic_transport::{Instant, PeerId};
use senic_wire::{ChannelId, OpenRequest};

use super::table::{ClientId, Clients, Task};
use crate::control::node::Node;
use crate::hand_over::format::{ClientRecord, TaskRecord};
use crate::rings::{ClientFiles, SharedRings};

impl Clients {
    /// Whether a client has asked for an upgrade, and has not been answered.
    pub(in crate::control) fn wants_upgrade(&self) -> bool {
        self.upgrading.is_some()
    }

    pub(in crate::control) fn answer_upgrade(&mut self, reply: &Reply) {
        self.upgrading.take().into_iter().for_each(|id| self.reply_and_close(id, reply));
    }

    pub(in crate::control) fn len(&self) -> usize {
        self.clients.len()
    }

    /// Describes the clients. Load tests and questions to peers end here, since neither passes.
    pub(in crate::control) fn snapshot(
        &mut self,
        now: Instant,
        node: &Node,
        sender: &mut DocumentSender,
    ) -> io::Result<Vec<ClientRecord>> {
        let ends = |task: &Task| matches!(task, Task::Load { .. } | Task::Ask(_) | Task::List(_));
        let ending = self.clients.iter().filter(|(_, client)| ends(&client.task));
        Vec::from_iter(ending.map(|(&id, _)| id))
            .into_iter()
            .for_each(|id| self.set_deadline(id, now));
        self.expire(now, node);

        let name = |&peer: &PeerId| node.peers.name(peer).ok_or(io::ErrorKind::NotFound);
        let channels: HashMap<_, _> =
            self.opening.iter().map(|(&channel, &id)| (id, channel)).collect();
        let mut records = Vec::new();
        for (id, client) in &self.clients {
            let task = match &client.task {
                Task::AwaitingRequest | Task::Load { .. } | Task::Ask(_) | Task::List(_) => {
                    TaskRecord::AwaitingRequest
                }
                Task::Listen { port, from } => {
                    TaskRecord::Listen { port: *port, from: from.clone() }
                }
                Task::Connect { peer, request, files } => {
                    let opening = match channels.get(id).zip(files.as_ref()) {
                        Some((&channel, files)) => Some((channel, sender.attach(&files.doorbell)?)),
                        None => None,
                    };
                    TaskRecord::Connect { peer: name(peer)?, request: *request, opening }
                }
                Task::Ping { peer, .. } => TaskRecord::Ping { peer: name(peer)? },
                Task::Sources(sources) => TaskRecord::Sources(sources.clone()),
                Task::Rotate(peers) => TaskRecord::Rotate(peers.iter().flat_map(name).collect()),
                Task::Drain => TaskRecord::Drain,
                Task::Upgrade => TaskRecord::Upgrade,
            };
            records.push(ClientRecord {
                connection: sender.attach(&client.connection)?,
                caller: client.caller.clone(),
                time_left: (client.deadline != Instant::NEVER).then(|| client.deadline - now),
                task,
            });
        }
        Ok(records)
    }

    /// Goes on with the previous daemon's clients, and fails the requests that the configuration no longer
    /// allows.
    pub(in crate::control) fn restore(
        &mut self,
        now: Instant,
        node: &mut Node,
        records: Vec<ClientRecord>,
        files: &mut Files,
    ) {
        // No other upgrade may begin until this one has ended, even if its client has left.
        self.upgrading = Some(ClientId::MAX);
        for ClientRecord { connection, caller, time_left, task } in records {
            let Ok(connection) = files.take(connection) else { continue };
            self.quota.try_admit(&caller, usize::MAX);
            let id = self.insert(now, connection.into(), caller);
            self.set_deadline(id, time_left.map_or(Instant::NEVER, |time_left| now + time_left));
            match (self.restore_task(node, id, task, files), self.clients.get_mut(&id)) {
                (Ok(task), Some(client)) => client.task = task,
                (Err(reply), _) => self.reply_and_close(id, &reply),
                (_, None) => {}
            }
            self.try_connect(now, node, id);
        }
        node.unreviewed.get_or_insert_default();
        self.recheck_clients(node);
    }

    /// Enters a client's task in the indexes. Returns the client's last reply if the task cannot go on.
    fn restore_task(
        &mut self,
        node: &Node,
        id: ClientId,
        record: TaskRecord,
        files: &mut Files,
    ) -> Result<Task, Reply> {
        let mut wait_for = |name| {
            let message = format!("peer {name} has been removed");
            let peer = node.peers.id(name);
            let peer = peer.ok_or(Reply::Error(FailureKind::UnknownPeer.with_message(message)))?;
            self.waiting_for_peer.entry(peer).or_default().insert(id);
            Ok(peer)
        };
        Ok(match record {
            TaskRecord::AwaitingRequest => Task::AwaitingRequest,
            TaskRecord::Listen { port, from } => {
                self.listeners.insert(port, id);
                Task::Listen { port, from }
            }
            TaskRecord::Connect { peer, request, opening } => {
                let peer = wait_for(peer)?;
                let files = opening.and_then(|(channel, doorbell)| {
                    self.opening.insert(channel, id);
                    client_files(node, channel, request, files.take(doorbell).ok()?.into())
                });
                Task::Connect { peer, request, files }
            }
            TaskRecord::Ping { peer } => Task::Ping { peer: wait_for(peer)?, paths: Vec::new() },
            TaskRecord::Sources(sources) => Task::Sources(sources),
            TaskRecord::Rotate(peers) => {
                let peers = peers.into_iter().filter_map(|name| node.peers.id(name));
                self.rotating.insert(id);
                Task::Rotate(peers.collect())
            }
            TaskRecord::Drain => Task::Drain,
            TaskRecord::Upgrade => {
                self.upgrading = Some(id);
                Task::Upgrade
            }
        })
    }
}

/// The application's end of a channel that has not been given to it yet.
fn client_files(
    node: &Node,
    channel: ChannelId,
    OpenRequest { window, params, .. }: OpenRequest,
    doorbell: senic_ipc::Doorbell,
) -> Option<ClientFiles> {
    let SharedRings::Client { memory, .. } = node.control.rings(channel)? else { return None };
    let (memfd, max_message) = (memory.memfd.clone()?, params.max_message(window));
    Some(ClientFiles { memfd, doorbell, max_message, memory: memory.clone() })
}
