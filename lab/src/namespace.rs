//! A network namespace without a name.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use crate::process::{mortal, shell};

/// With a mount namespace of its own, so that `/sys` shows its interfaces.
pub struct Namespace {
    network: File,
    mounts: File,
}

impl Namespace {
    pub(crate) fn new() -> Result<Self> {
        let make = || -> Result<Self> {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
                .context("cannot make a network namespace; run as root")?;
            let none = None::<&str>;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
            mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), none)?;
            let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}"));
            Ok(Self { network: open("net")?, mounts: open("mnt")? })
        };
        thread::spawn(make).join().map_err(|_| anyhow!("a thread panicked"))?
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        Ok(Self { network: self.network.try_clone()?, mounts: self.mounts.try_clone()? })
    }

    /// A path by which other programs can name it.
    pub fn path(&self) -> String {
        path(&self.network)
    }

    /// Moves the calling thread in, for good.
    pub fn enter(&self) -> Result<()> {
        let folder = std::env::current_dir()?;
        unshare(CloneFlags::CLONE_FS)?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        std::env::set_current_dir(folder)?;
        Ok(setns(&self.network, CloneFlags::CLONE_NEWNET)?)
    }

    /// Runs `job` on a thread inside. Sockets that it makes stay inside.
    pub fn run<T: Send>(&self, job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || self.enter().and_then(|()| job());
        thread::scope(|scope| {
            scope.spawn(inside).join().map_err(|_| anyhow!("a thread panicked"))?
        })
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = mortal("nsenter");
        command
            .arg(format!("--net={}", self.path()))
            .arg(format!("--mount={}", path(&self.mounts)));
        command.arg("--wd=.").arg(program);
        command
    }

    /// Runs a shell script inside, up to its first failure, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        shell(self.command("sh"), script)
    }
}

fn path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}
