//! A running `senicd`: its status, its log, and how to stop it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid as RawPid, PidfdFlags, pidfd_open};
use senic::Client;
use senic_ipc::control::{Request, read_document};
use senic_ipc::status::Status;

use crate::lab::WAIT_TIMEOUT;
use crate::process::shell;
use crate::{Guest, Process, binary, wait_until};

/// A `senicd` that the lab has started. Dropping this kills the daemon, and prints its log if the
/// thread is panicking.
pub struct Daemon {
    /// The daemon's supervisor or, in an emulated machine, the `senic-guest run` that relays for that.
    pub process: Process,
    /// The path of the daemon's control socket.
    pub(crate) socket: PathBuf,
    /// The emulated machine that the daemon runs in; `None` if it runs on the host's kernel.
    pub(crate) guest: Option<Arc<Guest>>,
    /// The file that receives the daemon's stderr.
    pub(crate) log: PathBuf,
}

impl Daemon {
    /// Waits until the daemon answers a status request. Fails with the log if the daemon exits.
    pub(crate) fn wait_until_ready(mut self) -> Result<Self> {
        let started = wait_until("senicd", self.timeout(), || match self.process.0.try_wait() {
            Ok(None) => self.status().ok().map(|_| true),
            _ => Some(false),
        })?;
        ensure!(started, "senicd did not start: {}", self.log());
        Ok(self)
    }

    /// Asks the daemon for its status. The control socket of a daemon in an emulated machine cannot
    /// be reached from the host, so there `senicctl` asks.
    pub fn status(&self) -> Result<Status> {
        if let Some(guest) = &self.guest {
            let mut ctl = guest.command(binary("senicctl")?);
            let output =
                ctl.arg("--socket").arg(&self.socket).args(["status", "--json"]).output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            return Ok(serde_json::from_slice(&output.stdout)?);
        }
        let (_, mut files) = Client::new(&self.socket).ask(&Request::Status)?.reply()?;
        Ok(read_document(files.pop().context("no status came")?)?)
    }

    /// Polls the status until `wanted` accepts it, and returns that status. On a timeout the error
    /// holds `what`, the latest status and the log.
    pub fn wait_for(&self, what: &str, wanted: impl Fn(&Status) -> bool) -> Result<Status> {
        let found = wait_until(what, self.timeout(), || self.status().ok().filter(&wanted));
        found.with_context(|| format!("{:?}\n{}", self.status(), self.log()))
    }

    /// How long to wait for something that the daemon does in milliseconds, or in seconds under
    /// emulation.
    fn timeout(&self) -> Duration {
        if self.guest.is_some() { 3 * WAIT_TIMEOUT } else { WAIT_TIMEOUT }
    }

    /// The ids of the supervisor's children, oldest first. There are two during an upgrade.
    pub fn children(&self) -> Result<Vec<u32>> {
        let pid = self.process.0.id();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))?;
        Ok(children.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
    }

    /// The id of the process that runs the node. The first release has no supervisor.
    pub fn pid(&self) -> Result<u32> {
        ensure!(self.guest.is_none(), "the daemon is in an emulated machine");
        Ok(self.children()?.pop().unwrap_or(self.process.0.id()))
    }

    /// Sends a signal to the process that runs the node, as SIGSTOP needs.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid()?.cast_signed()), signal)?)
    }

    /// Sends the supervisor SIGKILL, and waits until the daemon has died of that.
    pub fn kill(&mut self) -> Result<()> {
        let is_running = self.process.0.try_wait()?.is_none();
        let children = if is_running { self.children()? } else { Vec::new() };
        let open = |&pid: &u32| {
            RawPid::from_raw(pid.cast_signed())
                .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok())
        };
        let daemons = Vec::from_iter(children.iter().filter_map(open));
        self.process.signal(Signal::SIGKILL)?;
        self.process.finish(self.timeout())?;
        for daemon in daemons {
            let exited = poll(
                &mut [PollFd::new(&daemon, PollFlags::IN)],
                Some(&self.timeout().try_into()?),
            )?;
            ensure!(exited == 1, "the daemon has outlived its supervisor");
        }
        Ok(())
    }

    /// The peak resident memory of the daemon (`VmHWM`), in bytes.
    pub fn peak_memory(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()?))?;
        let line =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
    }

    /// Returns how many descriptors the daemon has open, and its resident memory in bytes.
    pub fn resource_usage(&self) -> Result<(usize, u64)> {
        let folder = PathBuf::from(format!("/proc/{}", self.pid()?));
        let pages = fs::read_to_string(folder.join("statm"))?;
        let resident: u64 = pages.split(' ').nth(1).context("no resident size")?.parse()?;
        Ok((folder.join("fd").read_dir()?.count(), resident << 12))
    }

    /// Detaches the daemon's BPF programs from their interfaces behind its back, and returns how many
    /// links that were.
    pub fn detach_programs(&self) -> Result<usize> {
        let pid = self.pid()?;
        let script = format!(
            "for id in $(cat /proc/{pid}/fdinfo/* | sed -n 's/^link_id://p'); do bpftool link detach id $id && echo; done"
        );
        Ok(shell(Command::new("sh"), &script)?.lines().count())
    }

    /// Everything that the daemon has logged so far.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Stops the daemon with SIGTERM, and fails unless it exits successfully.
    pub fn stop(&mut self) -> Result<()> {
        let status = self.process.stop(self.timeout())?;
        ensure!(status.success(), "senicd ended with {status}: {}", self.log());
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.kill();
        if std::thread::panicking() {
            eprintln!("{}:\n{}", self.log.display(), self.log());
        }
    }
}
