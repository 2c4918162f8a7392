//! The soak test: three nodes carry checked streams through random faults, for 20 minutes or for as
//! many minutes as the argument gives.
//!
//! The time is divided into rounds. After each round all streams end, and each daemon's memory and
//! open descriptors are measured, to find leaks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use nix::sys::signal::Signal;
use rand::{random_bool, random_range};
use senic_lab::{Daemon, Lab, Layout, Pattern, Setup, Transfer};

const NODES: usize = 3;
/// How many streams run at the same time.
const STREAMS: usize = 4;
const ROUNDS: u32 = 10;

/// How many bytes a daemon's resident memory may grow by after the warm-up rounds.
const MAX_GROWTH_BYTES: u64 = 4 << 20;
/// The number of initial rounds in which a daemon may grow freely, as it first touches its buffers.
const WARM_UP_ROUNDS: usize = 3;

/// The test network and the state that the test's threads share.
struct Soak {
    /// Each node's daemon, by node index.
    daemons: Vec<Daemon>,
    lab: Lab,
    /// The senic port that the next stream uses.
    next_port: AtomicU16,
    counters: Counters,
}

/// What the test has done since it started.
#[derive(Debug, Default)]
struct Counters {
    /// Streams that ran to their end and arrived intact.
    streams: AtomicU64,
    /// Bytes in the streams that ran to their end.
    bytes: AtomicU64,
    /// Streams of which one end was killed on purpose.
    killed: AtomicU64,
    /// Faults that were injected and then repaired.
    faults: AtomicU64,
    /// Key rotations that were requested.
    rotations: AtomicU64,
    /// Configuration reloads that were requested.
    reloads: AtomicU64,
}

/// Runs checked streams between three nodes through random faults, and looks for leaks. Needs root.
#[derive(Parser)]
#[command(name = "senic-soak", version)]
struct Arguments {
    /// How long to run
    #[arg(default_value_t = 20)]
    minutes: u16,
}

fn main() -> Result<()> {
    let round = Duration::from_secs(60) * Arguments::parse().minutes.into() / ROUNDS;
    let lab = Lab::wired(Layout { nodes: NODES, switched: true, ..Layout::default() })?;
    (0..2).try_for_each(|rail| lab.switch()?.shape(rail, 300))?;
    let daemons = lab.start_all(|_| Setup::new("xdp", "").with_tunnel())?;
    let (soak, mut usage_by_round) =
        (Soak { daemons, lab, next_port: 0.into(), counters: Counters::default() }, Vec::new());
    for number in 1..=ROUNDS {
        let usage = soak.round(Instant::now() + round)?;
        let shown = Vec::from_iter(usage.iter().map(|(files, bytes)| (files, bytes >> 10)));
        println!("round {number}: {:?}\n  descriptors and resident KiB: {shown:?}", soak.counters);
        usage_by_round.push(usage);
    }
    for later in &usage_by_round[WARM_UP_ROUNDS..] {
        let mut pairs = usage_by_round[WARM_UP_ROUNDS - 1].iter().zip(later);
        let is_flat = pairs
            .all(|(before, after)| after.0 == before.0 && after.1 <= before.1 + MAX_GROWTH_BYTES);
        ensure!(is_flat, "a daemon has grown");
    }
    println!("Every stream that was not killed arrived intact, and no daemon has grown.");
    Ok(())
}

impl Soak {
    /// Runs streams, faults and operator commands concurrently until `end`. Returns each daemon's
    /// number of open descriptors and resident bytes once its channels have closed.
    fn round(&self, end: Instant) -> Result<Vec<(usize, u64)>> {
        let jobs = [Self::stream as fn(&Self) -> Result<()>; STREAMS];
        thread::scope(|scope| {
            let repeat = |job: fn(&Self) -> Result<()>| {
                scope.spawn(move || {
                    while Instant::now() < end {
                        job(self)?;
                    }
                    anyhow::Ok(())
                })
            };
            let threads = Vec::from_iter(
                jobs.into_iter().chain([Self::inject_fault, Self::rotate_or_reload]).map(repeat),
            );
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
        })?;
        for daemon in &self.daemons {
            daemon.wait_for("the channels to close", |status| status.channels == 0)?;
        }
        // Give each daemon time to close the descriptors of the last status request.
        sleep(Duration::from_millis(200));
        self.daemons.iter().map(|daemon| daemon.process.resource_usage()).collect()
    }

    /// Runs one stream of random length and options between two random nodes. One stream in five is
    /// killed on the way.
    fn stream(&self) -> Result<()> {
        let from = random_range(0..NODES);
        let (to, port) =
            ((from + random_range(1..NODES)) % NODES, self.next_port.fetch_add(1, Relaxed));
        let flags: [&[_]; 4] =
            [&[], &["--redundant"], &["--class", "latency"], &["--window", "64KiB"]];
        let (nodes, flags) = (&self.lab.nodes, flags[random_range(0..flags.len())]);
        let transfer = Transfer::start(&nodes[from], &nodes[to], &self.daemons[to], port, flags)?;
        let len = random_range(1..1 << random_range(8..27));
        if random_bool(0.2) {
            self.counters.killed.fetch_add(1, Relaxed);
            return kill(transfer, len);
        }
        transfer.run(len, |_| {}).with_context(|| format!("from {from} to {to} with {flags:?}"))?;
        self.counters.streams.fetch_add(1, Relaxed);
        self.counters.bytes.fetch_add(len, Relaxed);
        Ok(())
    }

    /// Injects one random fault, repairs it after up to 2 s, and then pauses for up to 2 s.
    fn inject_fault(&self) -> Result<()> {
        let (rail, node, switch) =
            (random_range(0..2), &self.lab.nodes[random_range(0..NODES)], self.lab.switch()?);
        let kind = random_range(0..6);
        let set = |broken: bool| match kind {
            0 => self.lab.set_cut(rail, broken),
            1 => (0..2).try_for_each(|rail| self.lab.set_cut(rail, broken)),
            2 => switch.set_loss(rail, if broken { random_range(0.001..0.3) } else { 0.0 }),
            3 => switch.filter(rail, 0..NODES, if broken { "meta length > 1300 drop" } else { "" }),
            4 => node
                .namespace()?
                .sh(&format!("ip link set r{rail} {}", if broken { "down" } else { "up" }))
                .map(drop),
            _ => node
                .run(&format!("rail {} r{rail}", if broken { "disable" } else { "enable" }))
                .map(drop),
        };
        for broken in [true, false] {
            set(broken)?;
            sleep(Duration::from_millis(random_range(10..2000)));
        }
        self.counters.faults.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Pauses for up to 2 s, and then has a random node rotate its keys or reload changed settings.
    fn rotate_or_reload(&self) -> Result<()> {
        sleep(Duration::from_millis(random_range(10..2000)));
        let node = random_range(0..NODES);
        if random_bool(0.5) {
            self.counters.rotations.fetch_add(1, Relaxed);
            return self.lab.nodes[node].run("key rotate").map(drop);
        }
        let settings = format!(
            "spin = \"{}us\"\nrekey_interval = \"{}s\"",
            random_range(0..300),
            random_range(1..60)
        );
        self.lab.save_config(
            node,
            &self.lab.config(node, &Setup::new("xdp", settings).with_tunnel()),
        )?;
        self.counters.reloads.fetch_add(1, Relaxed);
        self.lab.nodes[node].run("reload").map(drop)
    }
}

/// Kills one end of an endless stream once `after` bytes have arrived. The bytes that arrive must
/// be right, and the other end must fail.
fn kill(mut transfer: Transfer, after: u64) -> Result<()> {
    let (input, output) = transfer.pipes()?;
    thread::spawn(|| Pattern::write(input, 1 << 50));
    let (victim, other) = match transfer {
        Transfer { ref mut sender, ref mut listener } if random_bool(0.5) => (sender, listener),
        Transfer { ref mut sender, ref mut listener } => (listener, sender),
    };
    Pattern::read(output, |arrived| {
        _ = (arrived >= after).then(|| victim.signal(Signal::SIGKILL))
    })?;
    let (status, errors) = other.finish(Duration::from_secs(60))?;
    ensure!(
        status.code() == Some(1),
        "the other end of a killed stream ended with {status}: {errors}"
    );
    Ok(())
}
