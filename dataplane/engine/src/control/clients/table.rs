//! The connected clients, each with its one request and its deadline.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use senic_config::Config;
use senic_ipc::control::{Connection, Failure, FailureKind, Reply};
use senic_transport::{Instant, PathView, PeerId, Route};
use senic_wire::{ChannelId, Name, OpenRequest, Prefix};

use super::quota::Quota;
use crate::caller::Caller;
use crate::control::interval::Reading;
use crate::rings::ClientFiles;

/// How long a client waits for a peer that does not answer, and we for a client's request.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// Never repeats, so a stale one finds nothing.
pub(super) type Key = u64;

pub(in crate::control) struct Clients {
    epoll: Arc<OwnedFd>,
    pub(super) clients: HashMap<Key, Client>,
    next_key: Key,
    pub(super) deadlines: BTreeSet<(Instant, Key)>,
    pub(super) ports: HashMap<u16, Key>,
    pub(super) opening: HashMap<ChannelId, Key>,
    /// The clients that connect to each peer, or ping it.
    pub(super) callers: HashMap<PeerId, BTreeSet<Key>>,
    pub(super) rotating: BTreeSet<Key>,
    pub(super) quota: Quota,
}

pub(super) struct Client {
    pub(super) connection: Connection,
    pub(super) caller: Caller,
    deadline: Instant,
    pub(super) task: Task,
}

pub(super) enum Task {
    Unknown,
    Listen {
        port: u16,
        from: Option<BTreeSet<Name>>,
    },
    /// Holds the client's files while the peer is being asked. Dropping them closes the channel.
    Connect {
        peer: PeerId,
        request: OpenRequest,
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
    pub(in crate::control) fn new(epoll: Arc<OwnedFd>) -> Self {
        let (clients, deadlines, ports, opening, callers, rotating, quota) = Default::default();
        Self { epoll, clients, next_key: 0, deadlines, ports, opening, callers, rotating, quota }
    }

    pub(in crate::control) fn add(
        &mut self,
        now: Instant,
        config: &Config,
        connection: Connection,
        caller: Caller,
    ) {
        if !self.quota.admits(&caller, config.channels_per_user) {
            let cause =
                "this user's listeners and requests would pass senicd's limits.channels_per_user";
            return connection.turn_away(FailureKind::Exhausted.because(cause));
        }
        let key = self.next_key;
        self.next_key += 1;
        // If this fails, its deadline ends it.
        let _ = epoll::add(&self.epoll, &connection, EventData::new_u64(key), EventFlags::IN);
        self.clients.insert(key, Client { connection, caller, deadline: now, task: Task::Unknown });
        self.set_deadline(key, now + REQUEST_TIMEOUT);
    }

    pub(super) fn set_deadline(&mut self, key: Key, deadline: Instant) {
        if let Some(client) = self.clients.get_mut(&key) {
            self.deadlines.remove(&(std::mem::replace(&mut client.deadline, deadline), key));
            self.deadlines.insert((deadline, key));
        }
    }

    pub(super) fn remove(&mut self, key: Key) {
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
    pub(super) fn dismiss(&mut self, key: Key, reply: &Reply) {
        let _ = self.clients.get(&key).map(|client| client.connection.send(reply, &[]));
        self.remove(key);
    }

    pub(super) fn hand_out(
        &mut self,
        key: Key,
        document: &impl serde::Serialize,
    ) -> Result<(), Failure> {
        let sent = self.clients.get(&key).map(|client| client.connection.send_document(document));
        sent.transpose()
            .map(|_| self.remove(key))
            .map_err(|error| FailureKind::Other.because(error))
    }
}
