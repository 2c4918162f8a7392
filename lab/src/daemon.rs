//! A running `senicd`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use senic::Client;
use senic_ipc::control::{Request, read_document};
use senic_ipc::status::Status;

use crate::lab::PATIENCE;
use crate::{Guest, Process, binary, wait_until};

pub struct Daemon {
    pub process: Process,
    pub(crate) socket: PathBuf,
    /// The emulated machine that it runs in, if any.
    pub(crate) guest: Option<Arc<Guest>>,
    pub(crate) log: PathBuf,
}

impl Daemon {
    pub(crate) fn answering(mut self) -> Result<Self> {
        let started = wait_until("senicd", self.timeout(), || match self.process.0.try_wait() {
            Ok(None) => self.status().ok().map(|_| true),
            _ => Some(false),
        })?;
        ensure!(started, "senicd did not start: {}", self.log());
        Ok(self)
    }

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

    pub fn wait_for(&self, what: &str, wanted: impl Fn(&Status) -> bool) -> Result<Status> {
        let found = wait_until(what, self.timeout(), || self.status().ok().filter(&wanted));
        found.with_context(|| format!("{:?}\n{}", self.status(), self.log()))
    }

    /// For what the daemon does in milliseconds, or in seconds under emulation.
    fn timeout(&self) -> Duration {
        if self.guest.is_some() { 3 * PATIENCE } else { PATIENCE }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Stops it with SIGTERM, and fails unless it ends cleanly.
    pub fn stop(&mut self) -> Result<()> {
        let status = self.process.stop(self.timeout())?;
        ensure!(status.success(), "senicd ended with {status}: {}", self.log());
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}:\n{}", self.log.display(), self.log());
        }
    }
}
