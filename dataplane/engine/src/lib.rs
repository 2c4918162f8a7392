//! senic's threads: the workers that move packets, and the control thread beside them.
//!
//! `senicd` runs this engine for all programs on a node. A program that wants the lowest latency
//! can [`embed`](Engine::embed) it instead, and then owns the rails itself:
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = senic_engine::Engine::embed("a.toml")?;
//! let mut channel = engine.client().connect("b", 9000)?;
//! channel.send(b"hello")?;
//! channel.finish()?;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod caller;
mod clock;
mod control;
mod cosched;
mod embedded;
mod filter;
mod hand_over;
mod keys;
mod messages;
mod network;
mod privilege;
mod rings;
mod runtime;
mod start;
mod tunnel;
mod waker;
mod worker;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

#[doc(hidden)]
pub use hand_over::{Listeners, Predecessor, Supervised};
use senic_config::Config;
#[doc(hidden)]
pub use start::{Threads, check, mistakes};

use self::embedded::Embedded;

/// senic inside this process, with one worker for all rails.
///
/// The worker runs on whichever thread waits on a channel, so a message crosses no thread on its
/// way. What is written leaves at the next wait or `flush`, and at every 56 KiB. While no thread
/// does either, a background progress thread runs the worker, so peers stay connected.
///
/// Dropping the engine fails its open channels, after up to a second for closed ones to drain.
/// An engine does not work in the child of a `fork`: calls there return an error.
pub struct Engine {
    /// The worker, shared with the clients and the progress thread.
    embedded: Arc<Embedded>,
    /// The control and progress threads. `None` only while the child of a fork drops the engine.
    threads: Option<Threads>,
}

impl Engine {
    /// Starts an engine from a configuration file like the daemon's. The keys `cores`, `socket`,
    /// `metrics` and `[tunnel]` are ignored.
    pub fn embed(config: impl AsRef<Path>) -> io::Result<Self> {
        let config = Config::load(config.as_ref());
        let config = config.map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        let (control, mut worker_loops) =
            start::assemble(&Config { tunnel: None, ..config }, None, None)?;
        let mut threads = Threads::new(control)?;
        let embedded = Arc::new(Embedded::new(worker_loops.pop(), threads.runtime.clone())?);
        let progress = embedded.clone();
        threads.workers.push(spawn("senic-progress", move || progress.run_progress_thread())?);
        Ok(Self { embedded, threads: Some(threads) })
    }

    /// Returns a client that opens and accepts channels, just as a client of the daemon does.
    pub fn client(&self) -> senic::Client {
        senic::Client::embedded(self.embedded.clone())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !self.embedded.fork_guard.is_this_process() {
            // The threads are the parent's, and so is the decision to stop.
            std::mem::forget(self.threads.take());
        }
    }
}

/// Starts a named thread.
fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(run)
}

/// Prefixes an error's message with the object that it concerns, and keeps the error's kind.
fn with_context(object: impl std::fmt::Display, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{object}: {error}"))
}
