//! Children that do not outlive their owner.

use std::ffi::OsStr;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A command whose process is killed when the thread that starts it ends.
pub(crate) fn mortal(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program).stdin(Stdio::null());
    command
}

/// Has the command `sh` run a script up to its first failure, and returns the script's output.
pub(crate) fn shell(mut sh: Command, script: &str) -> Result<String> {
    let output = sh.args(["-ec", script]).output()?;
    ensure!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// One of senic's programs, from the same build as the running one.
pub fn binary(name: &str) -> Result<PathBuf> {
    let own = std::env::current_exe()?;
    // A test is one folder further down.
    let found =
        own.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.with_context(|| {
        format!("{name} is not beside {}; build it with `cargo build`", own.display())
    })
}

/// Asks `probe` until it gives something, for `limit` at most.
pub fn wait_until<T>(
    what: &str,
    limit: Duration,
    mut probe: impl FnMut() -> Option<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return Ok(found);
        }
        ensure!(start.elapsed() < limit, "gave up after {limit:?} waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).with_context(|| format!("cannot run {command:?}"))
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // After it has been waited for, its id may be another process's.
        if self.0.try_wait()?.is_none() {
            kill(Pid::from_raw(self.0.id().cast_signed()), signal)?;
        }
        Ok(())
    }

    /// Waits for its end, and returns what it wrote to stderr too, if that is a pipe.
    pub fn finish(&mut self, limit: Duration) -> Result<(ExitStatus, String)> {
        let status = wait_until("a process to end", limit, || self.0.try_wait().transpose())??;
        let mut errors = String::new();
        self.0.stderr.take().map(|mut pipe| pipe.read_to_string(&mut errors)).transpose()?;
        Ok((status, errors))
    }

    /// Asks it to end, and waits for that.
    pub fn stop(&mut self, limit: Duration) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        Ok(self.finish(limit)?.0)
    }

    /// The most memory that it has had resident, in bytes.
    pub fn peak_memory(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let line =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
    }

    /// Its open descriptors, and its resident bytes.
    pub fn holdings(&self) -> Result<(usize, u64)> {
        let folder = PathBuf::from(format!("/proc/{}", self.0.id()));
        let pages = std::fs::read_to_string(folder.join("statm"))?;
        let resident: u64 = pages.split(' ').nth(1).context("no resident size")?.parse()?;
        Ok((folder.join("fd").read_dir()?.count(), resident << 12))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
