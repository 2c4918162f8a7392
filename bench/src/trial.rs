//! A trial runs one system under one workload for a short time. Each of the two nodes has a thread,
//! which is pinned to the node's core.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use core_affinity::CoreId;
use senic_lab::{Lab, wait_until};
use serde::{Deserialize, Serialize};

use crate::cpu::busy_seconds;
use crate::steal::steal;
use crate::systems::{Kind, System, Tuning, iperf};
use crate::testbed::{LinkConfig, Testbed};
use crate::workload::Workload;

/// How long either side may take to set up, and then how long the first byte may take to arrive.
pub(crate) const SETUP_TIMEOUT: Duration = Duration::from_secs(20);

/// The parameters of one trial. Between real hosts, the client sends them to the server as JSON.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) system: System,
    pub(crate) tuning: Tuning,
    pub(crate) mtu: usize,
    pub(crate) workload: Workload,
    #[serde(default)]
    pub(crate) conditions: Conditions,
    /// How long the measurement lasts, after the warm-up.
    pub(crate) time: Duration,
}

/// How a trial's test network differs from two nodes that are back to back and have their cores.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Conditions {
    /// The nodes are joined through a bridge, by veth with its default settings.
    pub(crate) bridged: bool,
    /// Each core is taken away for a tenth of the time.
    pub(crate) stolen_cores: bool,
}

/// The context of one node's thread in a trial.
pub(crate) struct Side<'a> {
    /// The node's number, 0 or 1. Node 0 connects and sends first.
    pub(crate) node: usize,
    /// The core to pin the thread to; `None` on a real host, where the scheduler chooses.
    pub(crate) core: Option<usize>,
    pub(crate) lab: &'a Lab,
    pub(crate) trial: &'a Trial,
    pub(crate) shared: &'a TrialState,
}

/// The flags and counters that a trial's two sides share with the thread that measures.
#[derive(Default)]
pub(crate) struct TrialState {
    /// Whether each node is ready to receive, indexed by node number.
    pub(crate) ready: [AtomicBool; 2],
    /// The warm-up has ended, and samples count from now on.
    pub(crate) measuring: AtomicBool,
    /// The measurement has ended, so a side that finds the other gone has not failed.
    pub(crate) finished: AtomicBool,
    /// Both sides must return, because the trial has ended or one side has failed.
    pub(crate) stopped: AtomicBool,
    /// Bytes that have arrived at node 1 and been checked.
    pub(crate) goodput: PaddedCounter,
    /// One more than the number of the last packet that each node has received, indexed by node
    /// number. The systems that have no acknowledgements use this for flow control.
    pub(crate) packets_seen: [PaddedCounter; 2],
}

/// A counter with a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct PaddedCounter(pub(crate) AtomicU64);

impl Side<'_> {
    /// Marks this side as ready to receive, and waits until the other side is ready too.
    pub(crate) fn wait_for_other_side(&self) -> Result<()> {
        self.shared.ready[self.node].store(true, Relaxed);
        let may_proceed = || self.shared.ready[1 - self.node].load(Relaxed) || self.is_stopped();
        wait_until("the other node", SETUP_TIMEOUT, || may_proceed().then_some(()))?;
        ensure!(!self.is_stopped(), "the other node has failed");
        Ok(())
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.shared.stopped.load(Relaxed)
    }

    /// Moves the calling thread into the node's network namespace, and pins it to the node's core.
    /// Does nothing on a real host.
    pub(crate) fn enter(&self) -> Result<()> {
        let Some(id) = self.core else { return Ok(()) };
        self.lab.nodes[self.node].namespace()?.enter()?;
        ensure!(core_affinity::set_for_current(CoreId { id }), "cannot pin a thread");
        Ok(())
    }

    /// Runs this side of the trial, and then stops the other side.
    pub(crate) fn run(&self) -> Result<Vec<f64>> {
        let outcome = self.enter().and_then(|()| self.trial.system.run(self));
        // Only the first failure is reported, since a later one is its consequence.
        match self.shared.stopped.swap(true, Relaxed) || self.shared.finished.load(Relaxed) {
            true => Ok(outcome.unwrap_or_default()),
            false => outcome,
        }
    }
}

/// The goodput and the CPU use during a trial.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Rates {
    /// Bytes delivered in each second.
    pub(crate) bytes: f64,
    /// CPU seconds used in each second.
    pub(crate) cpu_seconds: f64,
}

/// A network on which trials run: the local test network, or the one between two real hosts.
pub(crate) trait Network {
    /// Returns a value for each of the workload's metrics.
    fn run(&mut self, trial: &Trial) -> Result<Vec<f64>>;

    /// The MTU of a real network; `None` for the test network. On a real network the benchmark
    /// cannot change the MTU or the NICs' settings, and the two sides cannot share memory.
    fn real_mtu(&self) -> Option<usize>;
}

impl Network for Testbed {
    fn run(&mut self, trial: &Trial) -> Result<Vec<f64>> {
        let (cores, shared) = (self.cores, &TrialState::default());
        let lab = self.lab(trial.link_config())?;
        if trial.system.kind == Kind::Iperf {
            return trial.workload.metric_values(Vec::new(), iperf::run(lab, cores, trial.time)?);
        }
        thread::scope(|scope| {
            let side = |node| Side { node, core: Some(cores[node]), lab, trial, shared };
            let threads = [0, 1].map(side).map(|side| scope.spawn(move || side.run()));
            let stolen = cores.into_iter().filter(|_| trial.conditions.stolen_cores);
            let thieves = Vec::from_iter(
                stolen.map(|core| scope.spawn(move || steal(core, &shared.stopped))),
            );
            let rates =
                shared.warm_up(trial.time).and_then(|()| shared.measure(Some(&cores), trial.time));
            shared.stopped.store(true, Relaxed);
            let [first, second] = threads.map(join);
            second?;
            thieves.into_iter().try_for_each(join)?;
            trial.workload.metric_values(first?, rates?)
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
    pub(crate) fn link_config(&self) -> LinkConfig {
        LinkConfig {
            mtu: self.mtu,
            bridged: self.conditions.bridged,
            offload: self.system.offload || self.conditions.bridged,
            threaded_napi: self.tuning.threaded_napi,
        }
    }
}

impl TrialState {
    /// Waits for the first byte to arrive, and then for a quarter of `time`.
    pub(crate) fn warm_up(&self, time: Duration) -> Result<()> {
        let has_begun = || self.goodput.0.load(Relaxed) > 0 || self.stopped.load(Relaxed);
        wait_until("the first byte", SETUP_TIMEOUT, || has_begun().then_some(()))?;
        thread::sleep(time / 4);
        Ok(())
    }

    /// Measures for `time`. CPU time is counted on `cores`, or on all cores for `None`.
    pub(crate) fn measure(&self, cores: Option<&[usize]>, time: Duration) -> Result<Rates> {
        let read =
            || anyhow::Ok((busy_seconds(cores)?, self.goodput.0.load(Relaxed), Instant::now()));
        let before = read()?;
        self.measuring.store(true, Relaxed);
        thread::sleep(time);
        let after = read()?;
        self.finished.store(true, Relaxed);
        let seconds = (after.2 - before.2).as_secs_f64();
        Ok(Rates {
            bytes: (after.1 - before.1) as f64 / seconds,
            cpu_seconds: (after.0 - before.0) / seconds,
        })
    }
}
