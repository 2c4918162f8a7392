//! The messages between an engine's threads. Each thread has one queue, and reads it in order.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use senic_ipc::control::Connection;
use senic_nic::{Rail, SocketFilter};
use senic_transport::{ControlToWorker, WorkerToControl};
use senic_wire::{NodeId, RailId, Window, WorkerId};

use crate::caller::Caller;
use crate::rings::{Endpoint, SharedRings, Trunk, TunnelChannel};
use crate::tunnel::{Tunnel, TunnelRoutes};
use crate::worker::WorkerLoop;

/// To the control thread, from a worker or from the program that runs the engine.
pub(crate) enum ToControl {
    /// From a worker: a message for the transport's control side.
    Transport(WorkerToControl<SharedRings>),
    /// From a worker: open this channel for its tunnel, with that worker as the owner.
    OpenTunnelChannel(WorkerId, Arc<TunnelChannel>),
    /// From the multiplexer: open this trunk.
    OpenTrunk(Arc<Trunk>),
    /// From the multiplexer: this endpoint has closed.
    EndpointClosed(Arc<Endpoint>),
    /// From a worker: free this, which would take the worker too long.
    Free(#[expect(dead_code, reason = "it is only dropped")] Arc<dyn Send + Sync>),
    /// From the program: serve this client.
    Client(Connection, Caller),
    /// From the program: read the configuration's files again.
    Reload,
    /// From the program: say goodbye to the peers, and end.
    Stop,
}

/// To a worker, from the control thread.
pub(crate) enum ToWorker {
    /// A message from the transport's control side.
    Transport(ControlToWorker<SharedRings>),
    /// The worker's part of a rail that has been opened.
    AddRail(RailId, Rail),
    /// Asks for that part back, by way of this sender.
    ReturnRail(RailId, Sender<Rail>),
    /// The peer addresses and filter rules that the worker checks, in user space, for packets to
    /// this shard's port. On a `dpdk` rail, each worker gets the filters of all shards.
    SetFilter {
        rail: RailId,
        shard: usize,
        filter: Arc<SocketFilter>,
    },
    /// An Ethernet frame to send through AF_XDP: a ping that tests an `xdp` rail's mode.
    SendFrame(RailId, Vec<u8>),
    /// How long the worker spins before it sleeps. With `None`, the worker adapts the time.
    SetSpin(Option<Duration>),
    /// The worker's part of the tunnel.
    AddTunnel(Box<Tunnel>),
    /// The worker's queue of a TUN interface that replaces a deleted one.
    ReplaceTunQueue(senic_host::TunQueue),
    /// A new table of which peer each tunnel address belongs to.
    SetTunnelRoutes(Arc<TunnelRoutes>),
    /// The worker is to run the multiplexer of the node with this id.
    AddMux(NodeId),
    Mux(ToMux),
    /// Asks the thread to give up its whole state by way of this sender, and to wait for it to come back.
    Pause(Sender<WorkerLoop>),
}

/// To the multiplexer, from the control thread.
pub(crate) enum ToMux {
    /// New settings, and the window of the trunks that this node opens.
    Configure(Arc<senic_mux::Settings>, Window),
    /// A new endpoint of the user with this uid.
    AddEndpoint(Arc<Endpoint>, u32),
    /// A trunk that a peer has opened.
    AddTrunk(Arc<Trunk>),
    /// The trunk to this node could not be opened.
    TrunkRefused(NodeId),
}
