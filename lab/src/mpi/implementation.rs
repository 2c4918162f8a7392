//! The MPI implementations that the lab runs, and the command lines that each needs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{LOGIN_ADDRESS, MANAGEMENT};

/// An implementation of MPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// The distribution's Open MPI 4.
    OpenMpi4,
    /// Open MPI 5 from conda-forge, which `lab/fetch-mpi` installs.
    OpenMpi5,
    /// MPICH from conda-forge, which `lab/fetch-mpi` installs.
    Mpich,
}

/// What carries the messages between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// senic's libfabric provider, with nothing to fall back on.
    Senic,
    /// Open MPI's `btl/tcp` on these comma-separated interfaces.
    Tcp(&'static str),
}

impl Mpi {
    /// The folder that holds the implementation's `bin` and `lib`. Fails with the next step if the
    /// implementation is not installed.
    pub fn prefix(self) -> Result<PathBuf> {
        let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target/mpi");
        let (prefix, installer) = match self {
            Self::OpenMpi4 => ("/usr".into(), "deploy/install-deps --test"),
            Self::OpenMpi5 => (fetched.join("openmpi"), "lab/fetch-mpi"),
            Self::Mpich => (fetched.join("mpich"), "lab/fetch-mpi"),
        };
        for program in ["mpicc", "mpiexec"] {
            let path = prefix.join(self.program(program));
            let missing = || format!("{} is missing; `{installer}` installs it", path.display());
            path.metadata().with_context(missing)?;
        }
        Ok(prefix)
    }

    /// The path of one of the implementation's programs under its prefix. Debian's plain names may
    /// belong to another MPI.
    fn program(self, name: &str) -> String {
        format!("bin/{name}{}", if self == Self::OpenMpi4 { ".openmpi" } else { "" })
    }

    /// The shell command that compiles and links a C program, with the system's compiler.
    pub(super) fn compiler(self) -> Result<String> {
        let (prefix, mpicc) = (self.prefix()?.display().to_string(), self.program("mpicc"));
        let rpath = match self {
            Self::Mpich => format!("-Wl,-rpath,{prefix}/lib"),
            Self::OpenMpi4 | Self::OpenMpi5 => String::new(),
        };
        Ok(format!("OMPI_CC=cc MPICH_CC=cc {prefix}/{mpicc} {rpath}"))
    }

    /// The shell command that starts ranks on `hosts` through the program `agent`, and keeps its own
    /// traffic on the management network.
    pub(super) fn mpirun(self, agent: &Path, hosts: &str) -> Result<String> {
        let (mpiexec, agent) = (self.prefix()?.join(self.program("mpiexec")), agent.display());
        let open_mpi = format!("--allow-run-as-root --bind-to none --host {hosts}");
        let options = match self {
            Self::OpenMpi4 => format!(
                "{open_mpi} --mca plm_rsh_agent {agent} --mca plm_rsh_no_tree_spawn 1 \
                --mca oob_tcp_if_include {MANAGEMENT}"
            ),
            Self::OpenMpi5 => format!(
                "{open_mpi} --prtemca plm_ssh_agent {agent} --prtemca plm_ssh_no_tree_spawn 1 \
                --prtemca oob_tcp_if_include {MANAGEMENT}"
            ),
            // Without `-genvnone`, the launcher's environment would replace each node's own.
            Self::Mpich => format!(
                "-launcher rsh -launcher-exec {agent} -localhost {LOGIN_ADDRESS} -hosts {hosts} -genvnone"
            ),
        };
        Ok(format!("{} {options}", mpiexec.display()))
    }
}

impl Transport {
    /// The options of `mpirun` that select this transport and no other between nodes.
    pub(super) fn options(self, mpi: Mpi) -> Result<String> {
        const MTL: &str = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include senic";
        Ok(match (self, mpi) {
            // `osc/pt2pt` makes messages of one-sided calls. Debian turns it off unless it is named.
            (Self::Senic, Mpi::OpenMpi4) => format!("{MTL} --mca btl self --mca osc pt2pt"),
            // Open MPI 5 has no `osc/pt2pt`, and its windows use RMA through `btl/ofi`.
            (Self::Senic, Mpi::OpenMpi5) => format!("{MTL} --mca btl self,ofi --mca osc rdma"),
            (Self::Senic, Mpi::Mpich) => {
                "-genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER senic".into()
            }
            (Self::Tcp(interfaces), Mpi::OpenMpi4 | Mpi::OpenMpi5) => {
                format!("--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include {interfaces}")
            }
            (Self::Tcp(_), Mpi::Mpich) => bail!("btl/tcp is a part of Open MPI, and not of MPICH"),
        })
    }
}
