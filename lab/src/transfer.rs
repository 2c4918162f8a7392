//! A transfer of the test stream from `senicctl send` on one node to `senicctl listen` on another.

use std::process::{ChildStdin, ChildStdout};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{Daemon, Node, Pattern, Process};

/// How long either program may take to exit after its stream has ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The two running programs of a transfer.
pub struct Transfer {
    /// `senicctl send`, which sends what is written to its stdin.
    pub sender: Process,
    /// `senicctl listen`, which writes what it receives to its stdout.
    pub listener: Process,
}

impl Transfer {
    /// Starts the listener on `to`, waits until `daemon` shows it on `port`, and then starts the
    /// sender on `from`. `daemon` must be the daemon of `to`. `flags` are extra arguments for
    /// `senicctl send`.
    pub fn start(
        from: &Node,
        to: &Node,
        daemon: &Daemon,
        port: u16,
        flags: &[&str],
    ) -> Result<Self> {
        let listener = to.ctl(&["listen", &port.to_string()])?;
        daemon.wait_for("the listener", |status| status.listeners.contains(&port))?;
        let sender = from.ctl(&[&["send", &to.name, &port.to_string()], flags].concat())?;
        Ok(Self { sender, listener })
    }

    /// Takes the sender's stdin and the listener's stdout. Only the first call succeeds.
    pub fn pipes(&mut self) -> Result<(ChildStdin, ChildStdout)> {
        self.sender.0.stdin.take().zip(self.listener.0.stdout.take()).context("the pipes are taken")
    }

    /// Sends `len` bytes of [`Pattern`], and fails unless all arrive intact and both programs
    /// succeed. Calls `progress` with the number of bytes that have arrived so far.
    pub fn run(mut self, len: u64, progress: impl FnMut(u64)) -> Result<()> {
        let (input, output) = self.pipes()?;
        let writer = std::thread::spawn(move || Pattern::write(input, len));
        let arrived = Pattern::read(output, progress)?;
        for process in [&mut self.sender, &mut self.listener] {
            let (status, errors) = process.finish(EXIT_TIMEOUT)?;
            ensure!(status.success(), "{status} after {arrived} bytes: {errors}");
        }
        writer.join().map_err(|_| anyhow!("a thread panicked"))??;
        ensure!(arrived == len, "{arrived} of {len} bytes arrived");
        Ok(())
    }
}
