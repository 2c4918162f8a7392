//! Opens endpoints for clients, and tells the multiplexer of the configuration.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use senic_ipc::control::{Connection, EndpointInfo, Failure, FailureKind, Reply};
use senic_ipc::{Doorbell, Region};
use senic_mux::Settings;
use senic_transport::Instant;
use senic_wire::{ChannelParams, EndpointAddress};

use super::node::Node;
use crate::caller::Caller;
use crate::messages::ToMux;
use crate::rings::{ClientMemory, Endpoint, RegionId, mux_window, node_id};

/// Makes an endpoint for the caller, and sends it on the connection. It counts against the user's
/// limits as a channel does.
pub(super) fn open(
    now: Instant,
    node: &mut Node,
    caller: &Caller,
    connection: &Connection,
) -> Result<(), Failure> {
    let (window, uid) = (mux_window(&node.config), caller.user.id);
    let charge = node.channels.budget.quote(
        &node.config,
        Some(uid),
        None,
        window,
        ChannelParams::default(),
    )?;
    let exhausted = |error: io::Error| {
        FailureKind::Exhausted.with_message(format!("senicd cannot make another endpoint: {error}"))
    };
    let (region, memfd) = Region::create(window).map_err(exhausted)?;
    let (doorbell, application_doorbell) = Doorbell::pair().map_err(exhausted)?;
    let pid = caller.process.and_then(|process| Pid::from_raw(process.id.cast_signed()));
    let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let (number, memfd) = (rand::random(), Arc::new(memfd));
    let memory = ClientMemory::new(region, node.channels.is_daemon().then(|| memfd.clone()));
    node.channels.write_wait_policy(&node.control, None, &memory);
    node.channels.register(now, caller, RegionId::Endpoint(number), (None, memory.clone()));
    node.channels.budget.book(RegionId::Endpoint(number), charge);
    // The multiplexer is told first, so that it knows the address before anyone else can. If the reply
    // fails, the doorbell closes, and that closes the endpoint.
    let endpoint = Endpoint { number, memory, doorbell, process, gone: false.into() };
    node.runtime.send_to_mux(ToMux::AddEndpoint(endpoint.into(), uid));
    let address = EndpointAddress { node: node_id(node.config.name), number };
    let info = EndpointInfo { address, worker_cores: node.network.cores.clone() };
    connection
        .send(&Reply::Endpoint(info), &[memfd.as_fd(), application_doorbell.as_fd()])
        .map_err(exhausted)
}

/// Sends the multiplexer its part of the configuration that is in force.
pub(super) fn configure(node: &Node) {
    let settings = Settings {
        peers: node.peers.node_ids().collect(),
        user_sets: node.config.endpoint_access.clone(),
    };
    node.runtime.send_to_mux(ToMux::Configure(Arc::new(settings), mux_window(&node.config)));
}
