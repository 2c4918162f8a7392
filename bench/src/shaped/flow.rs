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

/// Bytes in a ping, and the pause after its answer.
const PING: usize = 64;
const PING_PAUSE: Duration = Duration::from_micros(200);

/// One stream from node 0 to node 1, as fast as it goes.
pub(super) struct Bulk {
    gauges: Arc<Gauges>,
    threads: [JoinHandle<io::Result<()>>; 2],
}

#[derive(Default)]
struct Gauges {
    stopped: AtomicBool,
    received: AtomicU64,
    /// The longest time between two reads, in nanoseconds.
    stall: AtomicU64,
}

fn spawn<T: Send + 'static>(id: usize, job: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::spawn(move || {
        core_affinity::set_for_current(CoreId { id });
        job()
    })
}

impl Bulk {
    pub(super) fn start([mut near, far]: Ends, cores: [usize; 2]) -> Self {
        let gauges = Arc::<Gauges>::default();
        let (sending, receiving) = (gauges.clone(), gauges.clone());
        let send = move || {
            let mut offsets =
                (0..).step_by(Pattern::LONGEST).take_while(|_| !sending.stopped.load(Relaxed));
            offsets.try_for_each(|offset| near.write_all(Pattern::piece(offset, Pattern::LONGEST)))
        };
        Self {
            gauges,
            threads: [spawn(cores[0], send), spawn(cores[1], move || drain(far, &receiving))],
        }
    }

    pub(super) fn received(&self) -> u64 {
        self.gauges.received.load(Relaxed)
    }

    /// Since the last call.
    pub(super) fn take_stall(&self) -> Duration {
        Duration::from_nanos(self.gauges.stall.swap(0, Relaxed))
    }

    /// Fails if the stream has, or had a wrong byte.
    pub(super) fn stop(self) -> Result<()> {
        let failed = self.threads.iter().any(JoinHandle::is_finished);
        self.gauges.stopped.store(true, Relaxed);
        let [sent, received] =
            self.threads.map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked")));
        // After the stop, either side may find the other gone.
        if failed { Ok(received?.and(sent?)?) } else { Ok(()) }
    }
}

fn drain(mut stream: Box<dyn Stream>, gauges: &Gauges) -> io::Result<()> {
    let (mut buffer, mut offset, mut last) = (vec![0; Pattern::LONGEST], 0, Instant::now());
    while !gauges.stopped.load(Relaxed) {
        let len = Some(stream.read(&mut buffer)?)
            .filter(|&len| len > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        Pattern::check(offset, &buffer[..len])?;
        offset += len as u64;
        let before = std::mem::replace(&mut last, Instant::now());
        gauges.stall.fetch_max((last - before).as_nanos() as u64, Relaxed);
        gauges.received.store(offset, Relaxed);
    }
    Ok(())
}

/// Each flow's goodput over the next `time`, in Gb/s.
pub(super) fn goodputs<const N: usize>(flows: [&Bulk; N], time: Duration) -> [f64; N] {
    let (start, before) = (Instant::now(), flows.map(Bulk::received));
    thread::sleep(time);
    let seconds = start.elapsed().as_secs_f64();
    std::array::from_fn(|place| (flows[place].received() - before[place]) as f64 * 8e-9 / seconds)
}

/// Plays ping-pong for `time`, and returns the round trips in ascending order.
pub(super) fn ping(
    [mut near, mut far]: Ends,
    cores: [usize; 2],
    time: Duration,
) -> Result<Vec<Duration>> {
    let echo = spawn(cores[1], move || {
        let mut message = [0; PING];
        while far.read_exact(&mut message).and_then(|()| far.write_all(&message)).is_ok() {}
    });
    let ask = spawn(cores[0], move || {
        let (end, mut answer, mut times) = (Instant::now() + time, [0; PING], Vec::new());
        while times.is_empty() || Instant::now() < end {
            let (start, offset) = (Instant::now(), times.len() as u64);
            near.write_all(Pattern::piece(offset, PING))?;
            near.read_exact(&mut answer)?;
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
