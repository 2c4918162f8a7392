//! Opens channels for clients that connect, and hands incoming channels to those that listen.

use std::io;
use std::os::fd::AsFd;

use senic_config::{Config, quote};
use senic_ipc::control::{ChannelInfo, ChannelOptions, Connection, Failure, FailureKind, Reply};
use senic_transport::{ConnectError, Incoming, Instant};
use senic_wire::{ChannelId, ChannelParams, Name, OpenRequest, Protection, Refusal, User, Window};

use super::table::{Client, ClientId, Clients, Task};
use crate::control::node::Node;
use crate::rings::ClientFiles;

/// Checks a client's options, and fills in the configuration's defaults.
pub(super) fn resolve_options(
    config: &Config,
    options: ChannelOptions,
) -> Result<(Window, ChannelParams), Failure> {
    let ChannelOptions { window, latency, redundant, unreliable, protection, group, .. } = options;
    let find = |name: String| {
        let found = config.groups.iter().find(|group| group.name.as_str() == name);
        let unknown =
            || FailureKind::Invalid.with_message(format!("no [[group]] is named {}", quote(&name)));
        found.map(|group| group.name).ok_or_else(unknown)
    };
    let group = group.map(find).transpose()?;
    let window = window.map_or(Ok(config.window), Window::new);
    Ok((
        window.map_err(|error| FailureKind::Invalid.with_message(error))?,
        ChannelParams {
            latency,
            redundant,
            unreliable,
            protection,
            group,
            ..ChannelParams::default()
        },
    ))
}

impl Clients {
    /// Asks the peer for the client's channel, if the client waits for one and the peer is connected.
    pub(super) fn try_connect(&mut self, now: Instant, node: &mut Node, id: ClientId) {
        let Some(Client { task, caller, .. }) = self.clients.get_mut(&id) else { return };
        let &mut Task::Connect { peer, request, files: ref mut pending_files @ None } = task else {
            return;
        };
        if !node.control.peer(peer).is_some_and(|peer| peer.connected) {
            return;
        }
        let allocated =
            node.channels.allocate(&node.config, &node.control, request.user.id, peer, request);
        let (rings, files, charge) = match allocated {
            Ok(parts) => parts,
            Err(failure) => return self.reply_and_close(id, &Reply::Error(failure)),
        };
        match node.control.connect(now, peer, request, None, rings) {
            Ok(channel) => {
                node.channels.register(
                    now,
                    caller,
                    channel.into(),
                    (Some(peer), pending_files.insert(files).memory.clone()),
                );
                node.channels.budget.book(channel.into(), charge);
                self.opening.insert(channel, id);
            }
            Err(error) => self.on_refused(node, id, error),
        }
    }

    /// Takes the outcome of opening a channel, and gives the waiting client the channel or the
    /// error.
    pub(in crate::control) fn on_opened(
        &mut self,
        now: Instant,
        node: &mut Node,
        channel: ChannelId,
        outcome: Result<(), ConnectError>,
    ) {
        let Some(id) = self.opening.remove(&channel) else { return };
        let Some(Client { connection, task: Task::Connect { peer, request, files }, .. }) =
            self.clients.get_mut(&id)
        else {
            return;
        };
        match (outcome, files.take()) {
            (Ok(()), Some(files)) => {
                match send_channel(
                    connection,
                    node,
                    node.peers.display(*peer),
                    *request,
                    None,
                    &files,
                ) {
                    Ok(()) => self.remove(id),
                    Err(error) => {
                        let failure = FailureKind::Exhausted
                            .with_message(format!("senicd cannot hand the channel over: {error}"));
                        self.reply_and_close(id, &Reply::Error(failure));
                    }
                }
            }
            // The peer may have restarted, and be connected again already.
            (Err(ConnectError::PeerDown), _) | (Ok(()), None) => self.try_connect(now, node, id),
            (Err(error), _) => self.on_refused(node, id, error),
        }
    }

    /// Tells a connecting client why its channel was not opened. If the peer is merely down, the
    /// client goes on waiting.
    fn on_refused(&mut self, node: &Node, id: ClientId, error: ConnectError) {
        if let Some(&Client { task: Task::Connect { peer, request, .. }, .. }) =
            self.clients.get(&id)
            && error != ConnectError::PeerDown
        {
            let failure = to_failure(node.peers.display(peer), request.port, error);
            self.reply_and_close(id, &Reply::Error(failure));
        }
    }

    /// Answers a peer's open request, and sends the new channel to the client that listens on the
    /// port.
    pub(in crate::control) fn on_incoming(
        &mut self,
        now: Instant,
        node: &mut Node,
        incoming: Incoming,
    ) {
        let Incoming { peer, request, .. } = incoming;
        let mut accepted_by = None;
        let allocated = node.peers.name(peer).ok_or(Refusal::Denied).and_then(|name| {
            let Client { connection, caller, .. } = self.listener_for(node, name, request)?;
            let allocated =
                node.channels.allocate(&node.config, &node.control, caller.user.id, peer, request);
            let (rings, files, charge) = allocated.or(Err(Refusal::Exhausted))?;
            // The buffer of the listener's socket serves as its accept backlog.
            send_channel(connection, node, name.as_str(), request, Some(request.user), &files)
                .map_err(|error| refusal_for(&error))?;
            accepted_by = Some((caller, files.memory));
            Ok((rings, charge))
        });
        if let Some((channel, (caller, memory))) =
            node.channels.answer(now, &mut node.control, incoming, allocated).zip(accepted_by)
        {
            node.channels.register(now, caller, channel.into(), (Some(peer), memory));
        }
    }

    /// Finds the listener for a peer's open request. The port's access rules are checked first, so
    /// that a peer which they keep out does not learn whether anything listens there.
    pub(super) fn listener_for(
        &self,
        node: &Node,
        name: Name,
        request: OpenRequest,
    ) -> Result<&Client, Refusal> {
        let access = node.config.access(request.port);
        if access
            .and_then(|access| access.peers.as_ref())
            .is_some_and(|peers| !peers.contains(&name))
        {
            return Err(Refusal::Denied);
        }
        if !request
            .params
            .protection
            .meets(access.map_or(Protection::Encrypt, |access| access.protection))
        {
            return Err(Refusal::Unprotected);
        }
        let listener = self.listeners.get(&request.port).and_then(|id| self.clients.get(id));
        match listener {
            Some(Client { task: Task::Listen { from: Some(from), .. }, .. })
                if !from.contains(&name) =>
            {
                Err(Refusal::Denied)
            }
            listener => listener.ok_or(Refusal::NoListener),
        }
    }
}

pub(super) fn to_failure(peer: &str, port: u16, error: ConnectError) -> Failure {
    let kind = match error {
        ConnectError::PeerDown => FailureKind::Unreachable,
        ConnectError::Exhausted => FailureKind::Exhausted,
        ConnectError::Refused(Refusal::Denied | Refusal::Unprotected) => FailureKind::Denied,
        ConnectError::Refused(_) => FailureKind::Refused,
    };
    kind.with_message(format!("peer {peer}, port {port}: {error}"))
}

/// Why a channel is refused, if it could not be sent to its listener.
pub(super) fn refusal_for(error: &io::Error) -> Refusal {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Refusal::NoListener,
        _ => Refusal::Backlog,
    }
}

/// Sends a client its channel: the channel info, the shared memory and the doorbell. `user` is the
/// remote user who opened an incoming channel, and `None` for an outgoing one.
pub(super) fn send_channel(
    connection: &Connection,
    node: &Node,
    peer: &str,
    request: OpenRequest,
    user: Option<User>,
    files: &ClientFiles,
) -> io::Result<()> {
    let info = ChannelInfo {
        peer: peer.into(),
        uid: user.map(|user| user.id),
        user: user.and_then(|user| user.name).map(|name| name.to_string()),
        protection: request.params.protection,
        max_message: files.max_message,
        worker_cores: node.network.cores.clone(),
    };
    connection.send(&Reply::Channel(info), &[files.memfd.as_fd(), files.doorbell.as_fd()])
}
