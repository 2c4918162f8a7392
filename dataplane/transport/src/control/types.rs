//! What the control side is told, and what it tells.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use senic_wire::{
    ChannelId, DropReason, Fault, Name, PublicKey, RailId, Refusal, Style, Window, WorkerId,
};

use crate::association::AssociationId;
use crate::{PathState, PathStats, Route};

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: Name,
    /// One to [`MAX_WORKERS`](senic_wire::limits::MAX_WORKERS).
    pub workers: usize,
    /// By [`RailId`].
    pub rails: Vec<RailSetup>,
    pub groups: Vec<Group>,
    pub peer_timeout: Duration,
    pub rekey_interval: Duration,
    /// Bytes that one key may seal, at most [`USAGE_LIMIT`](senic_keymgr::USAGE_LIMIT).
    pub key_limit: u64,
    /// Batches of up to 64 KiB that may be on their way from one worker to another.
    pub parcels: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct RailSetup {
    pub worker: WorkerId,
    /// Bytes in the rail's largest IP packet.
    pub mtu: usize,
    /// Its Ethernet address, or zeroes.
    pub mac: [u8; 6],
    /// The backend controls congestion itself.
    pub kernel_paced: bool,
}

/// The rails that a channel may choose to keep to. The group named `default` holds the channels
/// that choose none.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: Name,
    pub rails: Vec<RailId>,
    /// One for each rail, above zero. Without them, each rail takes what it can.
    pub weights: Option<Vec<u16>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub usize);

#[derive(Clone, Debug)]
pub struct PeerSetup {
    pub name: Name,
    pub public_key: PublicKey,
    pub addresses: Vec<SocketAddr>,
}

#[derive(Debug)]
pub enum Notice {
    /// Channels to the peer can be opened now.
    PeerUp(PeerId),
    PeerDown(PeerId, Fault),
    Path {
        peer: PeerId,
        route: Route,
        state: PathState,
    },
    /// A handshake or control packet was dropped. The network decides how many of these come.
    Dropped {
        peer: Option<PeerId>,
        route: Route,
        reason: DropReason,
    },
    Incoming(Incoming),
    /// The channel's home worker has it, and can be told to [`rouse`](crate::Worker::rouse) it.
    Installed(ChannelId),
    Opened(ChannelId, Result<(), ConnectError>),
    /// The channel has closed, and its rings have been dropped.
    Released(ChannelId),
    Pong {
        peer: PeerId,
        route: Route,
        rtt: Duration,
    },
}

/// A peer's request for a channel, which must be answered.
#[derive(Debug)]
pub struct Incoming {
    pub peer: PeerId,
    pub port: u16,
    pub window: Window,
    pub style: Style,
    pub(super) association: AssociationId,
    pub(super) sequence: u64,
    pub(super) remote: ChannelId,
    pub(super) route: Route,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConnectError {
    #[error("the peer is not connected")]
    PeerDown,
    #[error("this node has reached its limit on channels")]
    Exhausted,
    #[error(transparent)]
    Refused(Refusal),
}

pub struct PeerView {
    pub name: Name,
    /// A handshake has completed, and the peer has not gone or timed out since.
    pub connected: bool,
    pub handshakes: u64,
    /// How many routes it has.
    pub routes: usize,
    /// Why its last handshake packet was dropped, if none has succeeded since.
    pub trouble: Option<DropReason>,
    pub paths: Vec<PathView>,
}

pub struct PathView {
    pub route: Route,
    /// The Ethernet address of the peer's rail, or zeroes.
    pub mac: [u8; 6],
    pub stats: Arc<PathStats>,
}
