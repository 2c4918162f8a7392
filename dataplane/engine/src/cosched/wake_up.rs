//! Measures how long it takes on this host to wake a thread that sleeps on a doorbell.

use std::io;
use std::time::{Duration, Instant};

use senic_ipc::Doorbell;

/// How many round trips are timed.
const ROUNDS: usize = 15;

/// Returns half of the median round trip between two threads that ring each other's doorbell.
pub(super) fn measure() -> io::Result<Duration> {
    let (ours, theirs) = Doorbell::pair()?;
    let echo = crate::spawn("senic-echo", move || {
        while theirs.listen(None) {
            theirs.ring();
        }
    })?;
    let mut times = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        ours.ring();
        ours.listen(None);
        start.elapsed()
    });
    drop(ours);
    let _ = echo.join();
    times.sort_unstable();
    Ok(times[ROUNDS / 2] / 2)
}
