//! Other people's MPI programs, unmodified and with their own checks turned on.

use std::fs;

use senic_lab::{Launcher, Layout, Mpi};

use super::{JOB_TIMEOUT, RANKS_PER_NODE};
use crate::{Cluster, MIB, switched};

/// The sample input that comes with `hpcc`, which is for four ranks.
const HPCC_INPUT: &str = "/usr/share/doc/hpcc/examples/_hpccinf.txt";

/// The keys in the summary of `hpcc` that hold a verdict, a residual or a count of errors, and that
/// depend on no clock.
const HPCC_RESULTS: [&str; 12] = [
    "Success",
    "HPL_RnormI",
    "HPL_Anorm1",
    "HPL_AnormI",
    "HPL_Xnorm1",
    "HPL_XnormI",
    "HPL_BnormI",
    "PTRANS_residual",
    "MPIRandomAccess_LCG_Errors",
    "MPIRandomAccess_Errors",
    "MPIFFT_N",
    "MPIFFT_maxErr",
];

/// Options for a brief run of an OSU benchmark. With only a maximum length, its `-m` crashes.
const OSU_BRIEF: &str = "-i 4 -x 1 -m 4:262144";

#[test]
#[ignore = "make test-mpi"]
fn netpipe_finds_every_message_intact() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let launcher = cluster.launcher(Mpi::OpenMpi4);
    // Plain, with receives posted ahead, with synchronous sends, and from any source.
    for mode in ["", "-a", "-S", "-z"] {
        let program = format!("NPopenmpi -i -n 5 -u {} {mode}", 4 * MIB);
        let output = cluster.run_job(&launcher, 1, &program, 16 * MIB);
        assert!(
            output.contains("Integrity check passed") && !output.contains("failed"),
            "{output}"
        );
    }
}

/// Takes the report of the latest `hpcc`, asserts that every check in it passed, and returns its
/// residuals and verdicts.
fn hpcc_results(launcher: &Launcher) -> Vec<String> {
    let path = launcher.file("hpccoutf.txt");
    let report = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    assert!(report.contains("\nSuccess=1\n") && !report.contains("FAILED"), "{report}");
    let has_key =
        |line: &str| line.split('=').next().is_some_and(|key| HPCC_RESULTS.contains(&key));
    assert_eq!(report.lines().filter(|line| has_key(line)).count(), HPCC_RESULTS.len(), "{report}");
    let is_verdict = |line: &str| {
        ["||Ax-b||", "residual checks", "Found ", "Node(s) with error", "Solution Validates"]
            .iter()
            .any(|words| line.contains(words))
    };
    report.lines().filter(|line| has_key(line) || is_verdict(line)).map(String::from).collect()
}

#[test]
#[ignore = "make test-mpi"]
fn hpcc_passes_and_a_rail_cut_in_mid_run_changes_no_result() {
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    // On shaped rails the job uses both, and lasts long enough to be interrupted.
    cluster.shape_all(500);
    let launcher = cluster.launcher(Mpi::OpenMpi4);
    fs::copy(HPCC_INPUT, launcher.file("hpccinf.txt")).unwrap();
    cluster.run_job(&launcher, RANKS_PER_NODE, "hpcc", 64 * MIB);
    let undisturbed = hpcc_results(&launcher);

    let before = cluster.paths(0);
    let mut job = launcher.start(RANKS_PER_NODE, "hpcc").unwrap();
    let both_rails_carry = || {
        let mut paths = cluster.paths(0).into_iter().zip(&before);
        paths
            .all(|(now, before)| now.traffic.tx_bytes > before.traffic.tx_bytes + MIB)
            .then_some(())
    };
    senic_lab::wait_until("traffic on both rails", JOB_TIMEOUT, both_rails_carry).unwrap();
    cluster.lab.set_cut(0, true).unwrap();
    let at_the_cut = cluster.sent_bytes(0);
    job.finish(JOB_TIMEOUT).unwrap();
    assert!(cluster.sent_bytes(0) > at_the_cut + 16 * MIB, "the cut came too late");
    cluster.wait_for_paths(1);
    assert_eq!(hpcc_results(&launcher), undisturbed);
}

/// Runs each of these OSU benchmarks in `folder` on MPICH, for a few iterations with `options`.
/// Asserts that the rails carried `bytes` of each, and that each printed a table whose rows all end
/// in `verdict`.
fn run_osu(folder: &str, per_node: usize, names: &str, options: &str, bytes: u64, verdict: &str) {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let launcher = cluster.launcher(Mpi::Mpich);
    let folder = Mpi::Mpich.prefix().unwrap().join("libexec/osu-micro-benchmarks/mpi").join(folder);
    for name in names.split_whitespace() {
        let program = format!("{}/osu_{name} {options}", folder.display());
        let output = cluster.run_job(&launcher, per_node, &program, bytes);
        let is_row = |line: &&str| line.starts_with(|first: char| first.is_ascii_digit());
        let rows = Vec::from_iter(output.lines().filter(is_row));
        assert!(!rows.is_empty() && rows.iter().all(|row| row.ends_with(verdict)), "{output}");
        assert!(!output.contains("FAILED"), "{output}");
    }
}

#[test]
#[ignore = "make test-mpi"]
fn the_osu_point_to_point_benchmarks_validate() {
    let options = format!("-c {OSU_BRIEF}");
    run_osu("pt2pt", 1, "latency bw bibw", &options, MIB, "Pass");
    run_osu("pt2pt", 1, "latency_mt", &format!("{options} -t 2:2"), MIB, "Pass");
    run_osu("pt2pt", RANKS_PER_NODE, "mbw_mr multi_lat", &options, MIB, "Pass");
}

#[test]
#[ignore = "make test-mpi"]
fn the_osu_collective_benchmarks_validate() {
    let names = "allgather allgatherv allreduce alltoall alltoallv alltoallw bcast gather gatherv \
        reduce reduce_scatter scatter scatterv iallgather iallreduce ialltoall ibcast igather \
        ireduce iscatter";
    run_osu("collective", RANKS_PER_NODE, names, &format!("-c {OSU_BRIEF}"), MIB, "Pass");
}

#[test]
#[ignore = "make test-mpi"]
fn the_osu_one_sided_benchmarks_validate() {
    run_osu("one-sided", 1, "acc_latency", &format!("-c {OSU_BRIEF}"), MIB, "passed");
    // These move one element at a time, so it takes many iterations to show on the rails.
    run_osu("one-sided", 1, "cas_latency", "-c -i 1000", 100_000, "passed");
    // With its default of flushes, the target of `osu_fop_latency` checks its window after a barrier,
    // while the origin is free to add to it again.
    for options in ["-c -i 50 -x 1", "-c -i 50 -x 1 -s fence", "-c -i 50 -x 1 -s pscw"] {
        run_osu("one-sided", 1, "fop_latency", options, 10_000, "passed");
    }
    // These have no validation.
    let names = "put_latency put_bw put_bibw get_latency get_bw get_acc_latency";
    run_osu("one-sided", 1, names, OSU_BRIEF, MIB, "");
}
