//! What is done to a running bulk stream, and what is read off.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use senic::Class;

use super::flow::{Bulk, goodputs, ping};
use super::stack::{Running, Stack};

/// A stream has recovered when it has this share of its earlier goodput for one glance.
const RECOVERED: f64 = 0.8;
const GLANCE: Duration = Duration::from_millis(100);

/// A stream that has not recovered by then gets this as its figure.
const NEVER_RECOVERS: Duration = Duration::from_secs(5);

/// Long enough for senic to find the rail down, and for MPTCP's longest stalls.
const OUTAGE: Duration = Duration::from_millis(800);

#[derive(Clone, Copy)]
pub(super) enum Exercise {
    /// With this share of packets lost on each of the first two rails, in both directions.
    Bulk([f64; 2]),
    /// The second rail drops everything for a while.
    Cut,
    /// All rails start to drop frames of over 1,400 bytes, without a word.
    BlackHole,
    /// A 64-byte ping-pong runs beside it.
    Ping,
    /// A TCP stream runs beside it.
    Rival(Stack),
}

impl Exercise {
    pub(super) fn metrics(self) -> &'static [&'static str] {
        match self {
            Self::Bulk(_) => &["gbit_s"],
            Self::Cut => &["stall_ms", "recovery_ms"],
            Self::BlackHole => &["recovery_ms"],
            Self::Ping => &["rtt_p50_us", "rtt_p99_us", "gbit_s"],
            Self::Rival(_) => &["gbit_s", "rival_gbit_s"],
        }
    }

    /// Returns a value for each metric.
    pub(super) fn run(self, running: &Running, time: Duration) -> Result<Vec<f64>> {
        let bulk = Bulk::start(running.connect(running.stack, Class::Bulk)?, running.cores);
        sleep(time / 2);
        let figures = self.observe(running, &bulk, time);
        bulk.stop().and(figures)
    }

    fn observe(self, running: &Running, bulk: &Bulk, time: Duration) -> Result<Vec<f64>> {
        let (switch, rails) = (running.lab.switch()?, running.lab.nodes[0].addresses.len());
        Ok(match self {
            Self::Bulk(loss) => {
                for (rail, share) in loss.into_iter().enumerate().filter(|&(_, share)| share > 0.0)
                {
                    switch.set_loss(rail, share)?;
                }
                goodputs([bulk], time).into()
            }
            Self::Cut => {
                let [before] = goodputs([bulk], 2 * GLANCE);
                bulk.take_stall();
                switch.set_loss(1, 1.0)?;
                sleep(OUTAGE);
                let repair = Instant::now();
                switch.set_loss(1, 0.0)?;
                let recovery = recovery(bulk, before, repair);
                vec![bulk.take_stall().as_secs_f64() * 1e3, recovery]
            }
            Self::BlackHole => {
                let ([before], start) = (goodputs([bulk], 2 * GLANCE), Instant::now());
                (0..rails)
                    .try_for_each(|rail| switch.filter(rail, 0..2, "meta length > 1400 drop"))?;
                vec![recovery(bulk, before, start)]
            }
            Self::Ping => {
                let ends = running.connect(running.stack, Class::Latency)?;
                let (start, before) = (Instant::now(), bulk.received());
                let times = ping(ends, running.cores, 2 * time)?;
                let goodput =
                    (bulk.received() - before) as f64 * 8e-9 / start.elapsed().as_secs_f64();
                let [p50, p99] =
                    [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6);
                vec![p50, p99, goodput]
            }
            Self::Rival(stack) => {
                // With a full queue the shaper's timers take nearly a whole core, and starve either
                // flow that runs beside them. So the rival shares the other core with the workers.
                switch.set_core(0, Some(running.cores[0]))?;
                let rival =
                    Bulk::start(running.connect(stack, Class::Bulk)?, [running.cores[1]; 2]);
                sleep(time);
                let rates = goodputs([bulk, &rival], 2 * time);
                switch.set_core(0, None)?;
                rival.stop().map(|()| rates.into())?
            }
        })
    }
}

/// Milliseconds from `since` to the end of the first glance at which the stream has recovered.
fn recovery(bulk: &Bulk, before: f64, since: Instant) -> f64 {
    while goodputs([bulk], GLANCE)[0] < RECOVERED * before && since.elapsed() < NEVER_RECOVERS {}
    since.elapsed().min(NEVER_RECOVERS).as_secs_f64() * 1e3
}
