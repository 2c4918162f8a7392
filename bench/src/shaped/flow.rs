//! Traffic that runs in the background, with a thread on each node's core.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use core_affinity::CoreId;
use senic_lab::Pattern;

use super::stack::{Ends, Stream};

/// The length of a ping, and of its answer.
const PING_BYTES: usize = 64;
/// The pause between an answer and the next ping.
const PING_PAUSE: Duration = Duration::from_micros(200);

/// One stream from node 0 to node 1, as fast as it goes.
pub(super) struct Bulk {
    state: Arc<FlowState>,
    /// The sending thread, and the receiving thread.
    threads: [JoinHandle<io::Result<()>>; 2],
}

/// The state that a bulk stream's threads share with the thread that measures.
#[derive(Default)]
struct FlowState {
    /// Tells both threads to return.
    stopped: AtomicBool,
    /// Bytes that have arrived and been checked.
    received: AtomicU64,
    /// The longest time between two reads, in nanoseconds.
    stall: AtomicU64,
}

/// Runs `job` on a new thread, pinned to the core `id`.
fn spawn<T: Send + 'static>(id: usize, job: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::spawn(move || {
        core_affinity::set_for_current(CoreId { id });
        job()
    })
}

impl Bulk {
    pub(super) fn start([mut client, server]: Ends, cores: [usize; 2]) -> Self {
        let state = Arc::<FlowState>::default();
        let (sending, receiving) = (state.clone(), state.clone());
        let send = move || {
            let mut offsets =
                (0..).step_by(Pattern::LONGEST).take_while(|_| !sending.stopped.load(Relaxed));
            offsets
                .try_for_each(|offset| client.write_all(Pattern::piece(offset, Pattern::LONGEST)))
        };
        Self {
            state,
            threads: [spawn(cores[0], send), spawn(cores[1], move || drain(server, &receiving))],
        }
    }

    pub(super) fn received(&self) -> u64 {
        self.state.received.load(Relaxed)
    }

    /// Returns the longest time between two reads since the previous call.
    pub(super) fn take_stall(&self) -> Duration {
        Duration::from_nanos(self.state.stall.swap(0, Relaxed))
    }

    /// Stops the stream. Returns an error if the stream had already failed or delivered a wrong
    /// byte.
    pub(super) fn stop(self) -> Result<()> {
        let failed = self.threads.iter().any(JoinHandle::is_finished);
        self.state.stopped.store(true, Relaxed);
        let [sent, received] =
            self.threads.map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked")));
        // After the stop, either side may find the other gone.
        if failed { Ok(received?.and(sent?)?) } else { Ok(()) }
    }
}

/// Reads and checks the stream until it is stopped.
fn drain(mut stream: Box<dyn Stream>, state: &FlowState) -> io::Result<()> {
    let (mut buffer, mut offset, mut last) = (vec![0; Pattern::LONGEST], 0, Instant::now());
    while !state.stopped.load(Relaxed) {
        let len = Some(stream.read(&mut buffer)?)
            .filter(|&len| len > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        Pattern::check(offset, &buffer[..len])?;
        offset += len as u64;
        let before = std::mem::replace(&mut last, Instant::now());
        state.stall.fetch_max((last - before).as_nanos() as u64, Relaxed);
        state.received.store(offset, Relaxed);
    }
    Ok(())
}

/// Each flow's goodput over the next `time`, in Gb/s.
pub(super) fn goodputs<const N: usize>(flows: [&Bulk; N], time: Duration) -> [f64; N] {
    let (start, before) = (Instant::now(), flows.map(Bulk::received));
    thread::sleep(time);
    let seconds = start.elapsed().as_secs_f64();
    std::array::from_fn(|index| (flows[index].received() - before[index]) as f64 * 8e-9 / seconds)
}

/// Plays ping-pong for `time`, and returns the round trips in ascending order.
pub(super) fn ping(
    [mut client, mut server]: Ends,
    cores: [usize; 2],
    time: Duration,
) -> Result<Vec<Duration>> {
    let echo = spawn(cores[1], move || {
        let mut message = [0; PING_BYTES];
        while server.read_exact(&mut message).and_then(|()| server.write_all(&message)).is_ok() {}
    });
    let ask = spawn(cores[0], move || {
        let (end, mut answer, mut times) = (Instant::now() + time, [0; PING_BYTES], Vec::new());
        while times.is_empty() || Instant::now() < end {
            let (start, offset) = (Instant::now(), times.len() as u64);
            client.write_all(Pattern::piece(offset, PING_BYTES))?;
            client.read_exact(&mut answer)?;
            times.push(start.elapsed());
            Pattern::check(offset, &answer)?;
            thread::sleep(PING_PAUSE);
        }
        times.sort();
        Ok(times)
    });
    let times = ask.join().and_then(|times| echo.join().map(|()| times));
    times.map_err(|_| anyhow!("a thread panicked"))?
}
