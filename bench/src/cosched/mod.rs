//! The `cosched` scenario: parallel jobs share each node's one core, under each coscheduling
//! policy.

pub(crate) mod job;
mod launch;

use std::time::{Duration, Instant};

use anyhow::Result;

use self::job::{Work, compute};
use self::launch::{Bystander, Cluster, Outcome};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::{LinkConfig, Testbed};

/// The values of the setting `coscheduling.policy`, which `docs/coscheduling.md` describes: plain
/// spinning, dynamic coscheduling, periodic boost, spin-block and co-ordinated coscheduling.
pub(crate) const POLICIES: [&str; 5] = ["spin", "dcs", "pb", "sb", "cc"];
/// The reference system, which runs the jobs one after another under the policy that is fastest for
/// a single job.
pub(crate) const BATCH: &str = "batch";

/// The kinds of job, indexed by `EP`, `LU` and `MG`. Each has the bytes in a message, and the share
/// of its time that the job spends communicating when it runs alone.
pub(crate) const KINDS: [(usize, f64); 3] = [(8, 0.01), (40, 0.16), (8192, 0.26)];
/// A job that hardly communicates.
const EP: usize = 0;
/// A job that often exchanges small messages.
pub(crate) const LU: usize = 1;
/// A job that often exchanges large messages.
pub(crate) const MG: usize = 2;

/// Each case's name, the kinds of its jobs, and its bystander: an unrelated thread that competes
/// for each core. In a name, `mpl` is the multiprogramming level: the number of concurrent jobs. A
/// quick run takes the first three cases.
const CASES: [(&str, &[usize], Option<Bystander>); 10] = [
    ("mg-mpl6", &[MG; 6], None),
    ("lu-mpl6", &[LU; 6], None),
    ("mg-mpl6-cpu", &[MG; 6], Some(Bystander::Cpu)),
    ("mg-mpl6-io", &[MG; 6], Some(Bystander::Io)),
    ("ep-mpl6", &[EP; 6], None),
    ("ep+mg-mpl6", &[EP, MG, EP, MG, EP, MG], None),
    ("all-mpl6", &[EP, LU, MG, EP, LU, MG], None),
    ("mg-mpl1", &[MG], None),
    ("mg-mpl2", &[MG; 2], None),
    ("mg-mpl4", &[MG; 4], None),
];

/// The metrics, in the order of [`metric_values`]. `spread_s` is the time from the first job's end
/// to the last's. `bystander_slowdown` needs a bystander, and `bystander_fair_share`, its CPU time
/// divided by an equal share, needs a CPU-bound one.
const METRICS: [&str; 4] = ["makespan_s", "spread_s", "bystander_slowdown", "bystander_fair_share"];

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let is_quick = !effort.tunes_each_case;
    let mut cases = Vec::from_iter(CASES.into_iter().filter(|(name, ..)| selection.has_case(name)));
    cases.truncate(if is_quick { 3 } else { CASES.len() });
    let systems = Vec::from_iter(
        POLICIES.into_iter().chain([BATCH]).filter(|name| selection.has_system(name)),
    );
    if cases.is_empty() || systems.is_empty() {
        return Ok(Vec::new());
    }
    let (cores, effort) = (testbed.cores, if is_quick { effort.with_rounds(1) } else { effort });
    let lab = testbed.lab(LinkConfig {
        mtu: 1500,
        bridged: false,
        offload: false,
        threaded_napi: false,
    })?;
    let start = |policy| Cluster::start(lab, cores, policy);
    let kinds = calibrate(&start("sb")?, effort.round / 10)?;
    let lone = |policy| anyhow::Ok((start(policy)?.run(&[kinds[MG]], None)?, policy));
    let lone = POLICIES.into_iter().map(lone).collect::<Result<Vec<_>>>()?;
    let fastest = lone
        .iter()
        .min_by(|one, other| one.0.makespan.total_cmp(&other.0.makespan))
        .map_or("sb", |one| one.1);

    let mut measurements = Vec::new();
    for (case, jobs, bystander) in cases {
        let jobs = Vec::from_iter(jobs.iter().map(|&kind| kinds[kind]));
        let mut communication = Vec::new();
        let rounds = effort.interleave(scenario, case, &systems, |&system| {
            let cluster = start(if system == BATCH { fastest } else { system })?;
            let groups = jobs.chunks(if system == BATCH { 1 } else { jobs.len() });
            let outcomes =
                groups.map(|jobs| cluster.run(jobs, bystander)).collect::<Result<Vec<_>>>()?;
            communication
                .extend(outcomes.iter().filter(|_| system == BATCH).map(|one| one.communication));
            metric_values(&cluster, &outcomes, bystander)
        })?;
        let share = 100.0 * communication.iter().sum::<f64>() / communication.len() as f64;
        for (&system, rounds) in systems.iter().zip(rounds) {
            let tuning = if system == BATCH {
                format!("{fastest}, {share:.0}% communication")
            } else {
                String::new()
            };
            measurements.extend(Measurement::all(
                scenario,
                case,
                system,
                &METRICS[..rounds[0].len()],
                &rounds,
                &tuning,
            ));
        }
    }
    Ok(measurements)
}

/// Sizes each of [`KINDS`] so that, run alone, the job takes `time` and spends its intended share
/// of that on communication.
fn calibrate(cluster: &Cluster, time: Duration) -> Result<Vec<Work>> {
    const ITERATIONS: u64 = 2_000_000;
    let time_iteration = |_| {
        let start = Instant::now();
        compute(1, ITERATIONS);
        start.elapsed().as_secs_f64() / ITERATIONS as f64
    };
    let iteration = (0..5).map(time_iteration).fold(f64::MAX, f64::min);
    let size = |(bytes, share): (usize, f64)| {
        // A message costs more after some computing than in a tight loop, so the size is refined
        // over several passes.
        let mut work = Work { steps: 300, iterations: 0, bytes };
        for _ in 0..4 {
            let exchange = |_| {
                let outcome = cluster.run(&[work], None)?;
                Ok(outcome.job_seconds[0] * outcome.communication / (work.steps + 1) as f64)
            };
            let mut exchanges = (0..3).map(exchange).collect::<Result<Vec<_>>>()?;
            exchanges.sort_by(f64::total_cmp);
            let step = exchanges[1] / share;
            work.iterations = (step * (1.0 - share) / iteration) as u64;
            work.steps = (time.as_secs_f64() / step).ceil() as u64;
        }
        Ok(work)
    };
    KINDS.into_iter().map(size).collect()
}

/// Computes the values of [`METRICS`] for one round. `outcomes` has one run of all jobs, or for
/// [`BATCH`] one run after another of a single job.
fn metric_values(
    cluster: &Cluster,
    outcomes: &[Outcome],
    bystander: Option<Bystander>,
) -> Result<Vec<f64>> {
    let sum = |part: fn(&Outcome) -> f64| outcomes.iter().map(part).sum::<f64>();
    let makespan = sum(|one| one.makespan);
    let Some(first) = outcomes.first() else { return Ok(Vec::new()) };
    let first_end = if outcomes.len() > 1 {
        first.makespan
    } else {
        first.makespan - (first.job_seconds[first.job_seconds.len() - 1] - first.job_seconds[0])
    };
    let mut values = vec![makespan, makespan - first_end];
    if bystander.is_some() {
        let alone = cluster.with_bystanders(bystander, || {
            std::thread::sleep(Duration::from_millis(100));
            Ok(Outcome::default())
        })?;
        let seconds = sum(|one| one.bystander_seconds);
        values.push(
            alone.bystander_loops
                / alone.bystander_seconds
                / (sum(|one| one.bystander_loops) / seconds),
        );
        // The bystander's fair share of the core is 1/(n + 1) while n jobs have not yet ended.
        let fair_share_seconds = sum(|one| {
            let starts = std::iter::once(&0.0).chain(&one.job_seconds);
            let periods = starts.zip(&one.job_seconds).map(|(start, end)| end - start);
            periods
                .enumerate()
                .map(|(ended, period)| period / (one.job_seconds.len() - ended + 1) as f64)
                .sum::<f64>()
                / one.job_seconds[one.job_seconds.len() - 1]
                * one.bystander_seconds
        });
        values.extend(
            (bystander == Some(Bystander::Cpu))
                .then(|| sum(|one| one.bystander_cpu) / fair_share_seconds),
        );
    }
    Ok(values)
}
