//! One worker that the application's own threads run, and a stand-in for when none does.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use senic::Driver;
use senic_ipc::Owner;
use senic_ipc::control::Connection;
use senic_transport::Instant;

use crate::crew::Crew;
use crate::runner::Runner;

/// The stand-in takes over when the application has left the worker alone for this long.
const NEGLECT: Duration = Duration::from_millis(10);

pub(crate) struct Embedded {
    /// Gone once the engine has stopped.
    runner: Mutex<Option<Runner>>,
    /// An application thread has asked for the worker since the stand-in last looked.
    wanted: AtomicBool,
    /// A parked channel has been written to since the worker last began to run.
    rung: AtomicBool,
    crew: Arc<Crew>,
    pub(crate) owner: Owner,
}

impl Embedded {
    pub(crate) fn new(runner: Option<Runner>, crew: Arc<Crew>) -> io::Result<Self> {
        Ok(Self {
            runner: runner.into(),
            wanted: false.into(),
            rung: false.into(),
            crew,
            owner: Owner::this_process()?,
        })
    }

    /// Returns when the engine has stopped.
    pub(crate) fn stand_in(&self) {
        while !self.crew.stopping.load(Relaxed) {
            if !self.wanted.swap(false, Relaxed) {
                self.try_run(None, || self.wanted.load(Relaxed));
            }
            std::thread::park_timeout(NEGLECT);
        }
        if let Some(runner) = self.runner.lock().ok().and_then(|mut runner| runner.take()) {
            runner.run_to_the_end();
        }
    }

    fn try_run(&self, limit: Option<Duration>, done: impl FnMut() -> bool) -> bool {
        let Ok(mut runner) = self.runner.try_lock() else { return false };
        let until = limit.map_or(Instant::NEVER, |limit| self.crew.now() + limit);
        let Some(runner) = runner.as_mut() else { return false };
        if self.rung.load(Relaxed) && self.rung.swap(false, Relaxed) {
            runner.expect_bell();
        }
        runner.run_until(until, done);
        true
    }
}

impl Driver for Embedded {
    fn connection(&self) -> io::Result<Connection> {
        self.owner.check()?;
        let (ours, theirs) = Connection::pair()?;
        self.crew.serve(theirs).map(|()| ours)
    }

    fn on_bell(&self) {
        self.rung.store(true, Relaxed);
    }

    fn drive(&self, limit: Option<Duration>, done: &mut dyn FnMut() -> bool) -> io::Result<bool> {
        self.owner.check()?;
        self.wanted.store(true, Relaxed);
        let ran = self.try_run(limit, done);
        if !ran {
            self.crew.workers.iter().for_each(|worker| worker.wake());
        }
        Ok(ran)
    }
}
