//! Delivers received frames, and news of acknowledged or lost ones, to the channel's owner: by a
//! direct call if that is this worker, and otherwise through a queue. Path events go to the control
//! side.

use senic_wire::ChannelId;

use super::channels::OwnedChannels;
use super::outbox::Outbox;
use crate::channel::{Outcome, SentFrames};
use crate::messages::{PathToOwner, WorkerToControl, WorkerToWorker};
use crate::path::{PathEvent, PathOutput};
use crate::{PeerId, Rings};

pub(super) struct Dispatcher<R: Rings> {
    pub(super) channels: OwnedChannels<R>,
    pub(super) outbox: Outbox<R>,
}

impl<R: Rings> Dispatcher<R> {
    /// Sends the channel's owner a message that must not be lost.
    #[inline]
    pub(super) fn send(&mut self, channel: ChannelId, message: PathToOwner) {
        let owner = channel.owner(self.outbox.workers.count());
        if owner == self.outbox.id {
            self.channels.deliver(channel, message, &[]);
        } else {
            self.outbox.workers.send(owner, WorkerToWorker::Channel(channel, message));
        }
    }

    /// Sends the channel's owner a frame from the network. Returns false if the owner's queue is full.
    #[inline]
    pub(super) fn try_send(
        &mut self,
        channel: ChannelId,
        message: PathToOwner,
        bytes: &[u8],
    ) -> bool {
        let owner = channel.owner(self.outbox.workers.count());
        if owner == self.outbox.id {
            self.channels.deliver(channel, message, bytes);
            return true;
        }
        self.outbox.workers.try_send(owner, WorkerToWorker::Channel(channel, message), bytes)
    }
}

impl<R: Rings> PathOutput for Dispatcher<R> {
    #[inline]
    fn outcome(&mut self, channel: ChannelId, frames: SentFrames, outcome: Outcome) {
        self.send(channel, PathToOwner::Outcome(frames, outcome));
    }

    fn event(&mut self, peer: PeerId, event: PathEvent) {
        self.outbox.for_control.push(WorkerToControl::Path(peer, event));
    }
}
