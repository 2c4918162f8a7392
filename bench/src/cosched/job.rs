//! One rank of a parallel job, as a process of its own. Two ranks make the ring.
//!
//! The process prints `listening`, and then `ready` when its channel is open. The job starts when
//! stdin ends. At the end the process prints two times in seconds: the total, and the part spent on
//! communication.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use senic::Client;
use senic_lab::Pattern;

use crate::trial::SETUP_TIMEOUT;

/// The parameters of one rank's process, which are passed as JSON in `--rank`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Rank {
    /// The control socket of the daemon on the rank's node.
    pub(super) socket: PathBuf,
    /// The rank's number, 0 or 1, which is also its node's. Rank 0 connects, and rank 1 accepts.
    pub(super) number: usize,
    pub(super) port: u16,
    pub(super) work: Work,
}

/// The size of a job. In each step a rank computes, sends a message to the next rank of the ring,
/// and receives one from the previous rank.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Work {
    pub(super) steps: u64,
    /// Iterations of [`compute`] in each step.
    pub(super) iterations: u64,
    /// The length of each message.
    pub(super) bytes: usize,
}

/// Burns CPU time in proportion to `iterations`. The loop touches no memory, so it takes the same
/// CPU time whenever it runs.
#[inline(never)]
pub(super) fn compute(seed: u64, iterations: u64) -> u64 {
    let step = |value: u64, _| (value ^ value >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    std::hint::black_box((0..iterations).fold(std::hint::black_box(seed), step))
}

/// Runs the rank that this JSON describes.
pub(crate) fn run(rank: &str) -> Result<()> {
    let Rank { socket, number, port, work } = serde_json::from_str(rank)?;
    ensure!(work.bytes <= Pattern::LONGEST, "the message is too long");
    let client = Client::new(socket);
    let mut listener = client.listen(port)?;
    listener.set_timeout(Some(SETUP_TIMEOUT));
    println!("listening");
    let mut channel = if number == 0 { client.connect("b", port) } else { listener.accept() }?;
    println!("ready");
    io::stdin().read_to_end(&mut Vec::new())?;

    let (start, mut computing, mut sum, mut message) =
        (Instant::now(), Duration::ZERO, 1, Vec::new());
    for step in 0..work.steps {
        let before = Instant::now();
        sum = compute(sum, work.iterations);
        computing += before.elapsed();
        channel.send(Pattern::piece(step, work.bytes))?;
        ensure!(
            channel.recv(&mut message)? && message == Pattern::piece(step, work.bytes),
            "a wrong message"
        );
    }
    channel.send(&sum.to_be_bytes())?;
    ensure!(channel.recv(&mut message)? && message == sum.to_be_bytes(), "the ranks' sums differ");
    println!("{} {}", start.elapsed().as_secs_f64(), (start.elapsed() - computing).as_secs_f64());
    Ok(())
}
