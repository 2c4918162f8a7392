//! One system under one workload for a short time: a thread for each node, pinned to its core.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use core_affinity::CoreId;
use senic_lab::{Lab, wait_until};

use crate::systems::{System, Tuning};
use crate::testbed::{Testbed, Wiring};
use crate::workload::Workload;

/// For the set-up of either side, and then for the first byte.
const PATIENCE: Duration = Duration::from_secs(20);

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
    pub(crate) core: usize,
    pub(crate) lab: &'a Lab,
    pub(crate) trial: &'a Trial,
    pub(crate) shared: &'a Shared,
}

#[derive(Default)]
pub(crate) struct Shared {
    /// By node: it can receive.
    ready: [AtomicBool; 2],
    pub(crate) measuring: AtomicBool,
    pub(crate) stopped: AtomicBool,
    /// Bytes that have arrived and been checked.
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
        wait_until("the other node", PATIENCE, || met().then_some(()))
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.shared.stopped.load(Relaxed)
    }

    fn run(&self) -> Result<Vec<f64>> {
        self.lab.nodes[self.node].namespace()?.enter()?;
        ensure!(core_affinity::set_for_current(CoreId { id: self.core }), "cannot pin a thread");
        let outcome = self.trial.system.run(self);
        // Whoever stops second may find the other gone. That is no failure.
        match self.shared.stopped.swap(true, Relaxed) {
            true => Ok(outcome.unwrap_or_default()),
            false => outcome,
        }
    }
}

impl Trial {
    /// Returns a value for each of the workload's metrics.
    pub(crate) fn run(&self, testbed: &mut Testbed) -> Result<Vec<f64>> {
        let (cores, shared) = (testbed.cores, &Shared::default());
        let wiring = Wiring {
            mtu: self.mtu,
            offload: self.system.offload,
            threaded_napi: self.tuning.threaded_napi,
        };
        let lab = testbed.lab(wiring)?;
        thread::scope(|scope| {
            let side = |node| Side { node, core: cores[node], lab, trial: self, shared };
            let threads = [0, 1].map(side).map(|side| scope.spawn(move || side.run()));
            let rate = self.time_it(shared);
            shared.stopped.store(true, Relaxed);
            let [first, second] =
                threads.map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?);
            second?;
            self.workload.figures(first?, rate?)
        })
    }

    /// Returns the goodput in bytes per second.
    fn time_it(&self, shared: &Shared) -> Result<f64> {
        let goodput = || shared.goodput.0.load(Relaxed);
        wait_until("the first byte", PATIENCE, || {
            (goodput() > 0 || shared.stopped.load(Relaxed)).then_some(())
        })?;
        thread::sleep(self.time / 4);
        shared.measuring.store(true, Relaxed);
        let (start, before) = (Instant::now(), goodput());
        thread::sleep(self.time);
        Ok((goodput() - before) as f64 / start.elapsed().as_secs_f64())
    }
}
