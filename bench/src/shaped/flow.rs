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

/// One stream to node 1, as fast as it goes.
pub(crate) struct Bulk {
    state: Arc<FlowState>,
    /// The sending thread, and the receiving thread.
    threads: [JoinHandle<io::Result<()>>; 2],
}

/// The state that a bulk stream's threads share with the thread that measures.
struct FlowState {
    start: Instant,
    /// Tells both threads to return.
    stopped: AtomicBool,
    /// Bytes that have arrived and been checked.
    received: AtomicU64,
    /// When the last read returned, in nanoseconds from `start`.
    read_at: AtomicU64,
    /// The longest time between two reads, in nanoseconds.
    stall: AtomicU64,
}

impl FlowState {
    /// Ends the current interval without a read, and counts it towards `stall`.
    fn end_interval(&self) {
        let now = self.start.elapsed().as_nanos() as u64;
        self.stall.fetch_max(now.saturating_sub(self.read_at.swap(now, Relaxed)), Relaxed);
    }
}

/// Runs `job` on a new thread, pinned to the core `id`.
fn spawn<T: Send + 'static>(id: usize, job: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::spawn(move || {
        core_affinity::set_for_current(CoreId { id });
        job()
    })
}

impl Bulk {
    pub(crate) fn start([mut client, server]: Ends, cores: [usize; 2]) -> Self {
        let (start, (stopped, received, read_at, stall)) = (Instant::now(), Default::default());
        let state = Arc::new(FlowState { start, stopped, received, read_at, stall });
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

    /// Bytes that have arrived and been checked.
    pub(crate) fn received(&self) -> u64 {
        self.state.received.load(Relaxed)
    }

    /// Returns the longest time without a read since the previous call.
    pub(crate) fn take_stall(&self) -> Duration {
        self.state.end_interval();
        Duration::from_nanos(self.state.stall.swap(0, Relaxed))
    }

    /// Stops the stream. Returns an error if the stream had already failed or delivered a wrong
    /// byte.
    pub(crate) fn stop(self) -> Result<()> {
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
    let (mut buffer, mut offset) = (vec![0; Pattern::LONGEST], 0);
    while !state.stopped.load(Relaxed) {
        let len = Some(stream.read(&mut buffer)?)
            .filter(|&len| len > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        Pattern::check(offset, &buffer[..len])?;
        offset += len as u64;
        state.end_interval();
        state.received.store(offset, Relaxed);
    }
    Ok(())
}

/// Runs `job`, and returns each flow's goodput meanwhile, in Gb/s, with the job's result.
pub(super) fn goodputs_during<T>(flows: &[&Bulk], job: impl FnOnce() -> T) -> (Vec<f64>, T) {
    let (start, before) =
        (Instant::now(), Vec::from_iter(flows.iter().map(|flow| flow.received())));
    let result = job();
    let seconds = start.elapsed().as_secs_f64();
    let goodput =
        |(flow, before): (&&Bulk, u64)| (flow.received() - before) as f64 * 8e-9 / seconds;
    (flows.iter().zip(before).map(goodput).collect(), result)
}

/// Each flow's goodput over the next `time`, in Gb/s.
pub(super) fn goodputs(flows: &[&Bulk], time: Duration) -> Vec<f64> {
    goodputs_during(flows, || thread::sleep(time)).0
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
