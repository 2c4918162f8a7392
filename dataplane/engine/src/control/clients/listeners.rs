//! Gives clients the ports that they ask to listen on.

use std::ops::RangeInclusive;

use senic_ipc::control::{Failure, FailureKind, Reply};
use senic_transport::Instant;

use super::table::{ClientId, Clients, Task};
use crate::control::node::Node;

/// How many channels may wait for a listener to accept them, at least.
const ACCEPT_BACKLOG: usize = 4096;

/// The ports that a client may get when it asks for any. TCP and UDP set the same ones aside.
const DYNAMIC_PORTS: RangeInclusive<u16> = 49152..=u16::MAX;

impl Clients {
    /// Makes the client the listener on `wanted`, or for `None` on a free port.
    pub(super) fn listen(
        &mut self,
        node: &Node,
        id: ClientId,
        wanted: Option<u16>,
        from: Option<Vec<String>>,
    ) -> Result<(), Failure> {
        let Some(client) = self.clients.get(&id) else { return Ok(()) };
        let port = wanted.map_or_else(|| self.free_port(node), Ok)?;
        client.caller.may_use_port(&node.config, port)?;
        if self.listeners.contains_key(&port) {
            return Err(
                FailureKind::PortInUse.with_message(format!("port {port} has a listener already"))
            );
        }
        let known = |name: &String| match name == node.config.name.as_str() {
            true => Ok(Some(node.config.name)),
            false => node.peers.find(name).map(|peer| node.peers.name(peer)),
        };
        let from =
            from.map(|names| names.iter().map(known).filter_map(Result::transpose).collect());
        let from = from.transpose()?;
        let reply = wanted.map_or(Reply::ListeningOn { port }, |_| Reply::Listening);
        client
            .connection
            .send(&reply, &[])
            .map_err(|error| FailureKind::Other.with_message(error))?;
        client.connection.make_room_for(ACCEPT_BACKLOG);
        self.listeners.insert(port, id);
        self.set_task(id, Instant::NEVER, Task::Listen { port, from });
        Ok(())
    }

    /// A port that has no listener. One that no `[[access]]` entry names is preferred, since an entry is
    /// usually meant for a particular service.
    fn free_port(&self, node: &Node) -> Result<u16, Failure> {
        let first = rand::random_range(DYNAMIC_PORTS);
        let ports = (first..=*DYNAMIC_PORTS.end()).chain(*DYNAMIC_PORTS.start()..first);
        let mut free = ports.filter(|port| !self.listeners.contains_key(port));
        let port =
            free.clone().find(|&port| node.config.access(port).is_none()).or_else(|| free.next());
        port.ok_or_else(|| FailureKind::Exhausted.with_message("no port is free"))
    }
}
