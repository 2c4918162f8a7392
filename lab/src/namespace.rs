//! A network namespace without a name.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, setns, unshare};

use crate::process::mortal;

pub struct Namespace(File);

impl Namespace {
    pub(crate) fn new() -> Result<Self> {
        let make = || -> Result<File> {
            unshare(CloneFlags::CLONE_NEWNET)
                .context("cannot make a network namespace; run as root")?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        };
        thread::spawn(make).join().map_err(|_| anyhow!("a thread panicked"))?.map(Self)
    }

    /// A path by which other programs can name it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Moves the calling thread in, for good.
    pub fn enter(&self) -> Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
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
        command.arg(format!("--net={}", self.path())).arg(program);
        command
    }

    /// Runs a shell script inside, up to its first failure, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        let output = self.command("sh").args(["-ec", script]).output()?;
        ensure!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}
