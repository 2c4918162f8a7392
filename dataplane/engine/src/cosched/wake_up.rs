//! What it costs on this host to put a thread to sleep on a doorbell, and to wake it.

use std::io;
use std::time::{Duration, Instant};

use senic_ipc::Doorbell;

const ROUNDS: usize = 15;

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
