//! The types that the control side exchanges with the engine, which is the code that drives a node.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::PeerAuthenticator;
use senic_wire::limits::{MAX_PACKET, MIN_PACKET};
use senic_wire::{
    ChannelId, Chunk, Cipher, DropReason, Fault, Hello, KeyIndex, ListId, Name, OpenRequest,
    RailId, Refusal, WorkerId,
};

use super::{NoAnswer, QuestionId};
use crate::association::AssociationId;
use crate::{PathState, PathStats, Route};

/// A node's configuration, apart from its identity and its peers.
#[derive(Clone, Debug)]
pub struct Settings {
    /// This node's name.
    pub name: Name,
    /// The number of workers, from one to [`MAX_WORKERS`](senic_wire::limits::MAX_WORKERS).
    pub workers: usize,
    /// Indexed by [`RailId`]. A rail that is removed leaves a disabled entry, which a new rail may
    /// reuse.
    pub rails: Vec<RailSetup>,
    pub groups: Vec<Group>,
    /// A peer that acknowledges nothing on any path for this long is disconnected.
    pub peer_timeout: Duration,
    /// The time between handshakes with each peer.
    pub rekey_interval: Duration,
    /// How many bytes one key may seal, at most [`USAGE_LIMIT`](senic_keymgr::USAGE_LIMIT).
    pub key_limit: u64,
    /// How many batches, of up to 64 KiB each, may be on their way from one worker to another.
    pub batches: usize,
    /// How many handshake packets may wait for the control side at each worker. As many control
    /// packets may wait in a second queue.
    pub control_queue_packets: usize,
    /// The ciphers that this node allows.
    pub ciphers: Vec<Cipher>,
    /// The implementation of AES-GCM for the paths' keys.
    pub cipher_library: senic_keymgr::CipherLibrary,
    /// The digest of the peer list's entry for this node itself, made like [`PeerSetup::digest`].
    /// Zero if there is no such entry.
    pub own_digest: u64,
}

/// One local rail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailSetup {
    /// A disabled rail gets no paths, and handshake and control packets from it are ignored.
    pub enabled: bool,
    /// The worker of each shard. There are one to [`MAX_SHARDS`](senic_wire::limits::MAX_SHARDS),
    /// all different.
    pub workers: Vec<WorkerId>,
    /// Bytes in the rail's largest IP packet.
    pub mtu: usize,
    /// The rail's Ethernet address, or zeroes if it has none.
    pub mac: [u8; 6],
    /// The backend controls congestion itself.
    pub kernel_paced: bool,
}

impl RailSetup {
    /// The most bytes of UDP payload that the rail takes in a packet to this address.
    pub fn max_packet(&self, to: SocketAddr) -> usize {
        let headers = if to.is_ipv4() { 20 + 8 } else { 40 + 8 };
        self.mtu.saturating_sub(headers).clamp(MIN_PACKET, MAX_PACKET)
    }
}

/// A named set of rails, to which a channel may restrict itself. The group named `default` applies
/// to the channels that name none.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: Name,
    pub rails: Vec<RailId>,
    /// The share of traffic for each of `rails`, as numbers above zero. With `None`, each rail
    /// takes what it can.
    pub weights: Option<Vec<u16>>,
}

/// A peer's index on this node. A removed peer's id may be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub usize);

/// One peer's configuration.
pub struct PeerSetup {
    pub name: Name,
    /// Holds the keys and secrets that the peer may authenticate with.
    pub authenticator: PeerAuthenticator,
    /// The addresses of the peer's rails.
    pub addresses: Vec<SocketAddr>,
    /// A digest of this peer's entry in the list of peers, by which nodes compare their lists.
    pub digest: u64,
}

/// A change in the key indexes that are in use, for a packet filter in front of the workers.
#[derive(Clone, Copy, Debug)]
pub enum KeyChange {
    /// This is the newest key index of the path that it names. The indexes just before it are still
    /// in use.
    PathKeyed(KeyIndex),
    /// The path that this key index names is gone, with all of its keys.
    PathDropped(KeyIndex),
    /// A session uses this key index. The same index may begin more than once, and stays in use
    /// until it has ended as often as it has begun.
    SessionBegun(KeyIndex),
    /// Undoes one [`SessionBegun`](Self::SessionBegun) of this key index.
    SessionEnded(KeyIndex),
}

/// The events that the engine takes from [`take_for_engine`](crate::Control::take_for_engine).
#[derive(Debug)]
pub enum ControlToEngine {
    /// Channels to the peer can be opened now.
    PeerUp(PeerId),
    /// The connection to the peer has ended, and its channels fail with this fault.
    PeerDown(PeerId, Fault),
    /// A handshake has given the peer's connection new keys.
    Rekeyed(PeerId),
    /// A path has come up or gone down.
    Path { peer: PeerId, route: Route, state: PathState },
    /// The peer has closed a path that was up.
    PathClosed { peer: PeerId, route: Route },
    /// A handshake or control packet was dropped. The network decides how many of these come.
    Dropped { peer: Option<PeerId>, route: Route, reason: DropReason },
    /// The key indexes in use have changed. No packet that depends on the change leaves before the
    /// next [`take_for_workers`](crate::Control::take_for_workers).
    Key(KeyChange),
    /// The peer asks to open a channel.
    Incoming(Incoming),
    /// The channel's owner worker has it now, so [`mark_active`](crate::Worker::mark_active) will
    /// find it.
    Installed(ChannelId),
    /// A channel that this node asked for has opened, or has failed to.
    Opened(ChannelId, Result<(), ConnectError>),
    /// The channel has closed, and its rings have been dropped.
    Released(ChannelId),
    /// A path has answered a [`ping`](crate::Control::ping).
    Pong { peer: PeerId, route: Route, rtt: Duration },
    /// The peer says that it has this signed list.
    ListAnnounced(PeerId, ListId),
    /// The peer asks a question, which [`reply`](crate::Control::reply) answers.
    Asked { peer: PeerId, id: QuestionId, question: Box<Chunk> },
    /// A question of this node's has ended.
    Answered(QuestionId, Result<Vec<u8>, NoAnswer>),
}

/// A peer's request for a channel. It must be passed to [`answer`](crate::Control::answer).
#[derive(Debug)]
pub struct Incoming {
    pub peer: PeerId,
    pub request: OpenRequest,
    /// The association that the request came in. An answer after that has ended is ignored.
    pub(super) association: AssociationId,
    /// The request's number among those from the peer.
    pub(super) sequence: u64,
    /// The peer's id for the channel.
    pub(super) remote: ChannelId,
    /// The route that the request came by, and that the answer takes.
    pub(super) route: Route,
}

/// Why a channel could not be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConnectError {
    #[error("the peer is not connected")]
    PeerDown,
    #[error("this node has reached its limit on channels")]
    Exhausted,
    #[error(transparent)]
    Refused(Refusal),
}

/// A snapshot of one peer's state, for status reports.
pub struct PeerView {
    pub name: Name,
    /// A handshake has completed, and the peer has not gone or timed out since.
    pub connected: bool,
    /// How many handshakes with the peer have completed.
    pub handshakes: u64,
    /// The current session's cipher; `None` while there is no session.
    pub cipher: Option<Cipher>,
    /// What the peer said of itself in its last handshake, even one that failed.
    pub hello: Option<Hello>,
    /// The peer's list of peers is known to differ from this node's.
    pub peer_list_differs: bool,
    /// The number of routes by which the peer may be reachable.
    pub routes: usize,
    /// The last mismatch of name, key, secret or version that made a handshake fail. `None` if a
    /// handshake has completed or the peer's setup was updated since.
    pub handshake_error: Option<DropReason>,
    /// What explains `handshake_error`, if another peer's entry does.
    pub mixup: Option<Mixup>,
    /// Why the last connection ended; `None` while there is one, and before the first.
    pub last_fault: Option<Fault>,
    /// The signed list that the peer says it has.
    pub signed_list: ListId,
    pub paths: Vec<PathView>,
    /// The peer's addresses that have answered, each with the peer's number for the rail behind it.
    pub rail_numbers: Vec<(SocketAddr, u8)>,
}

/// What a refused handshake packet from a peer's address has turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixup {
    /// This other peer has sent it.
    SentBy(Name),
    /// It is meant for this other peer.
    MeantFor(Name),
}

/// One path, for status reports.
pub struct PathView {
    /// This node's id for the path, and then the peer's.
    pub ids: [u64; 2],
    pub route: Route,
    /// The Ethernet address of the peer's rail, or zeroes if it has none.
    pub mac: [u8; 6],
    pub stats: Arc<PathStats>,
}
