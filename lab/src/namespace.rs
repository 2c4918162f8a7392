//! An anonymous network namespace, and ways to run threads and programs inside it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use crate::process::{kill_on_thread_exit, shell};

/// A network namespace that this process keeps alive by an open descriptor. A mount namespace goes
/// with it, so that `/sys` shows the network namespace's own interfaces.
pub struct Namespace {
    /// The open `/proc/.../ns/net` file of the network namespace.
    network: File,
    /// The open `/proc/.../ns/mnt` file of the mount namespace.
    mounts: File,
}

impl Namespace {
    /// Creates both namespaces on a short-lived thread, so that the caller stays where it is.
    pub(crate) fn new() -> Result<Self> {
        let create = || -> Result<Self> {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
                .context("cannot make a network namespace; run as root")?;
            let none = None::<&str>;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
            mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), none)?;
            let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}"));
            Ok(Self { network: open("net")?, mounts: open("mnt")? })
        };
        thread::spawn(create).join().map_err(|_| anyhow!("a thread panicked"))?
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        Ok(Self { network: self.network.try_clone()?, mounts: self.mounts.try_clone()? })
    }

    /// A path under `/proc` by which other programs, such as `ip`, can name the network namespace.
    pub fn path(&self) -> String {
        proc_fd_path(&self.network)
    }

    /// Moves the calling thread into both namespaces permanently, and keeps its working directory.
    pub fn enter(&self) -> Result<()> {
        let folder = std::env::current_dir()?;
        unshare(CloneFlags::CLONE_FS)?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        std::env::set_current_dir(folder)?;
        Ok(setns(&self.network, CloneFlags::CLONE_NEWNET)?)
    }

    /// Runs `job` on a new thread inside the namespace. Sockets that `job` creates stay in the
    /// namespace, whichever thread uses them later.
    pub fn run<T: Send>(&self, job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || self.enter().and_then(|()| job());
        thread::scope(|scope| {
            scope.spawn(inside).join().map_err(|_| anyhow!("a thread panicked"))?
        })
    }

    /// Returns a command that runs `program` inside the namespace.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = kill_on_thread_exit("nsenter");
        command.args(self.nsenter_options()).arg(program);
        command
    }

    /// The options with which `nsenter` enters both namespaces, and keeps its working directory.
    pub(crate) fn nsenter_options(&self) -> [String; 3] {
        let (network, mounts) = (self.path(), proc_fd_path(&self.mounts));
        [format!("--net={network}"), format!("--mount={mounts}"), "--wd=.".into()]
    }

    /// Runs a shell script inside the namespace, up to its first failure, and returns its stdout.
    pub fn sh(&self, script: &str) -> Result<String> {
        shell(self.command("sh"), script)
    }
}

fn proc_fd_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}
