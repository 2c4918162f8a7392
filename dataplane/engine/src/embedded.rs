//! The single worker of an embedded engine. The application's threads run it while they wait on a
//! channel, and a progress thread runs it when none of them does.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use senic::Driver;
use senic_ipc::ForkGuard;
use senic_ipc::control::Connection;
use senic_transport::Instant;

use crate::runtime::Runtime;
use crate::worker::WorkerLoop;

/// The progress thread takes over when the application has not run the worker for this long.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(10);

/// The state that an embedded engine's clients and its progress thread share.
pub(crate) struct Embedded {
    /// The worker, run by whichever thread holds the mutex. `None` once the engine has stopped.
    worker_loop: Mutex<Option<WorkerLoop>>,
    /// An application thread has asked for the worker since the progress thread last checked.
    wanted_by_application: AtomicBool,
    /// A parked channel's doorbell has been rung since the worker last began to run.
    doorbell_rung: AtomicBool,
    runtime: Arc<Runtime>,
    /// Detects calls from the child of a `fork`, where the engine's threads do not exist.
    pub(crate) fork_guard: ForkGuard,
}

impl Embedded {
    pub(crate) fn new(worker_loop: Option<WorkerLoop>, runtime: Arc<Runtime>) -> io::Result<Self> {
        Ok(Self {
            worker_loop: worker_loop.into(),
            wanted_by_application: false.into(),
            doorbell_rung: false.into(),
            runtime,
            fork_guard: ForkGuard::this_process()?,
        })
    }

    /// Runs the worker whenever the application does not. Returns when the engine has stopped.
    pub(crate) fn run_progress_thread(&self) {
        while !self.runtime.stopping.load(Relaxed) {
            if !self.wanted_by_application.swap(false, Relaxed) {
                self.try_run(None, || self.wanted_by_application.load(Relaxed));
            }
            std::thread::park_timeout(TAKE_OVER_AFTER);
        }
        if let Some(worker_loop) =
            self.worker_loop.lock().ok().and_then(|mut worker_loop| worker_loop.take())
        {
            worker_loop.send_goodbyes();
        }
    }

    /// Runs the worker until `done` returns true or `limit` has passed. Returns false, without
    /// running it, if another thread holds the worker or the engine has stopped.
    fn try_run(&self, limit: Option<Duration>, done: impl FnMut() -> bool) -> bool {
        let Ok(mut worker_loop) = self.worker_loop.try_lock() else { return false };
        let until = limit.map_or(Instant::NEVER, |limit| self.runtime.now() + limit);
        let Some(worker_loop) = worker_loop.as_mut() else { return false };
        if self.doorbell_rung.load(Relaxed) && self.doorbell_rung.swap(false, Relaxed) {
            worker_loop.expect_doorbell();
        }
        worker_loop.run_until(until, done);
        true
    }
}

impl Driver for Embedded {
    fn connection(&self) -> io::Result<Connection> {
        self.fork_guard.check()?;
        let (ours, theirs) = Connection::pair()?;
        self.runtime.serve(theirs).map(|()| ours)
    }

    fn on_doorbell(&self) {
        self.doorbell_rung.store(true, Relaxed);
    }

    fn drive(&self, limit: Option<Duration>, done: &mut dyn FnMut() -> bool) -> io::Result<bool> {
        self.fork_guard.check()?;
        self.wanted_by_application.store(true, Relaxed);
        let ran = self.try_run(limit, done);
        if !ran {
            self.runtime.workers.iter().for_each(|worker| worker.wake());
        }
        Ok(ran)
    }
}
