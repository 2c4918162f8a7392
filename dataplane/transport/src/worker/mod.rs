//! The data plane of one thread: its paths, and the channels that it owns.
//!
//! The thread repeats these steps:
//! 1. It passes on the control side's messages, and [`receive`](Worker::receive)s what has arrived.
//! 2. It calls [`poll`](Worker::poll).
//! 3. It carries off [`take_for_control`](Worker::take_for_control), and wakes the threads that
//!    [`take_wakeups`](Worker::take_wakeups) names.
//!
//! When polling finds nothing to do and [`park`](Worker::park) agrees, the thread may sleep until
//! [`deadline`](Worker::deadline).

mod channels;
mod commands;
mod dispatcher;
mod outbox;
mod receive;
mod scheduler;
mod transmit;

use std::sync::Arc;
use std::time::Duration;

use senic_wire::{ChannelId, DropReason, Offset, WorkerId};

use self::channels::OwnedChannels;
use self::dispatcher::Dispatcher;
use self::outbox::Outbox;
use self::scheduler::SendScheduler;
use crate::association::AssociationId;
use crate::channel::OwnedChannel;
use crate::link::ControlLink;
use crate::messages::{WorkerToControl, WorkerToWorker};
use crate::path::Path;
use crate::timers::Timers;
use crate::worker_queues::WorkerQueues;
use crate::{Instant, Nic, Rings, Wakeups};

/// How soon to try again when a rail or another worker's queue is full. Nothing wakes a worker
/// when they drain.
const RETRY: Duration = Duration::from_micros(50);

/// Batches from other workers that are read in one poll, so that a busy neighbour cannot keep a
/// worker from its own rails.
const BATCHES_PER_POLL: usize = 8;

pub struct Worker<R: Rings> {
    /// Indexed by the slot that the control side chose for each path.
    paths: Vec<Option<PathSlot>>,
    /// Each path's next deadline, by the same slot.
    timers: Timers,
    scheduler: SendScheduler<R>,
    dispatcher: Dispatcher<R>,
    /// When to flush again the messages that found another worker's queue full.
    retry_at: Instant,
    channel_active_at: Instant,
}

struct PathSlot {
    path: Box<Path>,
    /// The index of the peer's queue in the scheduler.
    peer: usize,
    /// A copy of the path's association id, so that a received packet touches less memory.
    association: AssociationId,
}

impl<R: Rings> Worker<R> {
    pub(crate) fn new(id: WorkerId, link: Arc<ControlLink>, queues: WorkerQueues<R>) -> Self {
        Self {
            paths: Vec::new(),
            timers: Timers::default(),
            scheduler: SendScheduler::new(),
            dispatcher: Dispatcher {
                channels: OwnedChannels::new(id),
                outbox: Outbox::new(id, link, queues),
            },
            retry_at: Instant::NEVER,
            channel_active_at: Instant(0),
        }
    }

    /// Does what is due, and returns whether there was anything. Packets that have arrived by
    /// `now` should be received first, or their paths will be taken for silent.
    pub fn poll(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        let mut busy = self.read_batches(now);
        while let Some(slot) = self.timers.pop(now) {
            if let Some(Some(PathSlot { path, peer, .. })) = self.paths.get_mut(slot) {
                path.on_timeout(now, &mut self.dispatcher);
                self.scheduler.activate(*peer);
            }
        }
        let Dispatcher { channels, outbox } = &mut self.dispatcher;
        if channels.service(now, &mut self.scheduler, outbox) {
            (busy, self.channel_active_at) = (true, now);
        }
        busy |= self.transmit(now, nic);
        let Dispatcher { channels, outbox } = &mut self.dispatcher;
        channels.share_backlog(outbox);
        outbox.workers.flush(&mut outbox.wakeups);
        self.retry_at = if outbox.workers.is_backed_up() { now + RETRY } else { Instant::NEVER };
        busy
    }

    /// Returns whether other workers had sent any batch.
    #[inline]
    fn read_batches(&mut self, now: Instant) -> bool {
        let mut any = false;
        for _ in 0..BATCHES_PER_POLL {
            let Some(mut batch) = self.dispatcher.outbox.workers.receive() else { break };
            batch.unpack(|message, bytes| self.on_worker_message(now, message, bytes));
            self.dispatcher.outbox.workers.give_back(batch);
            (any, self.channel_active_at) = (true, now);
        }
        any
    }

    /// Exchanges batches with the other workers, and does nothing else. Returns whether there were any.
    /// Before a snapshot, call it on all workers in turn until none has: bytes that the peer has seen
    /// acknowledged may still be on their way to a channel's owner.
    pub fn drain_queues(&mut self, now: Instant) -> bool {
        let has_read = self.read_batches(now);
        let outbox = &mut self.dispatcher.outbox;
        let has_unsent = outbox.workers.is_backed_up();
        outbox.workers.flush(&mut outbox.wakeups);
        has_read || has_unsent
    }

    /// Has the next poll look at every channel. This writes to their rings' control blocks, so call it after a
    /// [restore](crate::Control::restore) only when the earlier instance cannot go on any more.
    pub fn mark_all_active(&mut self) {
        let ids = Vec::from_iter(self.owned_channels().map(|owned| owned.channel.id));
        ids.into_iter().for_each(|id| _ = self.mark_active(id));
    }

    pub(crate) fn owned_channels(&mut self) -> impl Iterator<Item = &mut OwnedChannel<R>> {
        self.dispatcher.channels.iter_mut()
    }

    pub(crate) fn install_restored(&mut self, channels: Vec<OwnedChannel<R>>) {
        self.dispatcher.channels.install_restored(channels);
    }

    /// When a poll last found one of this worker's channels active, or a batch from another worker.
    #[inline]
    pub fn channel_active_at(&self) -> Instant {
        self.channel_active_at
    }

    /// Whether the last poll has left something that could be sent now.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.scheduler.any_active()
    }

    fn on_worker_message(&mut self, now: Instant, message: WorkerToWorker<R>, bytes: &mut [u8]) {
        let Dispatcher { channels, outbox } = &mut self.dispatcher;
        match message {
            WorkerToWorker::Packet { marked } => self.receive_forwarded(now, marked, bytes),
            WorkerToWorker::Ready(channel) => self.scheduler.enqueue(channel),
            WorkerToWorker::Reschedule(association) => self.scheduler.reschedule(association),
            WorkerToWorker::ChannelClosed(association) => self.scheduler.drop_closed(association),
            WorkerToWorker::Ended(association, fault) => {
                channels.on_ended(now, association, fault, &mut self.scheduler, outbox)
            }
            WorkerToWorker::Channel(channel, message) => channels.deliver(channel, message, bytes),
        }
    }

    /// When to poll next if nothing else happens.
    pub fn deadline(&self) -> Instant {
        self.timers.next().min(self.retry_at)
    }

    /// The messages for [`Control::on_worker_message`](crate::Control::on_worker_message).
    #[inline]
    pub fn take_for_control(&mut self) -> impl Iterator<Item = WorkerToControl<R>> {
        self.dispatcher.outbox.for_control.drain(..)
    }

    pub fn take_wakeups(&mut self) -> Wakeups {
        std::mem::take(&mut self.dispatcher.outbox.wakeups)
    }

    /// What the channels' calls of [`Rings::publish`] have left for this thread to do.
    #[inline]
    pub fn follow_up(&mut self) -> &mut R::FollowUp {
        &mut self.dispatcher.outbox.follow_up
    }

    /// Prepares for sleep, and returns false if there is work after all. The threads that wake
    /// this one must be able to see that it sleeps before this is called.
    pub fn park(&mut self, now: Instant) -> bool {
        let Dispatcher { channels, outbox } = &mut self.dispatcher;
        channels.park_all(now, outbox)
            && !outbox.workers.has_batches()
            && !self.scheduler.any_active()
    }

    /// Has the next poll look at a channel that may be parked. Returns its rings if it is still open.
    pub fn mark_active(&mut self, channel: ChannelId) -> Option<&R> {
        self.dispatcher.channels.mark_active(channel).map(|channel| &channel.rings)
    }

    /// The first byte of an open channel that waits for a path, and the bytes per second that the
    /// paths to its peer carry.
    pub fn send_progress(&self, channel: ChannelId) -> Option<(Offset, f64)> {
        let channel = self.dispatcher.channels.get(channel)?;
        Some((channel.next_unsent(), channel.association.metrics.total_rate()))
    }

    pub fn count_drop(&self, reason: DropReason) {
        self.dispatcher.outbox.control.count_drop(reason);
    }
}
