//! A running `mpirun` or rank, and what it has printed.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::{Process, wait_until};

/// A program whose stdout and stderr are kept. Every error holds its command line and its output.
/// Dropping this kills the program; the ranks of an `mpirun` then end, as they have lost their
/// launcher.
pub struct Job {
    pub process: Process,
    /// How errors name the program.
    name: String,
    /// Receives stdout and stderr.
    log: NamedTempFile,
}

impl Job {
    pub fn start(command: &mut Command, name: String) -> Result<Self> {
        let log = tempfile::Builder::new().prefix("senic-job-").append(true).tempfile()?;
        command.stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        Ok(Self { process: Process::spawn(command)?, name, log })
    }

    /// Everything that the job has printed so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    /// Waits up to `limit` for a line that starts with `prefix`, and returns the rest of that line.
    /// Fails at once if the job ends without one.
    pub fn wait_for_line(&mut self, prefix: &str, limit: Duration) -> Result<String> {
        let found = wait_until(&format!("the line {prefix:?}"), limit, || {
            let (has_ended, output) =
                (!matches!(self.process.0.try_wait(), Ok(None)), self.output());
            let mut lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
            let rest = lines.find_map(|line| line.strip_prefix(prefix)).map(String::from);
            (has_ended || rest.is_some()).then_some(rest)
        });
        let found = found.and_then(|rest| rest.with_context(|| format!("no line {prefix:?}")));
        found.with_context(|| self.describe())
    }

    /// Waits up to `limit` for the job to succeed, and returns its output.
    pub fn finish(&mut self, limit: Duration) -> Result<String> {
        let (status, _) = self.process.finish(limit).with_context(|| self.describe())?;
        ensure!(status.success(), "{status}: {}", self.describe());
        Ok(self.output())
    }

    fn describe(&self) -> String {
        format!("{}\n{}", self.name, self.output())
    }
}
