//! The `mpi-cosched` scenario: six MPI jobs that share each node's one core, under each coscheduling
//! policy, one after another, and with Open MPI's own remedy, `mpi_yield_when_idle`. `job.c` is the
//! job. The time that the jobs take to start up and to leave is not counted.

use std::fs::File;

use anyhow::{Context, Result};
use senic_lab::Lab;

use super::{Cluster, JOB_TIMEOUT, LINK, has_open_mpi};
use crate::cosched::{BATCH, KINDS, LU, MG, POLICIES};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::Testbed;

const SOURCE: &str = include_str!("job.c");
const JOBS: usize = 6;

/// Each case's name and the kind of its jobs. A quick run takes the first.
const CASES: [(&str, usize); 2] = [("mg-mpl6", MG), ("lu-mpl6", LU)];

/// The systems whose ranks yield when idle: on senic under the policy `spin`, which leaves waiting
/// to MPI, and on `btl/tcp`.
const SPIN_YIELD: &str = "spin-yield";
const BTL_TCP_YIELD: &str = "btl-tcp-yield";

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let is_quick = !effort.tunes_each_case;
    let mut cases = Vec::from_iter(CASES.into_iter().filter(|(name, _)| selection.has_case(name)));
    cases.truncate(if is_quick { 1 } else { CASES.len() });
    let systems = POLICIES.into_iter().chain([BATCH, SPIN_YIELD, BTL_TCP_YIELD]);
    let systems = Vec::from_iter(systems.filter(|name| selection.has_system(name)));
    let (cores, mut measurements) = (testbed.cores, Vec::new());
    if systems.is_empty() || !has_open_mpi() {
        return Ok(measurements);
    }
    let (lab, effort) = (testbed.lab(LINK)?, if is_quick { effort.with_rounds(1) } else { effort });
    for (case, kind) in cases {
        let ((bytes, share), seconds) = (KINDS[kind], effort.round.as_secs_f64() / 5.0);
        let size = {
            let cluster = with_policy(lab, cores, "sb")?;
            let mut job = cluster.start("", &format!("size {bytes} {share} {seconds}"))?;
            job.finish(JOB_TIMEOUT)?;
            format!("{bytes} {}", job.wait_for_line("size ", JOB_TIMEOUT)?)
        };
        let fastest = if systems.contains(&BATCH) { fastest_alone(lab, cores, &size)? } else { "" };
        let rounds = effort.interleave(scenario, case, &systems, |&system| {
            const YIELD: &str = "--mca mpi_yield_when_idle 1";
            let (cluster, options, at_once) = match system {
                BATCH => (with_policy(lab, cores, fastest)?, "", 1),
                SPIN_YIELD => (with_policy(lab, cores, "spin")?, YIELD, JOBS),
                BTL_TCP_YIELD => (Cluster::btl_tcp(lab, cores, SOURCE)?, YIELD, JOBS),
                policy => (with_policy(lab, cores, policy)?, "", JOBS),
            };
            Ok(vec![makespan(&cluster, options, &size, JOBS, at_once)?])
        })?;
        for (&system, rounds) in systems.iter().zip(rounds) {
            let (metrics, tuning) = (["makespan_s"], if system == BATCH { fastest } else { "" });
            measurements
                .extend(Measurement::all(scenario, case, system, &metrics, &rounds, tuning));
        }
    }
    Ok(measurements)
}

fn with_policy(lab: &Lab, cores: [usize; 2], policy: &str) -> Result<Cluster> {
    Cluster::senic(lab, cores, &format!("coscheduling.policy = {policy:?}"), SOURCE)
}

/// Returns the policy under which a single job is fastest.
fn fastest_alone(lab: &Lab, cores: [usize; 2], size: &str) -> Result<&'static str> {
    let mut fastest = (f64::INFINITY, POLICIES[0]);
    for policy in POLICIES {
        let seconds = makespan(&with_policy(lab, cores, policy)?, "", size, 1, 1)?;
        if seconds < fastest.0 {
            fastest = (seconds, policy);
        }
    }
    Ok(fastest.1)
}

/// Runs `count` jobs in groups of `at_once`. Returns the seconds from a group's first start to its
/// last end, summed over the groups. `size` is the job's bytes, steps and iterations.
fn makespan(
    cluster: &Cluster,
    options: &str,
    size: &str,
    count: usize,
    at_once: usize,
) -> Result<f64> {
    let lock = |name: &str| -> Result<File> {
        let file = File::create(cluster.launcher.file(name))?;
        Ok(file.lock().map(|()| file)?)
    };
    let end_lock = lock("end")?;
    let start_locks = (0..count / at_once).map(|group| lock(&format!("start{group}")));
    let start_locks = start_locks.collect::<Result<Vec<_>>>()?;
    let launch = |job| cluster.start(options, &format!("run {size} start{} end", job / at_once));
    let mut jobs = (0..count).map(launch).collect::<Result<Vec<_>>>()?;
    jobs.iter_mut().try_for_each(|job| job.wait_for_line("ready", JOB_TIMEOUT).map(drop))?;

    let mut seconds = 0.0;
    for (group, start_lock) in jobs.chunks_mut(at_once).zip(start_locks) {
        start_lock.unlock()?;
        let (mut first_start, mut last_end) = (f64::INFINITY, 0.0_f64);
        for job in group {
            let times = job.wait_for_line("ran ", JOB_TIMEOUT)?;
            let (start, end) = times.split_once(' ').context("a job printed no times")?;
            first_start = first_start.min(start.parse()?);
            last_end = last_end.max(end.parse()?);
        }
        seconds += last_end - first_start;
    }
    end_lock.unlock()?;
    jobs.iter_mut().try_for_each(|job| job.finish(JOB_TIMEOUT).map(drop))?;
    Ok(seconds)
}
