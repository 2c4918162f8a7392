//! Child processes that do not outlive the thread or the value that owns them.

use std::ffi::OsStr;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Returns a command whose process is killed when the thread that starts it ends.
pub(crate) fn kill_on_thread_exit(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program).stdin(Stdio::null());
    command
}

/// Runs `script`, up to its first failure, in the shell that the command `sh` starts. Returns the
/// script's stdout; on failure, the error holds the script and its stderr.
pub(crate) fn shell(mut sh: Command, script: &str) -> Result<String> {
    let output = sh.args(["-ec", script]).output()?;
    ensure!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Returns the path of one of senic's programs, from the same build as the running program.
pub fn binary(name: &str) -> Result<PathBuf> {
    let current_exe = std::env::current_exe()?;
    // A test's executable is in `deps`, one folder below the programs.
    let found = current_exe
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file());
    found.with_context(|| {
        format!("{name} is not beside {}; build it with `cargo build`", current_exe.display())
    })
}

/// Calls `probe` every 5 ms until it returns a value. After `limit`, fails with an error that names
/// `what`.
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

/// A child process that is killed and reaped when this value is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).with_context(|| format!("cannot run {command:?}"))
    }

    /// Sends a signal to the process, unless it has already exited.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once a process has been reaped, its id may belong to another process.
        if self.0.try_wait()?.is_none() {
            kill(Pid::from_raw(self.0.id().cast_signed()), signal)?;
        }
        Ok(())
    }

    /// Waits up to `limit` for the process to exit. Returns its exit status and its stderr, which
    /// is empty unless stderr is a pipe.
    pub fn finish(&mut self, limit: Duration) -> Result<(ExitStatus, String)> {
        let status = wait_until("a process to end", limit, || self.0.try_wait().transpose())??;
        let mut errors = String::new();
        self.0.stderr.take().map(|mut pipe| pipe.read_to_string(&mut errors)).transpose()?;
        Ok((status, errors))
    }

    /// Sends SIGTERM, and waits up to `limit` for the process to exit.
    pub fn stop(&mut self, limit: Duration) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        Ok(self.finish(limit)?.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
