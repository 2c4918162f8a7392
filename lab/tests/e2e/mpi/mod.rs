//! MPI jobs on the libfabric provider, on two nodes. This file runs the C programs beside it. The
//! ignored tests need what `make test-mpi` installs.

mod third_party;

use std::time::Duration;

use senic_lab::{Launcher, Layout, Mpi, Transport};

use crate::{Cluster, MIB, source};

/// How long a job may take. It is long because the ranks share a few cores with the daemons.
const JOB_TIMEOUT: Duration = Duration::from_secs(300);

/// With two ranks on a node, a job has partners on the same node and on the other.
const RANKS_PER_NODE: usize = 2;

impl Cluster {
    fn launcher(&self, mpi: Mpi) -> Launcher {
        Launcher::new(&self.lab, mpi, Transport::Senic, None).unwrap()
    }

    /// Runs a job to its successful end, and returns its output. Asserts that senic carried the job:
    /// the two nodes together must have sent at least `bytes` on their paths.
    #[track_caller]
    fn run_job(&self, launcher: &Launcher, per_node: usize, program: &str, bytes: u64) -> String {
        let sent = || self.sent_bytes(0) + self.sent_bytes(1);
        let before = sent();
        let output = launcher.start(per_node, program).unwrap().finish(JOB_TIMEOUT).unwrap();
        let carried = sent() - before;
        assert!(carried >= bytes, "the rails carried only {carried} bytes of {program}\n{output}");
        output
    }
}

/// Compiles the program with this name, and asserts that it passes.
fn assert_passes(mpi: Mpi, name: &str) {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let launcher = cluster.launcher(mpi);
    let program = launcher.compile(source(&format!("lab/tests/e2e/mpi/{name}.c")).as_ref());
    let output = cluster.run_job(&launcher, RANKS_PER_NODE, &program.unwrap(), 8 * MIB);
    assert!(output.lines().any(|line| line == "passed"), "{output}");
}

#[test]
fn open_mpi_4_delivers_point_to_point_messages() {
    assert_passes(Mpi::OpenMpi4, "point_to_point");
}

#[test]
fn open_mpi_4_completes_collectives() {
    assert_passes(Mpi::OpenMpi4, "collectives");
}

#[test]
#[ignore = "make test-mpi"]
fn open_mpi_4_serves_several_threads_at_once() {
    assert_passes(Mpi::OpenMpi4, "threads");
}

#[test]
#[ignore = "make test-mpi"]
fn open_mpi_4_completes_one_sided_calls() {
    assert_passes(Mpi::OpenMpi4, "one_sided");
}

#[test]
#[ignore = "make test-mpi"]
fn open_mpi_5_delivers_point_to_point_messages() {
    assert_passes(Mpi::OpenMpi5, "point_to_point");
}

#[test]
#[ignore = "make test-mpi"]
fn open_mpi_5_completes_collectives() {
    assert_passes(Mpi::OpenMpi5, "collectives");
}

#[test]
#[ignore = "make test-mpi"]
fn open_mpi_5_serves_several_threads_at_once() {
    assert_passes(Mpi::OpenMpi5, "threads");
}

#[test]
#[ignore = "make test-mpi"]
fn open_mpi_5_completes_one_sided_calls() {
    assert_passes(Mpi::OpenMpi5, "one_sided");
}

#[test]
#[ignore = "make test-mpi"]
fn mpich_delivers_point_to_point_messages() {
    assert_passes(Mpi::Mpich, "point_to_point");
}

#[test]
#[ignore = "make test-mpi"]
fn mpich_completes_collectives() {
    assert_passes(Mpi::Mpich, "collectives");
}

#[test]
#[ignore = "make test-mpi"]
fn mpich_serves_several_threads_at_once() {
    assert_passes(Mpi::Mpich, "threads");
}

#[test]
#[ignore = "make test-mpi"]
fn mpich_completes_one_sided_calls() {
    assert_passes(Mpi::Mpich, "one_sided");
}
