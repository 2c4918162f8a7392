//! Opens a channel from a client to a listener on this same node.

use senic_ipc::control::{Failure, FailureKind};
use senic_transport::ConnectError;
use senic_wire::OpenRequest;

use super::channels::{refusal_for, send_channel, to_failure};
use super::table::{ClientId, Clients};
use crate::control::budget::THIS_NODE;
use crate::control::local_channels::LocalEnd;
use crate::control::node::Node;
use crate::rings::{ClientFiles, RegionId, SharedRings};

impl Clients {
    /// The access rules and the listener treat this node as a peer with its own name.
    pub(super) fn connect_locally(
        &mut self,
        node: &mut Node,
        id: ClientId,
        request: OpenRequest,
    ) -> Result<(), Failure> {
        let name = node.config.name;
        let refused =
            |refusal| to_failure(name.as_str(), request.port, ConnectError::Refused(refusal));
        let listener = self.listener_for(node, name, request).map_err(refused)?;
        let [opener, acceptor] = node.local_channels.new_numbers();
        let opened = open_end(node, opener, request.user.id, request)?;
        let accepted = open_end(node, acceptor, listener.caller.user.id, request)?;
        send_channel(
            &listener.connection,
            node,
            name.as_str(),
            request,
            Some(request.user),
            &accepted,
        )
        .map_err(|error| refused(refusal_for(&error)))?;
        let connection = self.clients.get(&id).map(|client| &client.connection);
        let sent =
            connection.map(|to| send_channel(to, node, name.as_str(), request, None, &opened));
        sent.transpose().map_err(|error| FailureKind::Exhausted.with_message(error))?;
        self.remove(id);
        Ok(())
    }
}

/// Makes one end for the user `uid`. The end closes if the files that are returned are dropped unsent.
fn open_end(
    node: &mut Node,
    number: u64,
    uid: u32,
    request: OpenRequest,
) -> Result<ClientFiles, Failure> {
    let (rings, files, charge) =
        node.channels.allocate(&node.config, &node.control, uid, THIS_NODE, request)?;
    if let SharedRings::Client { memory, doorbell, .. } = rings {
        node.channels.budget.book(RegionId::Local(number), charge);
        node.local_channels
            .insert(number, LocalEnd { memory, doorbell, state: Default::default() });
    }
    Ok(files)
}
