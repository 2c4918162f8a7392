//! `senicctl send` on one node and `senicctl listen` on another, with a known stream between.

use std::process::{ChildStdin, ChildStdout};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{Daemon, Node, Pattern, Process};

/// How long either program may take to end once its stream has.
const ENDING: Duration = Duration::from_secs(60);

pub struct Transfer {
    pub sender: Process,
    pub listener: Process,
}

impl Transfer {
    /// `daemon` is that of `to`. `flags` are for `send`.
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

    /// The sender's input and the listener's output.
    pub fn pipes(&mut self) -> Result<(ChildStdin, ChildStdout)> {
        self.sender.0.stdin.take().zip(self.listener.0.stdout.take()).context("the pipes are taken")
    }

    /// Sends `len` bytes, and fails unless all arrive intact and both programs succeed. Tells
    /// `progress` how many have arrived.
    pub fn run(mut self, len: u64, progress: impl FnMut(u64)) -> Result<()> {
        let (input, output) = self.pipes()?;
        let writer = std::thread::spawn(move || Pattern::write(input, len));
        let arrived = Pattern::read(output, progress)?;
        for process in [&mut self.sender, &mut self.listener] {
            let (status, errors) = process.finish(ENDING)?;
            ensure!(status.success(), "{status} after {arrived} bytes: {errors}");
        }
        writer.join().map_err(|_| anyhow!("a thread panicked"))??;
        ensure!(arrived == len, "{arrived} of {len} bytes arrived");
        Ok(())
    }
}
