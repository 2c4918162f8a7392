//! The messages between a node's control side and its workers, and between one worker and another.
//! Each enum is named for its sender and its receiver.

use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::{ControlPacket, KeyPair};
use senic_wire::{ChannelId, ChannelState, Fault, Offset, Span, WorkerId};

use crate::association::AssociationId;
use crate::channel::{Channel, Origin, Outcome, OwnedChannel, SentFrames};
use crate::path::{Path, PathEvent};
use crate::{Instant, Load, PeerId, Route};

/// The caller carries these from [`Control::take_for_workers`](crate::Control::take_for_workers) to
/// each worker, in order. The control side does the allocating, so that a worker need not.
///
/// A `usize` is a path's slot in its worker's table.
pub enum ControlToWorker<R> {
    /// Sends a handshake or control packet. The caller may drop this one message under load.
    Send(Route, Box<ControlPacket>),
    AddPath(usize, Box<Path>),
    /// Keys that the peer is known to hold, and when they expire.
    AdoptKeys(usize, Box<KeyPair>, Instant),
    /// Keys that the peer will use when it has our answer, and when they expire.
    OfferKeys(usize, Box<KeyPair>, Instant),
    /// Stops new data on the path, which still receives and waits for its acknowledgements.
    DrainPath(usize),
    RemovePath(usize),
    /// Sets the keepalive interval of all paths.
    Keepalive(Duration),
    /// Probes the path. A `PathEvent::Pong` follows if the path works.
    Ping(usize),
    /// Fills the path with padding, for `senicctl perf`.
    Load(usize, Load),
    /// Makes the worker a channel's owner. A [`WorkerToControl::Installed`] follows.
    Install(Box<OwnedChannel<R>>),
    /// The peer's id for the channel is known now, so the channel can send.
    Connected(ChannelId),
    /// Closes a channel that the peer has refused.
    Discard(ChannelId),
    /// Drops the association's paths and fails its channels.
    End(AssociationId, Fault),
}

/// The caller carries these from [`Worker::take_for_control`](crate::Worker::take_for_control) to
/// the control side, in order.
pub enum WorkerToControl<R> {
    /// Something has happened on one of this peer's paths.
    Path(PeerId, PathEvent),
    /// The worker owns the channel now, so frames for the channel will find it.
    Installed(ChannelId),
    /// The channel has closed. The control side frees its memory.
    Closed(Box<OwnedChannel<R>>),
}

/// These travel in [`WorkerQueues`](crate::worker_queues::WorkerQueues), some with bytes attached.
pub(crate) enum WorkerToWorker<R> {
    /// To a path's worker, with the bytes of a sealed packet that the NIC put on another worker's
    /// queue. `marked` is the ECN "congestion experienced" mark.
    Packet { marked: bool },
    /// From a channel's owner: the channel has something to send, so put it in your send queue.
    Ready(Arc<Channel<R>>),
    /// From a channel's owner: a queued channel of this association has new data, which must not
    /// wait for a timer.
    Reschedule(AssociationId),
    /// From a channel's owner: a queued channel of this association has closed.
    ChannelClosed(AssociationId),
    /// To all workers: the sender has dropped the association's paths, so it has nothing more to
    /// say about the association's channels.
    Ended(AssociationId, Fault),
    /// To the channel's owner.
    Channel(ChannelId, PathToOwner),
}

/// What the paths tell a channel's owner. Within one worker this is a direct call.
#[derive(Clone, Copy)]
pub(crate) enum PathToOwner {
    /// A fragment has arrived for this offset, and its bytes come with the message. A fragment of an
    /// unreliable channel also names the bundle that it is part of.
    Fragment(Origin, Offset, Option<Span>),
    /// A state frame has arrived from the peer's application.
    State(Origin, ChannelState),
    /// A packet that carried these frames has been acknowledged, lost or put in doubt.
    Outcome(SentFrames, Outcome),
    /// This worker found nothing to send, and has taken the channel out of its send queue. It needs a
    /// new [`WorkerToWorker::Ready`] to look again.
    Dequeued(WorkerId),
}
