//! What the control side is told, and what it tells.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::PeerAuthenticator;
use senic_wire::{
    ChannelId, Cipher, DropReason, Fault, Hello, KeyIndex, Name, OpenRequest, RailId, Refusal,
    WorkerId,
};

use crate::association::AssociationId;
use crate::{PathState, PathStats, Route};

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: Name,
    /// One to [`MAX_WORKERS`](senic_wire::limits::MAX_WORKERS).
    pub workers: usize,
    /// By [`RailId`]. A rail that is removed leaves its place, disabled, for the next.
    pub rails: Vec<RailSetup>,
    pub groups: Vec<Group>,
    pub peer_timeout: Duration,
    pub rekey_interval: Duration,
    /// Bytes that one key may seal, at most [`USAGE_LIMIT`](senic_keymgr::USAGE_LIMIT).
    pub key_limit: u64,
    /// Batches of up to 64 KiB that may be on their way from one worker to another.
    pub batches: usize,
    /// Handshakes, and as many control packets, that may wait for the control side at each worker.
    pub control_queue_packets: usize,
    pub ciphers: Vec<Cipher>,
    /// Like [`PeerSetup::digest`], of the entry for this node itself; zero if there is none.
    pub own_digest: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailSetup {
    pub enabled: bool,
    /// By shard: one to [`MAX_SHARDS`](senic_wire::limits::MAX_SHARDS), all different.
    pub workers: Vec<WorkerId>,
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

pub struct PeerSetup {
    pub name: Name,
    pub authenticator: PeerAuthenticator,
    pub addresses: Vec<SocketAddr>,
    /// Stands for its entry in the list of peers, which nodes compare.
    pub digest: u64,
}

/// Which key indexes are in use, for a filter in front of the workers.
#[derive(Clone, Copy, Debug)]
pub enum KeyChange {
    /// The newest of the path that it names. Those just before it are still in use.
    PathKeyed(KeyIndex),
    PathDropped(KeyIndex),
    /// These two nest: an index is in use until it has ended as often as it has begun.
    SessionBegun(KeyIndex),
    SessionEnded(KeyIndex),
}

#[derive(Debug)]
pub enum ControlToEngine {
    /// Channels to the peer can be opened now.
    PeerUp(PeerId),
    PeerDown(PeerId, Fault),
    /// A handshake has given the peer's connection new keys.
    Renewed(PeerId),
    Path {
        peer: PeerId,
        route: Route,
        state: PathState,
    },
    /// By the peer, while it was up.
    PathClosed {
        peer: PeerId,
        route: Route,
    },
    /// A handshake or control packet was dropped. The network decides how many of these come.
    Dropped {
        peer: Option<PeerId>,
        route: Route,
        reason: DropReason,
    },
    /// No packet that depends on it leaves before [`take_for_workers`](crate::Control::take_for_workers).
    Key(KeyChange),
    Incoming(Incoming),
    /// The channel's owner worker has it, and can be told to [`mark_active`](crate::Worker::mark_active) it.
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
    pub request: OpenRequest,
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
    pub cipher: Option<Cipher>,
    /// What it said of itself in its last handshake, even one that failed.
    pub hello: Option<Hello>,
    /// Its list of peers is known to differ from this node's.
    pub peer_list_differs: bool,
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
