//! One system under one workload for a short time: a thread for each node, pinned to its core.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use core_affinity::CoreId;
use senic_lab::{Lab, wait_until};
use serde::{Deserialize, Serialize};

use crate::cpu::busy_seconds;
use crate::systems::{Kind, System, Tuning, iperf};
use crate::testbed::{Testbed, Wiring};
use crate::workload::Workload;

/// For the set-up of either side, and then for the first byte.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) system: System,
    pub(crate) tuning: Tuning,
    pub(crate) mtu: usize,
    pub(crate) workload: Workload,
    pub(crate) time: Duration,
}

/// What one node's thread knows.
pub(crate) struct Side<'a> {
    /// Node 0 connects and sends first.
    pub(crate) node: usize,
    /// On a real host, the scheduler chooses.
    pub(crate) core: Option<usize>,
    pub(crate) lab: &'a Lab,
    pub(crate) trial: &'a Trial,
    pub(crate) shared: &'a Shared,
}

#[derive(Default)]
pub(crate) struct Shared {
    /// By node: it can receive.
    pub(crate) ready: [AtomicBool; 2],
    pub(crate) measuring: AtomicBool,
    /// The measuring is done, so a side that finds the other gone has not failed.
    pub(crate) over: AtomicBool,
    pub(crate) stopped: AtomicBool,
    /// Bytes that have arrived at node 1 and been checked.
    pub(crate) goodput: Apart,
    /// By node: the packets that it has seen, for the systems that have no acknowledgements.
    pub(crate) seen: [Apart; 2],
}

/// A counter with a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Apart(pub(crate) AtomicU64);

impl Side<'_> {
    /// Says that this side can receive, and waits until the other can.
    pub(crate) fn meet(&self) -> Result<()> {
        self.shared.ready[self.node].store(true, Relaxed);
        let met = || self.shared.ready[1 - self.node].load(Relaxed) || self.is_stopped();
        wait_until("the other node", PATIENCE, || met().then_some(()))?;
        ensure!(!self.is_stopped(), "the other node has failed");
        Ok(())
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.shared.stopped.load(Relaxed)
    }

    /// Moves the calling thread to the node.
    pub(crate) fn enter(&self) -> Result<()> {
        let Some(id) = self.core else { return Ok(()) };
        self.lab.nodes[self.node].namespace()?.enter()?;
        ensure!(core_affinity::set_for_current(CoreId { id }), "cannot pin a thread");
        Ok(())
    }

    pub(crate) fn run(&self) -> Result<Vec<f64>> {
        let outcome = self.enter().and_then(|()| self.trial.system.run(self));
        // Only the first failure is the cause.
        match self.shared.stopped.swap(true, Relaxed) || self.shared.over.load(Relaxed) {
            true => Ok(outcome.unwrap_or_default()),
            false => outcome,
        }
    }
}

/// Both for each second of a trial.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub(crate) bytes: f64,
    pub(crate) cpu_seconds: f64,
}

/// Where trials run.
pub(crate) trait Stage {
    /// Returns a value for each of the workload's metrics.
    fn run(&mut self, trial: &Trial) -> Result<Vec<f64>>;

    /// The MTU of a real network, which cannot be changed, tuned or shared memory across.
    fn real_mtu(&self) -> Option<usize>;
}

impl Stage for Testbed {
    fn run(&mut self, trial: &Trial) -> Result<Vec<f64>> {
        let (cores, shared) = (self.cores, &Shared::default());
        let lab = self.lab(trial.wiring())?;
        if trial.system.kind == Kind::Iperf {
            return trial.workload.figures(Vec::new(), iperf::run(lab, cores, trial.time)?);
        }
        thread::scope(|scope| {
            let side = |node| Side { node, core: Some(cores[node]), lab, trial, shared };
            let threads = [0, 1].map(side).map(|side| scope.spawn(move || side.run()));
            let rates =
                shared.warm_up(trial.time).and_then(|()| shared.measure(Some(&cores), trial.time));
            shared.stopped.store(true, Relaxed);
            let [first, second] = threads.map(join);
            second?;
            trial.workload.figures(first?, rates?)
        })
    }

    fn real_mtu(&self) -> Option<usize> {
        None
    }
}

pub(crate) fn join<T>(thread: thread::ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread panicked"))?
}

impl Trial {
    pub(crate) fn wiring(&self) -> Wiring {
        Wiring {
            mtu: self.mtu,
            offload: self.system.offload,
            threaded_napi: self.tuning.threaded_napi,
        }
    }
}

impl Shared {
    pub(crate) fn warm_up(&self, time: Duration) -> Result<()> {
        let has_begun = || self.goodput.0.load(Relaxed) > 0 || self.stopped.load(Relaxed);
        wait_until("the first byte", PATIENCE, || has_begun().then_some(()))?;
        thread::sleep(time / 4);
        Ok(())
    }

    pub(crate) fn measure(&self, cores: Option<&[usize]>, time: Duration) -> Result<Rates> {
        let read =
            || anyhow::Ok((busy_seconds(cores)?, self.goodput.0.load(Relaxed), Instant::now()));
        let before = read()?;
        self.measuring.store(true, Relaxed);
        thread::sleep(time);
        let after = read()?;
        self.over.store(true, Relaxed);
        let seconds = (after.2 - before.2).as_secs_f64();
        Ok(Rates {
            bytes: (after.1 - before.1) as f64 / seconds,
            cpu_seconds: (after.0 - before.0) / seconds,
        })
    }
}
