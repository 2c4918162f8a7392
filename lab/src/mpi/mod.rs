//! Runs MPI jobs on a lab's nodes.
//!
//! `mpirun` runs in a namespace of its own, as on a cluster's login node. It reaches the nodes over
//! a management network, so the rails carry only what the ranks send to each other. A script stands
//! in for ssh, and gives each node its own host name and `/dev/shm`, by which MPI tells machines
//! apart.

mod implementation;
mod job;

use std::fmt::Write;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::implementation::{Mpi, Transport};
pub use self::job::Job;
use crate::wiring::ip;
use crate::{Lab, Namespace, binary};

/// The name of the interface on the management network, in every namespace.
const MANAGEMENT: &str = "mgmt";

/// The address of the login node. The nodes have the hosts from 1 up in the same /24.
const LOGIN_ADDRESS: &str = "10.79.0.254";

/// Returns a folder for `FI_PROVIDER_PATH`, which holds this build's provider and which every user
/// can read.
pub fn provider_path(lab: &Lab) -> Result<PathBuf> {
    const LIBRARY: &str = "libsenic_fi.so";
    let folder = lab.file("providers");
    if !folder.exists() {
        let library = binary(LIBRARY)?;
        fs::create_dir(&folder)?;
        fs::copy(library, folder.join(LIBRARY))?;
    }
    Ok(folder)
}

/// A login node from which one MPI starts jobs over one transport. A lab has one at a time.
pub struct Launcher {
    mpi: Mpi,
    transport: Transport,
    login: Namespace,
    /// The nodes' addresses on the management network.
    hosts: Vec<String>,
    /// The jobs' working directory. It also holds the stand-in for ssh and compiled programs.
    folder: TempDir,
}

impl Launcher {
    /// Joins a login node to all of the lab's nodes, which must be namespaces. With `cores`, all
    /// that a job runs on a node is pinned to the core at that node's index.
    pub fn new(lab: &Lab, mpi: Mpi, transport: Transport, cores: Option<&[usize]>) -> Result<Self> {
        let login = Namespace::new()?;
        let folder = tempfile::Builder::new().prefix("mpi-").tempdir_in(lab.file(""))?;
        let hosts = Vec::from_iter((1..=lab.nodes.len()).map(|host| format!("10.79.0.{host}")));
        let bridge = format!(
            "link set lo up\nlink add {MANAGEMENT} up type bridge\naddress add {LOGIN_ADDRESS}/24 dev {MANAGEMENT}\n"
        );
        ip(&login, &bridge)?;
        for (index, (node, host)) in lab.nodes.iter().zip(&hosts).enumerate() {
            let node = node.namespace()?;
            let veth = format!("type veth peer name {MANAGEMENT} netns {}", node.path());
            ip(&login, &format!("link add n{index} up master {MANAGEMENT} {veth}\n"))?;
            ip(
                node,
                &format!("address add {host}/24 dev {MANAGEMENT}\nlink set {MANAGEMENT} up\n"),
            )?;
        }
        let launcher = Self { mpi, transport, login, hosts, folder };
        launcher.write_agent(lab, cores)?;
        Ok(launcher)
    }

    /// Returns the path of a file in the jobs' working directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Compiles a C program into the jobs' working directory, and returns the command that runs it.
    pub fn compile(&self, source: &Path) -> Result<String> {
        let name = source.file_stem().context("the source has no name")?.display();
        let (compiler, folder) = (self.mpi.compiler()?, self.folder.path().display());
        let flags = "-O2 -Wall -Wextra -Werror -pthread";
        self.login.sh(&format!("{compiler} {flags} '{}' -o {folder}/{name}", source.display()))?;
        Ok(format!("./{name}"))
    }

    /// Starts a job with `ranks_per_node` consecutive ranks on each node. `program` is the rest of
    /// the command line, and may begin with more options for `mpirun`.
    pub fn start(&self, ranks_per_node: usize, program: &str) -> Result<Job> {
        let hosts = self.hosts.iter().map(|host| format!("{host}:{ranks_per_node}"));
        let mpirun = self.mpi.mpirun(&self.file("agent"), &Vec::from_iter(hosts).join(","))?;
        let (transport, ranks) =
            (self.transport.options(self.mpi)?, ranks_per_node * self.hosts.len());
        let line = format!("{mpirun} {transport} -n {ranks} {program}");
        // Open MPI derives a job's id from the host name and the pid, and keeps its sockets in TMPDIR.
        let mut command = self.login.command("unshare");
        command.args(["--uts", "sh", "-ec", &format!("hostname login; exec {line}")]);
        command.current_dir(&self.folder).env("TMPDIR", self.folder.path());
        Job::start(command.env_remove("FI_PROVIDER"), line)
    }

    /// Writes the script that is called as `agent HOST COMMAND...`. Under the name `ssh` it would be
    /// given the options of ssh too.
    fn write_agent(&self, lab: &Lab, cores: Option<&[usize]>) -> Result<()> {
        let mut script = String::from("#!/bin/sh\n");
        if self.transport == Transport::Senic {
            writeln!(script, "export FI_PROVIDER_PATH={}", provider_path(lab)?.display())?;
        }
        script += "host=$1\nshift\ncase $host in\n";
        for (index, (node, host)) in lab.nodes.iter().zip(&self.hosts).enumerate() {
            let (name, socket) = (&node.name, node.socket.display());
            let enter = node.namespace()?.nsenter_options().join(" ");
            let pin = cores.map(|cores| format!("taskset -c {}", cores[index])).unwrap_or_default();
            writeln!(
                script,
                "{host}) SENIC_SOCKET={socket} exec {pin} nsenter {enter} unshare --uts --mount sh -c \
                \"hostname {name} && mount -t tmpfs tmpfs /dev/shm || exit; $*\";;"
            )?;
        }
        script += "esac\necho \"$0: no node has the address $host\" >&2\nexit 255\n";
        fs::write(self.file("agent"), script)?;
        Ok(fs::set_permissions(self.file("agent"), Permissions::from_mode(0o755))?)
    }
}

impl Drop for Launcher {
    /// Removes the nodes' management interfaces at once. The kernel would remove them some time
    /// after the namespace, too late for the lab's next launcher.
    fn drop(&mut self) {
        let links = (0..self.hosts.len()).map(|index| format!("link delete n{index}\n"));
        let _ = ip(&self.login, &String::from_iter(links));
    }
}
