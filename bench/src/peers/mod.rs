//! `peers`: what a packet and an idle peer cost one node, as its cluster grows.
//!
//! No host here could run thousands of daemons. So the real transport and keys run in one thread,
//! joined in memory and in virtual time, and only the receiving node's work is timed.

mod node;
mod owner;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};
use senic_transport::{Instant, PathState, PeerId};
use senic_wire::{ChannelId, ChannelParams, OpenRequest, User, Window};

use self::node::{Node, Outlet, Packet, RAILS, Stream};
pub(crate) use self::owner::measure_home;
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Figure;
use crate::testbed::Testbed;

const CROWD: usize = 4096;

/// Packets that the receiver takes at once, as from a rail.
const BATCH: usize = 64;

/// Virtual time for each: about 12 Gb/s.
const BATCH_TIME: Duration = Duration::from_micros(BATCH as u64);

const WINDOW: u64 = 128 << 10;

/// Bytes in a full packet, and what senders put in each, which leaves room for an acknowledgement.
const FULL: f64 = 1472.0;
const PAYLOAD: usize = 1390;

/// The first node, and all others as its peers.
struct Star {
    nodes: Vec<Node>,
    /// By node.
    channels: Vec<ChannelId>,
    /// When peers have something to do other than writing.
    due: BTreeSet<(Instant, usize)>,
    now: Instant,
    /// The peer that wrote last.
    turn: usize,
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Figure>> {
    const SYSTEM: &str = "senic";
    if !selection.has_system(SYSTEM) {
        return Ok(Vec::new());
    }
    let core = core_affinity::CoreId { id: testbed.cores[1] };
    let measure = || {
        core_affinity::set_for_current(core);
        let mut figures = Vec::new();
        if selection.has_case("idle") {
            figures.extend(Figure::all(
                scenario,
                "idle",
                SYSTEM,
                &["peer_kib"],
                &[vec![idle_memory()? / 1024.0]],
                "",
            ));
        }
        // Each with its star, and the packets that come from one peer in a row.
        let cases = [("1", 0, BATCH), ("4096", 1, 1), ("4096-runs", 1, 16)];
        let cases = Vec::from_iter(cases.into_iter().filter(|(name, ..)| selection.has_case(name)));
        if cases.is_empty() {
            return Ok(figures);
        }
        let mut stars = [Star::streaming(1)?, Star::streaming(CROWD)?];
        let rounds = effort.alternate(scenario, "1 and 4096", &cases, |&(_, star, run)| {
            stars[star].figures(run, effort.round / 2)
        })?;
        for ((name, ..), rounds) in cases.iter().zip(rounds) {
            figures.extend(Figure::all(
                scenario,
                name,
                SYSTEM,
                &["open_ns", "deliver_ns", "with_acks_ns"],
                &rounds,
                "",
            ));
        }
        Ok(figures)
    };
    std::thread::scope(|scope| scope.spawn(measure).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Bytes for each connected peer.
fn idle_memory() -> Result<f64> {
    let mut star = Star::connected(CROWD)?;
    let before = heap_bytes();
    star.nodes.swap_remove(0);
    Ok((before - heap_bytes()) as f64 / CROWD as f64)
}

#[expect(unsafe_code, reason = "the allocator's statistics")]
fn heap_bytes() -> usize {
    // SAFETY: it only reads.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

impl Star {
    fn connected(peers: usize) -> Result<Self> {
        let mut star = Self {
            nodes: vec![Node::new(0, 1024, false)?],
            channels: vec![ChannelId(0)],
            due: BTreeSet::new(),
            now: Instant(0),
            turn: 0,
        };
        for number in 1..=peers {
            let mut node = Node::new(number, 16, false)?;
            node.add_peer(star.now, &star.nodes[0])?;
            let id = star.nodes[0].add_peer(star.now, &node)?;
            star.nodes.push(node);
            star.converse(number, 60);
            let paths = star.nodes[0].control.peer(id).map(|peer| peer.paths).unwrap_or_default();
            ensure!(
                paths.iter().filter(|path| path.stats.state() == PathState::Up).count() == RAILS,
                "a peer did not connect"
            );
        }
        Ok(star)
    }

    /// Each peer has a channel that has carried some packets.
    fn streaming(peers: usize) -> Result<Self> {
        let (mut star, window) = (Self::connected(peers)?, Window::new(WINDOW)?);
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
            star.converse(number, 12);
        }
        star.figures(16, Duration::from_millis(250)).map(|_| star)
    }

    /// Lets the first node and another take turns.
    fn converse(&mut self, other: usize, turns: usize) {
        let mut packets = Vec::new();
        for node in [0, other].into_iter().cycle().take(turns) {
            self.now = self.now + Duration::from_micros(1);
            self.nodes[node].run(self.now, &mut packets);
            self.deliver(&mut packets);
        }
    }

    fn deliver(&mut self, packets: &mut Vec<Packet>) {
        for mut packet in packets.drain(..) {
            self.nodes[packet.to].receive(self.now, &mut packet);
            self.due.extend((packet.to > 0).then_some((self.now, packet.to)));
        }
    }

    /// The next peers write `run` packets each, up to a batch, and all do what is due.
    fn send(&mut self, run: usize, batch: &mut Vec<Packet>) {
        for _ in 0..BATCH / run {
            self.turn = self.turn % (self.nodes.len() - 1) + 1;
            if let Some(stream) = self.nodes[self.turn].worker.mark_active(self.channels[self.turn])
            {
                stream.wanted.update(|wanted| wanted + run * PAYLOAD);
            }
            self.due.insert((self.now, self.turn));
        }
        let later = self.due.split_off(&(self.now, usize::MAX));
        for (_, number) in std::mem::replace(&mut self.due, later) {
            let node = &mut self.nodes[number];
            node.run(self.now, batch);
            let next = if node.worker.park(self.now) { node.worker.deadline() } else { self.now };
            // Its next turn comes before any keepalive.
            self.due.extend((next < self.now + 16 * BATCH_TIME).then_some((next, number)));
        }
    }

    /// Nanoseconds for each full packet: to find its key and decrypt it; with its bytes put in
    /// their channel's ring; and with its acknowledgement and all else that follows.
    fn figures(&mut self, run: usize, time: Duration) -> Result<Vec<f64>> {
        let ([delivering, all], latest) = self.stream(run, time)?;
        Ok(vec![self.open(&latest, time), delivering, all])
    }

    /// Returns the last packets too: enough for a turn of every peer.
    fn stream(&mut self, run: usize, time: Duration) -> Result<([f64; 2], Vec<Packet>)> {
        let (mut batch, mut answers, start) = (Vec::new(), Vec::new(), std::time::Instant::now());
        let (mut packets, mut times, mut latest) = (0.0, [Duration::ZERO; 2], VecDeque::new());
        let round = run * (self.nodes.len() - 1);
        while start.elapsed() < time || latest.len() < round {
            self.now = self.now + BATCH_TIME;
            self.send(run, &mut batch);
            packets += size(&batch);
            latest.extend(batch.iter().filter(|packet| packet.bytes.len() > PAYLOAD / 2).cloned());
            latest.drain(..latest.len().saturating_sub(round));

            let began = std::time::Instant::now();
            self.nodes[0].receive_all(self.now, &mut batch);
            times[0] += began.elapsed();
            self.nodes[0].worker.poll(self.now, &mut Outlet { from: 0, packets: &mut answers });
            times[1] += began.elapsed();
            batch.clear();
            self.deliver(&mut answers);
            ensure!(start.elapsed() < 100 * time, "the peers have stopped sending");
        }
        Ok((times.map(|time| time.as_secs_f64() * 1e9 / packets), latest.into()))
    }

    /// A packet that comes again is refused only when it has been decrypted and found authentic.
    /// So the peers need not run meanwhile, and the caches are the first node's alone.
    fn open(&mut self, packets: &[Packet], time: Duration) -> f64 {
        let (start, mut count, mut spent) = (std::time::Instant::now(), 0.0, Duration::ZERO);
        for batch in packets.chunks(BATCH).cycle().take_while(|_| start.elapsed() < time) {
            let (mut copies, began) = (batch.to_vec(), std::time::Instant::now());
            self.nodes[0].receive_all(self.now, &mut copies);
            spent += began.elapsed();
            count += size(batch);
        }
        spent.as_secs_f64() * 1e9 / count
    }
}

/// In full packets.
fn size(packets: &[Packet]) -> f64 {
    packets.iter().map(|packet| packet.bytes.len() as f64 / FULL).sum()
}
