//! The soak test: three nodes carry checked streams through random faults, for 20 minutes or for as
//! many minutes as the argument gives.
//!
//! The time is divided into rounds. After each round all streams end, and each daemon's memory and
//! open descriptors are measured, to find leaks.
//!
//! All the while each node sends datagrams to tunnel addresses, and has a default route by which they
//! would leave in plain text. The switch counts any that do. A fourth node sends only those, and its
//! daemon is started and killed again and again.

use std::net::UdpSocket;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use nix::sys::signal::Signal;
use rand::{random_bool, random_range};
use senic_ipc::jobs::Jobs;
use senic_lab::{Daemon, Lab, Layout, Node, Pattern, Setup, Transfer, wait_until};

/// How many nodes carry streams. The node with this index is the one that restarts.
const NODES: usize = 3;
/// How many streams run at the same time.
const STREAMS: usize = 4;
const ROUNDS: u32 = 10;

/// How many bytes a daemon's resident memory may grow by after the warm-up rounds.
const MAX_GROWTH_BYTES: u64 = 4 << 20;
/// The number of initial rounds in which a daemon may grow freely, as it first touches its buffers.
const WARM_UP_ROUNDS: usize = 3;

/// Default routes by rail `r0`, to gateways that need not answer.
const DEFAULT_ROUTES: &str = "for gateway in 10.77.0.254 fe80::254; do
    ip neighbour replace $gateway lladdr 02:00:00:00:02:54 dev r0; ip route replace default via $gateway dev r0
done";

/// Changes that an operator or a network manager may make to a host. The daemon must undo or ignore
/// them.
const HOST_CHANGES: [&str; 5] = [
    "ip route flush dev senic0; ip -6 route flush dev senic0",
    "ip address flush dev senic0",
    "ip link delete senic0",
    "ip address add fd00::1/64 dev r1 nodad; sleep 0.1; ip address delete fd00::1/64 dev r1",
    "ip address add 169.254.7.7/16 scope link dev r1; sleep 0.1; ip address delete 169.254.7.7/16 dev r1",
];

/// The test network and the state that the test's threads share.
struct Soak {
    /// Each node's daemon, by node index.
    daemons: Vec<Daemon>,
    lab: Lab,
    /// A UDP socket on each node.
    sockets: Vec<UdpSocket>,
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
    /// Daemons that were started and then killed or stopped.
    restarts: AtomicU64,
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
    let lab = Lab::wired(Layout { nodes: NODES + 1, switched: true, ..Layout::default() })?;
    (0..2).try_for_each(|rail| lab.switch()?.shape(rail, 300))?;
    let mut daemons = lab.start_all(|_| Setup::new("xdp", "").with_tunnel())?;
    daemons.drain(NODES..).try_for_each(|mut daemon| daemon.stop())?;
    watch_for_plain_text(&lab)?;
    let bind = |node: &Node| node.namespace()?.run(|| Ok(UdpSocket::bind("[::]:9")?));
    let sockets = lab.nodes.iter().map(bind).collect::<Result<_>>()?;
    let (soak, mut usage_by_round) = (
        Soak { daemons, lab, sockets, next_port: 0.into(), counters: Counters::default() },
        Vec::new(),
    );
    for number in 1..=ROUNDS {
        let usage = soak.round(Instant::now() + round)?;
        let shown = Vec::from_iter(usage.iter().map(|(files, bytes)| (files, bytes >> 10)));
        println!("round {number}: {:?}\n  descriptors and resident KiB: {shown:?}", soak.counters);
        usage_by_round.push(usage);
        ensure!(plain_packets(&soak.lab)? == 0, "a tunnel packet has left in plain text");
    }
    for later in &usage_by_round[WARM_UP_ROUNDS..] {
        let mut pairs = usage_by_round[WARM_UP_ROUNDS - 1].iter().zip(later);
        let is_flat = pairs
            .all(|(before, after)| after.0 == before.0 && after.1 <= before.1 + MAX_GROWTH_BYTES);
        ensure!(is_flat, "a daemon has grown");
    }
    soak.lab.nodes[NODES].run("tunnel remove")?;
    soak.send_datagrams()?;
    ensure!(plain_packets(&soak.lab)? > 0, "the switch does not notice plain text");
    println!(
        "Every stream that was not killed arrived intact, no plain text left a node, and no daemon has grown."
    );
    Ok(())
}

/// Gives each node default routes, and has the switch count the packets for tunnel addresses.
fn watch_for_plain_text(lab: &Lab) -> Result<()> {
    let mut rules = String::from("table netdev watch {\ncounter plain {}\n");
    for (index, node) in lab.nodes.iter().enumerate() {
        node.sh(DEFAULT_ROUTES)?;
        rules += &format!(
            "chain n{index} {{\ntype filter hook ingress device n{index}r0 priority -1
            ip daddr 10.78.0.0/24 counter name plain\nip6 daddr fd78::/64 counter name plain\n}}\n"
        );
    }
    lab.switch()?.namespace.sh(&format!("nft -f - <<END\n{rules}}}\nEND")).map(drop)
}

/// How many packets for tunnel addresses the switch has seen.
fn plain_packets(lab: &Lab) -> Result<u64> {
    let json = lab.switch()?.namespace.sh("nft --json list counter netdev watch plain")?;
    let list: serde_json::Value = serde_json::from_str(&json)?;
    list["nftables"][1]["counter"]["packets"].as_u64().context("nft gave no count")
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
                jobs.into_iter()
                    .chain([
                        Self::inject_fault,
                        Self::change_host,
                        Self::rotate_or_reload,
                        Self::restart,
                        Self::send_datagrams,
                    ])
                    .map(repeat),
            );
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
        })?;
        // The last change may take a daemon this long to undo.
        sleep(Duration::from_secs(2));
        for node in &self.lab.nodes[..NODES] {
            let has_no_jobs = || {
                let jobs: Jobs = serde_json::from_str(&node.run("jobs --json").ok()?).ok()?;
                jobs.jobs.is_empty().then_some(())
            };
            wait_until("the channels to close", Duration::from_secs(20), has_no_jobs)?;
        }
        // Give each daemon time to close the descriptors of the last status request.
        sleep(Duration::from_millis(200));
        self.daemons.iter().map(|daemon| daemon.resource_usage()).collect()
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
                .sh(&match broken {
                    true => format!("ip link set r{rail} down"),
                    false => format!("ip link set r{rail} up; {DEFAULT_ROUTES}"),
                })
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

    /// Pauses for up to 2 s, and then changes a random node's interfaces or detaches its programs.
    fn change_host(&self) -> Result<()> {
        sleep(Duration::from_millis(random_range(200..2000)));
        let node = random_range(0..NODES);
        self.counters.faults.fetch_add(1, Relaxed);
        match HOST_CHANGES.get(random_range(0..=HOST_CHANGES.len())) {
            Some(change) => self.lab.nodes[node].sh(change).map(drop),
            None => self.daemons[node].detach_programs().map(drop),
        }
    }

    /// Runs the fourth node's daemon for up to 2 s, with an upgrade half-way, and then leaves the node
    /// without one for as long.
    fn restart(&self) -> Result<()> {
        let config = self.lab.config(NODES, &Setup::new("auto", "").with_tunnel());
        let (mut daemon, time) =
            (self.lab.start(NODES, &config)?, Duration::from_millis(random_range(10..2000)));
        sleep(time / 2);
        // Only a change to its rails may end an upgrade.
        let upgraded = self.lab.nodes[NODES].run("upgrade").map(drop);
        upgraded.or_else(|error| {
            error.to_string().contains("changed meanwhile").then_some(()).ok_or(error)
        })?;
        sleep(time / 2);
        daemon.process.signal(if random_bool(0.5) { Signal::SIGKILL } else { Signal::SIGTERM })?;
        daemon.process.finish(Duration::from_secs(20))?;
        self.lab.nodes[NODES].sh(HOST_CHANGES[random_range(0..HOST_CHANGES.len())])?;
        self.counters.restarts.fetch_add(1, Relaxed);
        sleep(time);
        Ok(())
    }

    /// Has each node send datagrams to the next one's tunnel addresses, for about 100 ms.
    fn send_datagrams(&self) -> Result<()> {
        for _ in 0..50 {
            for (index, socket) in self.sockets.iter().enumerate() {
                let addresses = self.lab.nodes[(index + 1) % NODES].tunnel;
                // A tunnel channel's memory grows until its ring has wrapped. Large datagrams get
                // that over with in the warm-up, but the fourth node's channels are always new.
                let datagram = Pattern::piece(0, if index < NODES { 1000 } else { 8 });
                // The kernel refuses a datagram while the tunnel is away.
                addresses.iter().for_each(|&to| _ = socket.send_to(datagram, (to, 9)));
            }
            sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Pauses for up to 2 s, and then has a random node rotate its keys or reload changed settings.
    fn rotate_or_reload(&self) -> Result<()> {
        sleep(Duration::from_millis(random_range(10..2000)));
        let node = random_range(0..NODES);
        if random_bool(0.5) {
            self.counters.rotations.fetch_add(1, Relaxed);
            let awaits_fourth =
                format!("no new handshake yet with {};", self.lab.nodes[NODES].name);
            return match self.lab.nodes[node].run("key rotate") {
                Err(error) if !error.to_string().contains(&awaits_fourth) => Err(error),
                _ => Ok(()),
            };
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
