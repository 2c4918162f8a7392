//! Three nodes carry checked streams through random faults, for 20 minutes or as many as are given.
//!
//! Between rounds all streams end, and each daemon's memory and descriptors are read.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::Signal;
use rand::{random_bool, random_range};
use senic_lab::{Daemon, Lab, Layout, Pattern, Setup, Transfer};

const NODES: usize = 3;
const STREAMS: usize = 4;
const ROUNDS: u32 = 10;

/// Bytes by which a daemon may grow after the rounds in which it first touches its buffers.
const GROWTH: u64 = 4 << 20;
const WARM_ROUNDS: usize = 3;

struct Soak {
    daemons: Vec<Daemon>,
    lab: Lab,
    port: AtomicU16,
    tally: Counter,
}

#[derive(Debug, Default)]
struct Counter {
    streams: AtomicU64,
    bytes: AtomicU64,
    killed: AtomicU64,
    faults: AtomicU64,
    rotations: AtomicU64,
    reloads: AtomicU64,
}

fn main() -> Result<()> {
    let minutes = std::env::args().nth(1).map_or(Ok(20), |word| word.parse::<u16>());
    let round =
        Duration::from_secs(60) * minutes.context("usage: senic-soak [MINUTES]")?.into() / ROUNDS;
    let lab = Lab::wired(Layout { nodes: NODES, switched: true, ..Layout::default() })?;
    (0..2).try_for_each(|rail| lab.switch()?.shape(rail, 300))?;
    let daemons = lab.start_all(|_| Setup::new("xdp", "").with_tunnel())?;
    let (soak, mut holdings) =
        (Soak { daemons, lab, port: 0.into(), tally: Counter::default() }, Vec::new());
    for number in 1..=ROUNDS {
        let held = soak.round(Instant::now() + round)?;
        let shown = Vec::from_iter(held.iter().map(|(files, bytes)| (files, bytes >> 10)));
        println!("round {number}: {:?}\n  descriptors and resident KiB: {shown:?}", soak.tally);
        holdings.push(held);
    }
    for later in &holdings[WARM_ROUNDS..] {
        let mut pairs = holdings[WARM_ROUNDS - 1].iter().zip(later);
        let is_flat =
            pairs.all(|(before, after)| after.0 == before.0 && after.1 <= before.1 + GROWTH);
        ensure!(is_flat, "a daemon has grown");
    }
    println!("Every stream that was not killed arrived intact, and no daemon has grown.");
    Ok(())
}

impl Soak {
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
            let threads =
                Vec::from_iter(jobs.into_iter().chain([Self::fault, Self::operate]).map(repeat));
            threads
                .into_iter()
                .try_for_each(|one| one.join().map_err(|_| anyhow!("a thread panicked"))?)
        })?;
        for daemon in &self.daemons {
            daemon.wait_for("the channels to close", |status| status.channels == 0)?;
        }
        // The last question's own descriptors are still open.
        sleep(Duration::from_millis(200));
        self.daemons.iter().map(|daemon| daemon.process.holdings()).collect()
    }

    fn stream(&self) -> Result<()> {
        let from = random_range(0..NODES);
        let (to, port) = ((from + random_range(1..NODES)) % NODES, self.port.fetch_add(1, Relaxed));
        let flags: [&[_]; 4] =
            [&[], &["--redundant"], &["--class", "latency"], &["--window", "64KiB"]];
        let (nodes, flags) = (&self.lab.nodes, flags[random_range(0..flags.len())]);
        let transfer = Transfer::start(&nodes[from], &nodes[to], &self.daemons[to], port, flags)?;
        let len = random_range(1..1 << random_range(8..27));
        if random_bool(0.2) {
            self.tally.killed.fetch_add(1, Relaxed);
            return kill(transfer, len);
        }
        transfer.run(len, |_| {}).with_context(|| format!("from {from} to {to} with {flags:?}"))?;
        self.tally.streams.fetch_add(1, Relaxed);
        self.tally.bytes.fetch_add(len, Relaxed);
        Ok(())
    }

    /// Breaks something for a while, and repairs it.
    fn fault(&self) -> Result<()> {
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
        self.tally.faults.fetch_add(1, Relaxed);
        Ok(())
    }

    fn operate(&self) -> Result<()> {
        sleep(Duration::from_millis(random_range(10..2000)));
        let node = random_range(0..NODES);
        if random_bool(0.5) {
            self.tally.rotations.fetch_add(1, Relaxed);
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
        self.tally.reloads.fetch_add(1, Relaxed);
        self.lab.nodes[node].run("reload").map(drop)
    }
}

/// Kills one end of an endless stream after that many bytes. What has arrived must be right, and the
/// other end must fail.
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
