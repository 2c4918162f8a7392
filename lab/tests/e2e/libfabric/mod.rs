//! The libfabric provider without MPI. The C files in this folder make one program, of which a test
//! starts a process for each rank; `harness.h` describes it.

mod failures;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use senic_lab::{Job, Layout, Mpi, provider_path, wait_until};
use serde_json::Value;

use crate::{Cluster, MIB, SOON, source};

/// How long a rank may take before it counts as hung.
const RANK_TIMEOUT: Duration = Duration::from_secs(60);

/// The C tests that run on any number of ranks.
const SEMANTICS: &str = "messages completions rma";

/// The path of the C program, which the first test to use it compiles.
static PROGRAM: LazyLock<String> = LazyLock::new(|| {
    let program = format!("{}/fabric", env!("CARGO_TARGET_TMPDIR"));
    let script =
        r#"cc -O1 -Wall -Wextra -Werror -pthread *.c -lfabric -o "$0.$$"; mv "$0.$$" "$0""#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, &program]).current_dir(source("lab/tests/e2e/libfabric"));
    assert!(shell.status().unwrap().success());
    program
});

impl Cluster {
    /// Returns a command that runs a libfabric program on a node, with senic as its only provider.
    fn libfabric_command(&self, node: usize, program: &str) -> Command {
        let node = &self.lab.nodes[node];
        let mut command = node.command(program);
        command.env("FI_PROVIDER", "senic").env("SENIC_SOCKET", &node.socket);
        command.env("FI_PROVIDER_PATH", provider_path(&self.lab).unwrap());
        command
    }

    /// Starts the C tests with these space-separated names. Each rank is given by its node, and by
    /// a command such as `env` that runs the program.
    fn start_ranks_under(&self, ranks: &[(usize, &str)], tests: &str) -> Vec<Job> {
        // The copy is in a folder that every user can read.
        let program = self.lab.file("fabric");
        if !program.exists() {
            fs::copy(&*PROGRAM, &program).unwrap();
        }
        let shared = tempfile::NamedTempFile::new_in(self.lab.file("")).unwrap().keep().unwrap().1;
        fs::set_permissions(&shared, Permissions::from_mode(0o666)).unwrap();
        let start = |(rank, &(node, wrapper)): (usize, &(usize, &str))| {
            let (program, shared, count) = (program.display(), shared.display(), ranks.len());
            let line = format!("exec {wrapper} {program} {shared} {rank} {count} {tests}");
            let mut command = self.libfabric_command(node, "sh");
            command.args(["-c", &line]).stdin(Stdio::piped());
            Job::start(&mut command, format!("rank {rank} on node {node}")).unwrap()
        };
        ranks.iter().enumerate().map(start).collect()
    }

    /// Starts the C tests with these space-separated names, with a rank on each of `nodes`.
    fn start_ranks(&self, nodes: &[usize], tests: &str) -> Vec<Job> {
        self.start_ranks_under(&Vec::from_iter(nodes.iter().map(|&node| (node, ""))), tests)
    }

    /// Waits until a node's daemon has noticed that all of its ranks are gone.
    fn wait_until_no_job(&self, node: usize) {
        wait_until("the ranks' leaving", 4 * SOON, || {
            self.jobs(node).jobs.is_empty().then_some(())
        })
        .unwrap();
    }
}

/// Asserts that all ranks succeed. One that fails leaves the others waiting, so the first failure
/// ends the wait.
#[track_caller]
fn assert_all_succeed(ranks: &mut [Job]) {
    let outcome = wait_until("the ranks", RANK_TIMEOUT, || {
        let ends = Vec::from_iter(ranks.iter_mut().map(|rank| rank.process.0.try_wait().unwrap()));
        let has_failed = ends.iter().flatten().any(|status| !status.success());
        (has_failed || ends.iter().all(Option::is_some)).then_some(ends)
    });
    let outputs = Vec::from_iter(ranks.iter().map(Job::output)).join("---\n");
    let ends = outcome.unwrap_or_else(|error| panic!("{error}\n{outputs}"));
    assert!(ends.iter().flatten().all(|status| status.success()), "{ends:?}\n{outputs}");
}

#[test]
fn messages_completions_and_rma_work_between_nodes() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    assert_all_succeed(&mut cluster.start_ranks(&[0, 1], SEMANTICS));
    assert!((0..2).all(|node| cluster.sent_bytes(node) > 16 * MIB));
}

#[test]
fn a_rank_reaches_itself_and_its_node_without_the_rails() {
    let Some(mut cluster) = Cluster::running(Layout::default(), "") else { return };
    // With its peer gone and its links down, the node can send no packet.
    cluster.daemons[1].stop().unwrap();
    cluster.sh(0, "ip link set r0 down; ip link set r1 down; ip link set lo down");
    assert_all_succeed(&mut cluster.start_ranks(&[0], SEMANTICS));
    assert_all_succeed(&mut cluster.start_ranks(&[0, 0], SEMANTICS));
    assert!(cluster.sent_bytes(0) < MIB);
}

#[test]
fn a_rank_holds_as_many_descriptors_with_eleven_partners_as_with_two() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let nodes = [0, 1].repeat(6);
    assert_all_succeed(&mut cluster.start_ranks(&nodes, "partners_cost_no_descriptors"));
}

#[test]
fn a_rank_that_stops_reading_stalls_only_its_senders() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    for nodes in [[0, 1, 0, 1], [0; 4]] {
        let test = "a_rank_that_stops_reading_stalls_only_its_senders";
        assert_all_succeed(&mut cluster.start_ranks(&nodes, test));
    }
}

#[test]
fn a_rank_that_polls_an_empty_queue_sleeps_and_shows_among_the_jobs() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    // Since no daemon is killed, the ranks wait for ever.
    let mut ranks = cluster.start_ranks(&[0, 1], "a_daemon_is_killed");
    ranks[1].wait_for_line("ready", RANK_TIMEOUT).unwrap();
    let sleeping = || {
        let table: Value = serde_json::from_str(&cluster.ctl(1, "jobs --json")).unwrap();
        Some(table["jobs"][0].clone()).filter(|job| job["slept_s"].as_f64() > Some(0.0))
    };
    let job = wait_until("the rank's sleep", 4 * SOON, sleeping).unwrap();
    assert_eq!(job["pid"], ranks[1].process.0.id());
    assert_eq!([&job["endpoints"], &job["channels"]], [1, 0]);

    drop(ranks);
    cluster.wait_until_no_job(1);
}

#[test]
#[ignore = "make test-mpi"]
fn the_same_provider_works_in_libfabric_2() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let library = Mpi::Mpich.prefix().unwrap().join("lib/libfabric.so.1");
    assert!(library.exists());
    let preload = format!("env LD_PRELOAD={}", library.display());
    assert_all_succeed(&mut cluster.start_ranks_under(&[(0, &preload), (1, &preload)], SEMANTICS));
}

#[test]
#[ignore = "make test-mpi"]
fn fi_pingpong_finds_every_message_intact() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    // The two programs exchange their addresses over TCP, on a port for each run.
    for (mode, port) in [("msg", 47592), ("tagged", 47593)] {
        let start = |node, role: String| {
            let arguments = format!("-p senic -e rdm -c -I 10 -S all -m {mode} {role}");
            let mut command = cluster.libfabric_command(node, "fi_pingpong");
            Job::start(command.args(arguments.split(' ')), arguments.clone()).unwrap()
        };
        let (before, server) = (cluster.sent_bytes(0), start(1, format!("-B {port}")));
        let listens = || cluster.lab.nodes[1].sh(&format!("ss -Hltn sport = :{port} | grep -q ."));
        wait_until("the server", 4 * SOON, || listens().ok()).unwrap();
        let client = start(0, format!("-P {port} {}", cluster.lab.nodes[1].addresses[0]));
        assert_all_succeed(&mut [server, client]);
        assert!(cluster.sent_bytes(0) > before + 16 * MIB);
    }
}
