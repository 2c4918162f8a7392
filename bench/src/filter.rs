//! The `filter` scenario: the CPU time that a node spends on each packet of a flood that it drops.

use std::fmt::Write;
use std::fs;

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use core_affinity::CoreId;

use senic_lab::{Lab, Layout, Setup, Tap};
use senic_nic::frame::Headers;

use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::Testbed;

/// The flood's destination port, on which senic does not listen.
const PORT: u16 = 9;

/// Packets in one burst of the flood: nearly all that a veth's ring holds.
const BURST_PACKETS: u32 = 250;

/// The pause after each burst, which is long enough for any system to process the burst.
const BURST_PAUSE: Duration = Duration::from_millis(1);

/// The receive buffer of the system `socket`.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// Measures one way to drop the flood, given the prefixes to deny. Returns the nanoseconds per
/// packet and, if the system uses rules, the milliseconds that loading them took.
type System = fn(&Flood, &[String]) -> Result<Vec<f64>>;

/// A test network on which node 0 floods node 1.
struct Flood {
    lab: Lab,
    /// The core on which both the sender and the receiver run.
    core: usize,
    /// The ids of the receiver's NAPI threads.
    threads: Vec<i32>,
    /// How long each flood lasts.
    time: Duration,
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let (lab, core) = (Lab::wired(Layout { rails: 1, ..Layout::default() })?, testbed.cores[1]);
    // With TSO on, veth would do the receiver's work in the sender's context.
    lab.nodes[0].namespace()?.sh("ethtool -K r0 tso off")?;
    let threads = lab.nodes[1].namespace()?.thread_napi("r0", core)?;
    let flood = Flood { lab, core, threads, time: effort.round };
    let systems: [(_, System); 3] =
        [("senic-xdp", xdp), ("nftables", nftables), ("socket", socket)];
    let systems =
        Vec::from_iter(systems.into_iter().filter(|(name, _)| selection.has_system(name)));
    let mut measurements = Vec::new();
    for count in [1, 100_000] {
        let others = (1..count)
            .map(|number| format!("{}/30", Ipv4Addr::from((10 << 24) + 64 * number + 32)));
        let prefixes = Vec::from_iter(others.chain([flood.lab.nodes[0].addresses[0].to_string()]));
        let case = format!("{count}-rules");
        if selection.has_case(&case) {
            let run = |&(name, system): &(_, System)| system(&flood, &prefixes).context(name);
            for ((name, _), rounds) in
                systems.iter().zip(effort.interleave(scenario, &case, &systems, run)?)
            {
                measurements.extend(Measurement::all(
                    scenario,
                    &case,
                    name,
                    &["drop_ns", "load_ms"][..rounds[0].len()],
                    &rounds,
                    "",
                ));
            }
        }
    }
    Ok(measurements)
}

/// Returns how long `load` takes.
fn milliseconds(load: impl FnOnce() -> Result<String>) -> Result<f64> {
    let start = Instant::now();
    load().map(|_| start.elapsed().as_secs_f64() * 1e3)
}

/// Drops the flood with senic's XDP filter.
fn xdp(flood: &Flood, prefixes: &[String]) -> Result<Vec<f64>> {
    let (lab, list) = (&flood.lab, flood.lab.file("prefixes"));
    fs::write(&list, prefixes.join("\n"))?;
    let mut daemon = lab.start(1, &lab.config(1, &Setup::new("xdp", "filter_file = \"rules\"")))?;
    let load =
        milliseconds(|| lab.nodes[1].run(&format!("filter deny --from-file {}", list.display())))?;
    let cost = flood.run(&[], || Ok(daemon.status()?.drops["filtered"]))?;
    daemon.stop()?;
    fs::remove_file(lab.file("rules"))?;
    Ok(vec![cost, load])
}

/// Drops the flood with nftables, at its earliest hook.
fn nftables(flood: &Flood, prefixes: &[String]) -> Result<Vec<f64>> {
    let (namespace, file) = (flood.lab.nodes[1].namespace()?, flood.lab.file("rules.nft"));
    let mut table = String::from("table netdev bench {\n");
    writeln!(
        table,
        "set denied {{ type ipv4_addr; flags interval; elements = {{ {} }} }}",
        prefixes.join(",\n")
    )?;
    writeln!(
        table,
        "chain door {{ type filter hook ingress device r0 priority 0; ip saddr @denied counter drop; }}\n}}"
    )?;
    fs::write(&file, table)?;
    let load = milliseconds(|| namespace.sh(&format!("nft -f {}", file.display())))?;
    let cost = flood.run(&[], || {
        let chain = namespace.sh("nft list chain netdev bench door")?;
        Ok(chain
            .split_whitespace()
            .skip_while(|&word| word != "packets")
            .nth(1)
            .context("no counter")?
            .parse()?)
    })?;
    namespace.sh("nft delete table netdev bench")?;
    Ok(vec![cost, load])
}

/// Reads and discards the flood on a UDP socket, whose buffer holds a whole burst so that every
/// packet is read.
fn socket(flood: &Flood, _: &[String]) -> Result<Vec<f64>> {
    let node = &flood.lab.nodes[1];
    let socket = node.namespace()?.run(|| Ok(UdpSocket::bind((node.addresses[0], PORT))?))?;
    let (done, count) = (AtomicBool::new(false), AtomicU64::new(0));
    socket.set_read_timeout(Some(Duration::from_millis(10)))?;
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER_BYTES)?;
    let (report, id) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            core_affinity::set_for_current(CoreId { id: flood.core });
            let _ = report.send(rustix::thread::gettid().as_raw_pid());
            while !done.load(Relaxed) {
                count.fetch_add(socket.recv(&mut [0; 64]).is_ok().into(), Relaxed);
            }
        });
        let cost = id
            .recv()
            .map_err(|_| anyhow!("a thread panicked"))
            .and_then(|id| flood.run(&[id], || Ok(count.load(Relaxed))));
        done.store(true, Relaxed);
        Ok(vec![cost?])
    })
}

impl Flood {
    /// Sends the flood, and returns the receiver's CPU nanoseconds for each dropped packet. The
    /// time is that of the NAPI threads and of the threads in `others`. `dropped` reads the drop
    /// counter.
    fn run(&self, others: &[i32], dropped: impl Fn() -> Result<u64>) -> Result<f64> {
        let ([sender, receiver], threads) =
            ([0, 1].map(|node| &self.lab.nodes[node]), [&self.threads, others].concat());
        let (from, mut to) = (sender.endpoint(0)?, receiver.endpoint(0)?);
        to.1.set_port(PORT);
        let headers = Headers::new(from, to).context("mixed families")?;
        let tap = Tap::open(sender.namespace()?, "r0", false)?;

        let cpu_time = || threads.iter().map(|&id| thread_cpu_ns(id)).sum::<Result<u64>>();
        let before = (dropped()?, cpu_time()?);
        sender.namespace()?.run(|| {
            // The sender has real-time priority on the receiver's core. So the receiver cannot run
            // during a burst, and then finds its ring full, as it would in a real flood.
            ensure!(
                core_affinity::set_for_current(CoreId { id: self.core }),
                "cannot pin a thread"
            );
            sender
                .namespace()?
                .sh(&format!("chrt --fifo --pid 1 {}", rustix::thread::gettid().as_raw_pid()))?;
            let start = Instant::now();
            while start.elapsed() < self.time {
                (0..BURST_PACKETS).for_each(|_| _ = tap.send(&headers, &[0; 18]));
                thread::sleep(BURST_PAUSE);
            }
            Ok(())
        })?;
        let (time, packets) = (cpu_time()? - before.1, dropped()? - before.0);
        ensure!(packets > 0, "no packet arrived");
        Ok(time as f64 / packets as f64)
    }
}

/// Returns the CPU time that the thread with this id has used.
fn thread_cpu_ns(thread: i32) -> Result<u64> {
    let schedstat = fs::read_to_string(format!("/proc/{thread}/schedstat"))?;
    Ok(schedstat.split(' ').next().unwrap_or_default().parse()?)
}
