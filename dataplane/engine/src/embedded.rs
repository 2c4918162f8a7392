//! One worker that the application's own threads run, and a stand-in for when none does.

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

/// The stand-in takes over when the application has left the worker alone for this long.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(10);

pub(crate) struct Embedded {
    /// Gone once the engine has stopped.
    worker_loop: Mutex<Option<WorkerLoop>>,
    /// An application thread has asked for the worker since the stand-in last looked.
    wanted: AtomicBool,
    /// A parked channel has been written to since the worker last began to run.
    rung: AtomicBool,
    runtime: Arc<Runtime>,
    pub(crate) fork_guard: ForkGuard,
}

impl Embedded {
    pub(crate) fn new(worker_loop: Option<WorkerLoop>, runtime: Arc<Runtime>) -> io::Result<Self> {
        Ok(Self {
            worker_loop: worker_loop.into(),
            wanted: false.into(),
            rung: false.into(),
            runtime,
            fork_guard: ForkGuard::this_process()?,
        })
    }

    /// Returns when the engine has stopped.
    pub(crate) fn run_progress_thread(&self) {
        while !self.runtime.stopping.load(Relaxed) {
            if !self.wanted.swap(false, Relaxed) {
                self.try_run(None, || self.wanted.load(Relaxed));
            }
            std::thread::park_timeout(TAKE_OVER_AFTER);
        }
        if let Some(worker_loop) =
            self.worker_loop.lock().ok().and_then(|mut worker_loop| worker_loop.take())
        {
            worker_loop.run_to_the_end();
        }
    }

    fn try_run(&self, limit: Option<Duration>, done: impl FnMut() -> bool) -> bool {
        let Ok(mut worker_loop) = self.worker_loop.try_lock() else { return false };
        let until = limit.map_or(Instant::NEVER, |limit| self.runtime.now() + limit);
        let Some(worker_loop) = worker_loop.as_mut() else { return false };
        if self.rung.load(Relaxed) && self.rung.swap(false, Relaxed) {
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
        self.rung.store(true, Relaxed);
    }

    fn drive(&self, limit: Option<Duration>, done: &mut dyn FnMut() -> bool) -> io::Result<bool> {
        self.fork_guard.check()?;
        self.wanted.store(true, Relaxed);
        let ran = self.try_run(limit, done);
        if !ran {
            self.runtime.workers.iter().for_each(|worker| worker.wake());
        }
        Ok(ran)
    }
}
