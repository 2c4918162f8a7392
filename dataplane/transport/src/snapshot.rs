//! What one instance of a node passes to the next in a hand-over, so that its channels go on.
//!
//! A snapshot has no key, session, path or packet number. The next instance keeps the boot ids and makes
//! new handshakes, which a peer takes for a key change. Bytes that were in flight are sent again.
//!
//! These types, as serde writes them, are part of the hand-over's versioned format. `H` is whatever the
//! caller needs to find a channel's rings again.

use senic_wire::{
    BootId, ChannelId, ChannelParams, ChannelState, Fault, Name, Offset, OpenRequest,
    PeerListDigest, Progress, Refusal, Span,
};
use serde::{Deserialize, Serialize};

use crate::PeerId;

/// The state of a node whose threads have stopped.
#[derive(Serialize, Deserialize)]
pub struct Snapshot<H> {
    /// The generation in the newest channel id.
    pub(crate) generation: u64,
    /// The peers ignore a digest of the peer list unless its version is above this one.
    pub(crate) peer_list_version: u64,
    pub(crate) peers: Vec<PeerSnapshot<H>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PeerSnapshot<H> {
    pub(crate) name: Name,
    /// The boot id that this node shows the peer.
    pub(crate) boot: BootId,
    /// The peer's earlier boot ids.
    pub(crate) ended_boots: Vec<BootId>,
    /// How many handshakes have completed.
    pub(crate) handshakes: u64,
    /// `None` if the peer is not connected.
    pub(crate) association: Option<AssociationSnapshot>,
    pub(crate) channels: Vec<(H, ChannelSnapshot)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AssociationSnapshot {
    pub(crate) peer_boot: BootId,
    /// The version and the digest of the peer's list of peers. The peer will not repeat them.
    pub(crate) peer_list: Option<(u64, PeerListDigest)>,
    pub(crate) opens: OpensSnapshot,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OpensSnapshot {
    /// The sequence number of this node's next open request.
    pub(crate) next_sequence: u64,
    /// This node's unanswered requests, each with its sequence number and its channel.
    pub(crate) requests: Vec<(u64, ChannelId, OpenRequest)>,
    /// The peer has the answers to all of its requests below this sequence number.
    pub(crate) peer_answered_below: u64,
    /// This node's answers to the later ones.
    pub(crate) answers: Vec<(u64, Result<ChannelId, Refusal>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ChannelSnapshot {
    pub(crate) id: ChannelId,
    /// The peer's id for the channel; `None` while the open request is unanswered.
    pub(crate) remote: Option<ChannelId>,
    pub(crate) params: ChannelParams,
    /// Sending goes on from here. Earlier bytes are acknowledged, or on an unreliable channel given up.
    pub(crate) send_from: Offset,
    /// How far the application has written.
    pub(crate) written: Offset,
    /// The receive ring has no gap before this offset.
    pub(crate) filled: Offset,
    /// The bytes in the receive ring beyond that gap. They have been acknowledged, so none may be lost.
    pub(crate) received: Vec<Span>,
    /// On an unreliable channel, the end of the latest bundle that has been seen.
    pub(crate) latest_bundle_end: Offset,
    /// The local application's state, and how much of that the peer has been sent.
    pub(crate) local: ChannelState,
    pub(crate) announced: ChannelState,
    /// The peer knows that the local application is gone.
    pub(crate) last_state_acked: bool,
    /// The state of the peer's application.
    pub(crate) peer: ChannelState,
    pub(crate) fault: Option<Fault>,
    /// What the application was last told.
    pub(crate) published: Progress,
}

impl ChannelSnapshot {
    /// The end of the last bytes in the receive ring.
    pub(crate) fn received_end(&self) -> Offset {
        self.received.last().map_or(self.filled, |span| span.end)
    }
}

/// A channel whose rings [`Control::restore`](crate::Control::restore) asks for.
#[derive(Clone, Copy)]
pub struct RestoredChannel {
    pub id: ChannelId,
    /// `None` if the node no longer has the peer, so that the channel is about to fail.
    pub peer: Option<PeerId>,
    pub params: ChannelParams,
}
