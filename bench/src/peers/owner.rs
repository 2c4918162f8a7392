//! The case `home` of the `engine` scenario: the rate at which a channel's owner worker can take
//! bytes that other workers have decrypted.
//!
//! One thread does all the work in turn. The thread decrypts packets on one core, and moves to the
//! other core to run the owner, so that the bytes come from another core's cache. Only the owner's
//! work is timed.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use core_affinity::{CoreId, set_for_current};
use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelParams, Offset, OpenRequest, User, Window, WorkerId};

use super::node::{MemoryNic, Node, Packet, Stream};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::Testbed;
use crate::trial::join;

/// Packet exchanges between two polls of the owner, which then finds about 256 KB waiting.
const EXCHANGES_PER_POLL: usize = 2;

/// Two nodes that are joined in memory.
struct Pair {
    /// The receiver at index 0, and the sender at index 1.
    nodes: [Node; 2],
    /// The packets in flight, in both directions.
    packets: Vec<Packet>,
    /// The virtual time.
    now: Instant,
}

pub(crate) fn measure_owner(
    testbed: &Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    if !selection.has_case("home") || !selection.has_system("senic") {
        return Ok(Vec::new());
    }
    let measure = || {
        let (mut pair, channel) = Pair::streaming()?;
        effort.interleave(scenario, "home", &[()], |()| {
            pair.rate(channel, testbed.cores, effort.round)
        })
    };
    let rounds = std::thread::scope(|scope| join(scope.spawn(measure)))?;
    Ok(Measurement::all(scenario, "home", "senic", &["gbit_s"], &rounds[0], "in memory"))
}

impl Pair {
    /// Connects the nodes, and opens a channel on which the sender writes without end. Returns the
    /// pair and the receiver's id for that channel.
    fn streaming() -> Result<(Self, ChannelId)> {
        let ([mut receiver, mut sender], now) =
            ([Node::new(0, 16, true)?, Node::new(1, 16, false)?], Instant(0));
        sender.add_peer(now, &receiver)?;
        let peer = receiver.add_peer(now, &sender)?;
        let mut pair = Self { nodes: [receiver, sender], packets: Vec::new(), now };
        pair.settle();
        let request = OpenRequest {
            port: 0,
            window: Window::DEFAULT,
            params: ChannelParams::default(),
            user: User::default(),
        };
        let stream = Stream::new(request.window, true);
        let channel =
            pair.nodes[0].control.connect(pair.now, peer, request, Some(WorkerId(1)), stream)?;
        pair.settle();
        let sender = &mut pair.nodes[1];
        let accepted = sender.accepted.context("the channel did not open")?;
        sender
            .worker
            .mark_active(accepted)
            .context("the channel has closed")?
            .write_target
            .set(Offset(u64::MAX));
        Ok((pair, channel))
    }

    /// Runs both nodes for long enough to finish a handshake or to open a channel.
    fn settle(&mut self) {
        for _ in 0..100 {
            self.exchange();
            self.poll_owner();
        }
    }

    /// Delivers the packets in flight, and runs the sender and then the receiver once.
    fn exchange(&mut self) {
        self.now = self.now + Duration::from_micros(20);
        for number in [1, 0] {
            let node = &mut self.nodes[number];
            let mut batch =
                Vec::from_iter(self.packets.extract_if(.., |packet| packet.to == number));
            node.receive_all(self.now, &mut batch);
            node.run(self.now, &mut self.packets);
        }
    }

    /// Runs the receiver's owner worker once.
    fn poll_owner(&mut self) {
        if let Some(owner) = &mut self.nodes[0].owner_worker {
            owner.poll(self.now, &mut MemoryNic { from: 0, packets: &mut self.packets });
        }
    }

    /// Streams for `time`, and returns one value: the Gb/s of the owner while it runs.
    fn rate(&mut self, channel: ChannelId, cores: [usize; 2], time: Duration) -> Result<Vec<f64>> {
        let read = |pair: &Self| {
            pair.nodes[0]
                .control
                .rings(channel)
                .map_or(Offset(0), |stream| stream.application().1.consumed)
        };
        let (start, before, mut spent) = (std::time::Instant::now(), read(self), Duration::ZERO);
        while start.elapsed() < time {
            set_for_current(CoreId { id: cores[0] });
            (0..EXCHANGES_PER_POLL).for_each(|_| self.exchange());
            set_for_current(CoreId { id: cores[1] });
            let start = std::time::Instant::now();
            self.poll_owner();
            spent += start.elapsed();
        }
        ensure!(read(self) > before, "no byte arrived");
        Ok(vec![(read(self) - before) as f64 * 8e-9 / spent.as_secs_f64()])
    }
}
