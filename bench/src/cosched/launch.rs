//! Runs parallel jobs through real daemons, optionally with a bystander on each core.

use std::io::{BufRead, BufReader, Lines};
use std::process::{ChildStdout, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use core_affinity::{CoreId, set_for_current};
use senic_lab::{Daemon, Lab, Process};

use super::job::{Rank, Work, compute};
use crate::testbed::start_pinned;
use crate::trial::{SETUP_TIMEOUT, join};

/// A thread that competes with the jobs for a core, and does not use senic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bystander {
    /// Computes without pause.
    Cpu,
    /// Computes briefly, and then sleeps for 1 ms as if waiting for a disk.
    Io,
}

/// Two running daemons with the same coscheduling policy.
pub(super) struct Cluster<'a> {
    lab: &'a Lab,
    /// Each node's only core, which its daemon, ranks and bystander share.
    cores: [usize; 2],
    _daemons: Vec<Daemon>,
}

/// The measurements of one run of concurrent jobs.
#[derive(Default)]
pub(super) struct Outcome {
    /// Seconds from the start until all jobs had ended.
    pub(super) makespan: f64,
    /// The seconds that each job took, in ascending order.
    pub(super) job_seconds: Vec<f64>,
    /// The share of its time that the last job's rank 0 spent communicating.
    pub(super) communication: f64,
    /// Loops of work that both bystanders together completed.
    pub(super) bystander_loops: f64,
    /// CPU seconds that both bystanders together used.
    pub(super) bystander_cpu: f64,
    /// Elapsed seconds, summed over both bystanders.
    pub(super) bystander_seconds: f64,
}

/// A running rank, and the lines of its stdout.
struct RankProcess {
    process: Process,
    lines: Lines<BufReader<ChildStdout>>,
}

impl RankProcess {
    fn line(&mut self) -> Result<String> {
        Ok(self.lines.next().context("a job has failed")??)
    }
}

impl<'a> Cluster<'a> {
    pub(super) fn start(lab: &'a Lab, cores: [usize; 2], policy: &str) -> Result<Self> {
        let daemons = start_pinned(lab, cores, &format!("coscheduling.policy = {policy:?}"))?;
        Ok(Self { lab, cores, _daemons: daemons })
    }

    /// Starts rank `number` of a job on the node of that number, and waits until the rank listens.
    fn spawn(&self, number: usize, port: u16, work: Work) -> Result<RankProcess> {
        let node = &self.lab.nodes[number];
        let rank =
            serde_json::to_string(&Rank { socket: node.socket.clone(), number, port, work })?;
        let mut command = node.command("taskset");
        command.args(["-c", &self.cores[number].to_string()]).arg(std::env::current_exe()?);
        let mut process = Process::spawn(
            command.args(["--rank", &rank]).stdin(Stdio::piped()).stdout(Stdio::piped()),
        )?;
        let lines = BufReader::new(process.0.stdout.take().context("no pipe")?).lines();
        let mut running = RankProcess { process, lines };
        running.line().map(|_| running)
    }

    /// Runs all the jobs concurrently.
    pub(super) fn run(&self, jobs: &[Work], bystander: Option<Bystander>) -> Result<Outcome> {
        let mut ranks = Vec::new();
        for (port, &work) in (1..).zip(jobs) {
            ranks.extend([self.spawn(1, port, work)?, self.spawn(0, port, work)?]);
        }
        ranks.iter_mut().try_for_each(|rank| rank.line().map(drop))?;
        let mut outcome = self.with_bystanders(bystander, || {
            let (start, mut outcome) = (Instant::now(), Outcome::default());
            ranks.iter_mut().for_each(|rank| drop(rank.process.0.stdin.take()));
            for job in ranks.chunks_mut(2) {
                let mut end = 0.0_f64;
                for rank in job {
                    let line = rank.line()?;
                    let (all, communicating) = line.split_once(' ').context("a job has failed")?;
                    outcome.communication = communicating.parse::<f64>()? / all.parse::<f64>()?;
                    end = end.max(all.parse()?);
                }
                outcome.job_seconds.push(end);
            }
            outcome.makespan = start.elapsed().as_secs_f64();
            Ok(outcome)
        })?;
        for rank in &mut ranks {
            ensure!(rank.process.finish(SETUP_TIMEOUT)?.0.success(), "a job has failed");
        }
        outcome.job_seconds.sort_by(f64::total_cmp);
        Ok(outcome)
    }

    /// Calls `work` with a bystander of this kind, if any, on each core, and adds the bystanders'
    /// measurements to the outcome.
    pub(super) fn with_bystanders(
        &self,
        kind: Option<Bystander>,
        work: impl FnOnce() -> Result<Outcome>,
    ) -> Result<Outcome> {
        let stop = &AtomicBool::new(false);
        let run_bystander = |kind, id| {
            ensure!(set_for_current(CoreId { id }), "cannot pin a thread");
            let (start, mut bystander_loops) = (Instant::now(), 0.0);
            while !stop.load(Relaxed) {
                compute(1, 20_000);
                if kind == Bystander::Io {
                    thread::sleep(Duration::from_millis(1));
                }
                bystander_loops += 1.0;
            }
            Ok((bystander_loops, crate::cpu::thread_seconds(), start.elapsed().as_secs_f64()))
        };
        thread::scope(|scope| {
            let on_each_core =
                |kind| self.cores.map(|core| scope.spawn(move || run_bystander(kind, core)));
            let (threads, outcome) = (kind.map(on_each_core), work());
            stop.store(true, Relaxed);
            threads.into_iter().flatten().try_fold(outcome?, |mut outcome, thread| {
                let (bystander_loops, cpu, seconds) = join(thread)?;
                outcome.bystander_loops += bystander_loops;
                outcome.bystander_cpu += cpu;
                outcome.bystander_seconds += seconds;
                Ok(outcome)
            })
        })
    }
}
