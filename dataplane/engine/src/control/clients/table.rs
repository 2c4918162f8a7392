//! The connected clients, each with its one request and its deadline.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use senic_config::Config;
use senic_ipc::control::{Connection, Failure, FailureKind, Reply};
use senic_transport::{Instant, PeerId, QuestionId, Route};
use senic_wire::{ChannelId, Name, OpenRequest, Prefix};

use super::quota::Quota;
use crate::caller::Caller;
use crate::control::load::RunningLoad;
use crate::rings::ClientFiles;

/// How long the daemon waits for a client's request, and by default for a peer to answer one.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// Identifies a client, and is its key in the epoll set. Ids are never reused, so a stale id finds
/// nothing.
pub(super) type ClientId = u64;

/// The clients of the control socket, with indexes by what each is waiting for.
pub(in crate::control) struct Clients {
    /// The control thread's epoll set, which watches every client's connection.
    epoll: Arc<OwnedFd>,
    pub(super) clients: HashMap<ClientId, Client>,
    next_id: ClientId,
    /// Every client, in order of its deadline.
    pub(super) deadlines: BTreeSet<(Instant, ClientId)>,
    /// The client that listens on each port.
    pub(super) listeners: HashMap<u16, ClientId>,
    /// The client that waits for each channel whose open request has gone to the peer.
    pub(super) opening: HashMap<ChannelId, ClientId>,
    /// The clients that are connecting to each peer, or pinging it.
    pub(super) waiting_for_peer: HashMap<PeerId, BTreeSet<ClientId>>,
    /// The client that waits for the answer to each question to a peer.
    pub(super) asking: HashMap<QuestionId, ClientId>,
    /// The clients that wait for a key rotation to finish.
    pub(super) rotating: BTreeSet<ClientId>,
    /// The client that has asked for an upgrade, until it has been answered. It may have left.
    pub(super) upgrading: Option<ClientId>,
    pub(super) quota: Quota,
}

/// One connection to the control socket.
pub(super) struct Client {
    pub(super) connection: Connection,
    pub(super) caller: Caller,
    /// When the client's task ends or times out. `NEVER` for a listener.
    pub(super) deadline: Instant,
    pub(super) task: Task,
}

/// What the daemon is doing for a client.
pub(super) enum Task {
    /// The client has yet to send its request.
    AwaitingRequest,
    /// The client accepts channels on a port.
    Listen {
        port: u16,
        /// The peers that may connect. `None` admits any peer that the access rules allow.
        from: Option<BTreeSet<Name>>,
    },
    /// The client waits for a channel to a peer.
    Connect {
        peer: PeerId,
        request: OpenRequest,
        /// The client's end of the channel while the peer is being asked, and `None` while waiting
        /// for the peer to come up. Dropping the files closes the channel.
        files: Option<ClientFiles>,
    },
    /// The client pings a peer.
    Ping {
        peer: PeerId,
        /// Each pinged path, with its round-trip time once it has answered. Empty until a path is
        /// up.
        paths: Vec<(Route, Option<Duration>)>,
    },
    /// The client is sending the source prefixes for a filter command. Holds those received so far.
    Sources(Vec<Prefix>),
    /// The client waits for a key rotation. Holds the peers that still have their old keys.
    Rotate(HashSet<PeerId>),
    /// The client is sending a signed list. Holds the text so far.
    List(String),
    /// The client waits for a load test.
    Load {
        load: RunningLoad,
        /// The client has asked with `LoadFrom`, and not with `Load`.
        wants_document: bool,
    },
    /// The client waits for a peer's answer.
    Ask(QuestionId),
    /// The client has disabled a rail, and is answered at its deadline, when the rail has drained.
    Drain,
    /// The client waits for a new daemon to carry the traffic.
    Upgrade,
}

impl Clients {
    /// Makes an empty table. The clients' keys in `epoll` count up from zero.
    pub(in crate::control) fn new(epoll: Arc<OwnedFd>) -> Self {
        let (clients, deadlines, listeners, opening, waiting_for_peer, asking, rotating, quota) =
            Default::default();
        Self {
            epoll,
            clients,
            next_id: 0,
            deadlines,
            listeners,
            opening,
            waiting_for_peer,
            asking,
            rotating,
            upgrading: None,
            quota,
        }
    }

    /// Adds a new connection, or refuses it if its user has too many.
    pub(in crate::control) fn add(
        &mut self,
        now: Instant,
        config: &Config,
        connection: Connection,
        caller: Caller,
    ) {
        if !self.quota.try_admit(&caller, config.channels_per_user) {
            let cause =
                "this user's listeners and requests would pass senicd's limits.channels_per_user";
            return connection.reject(FailureKind::Exhausted.with_message(cause));
        }
        self.insert(now, connection, caller);
    }

    /// Adds a connection that the quota has counted.
    pub(super) fn insert(
        &mut self,
        now: Instant,
        connection: Connection,
        caller: Caller,
    ) -> ClientId {
        let id = self.next_id;
        self.next_id += 1;
        // If the connection cannot be watched, the client is removed at its deadline.
        let _ = epoll::add(&self.epoll, &connection, EventData::new_u64(id), EventFlags::IN);
        self.clients
            .insert(id, Client { connection, caller, deadline: now, task: Task::AwaitingRequest });
        self.set_deadline(id, now + REQUEST_TIMEOUT);
        id
    }

    pub(super) fn set_deadline(&mut self, id: ClientId, deadline: Instant) {
        if let Some(client) = self.clients.get_mut(&id) {
            self.deadlines.remove(&(std::mem::replace(&mut client.deadline, deadline), id));
            self.deadlines.insert((deadline, id));
        }
    }

    pub(super) fn set_task(&mut self, id: ClientId, deadline: Instant, task: Task) {
        self.clients.entry(id).and_modify(|client| client.task = task);
        self.set_deadline(id, deadline);
    }

    pub(super) fn remove(&mut self, id: ClientId) {
        let Some(client) = self.clients.remove(&id) else { return };
        // Closing the connection would leave it in the epoll set while the child of a fork holds a
        // copy.
        let _ = epoll::delete(&self.epoll, &client.connection);
        self.deadlines.remove(&(client.deadline, id));

        match client.task {
            Task::AwaitingRequest
            | Task::Sources(_)
            | Task::List(_)
            | Task::Load { .. }
            | Task::Drain
            | Task::Upgrade => {}
            Task::Ask(question) => _ = self.asking.remove(&question),
            Task::Rotate(_) => _ = self.rotating.remove(&id),
            Task::Listen { port, .. } => _ = self.listeners.remove(&port),
            Task::Connect { peer, .. } | Task::Ping { peer, .. } => {
                self.waiting_for_peer.entry(peer).or_default().remove(&id);
            }
        }
        self.quota.release(&client.caller, client.connection);
    }

    /// Sends a client its last reply, and removes it. A failure to send is ignored, since it means
    /// that the client has gone.
    pub(super) fn reply_and_close(&mut self, id: ClientId, reply: &Reply) {
        let _ = self.clients.get(&id).map(|client| client.connection.send(reply, &[]));
        self.remove(id);
    }

    /// Sends a client a JSON document as its last reply, and removes the client if that succeeds.
    pub(super) fn send_document_and_close(
        &mut self,
        id: ClientId,
        document: &impl serde::Serialize,
    ) -> Result<(), Failure> {
        let sent = self.clients.get(&id).map(|client| client.connection.send_document(document));
        sent.transpose()
            .map(|_| self.remove(id))
            .map_err(|error| FailureKind::Other.with_message(error))
    }
}
