//! A channel: a byte ring in each direction, between an application here and one on a peer.
//!
//! Any worker may send a channel's bytes, by way of the shared [`Channel`]. Everything else happens
//! in its [`OwnedChannel`], which belongs to one worker, the channel's owner.

mod bundles;
mod owner;
mod range_set;
mod reassembler;
mod send_ring;
mod shared;
mod steering;

use std::sync::atomic::AtomicU8;

pub(crate) use owner::OwnedChannel;
use senic_wire::{ChannelId, ChannelState, Offset, Progress, Protection, Span, Window};
pub(crate) use shared::{Channel, Claim};
pub(crate) use steering::{SendQuota, Steering};

use crate::Instant;
use crate::association::AssociationId;
use crate::metrics::PathIndex;

/// A channel's memory, as the workers see it. The application that shares it is not trusted.
///
/// Any worker may call `read` and `lend`. Only the owner worker calls the methods that are listed
/// after those.
pub trait Rings {
    /// Where [`publish`](Self::publish) records what the worker's thread is to do after the poll.
    /// Each worker has one, which [`Worker::follow_up`](crate::Worker::follow_up) lends to its
    /// thread.
    type FollowUp: Default;

    /// The size of each of the two rings.
    fn window(&self) -> Window;

    /// Copies from the send ring. The application may be overwriting those bytes meanwhile.
    fn read(&self, at: Offset, into: &mut [u8]);

    /// Lends `len` bytes of the send ring, so that they can be sealed without a copy. Returns `None`
    /// if they do not lie in one piece. The application may be overwriting them meanwhile.
    fn lend(&self, _at: Offset, _len: usize) -> Option<&[AtomicU8]> {
        None
    }

    /// Copies into the receive ring.
    fn write(&self, at: Offset, bytes: &[u8]);

    /// The offset up to which the application claims to have written, and the state that it claims
    /// to be in. The offset must be read after the state, so that it is final if the state has an
    /// end.
    fn application(&self) -> (Offset, ChannelState);

    /// Tells the application of the channel's progress, and wakes it if it waits for that.
    fn publish(
        &self,
        now: Instant,
        id: ChannelId,
        progress: Progress,
        follow_up: &mut Self::FollowUp,
    );

    /// Announces that the worker will call [`application`](Self::application) once more, and then
    /// stop polling. From now on, a change by the application must lead to
    /// [`Worker::mark_active`](crate::Worker::mark_active).
    fn park(&self);

    /// Announces that the worker polls the channel again.
    fn unpark(&self);
}

/// What a packet carried for a channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SentFrames {
    /// The bytes of the stream that the packet carried. Empty if it carried only a state frame.
    pub(crate) span: Span,
    /// The packet carried a state frame, with the application's [`ChannelState`].
    pub(crate) state: bool,
    /// The packet's state frame said that the application is gone.
    pub(crate) last_state: bool,
}

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Acked,
    Lost,
    /// The packet's path, which has this index, has become suspect. The frames are worth resending
    /// on another path for as long as that lasts. `Acked` or `Lost` follows later.
    Reinject(PathIndex),
}

/// The association whose packet a frame came in, and how that packet was protected.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) association: AssociationId,
    pub(crate) protection: Protection,
}
