//! The `peers` scenario: what a packet and an idle peer cost one node as its cluster grows.
//!
//! One host cannot run thousands of daemons. So the real transport and key manager of all nodes run
//! in one thread, joined in memory and in virtual time, and only the receiving node's work is
//! timed.

mod node;
mod owner;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};
use senic_transport::{Instant, PathState, PeerId};
use senic_wire::{ChannelId, ChannelParams, OpenRequest, User, Window};

use self::node::{MemoryNic, Node, Packet, RAILS, Stream};
pub(crate) use self::owner::measure_owner;
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::Testbed;

/// The number of peers in the large cases.
const MANY_PEERS: usize = 4096;

/// Packets that the receiver takes at once, as from a rail.
const BATCH: usize = 64;

/// The virtual time that passes for each batch, which makes about 12 Gb/s.
const BATCH_TIME: Duration = Duration::from_micros(BATCH as u64);

/// The window of each peer's channel.
const WINDOW_BYTES: u64 = 128 << 10;

/// The UDP payload of a full packet at an MTU of 1,500.
const FULL_PACKET_BYTES: f64 = 1472.0;
/// The stream bytes that a sender puts in each packet, which leaves room for an acknowledgement.
const PAYLOAD_BYTES: usize = 1390;

/// A star topology: node 0 is the receiver under test, and all other nodes are its peers.
struct Star {
    nodes: Vec<Node>,
    /// Each peer's channel to node 0, indexed by node number. Entry 0 is a placeholder.
    channels: Vec<ChannelId>,
    /// The times at which peers must run for a reason other than writing, each with the node's
    /// number.
    due: BTreeSet<(Instant, usize)>,
    /// The virtual time.
    now: Instant,
    /// The number of the peer that wrote last. Peers write in round-robin order.
    last_writer: usize,
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    const SYSTEM: &str = "senic";
    if !selection.has_system(SYSTEM) {
        return Ok(Vec::new());
    }
    let core = core_affinity::CoreId { id: testbed.cores[1] };
    let measure = || {
        core_affinity::set_for_current(core);
        let mut measurements = Vec::new();
        if selection.has_case("idle") {
            measurements.extend(Measurement::all(
                scenario,
                "idle",
                SYSTEM,
                &["peer_kib"],
                &[vec![idle_memory()? / 1024.0]],
                "",
            ));
        }
        // Each case has a name, an index into `stars`, and the number of packets that come from one
        // peer in a row.
        let cases = [("1", 0, BATCH), ("4096", 1, 1), ("4096-runs", 1, 16)];
        let cases = Vec::from_iter(cases.into_iter().filter(|(name, ..)| selection.has_case(name)));
        if cases.is_empty() {
            return Ok(measurements);
        }
        let mut stars = [Star::streaming(1)?, Star::streaming(MANY_PEERS)?];
        let rounds =
            effort.interleave(scenario, "1 and 4096", &cases, |&(_, star, run_length)| {
                stars[star].packet_costs(run_length, effort.round / 2)
            })?;
        for ((name, ..), rounds) in cases.iter().zip(rounds) {
            measurements.extend(Measurement::all(
                scenario,
                name,
                SYSTEM,
                &["open_ns", "deliver_ns", "with_acks_ns"],
                &rounds,
                "",
            ));
        }
        Ok(measurements)
    };
    std::thread::scope(|scope| scope.spawn(measure).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Returns the bytes of heap that node 0 uses for each connected, idle peer.
fn idle_memory() -> Result<f64> {
    let mut star = Star::connected(MANY_PEERS)?;
    let before = heap_bytes();
    star.nodes.swap_remove(0);
    Ok((before - heap_bytes()) as f64 / MANY_PEERS as f64)
}

#[expect(unsafe_code, reason = "the allocator's statistics")]
fn heap_bytes() -> usize {
    // SAFETY: `mallinfo2` only reads the allocator's statistics.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

impl Star {
    /// Builds a star in which every path between node 0 and its peers is up.
    fn connected(peers: usize) -> Result<Self> {
        let mut star = Self {
            nodes: vec![Node::new(0, 1024, false)?],
            channels: vec![ChannelId(0)],
            due: BTreeSet::new(),
            now: Instant(0),
            last_writer: 0,
        };
        for number in 1..=peers {
            let mut node = Node::new(number, 16, false)?;
            node.add_peer(star.now, &star.nodes[0])?;
            let id = star.nodes[0].add_peer(star.now, &node)?;
            star.nodes.push(node);
            star.exchange(number, 60);
            let paths = star.nodes[0].control.peer(id).map(|peer| peer.paths).unwrap_or_default();
            ensure!(
                paths.iter().filter(|path| path.stats.state() == PathState::Up).count() == RAILS,
                "a peer did not connect"
            );
        }
        Ok(star)
    }

    /// Builds a connected star in which each peer has a channel that has already carried packets.
    fn streaming(peers: usize) -> Result<Self> {
        let (mut star, window) = (Self::connected(peers)?, Window::new(WINDOW_BYTES)?);
        for number in 1..=peers {
            let request = OpenRequest {
                port: 0,
                window,
                params: ChannelParams::default(),
                user: User::default(),
            };
            let channel = star.nodes[number].control.connect(
                star.now,
                PeerId(0),
                request,
                None,
                Stream::new(window, false),
            )?;
            star.channels.push(channel);
            star.exchange(number, 12);
        }
        star.packet_costs(16, Duration::from_millis(250)).map(|_| star)
    }

    /// Runs node 0 and node `other` alternately, `turns` times in all, and delivers their packets.
    fn exchange(&mut self, other: usize, turns: usize) {
        let mut packets = Vec::new();
        for node in [0, other].into_iter().cycle().take(turns) {
            self.now = self.now + Duration::from_micros(1);
            self.nodes[node].run(self.now, &mut packets);
            self.deliver(&mut packets);
        }
    }

    /// Hands each packet to its destination, and schedules each peer that receives one to run.
    fn deliver(&mut self, packets: &mut Vec<Packet>) {
        for mut packet in packets.drain(..) {
            self.nodes[packet.to].receive(self.now, &mut packet);
            self.due.extend((packet.to > 0).then_some((self.now, packet.to)));
        }
    }

    /// Has the next peers write `run_length` packets each, up to one batch. Then runs every peer
    /// that is due, and collects their packets in `batch`.
    fn send(&mut self, run_length: usize, batch: &mut Vec<Packet>) {
        for _ in 0..BATCH / run_length {
            self.last_writer = self.last_writer % (self.nodes.len() - 1) + 1;
            if let Some(stream) =
                self.nodes[self.last_writer].worker.mark_active(self.channels[self.last_writer])
            {
                stream
                    .write_target
                    .update(|write_target| write_target + run_length * PAYLOAD_BYTES);
            }
            self.due.insert((self.now, self.last_writer));
        }
        let later = self.due.split_off(&(self.now, usize::MAX));
        for (_, number) in std::mem::replace(&mut self.due, later) {
            let node = &mut self.nodes[number];
            node.run(self.now, batch);
            let next = if node.worker.park(self.now) { node.worker.deadline() } else { self.now };
            // A distant deadline is only a keepalive, and the peer's next turn to write comes
            // before that.
            self.due.extend((next < self.now + 16 * BATCH_TIME).then_some((next, number)));
        }
    }

    /// Returns three cumulative costs, in nanoseconds for each full packet: finding its key and
    /// decrypting it; also copying its bytes into the channel's ring; and also acknowledging it,
    /// with all else that follows.
    fn packet_costs(&mut self, run_length: usize, time: Duration) -> Result<Vec<f64>> {
        let ([delivering, all], latest) = self.stream(run_length, time)?;
        Ok(vec![self.time_decryption(&latest, time), delivering, all])
    }

    /// Streams to node 0 for at least `time`. Returns the last two costs of [`Self::packet_costs`],
    /// and the latest packets: enough for one turn of every peer.
    fn stream(&mut self, run_length: usize, time: Duration) -> Result<([f64; 2], Vec<Packet>)> {
        let (mut batch, mut answers, start) = (Vec::new(), Vec::new(), std::time::Instant::now());
        let (mut packets, mut times, mut latest) = (0.0, [Duration::ZERO; 2], VecDeque::new());
        let round = run_length * (self.nodes.len() - 1);
        while start.elapsed() < time || latest.len() < round {
            self.now = self.now + BATCH_TIME;
            self.send(run_length, &mut batch);
            packets += full_packets(&batch);
            latest.extend(
                batch.iter().filter(|packet| packet.bytes.len() > PAYLOAD_BYTES / 2).cloned(),
            );
            latest.drain(..latest.len().saturating_sub(round));

            let began = std::time::Instant::now();
            self.nodes[0].receive_all(self.now, &mut batch);
            times[0] += began.elapsed();
            self.nodes[0].worker.poll(self.now, &mut MemoryNic { from: 0, packets: &mut answers });
            times[1] += began.elapsed();
            batch.clear();
            self.deliver(&mut answers);
            ensure!(start.elapsed() < 100 * time, "the peers have stopped sending");
        }
        Ok((times.map(|time| time.as_secs_f64() * 1e9 / packets), latest.into()))
    }

    /// Returns the nanoseconds to find a full packet's key and decrypt it, by replaying `packets`.
    /// A replayed packet is refused only after it has been decrypted and authenticated. So the
    /// peers need not run meanwhile, and node 0 has the CPU's caches to itself.
    fn time_decryption(&mut self, packets: &[Packet], time: Duration) -> f64 {
        let (start, mut count, mut spent) = (std::time::Instant::now(), 0.0, Duration::ZERO);
        for batch in packets.chunks(BATCH).cycle().take_while(|_| start.elapsed() < time) {
            let (mut copies, began) = (batch.to_vec(), std::time::Instant::now());
            self.nodes[0].receive_all(self.now, &mut copies);
            spent += began.elapsed();
            count += full_packets(batch);
        }
        spent.as_secs_f64() * 1e9 / count
    }
}

/// Returns the total size of the packets, in units of one full packet.
fn full_packets(packets: &[Packet]) -> f64 {
    packets.iter().map(|packet| packet.bytes.len() as f64 / FULL_PACKET_BYTES).sum()
}
