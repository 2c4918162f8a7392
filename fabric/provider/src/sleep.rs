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
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use senic_ipc::Half;

use crate::daemon::Attachment;
use crate::objects::{Locked, lock};
use crate::pacing::{MAX_POLL_SLEEP, MAX_TRAFFIC_SLEEP};
use crate::progress::now;

/// Notified when the thread that polls the doorbells has woken.
static POLL_ENDED: Condvar = Condvar::new();

/// How long a sleep may last.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// That of a poll: any time up to [`MAX_POLL_SLEEP`].
    Brief,
    /// That of a poll in the midst of traffic: [`MAX_TRAFFIC_SLEEP`]. With one endpoint the thread sleeps on a
    /// futex, and other threads cannot wake it.
    Traffic,
    /// That of a blocking call; `None` is for ever.
    Timeout(Option<Duration>),
}

/// What wakes a sleeper, besides the doorbells.
struct Wakers {
    eventfd: OwnedFd,
    /// Ends brief sleeps. It runs on from one to the next, since setting a timer and cancelling it
    /// can cost a virtual machine more than a round trip.
    timerfd: OwnedFd,
}

#[derive(Default)]
pub(crate) struct Sleepers {
    /// These exist while a fabric is open.
    wakers: Option<Arc<Wakers>>,
    /// When the timer expires, or a moment before.
    timer_due: Duration,
    /// A thread polls the doorbells.
    is_polling: bool,
    /// That thread has not been woken yet.
    needs_wake: bool,
    /// How many threads wait on [`POLL_ENDED`].
    followers: usize,
}

impl Sleepers {
    pub(crate) fn open(&mut self) -> io::Result<()> {
        if self.wakers.is_none() {
            let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let timerfd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            (self.wakers, self.timer_due) =
                (Some(Wakers { eventfd, timerfd }.into()), Duration::ZERO);
        }
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        self.wakers = None;
    }

    /// Sets the timer unless it is running, and returns whether it runs. Setting it clears its
    /// expiry.
    fn run_timer(&mut self) -> bool {
        let (now, it_value) = (now(), Timespec::try_from(MAX_POLL_SLEEP).unwrap_or_default());
        let once = Itimerspec { it_value, it_interval: Timespec::default() };
        if now >= self.timer_due
            && let Some(wakers) = &self.wakers
            && timerfd_settime(&wakers.timerfd, TimerfdTimerFlags::empty(), &once).is_ok()
        {
            self.timer_due = now + MAX_POLL_SLEEP;
        }
        now < self.timer_due
    }

    /// Wakes all sleeping threads.
    #[inline]
    pub(crate) fn wake(&mut self) {
        if std::mem::take(&mut self.needs_wake)
            && let Some(wakers) = &self.wakers
        {
            // This fails only if the count is about to overflow, and the eventfd is then readable.
            let _ = rustix::io::write(&wakers.eventfd, &1_u64.to_ne_bytes());
        }
    }
}

/// Sleeps until an endpoint is ready, another thread has been active, or `limit` has passed. It
/// may return earlier.
pub(crate) fn sleep(mut objects: Locked, limit: Limit) -> Locked {
    let timeout = match limit {
        Limit::Brief => Some(MAX_POLL_SLEEP),
        Limit::Traffic => Some(MAX_TRAFFIC_SLEEP),
        Limit::Timeout(timeout) => timeout,
    };
    if objects.sleepers.is_polling {
        objects.sleepers.followers += 1;
        let woken = POLL_ENDED.wait_timeout(objects, timeout.unwrap_or(Duration::MAX));
        (objects, _) = woken.unwrap_or_else(PoisonError::into_inner);
        objects.sleepers.followers -= 1;
        return objects;
    }
    let uses_futex = matches!(limit, Limit::Traffic) && objects.running().count() == 1;
    let mut attachments = Vec::new();
    for endpoint in objects.running() {
        let attachment = endpoint.attachment();
        attachment.region.hints().set_sleeps_on_futex(uses_futex);
        for (half, at) in [Half::Reader, Half::Writer].into_iter().zip(endpoint.wake_at()) {
            at.inspect(|&at| attachment.region.control_block().request_wake(half, at));
        }
        attachment.hints().set_asleep(true);
        attachments.push(Arc::clone(attachment));
    }
    let mut has_hangup = false;
    if !objects.running().any(|endpoint| endpoint.is_ready()) {
        (objects.sleepers.is_polling, objects.sleepers.needs_wake) = (true, true);
        let uses_timer = matches!(limit, Limit::Brief) && objects.sleepers.run_timer();
        let wakers = objects.sleepers.wakers.clone();
        drop(objects);
        match attachments.first().filter(|_| uses_futex) {
            Some(attachment) => attachment.region.hints().sleep_on_futex(MAX_TRAFFIC_SLEEP),
            None => {
                has_hangup = listen(
                    &attachments,
                    wakers.as_deref(),
                    timeout.filter(|_| !uses_timer),
                    uses_timer,
                )
            }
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

/// Blocks in `poll`, and discards the wake-ups. Returns whether the daemon has closed a doorbell.
fn listen(
    attachments: &[Arc<Attachment>],
    wakers: Option<&Wakers>,
    timeout: Option<Duration>,
    uses_timer: bool,
) -> bool {
    let doorbells = attachments.iter().map(|attachment| attachment.doorbell.as_fd());
    let eventfd = wakers.map(|wakers| wakers.eventfd.as_fd());
    let timerfd = wakers.filter(|_| uses_timer).map(|wakers| wakers.timerfd.as_fd());
    let files = doorbells.chain(eventfd).chain(timerfd);
    let mut files = Vec::from_iter(files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)));
    // A signal ends the sleep early, which the callers allow for.
    let _ = poll(&mut files, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
    let is_readable = |index: usize| !files[index].revents().is_empty();
    if let Some(eventfd) = eventfd.filter(|_| is_readable(attachments.len())) {
        let _ = rustix::io::read(eventfd, &mut [0; size_of::<u64>()]);
    }
    (0..attachments.len()).any(|index| is_readable(index) && !attachments[index].doorbell.drain())
}
