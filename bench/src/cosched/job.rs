//! One rank of a parallel job, as a process of its own. Two ranks make the ring.
//!
//! It says when its channel is open, starts when stdin ends, and then prints its seconds in all and
//! in communication.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use senic::Client;
use senic_lab::Pattern;

use crate::trial::PATIENCE;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Rank {
    pub(super) socket: PathBuf,
    /// Rank 0 connects.
    pub(super) number: usize,
    pub(super) port: u16,
    pub(super) work: Work,
}

/// Each step computes, sends a message to the next rank, and receives one from the last.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Work {
    pub(super) steps: u64,
    pub(super) iterations: u64,
    pub(super) bytes: usize,
}

/// Takes the same CPU time whenever it runs, and touches no memory.
#[inline(never)]
pub(super) fn compute(seed: u64, iterations: u64) -> u64 {
    let step = |value: u64, _| (value ^ value >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    std::hint::black_box((0..iterations).fold(std::hint::black_box(seed), step))
}

pub(crate) fn run(rank: &str) -> Result<()> {
    let Rank { socket, number, port, work } = serde_json::from_str(rank)?;
    ensure!(work.bytes <= Pattern::LONGEST, "the message is too long");
    let client = Client::new(socket);
    let mut listener = client.listen(port)?;
    listener.set_timeout(Some(PATIENCE));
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
