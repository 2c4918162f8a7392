//! Takes a core away from everything else at regular intervals, as a hypervisor does.

use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use core_affinity::CoreId;

/// The core is taken for [`STOLEN`] in each such period.
const PERIOD: Duration = Duration::from_millis(10);
const STOLEN: Duration = Duration::from_millis(1);

/// Turns the calling thread into a real-time one on `core`, and steals that core until `stopped`. The
/// thefts begin at a random point of the period, so that two cores are seldom away together.
pub(crate) fn steal(core: usize, stopped: &AtomicBool) -> Result<()> {
    ensure!(core_affinity::set_for_current(CoreId { id: core }), "cannot pin a thread");
    let thread = rustix::thread::gettid().as_raw_nonzero().to_string();
    let status = Command::new("chrt").args(["--fifo", "--pid", "1", &thread]).status()?;
    ensure!(status.success(), "chrt cannot make a real-time thread");
    let mut next = Instant::now() + PERIOD.mul_f64(rand::random());
    while !stopped.load(Relaxed) {
        std::thread::sleep(next.saturating_duration_since(Instant::now()));
        let start = Instant::now();
        while start.elapsed() < STOLEN {}
        next = (next + PERIOD).max(start + 2 * STOLEN);
    }
    Ok(())
}
