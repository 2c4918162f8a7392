//! Runs the endpoints, and notices when the daemon has gone.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::endpoint::Endpoint;
use crate::objects::Objects;
use crate::pacing::{Pacer, Poller};

/// How often a process that never sleeps checks whether the daemon is alive. It costs a system
/// call.
const DAEMON_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// For how long a process counts as having several threads in the provider, after the caller has
/// changed. A program that only starts up on another thread then sleeps again.
const SEVERAL_THREADS_MEMORY: Duration = Duration::from_secs(1);

/// The time since the first call.
#[inline]
pub(crate) fn now() -> Duration {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed()
}

/// What the provider knows about the way in which the process waits.
#[derive(Default)]
pub(crate) struct Waits {
    pub(crate) pacer: Pacer,
    /// Stands for the peeks, as each queue's poller does for its reads.
    pub(crate) peeks: Poller,
    /// The application has asked `fi_getinfo` for `FI_LOCAL_COMM`, so it has no other way to reach
    /// the processes on its own node.
    pub(crate) has_asked_for_local_comm: bool,
    /// The key of the endpoint that was last progressed in rotation.
    rotation: usize,
    next_daemon_check: Duration,
    /// Identifies the thread that called last; zero before the first call.
    caller: usize,
    several_threads_until: Duration,
    /// The endpoints' hints name the thread that called last.
    is_caller_published: bool,
}

impl Waits {
    pub(crate) fn on_new_endpoint(&mut self) {
        self.is_caller_published = false;
    }

    /// Notes which thread is calling.
    #[inline]
    pub(crate) fn on_call(&mut self) {
        thread_local!(static MARKER: u8 = const { 0 });
        let caller = MARKER.with(|marker| std::ptr::from_ref(marker).addr());
        if caller != self.caller {
            if self.caller != 0 {
                self.several_threads_until = now() + SEVERAL_THREADS_MEMORY;
            }
            (self.caller, self.is_caller_published) = (caller, false);
        }
    }

    pub(crate) fn has_several_threads(&self, now: Duration) -> bool {
        now < self.several_threads_until
    }
}

impl Objects {
    /// The endpoints for which the daemon may still have something.
    #[inline]
    pub(crate) fn running(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().map(|(_, endpoint)| endpoint).filter(|endpoint| endpoint.is_running())
    }

    /// Must follow every change that a waiting thread may be interested in.
    #[inline]
    pub(crate) fn on_activity(&mut self) {
        self.waits.pacer.on_activity(now);
        self.sleepers.wake();
    }

    /// Progresses one endpoint, and returns whether anything has changed.
    #[inline]
    pub(crate) fn progress(&mut self, key: usize) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return false };
        let has_changed = endpoint.progress(&self.domains[endpoint.domain].regions);
        if has_changed {
            self.report_events(key);
            self.on_activity();
        }
        has_changed
    }

    /// Progresses the endpoints that `bound` lists, and one other. A program may have endpoints
    /// whose queues it seldom reads, and which are the targets of remote reads and writes all the
    /// same.
    #[inline]
    pub(crate) fn progress_bound(&mut self, bound: impl Fn(&Self) -> &[usize]) {
        self.waits.on_call();
        for index in 0..bound(self).len() {
            self.progress(bound(self)[index]);
        }
        if self.endpoints.len() > bound(self).len() {
            self.waits.rotation = (self.waits.rotation + 1) % self.endpoints.capacity();
            if !bound(self).contains(&self.waits.rotation) {
                self.progress(self.waits.rotation);
            }
        }
    }

    /// Progresses every endpoint, and returns whether anything has changed.
    pub(crate) fn progress_all(&mut self) -> bool {
        (0..self.endpoints.capacity()).filter(|&key| self.progress(key)).count() > 0
    }

    #[inline]
    pub(crate) fn report_events(&mut self, key: usize) {
        let Endpoint { messaging, bindings, .. } = &mut self.endpoints[key];
        while let Some(event) = messaging.take_event() {
            self.bindable.report(bindings, event);
        }
    }

    /// Calls [`check_daemon`](Self::check_daemon) if that is due.
    #[inline]
    pub(crate) fn check_daemon_if_due(&mut self, now: Duration) {
        if now >= self.waits.next_daemon_check {
            self.waits.next_daemon_check = now + DAEMON_CHECK_INTERVAL;
            self.check_daemon();
        }
    }

    /// Fails the endpoints whose doorbells the daemon has closed.
    #[cold]
    pub(crate) fn check_daemon(&mut self) {
        for key in 0..self.endpoints.capacity() {
            if let Some(endpoint) = self.endpoints.get_mut(key)
                && endpoint.is_running()
                && endpoint.attachment().doorbell.is_hung_up()
            {
                endpoint.fail(&self.domains[endpoint.domain].regions);
                self.report_events(key);
                self.on_activity();
            }
        }
    }

    /// Tells the daemon which thread waits, so that it can boost that thread.
    #[inline]
    pub(crate) fn publish_caller(&mut self) {
        if !std::mem::replace(&mut self.waits.is_caller_published, true) {
            let thread = rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned();
            self.running().for_each(|endpoint| endpoint.attachment().hints().set_thread(thread));
        }
    }
}
