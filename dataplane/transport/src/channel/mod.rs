//! A channel: a byte ring in each direction.
//!
//! Any worker may send its bytes, by way of the shared [`Channel`]. All else happens in its
//! [`OwnedChannel`], which belongs to one worker.

mod bundles;
mod owner;
mod range_set;
mod reassembler;
mod send_ring;
mod shared;
mod steering;

pub(crate) use owner::OwnedChannel;
use senic_wire::{ChannelId, ChannelState, Offset, Progress, Protection, Span, Window};
pub(crate) use shared::{Channel, Claim};
pub(crate) use steering::{SendQuota, Steering};

use crate::Instant;
use crate::association::AssociationId;
use crate::metrics::PathIndex;

/// A channel's memory, as its workers see it. The application at the other side is not trusted.
///
/// Any worker may call `read`. Only the owner worker calls the methods after it.
pub trait Rings {
    /// Where [`publish`](Self::publish) notes what the worker's thread is to do after the poll. Each
    /// worker has one, which [`Worker::follow_up`](crate::Worker::follow_up) lends to its thread.
    type FollowUp: Default;

    fn window(&self) -> Window;

    /// Copies from the send ring. The application may be overwriting those bytes meanwhile.
    fn read(&self, at: Offset, into: &mut [u8]);

    /// Copies into the receive ring.
    fn write(&self, at: Offset, bytes: &[u8]);

    /// How far the application claims to have written, and what else it claims to have done.
    /// The offset must be read after the state, so that it is final if the state has an end.
    fn application(&self) -> (Offset, ChannelState);

    /// Tells the application, and wakes it if it waits for this.
    fn publish(
        &self,
        now: Instant,
        id: ChannelId,
        progress: Progress,
        follow_up: &mut Self::FollowUp,
    );

    /// The worker stops looking at [`application`](Self::application) after one more call. From
    /// now on, a change must lead to [`Worker::mark_active`](crate::Worker::mark_active).
    fn park(&self);

    /// The worker is looking again.
    fn unpark(&self);
}

/// What a packet carried for a channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SentFrames {
    /// May be empty.
    pub(crate) span: Span,
    pub(crate) state: bool,
    /// That state said that the application is gone.
    pub(crate) last_state: bool,
}

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Acked,
    Lost,
    /// Its path has fallen silent. The cargo is worth resending for as long as that lasts, and
    /// one of the other fates follows.
    Reinject(PathIndex),
}

/// Whose packet a frame came in, and how that packet was protected.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) association: AssociationId,
    pub(crate) protection: Protection,
}
