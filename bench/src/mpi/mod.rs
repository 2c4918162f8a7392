//! The scenarios `mpi` and `mpi-cosched`, which run C programs on the distribution's Open MPI: over
//! senic's libfabric provider, and over Open MPI's own unencrypted `btl/tcp`. Each node has one core,
//! which its ranks share with its daemon.

pub(crate) mod cosched;
pub(crate) mod traffic;

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use senic_lab::{Daemon, Job, Lab, Launcher, Mpi, Transport};

use crate::testbed::{LinkConfig, start_pinned};

/// How long a job may take. Six that spin on one core take many times as long as they should.
const JOB_TIMEOUT: Duration = Duration::from_secs(300);

/// The unshaped rail, with frames of a real wire's size.
const LINK: LinkConfig =
    LinkConfig { mtu: 1500, bridged: false, offload: false, threaded_napi: false };

/// Returns whether Open MPI is installed, and says so if it is not.
fn has_open_mpi() -> bool {
    let report = |error: &_| eprintln!("left out: the MPI scenarios, which need Open MPI: {error}");
    Mpi::OpenMpi4.prefix().inspect_err(report).is_ok()
}

/// Two nodes that are ready to run one program over one transport.
struct Cluster {
    launcher: Launcher,
    /// The command that runs the compiled program.
    program: String,
    /// Each node's daemon; empty for `btl/tcp`.
    daemons: Vec<Daemon>,
}

impl Cluster {
    /// Starts daemons with these TOML lines at the top of their configuration, and compiles `source`.
    fn senic(lab: &Lab, cores: [usize; 2], settings: &str, source: &str) -> Result<Self> {
        let daemons = start_pinned(lab, cores, settings)?;
        Self::new(
            Launcher::new(lab, Mpi::OpenMpi4, Transport::Senic, Some(&cores))?,
            daemons,
            source,
        )
    }

    /// Prepares `btl/tcp` on all of the lab's one or two rails, and compiles `source`.
    fn btl_tcp(lab: &Lab, cores: [usize; 2], source: &str) -> Result<Self> {
        for node in &lab.nodes {
            let links = node.sh("ip link show")?;
            ensure!(!links.contains("xdp"), "an XDP program would slow down btl/tcp:\n{links}");
        }
        let rails = Transport::Tcp(if lab.nodes[0].addresses.len() == 1 { "r0" } else { "r0,r1" });
        Self::new(Launcher::new(lab, Mpi::OpenMpi4, rails, Some(&cores))?, Vec::new(), source)
    }

    fn new(launcher: Launcher, daemons: Vec<Daemon>, source: &str) -> Result<Self> {
        fs::write(launcher.file("program.c"), source)?;
        let program = launcher.compile(&launcher.file("program.c"))?;
        Ok(Self { launcher, program, daemons })
    }

    /// Starts the program with one rank on each node. `options` are for `mpirun`.
    fn start(&self, options: &str, arguments: &str) -> Result<Job> {
        self.launcher.start(1, &format!("{options} {} {arguments}", self.program))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.daemons.iter_mut().for_each(|daemon| _ = daemon.stop());
    }
}
