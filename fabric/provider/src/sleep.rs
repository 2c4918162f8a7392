//! Sleeping until the daemon or another thread has done something.
//!
//! The first thread to sleep polls all doorbells and an eventfd, by which other threads wake it.
//! Any further threads wait on a condition variable, and wake whenever the first does. No thread
//! holds the lock while it sleeps.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use senic_ipc::Half;

use crate::objects::{Locked, lock};

/// Notified when the thread that polls the doorbells has woken.
static POLL_ENDED: Condvar = Condvar::new();

#[derive(Default)]
pub(crate) struct Sleepers {
    /// Exists while a fabric is open.
    eventfd: Option<Arc<OwnedFd>>,
    /// A thread polls the doorbells.
    is_polling: bool,
    /// That thread has not been woken yet.
    needs_wake: bool,
    /// How many threads wait on [`POLL_ENDED`].
    followers: usize,
}

impl Sleepers {
    pub(crate) fn open(&mut self) -> io::Result<()> {
        if self.eventfd.is_none() {
            self.eventfd = Some(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into());
        }
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        self.eventfd = None;
    }

    /// Wakes all sleeping threads.
    #[inline]
    pub(crate) fn wake(&mut self) {
        if std::mem::take(&mut self.needs_wake)
            && let Some(eventfd) = &self.eventfd
        {
            // This fails only if the count is about to overflow, and the eventfd is then readable.
            let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
        }
    }
}

/// Sleeps until an endpoint is ready, another thread has been active, or `timeout` has passed. It
/// may return earlier.
pub(crate) fn sleep(mut objects: Locked, timeout: Option<Duration>) -> Locked {
    if objects.sleepers.is_polling {
        objects.sleepers.followers += 1;
        let woken = POLL_ENDED.wait_timeout(objects, timeout.unwrap_or(Duration::MAX));
        (objects, _) = woken.unwrap_or_else(PoisonError::into_inner);
        objects.sleepers.followers -= 1;
        return objects;
    }
    let mut attachments = Vec::new();
    for endpoint in objects.running() {
        let attachment = endpoint.attachment();
        for (half, at) in [Half::Reader, Half::Writer].into_iter().zip(endpoint.wake_at()) {
            at.inspect(|&at| attachment.region.control_block().request_wake(half, at));
        }
        attachment.hints().set_asleep(true);
        attachments.push(Arc::clone(attachment));
    }
    let mut has_hangup = false;
    if !objects.running().any(|endpoint| endpoint.is_ready()) {
        (objects.sleepers.is_polling, objects.sleepers.needs_wake) = (true, true);
        let eventfd = objects.sleepers.eventfd.clone();
        drop(objects);

        let doorbells = attachments.iter().map(|attachment| attachment.doorbell.as_fd());
        let files = doorbells.chain(eventfd.iter().map(|eventfd| eventfd.as_fd()));
        let mut files =
            Vec::from_iter(files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)));
        // A signal ends the sleep early, which the callers allow for.
        let _ =
            poll(&mut files, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
        for (attachment, file) in attachments.iter().zip(&files) {
            has_hangup |= !file.revents().is_empty() && !attachment.doorbell.drain();
        }
        if let (Some(eventfd), Some(file)) = (&eventfd, files.last())
            && !file.revents().is_empty()
        {
            let _ = rustix::io::read(eventfd, &mut [0; size_of::<u64>()]);
        }

        objects = lock();
        (objects.sleepers.is_polling, objects.sleepers.needs_wake) = (false, false);
        if objects.sleepers.followers > 0 {
            POLL_ENDED.notify_all();
        }
    }
    for attachment in &attachments {
        attachment.hints().set_asleep(false);
        attachment.region.control_block().cancel_wake(Half::Reader);
        attachment.region.control_block().cancel_wake(Half::Writer);
    }
    if has_hangup {
        objects.check_daemon();
    }
    objects
}
