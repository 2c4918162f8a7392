//! Runs jobs through real daemons, with bystanders beside them.

use std::io::{BufRead, BufReader, Lines};
use std::process::{ChildStdout, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use core_affinity::{CoreId, set_for_current};
use senic_lab::{Daemon, Lab, Process, Setup};

use super::job::{Rank, Work, compute};
use crate::trial::{PATIENCE, join};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bystander {
    Cpu,
    /// It computes briefly, and then sleeps as if for a disk.
    Io,
}

/// Two daemons under one policy.
pub(super) struct Cluster<'a> {
    lab: &'a Lab,
    cores: [usize; 2],
    _daemons: Vec<Daemon>,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) makespan: f64,
    /// The seconds that each job took, in ascending order.
    pub(super) ends: Vec<f64>,
    /// The share of its time that the last job spent communicating.
    pub(super) communication: f64,
    /// Of the bystanders together.
    pub(super) units: f64,
    pub(super) bystander_cpu: f64,
    pub(super) bystander_seconds: f64,
}

struct Running {
    process: Process,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Running {
    fn line(&mut self) -> Result<String> {
        Ok(self.lines.next().context("a job has failed")??)
    }
}

impl<'a> Cluster<'a> {
    pub(super) fn start(lab: &'a Lab, cores: [usize; 2], policy: &str) -> Result<Self> {
        let setup = |node: usize| {
            Setup::new(
                "xdp",
                format!("cores = [{}]\ncoscheduling.policy = {policy:?}", cores[node]),
            )
        };
        let daemons = lab.start_all(setup)?;
        for ((node, daemon), core) in lab.nodes.iter().zip(&daemons).zip(cores) {
            node.namespace()?
                .sh(&format!("taskset --all-tasks -p -c {core} {}", daemon.process.0.id()))?;
        }
        Ok(Self { lab, cores, _daemons: daemons })
    }

    fn spawn(&self, number: usize, port: u16, work: Work) -> Result<Running> {
        let node = &self.lab.nodes[number];
        let rank =
            serde_json::to_string(&Rank { socket: node.socket.clone(), number, port, work })?;
        let mut command = node.command("taskset");
        command.args(["-c", &self.cores[number].to_string()]).arg(std::env::current_exe()?);
        let mut process = Process::spawn(
            command.args(["--rank", &rank]).stdin(Stdio::piped()).stdout(Stdio::piped()),
        )?;
        let lines = BufReader::new(process.0.stdout.take().context("no pipe")?).lines();
        let mut running = Running { process, lines };
        running.line().map(|_| running)
    }

    /// All at once.
    pub(super) fn run(&self, jobs: &[Work], bystander: Option<Bystander>) -> Result<Outcome> {
        let mut ranks = Vec::new();
        for (port, &work) in (1..).zip(jobs) {
            ranks.extend([self.spawn(1, port, work)?, self.spawn(0, port, work)?]);
        }
        ranks.iter_mut().try_for_each(|rank| rank.line().map(drop))?;
        let mut outcome = self.beside(bystander, || {
            let (start, mut outcome) = (Instant::now(), Outcome::default());
            ranks.iter_mut().for_each(|rank| drop(rank.process.0.stdin.take()));
            for job in ranks.chunks_mut(2) {
                let mut end = 0.0_f64;
                for rank in job {
                    let line = rank.line()?;
                    let (all, talking) = line.split_once(' ').context("a job has failed")?;
                    outcome.communication = talking.parse::<f64>()? / all.parse::<f64>()?;
                    end = end.max(all.parse()?);
                }
                outcome.ends.push(end);
            }
            outcome.makespan = start.elapsed().as_secs_f64();
            Ok(outcome)
        })?;
        for rank in &mut ranks {
            ensure!(rank.process.finish(PATIENCE)?.0.success(), "a job has failed");
        }
        outcome.ends.sort_by(f64::total_cmp);
        Ok(outcome)
    }

    /// Does `work` with a bystander on each core.
    pub(super) fn beside(
        &self,
        kind: Option<Bystander>,
        work: impl FnOnce() -> Result<Outcome>,
    ) -> Result<Outcome> {
        let stop = &AtomicBool::new(false);
        let stand_by = |kind, id| {
            ensure!(set_for_current(CoreId { id }), "cannot pin a thread");
            let (start, mut units) = (Instant::now(), 0.0);
            while !stop.load(Relaxed) {
                compute(1, 20_000);
                if kind == Bystander::Io {
                    thread::sleep(Duration::from_millis(1));
                }
                units += 1.0;
            }
            Ok((units, crate::cpu::thread_seconds(), start.elapsed().as_secs_f64()))
        };
        thread::scope(|scope| {
            let on_each_core =
                |kind| self.cores.map(|core| scope.spawn(move || stand_by(kind, core)));
            let (threads, outcome) = (kind.map(on_each_core), work());
            stop.store(true, Relaxed);
            threads.into_iter().flatten().try_fold(outcome?, |mut outcome, thread| {
                let (units, cpu, seconds) = join(thread)?;
                outcome.units += units;
                outcome.bystander_cpu += cpu;
                outcome.bystander_seconds += seconds;
                Ok(outcome)
            })
        })
    }
}
