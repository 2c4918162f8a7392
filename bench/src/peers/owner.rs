//! `engine`'s case `owner`: what a channel's owner worker can take from other workers.
//!
//! One thread plays all parts in turn. It opens packets on one core, and moves to the other to be
//! the owner, so that the bytes come from another core's cache. Only that part is timed.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use core_affinity::{CoreId, set_for_current};
use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelParams, Offset, OpenRequest, User, Window, WorkerId};

use super::node::{Node, Outlet, Packet, Stream};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Figure;
use crate::testbed::Testbed;
use crate::trial::join;

/// Turns of the sender for each of the owner's, which then finds about 256 KB.
const TURNS: usize = 2;

struct Pair {
    /// The receiver, and the sender.
    nodes: [Node; 2],
    packets: Vec<Packet>,
    now: Instant,
}

pub(crate) fn measure_home(
    testbed: &Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Figure>> {
    if !selection.has_case("home") || !selection.has_system("senic") {
        return Ok(Vec::new());
    }
    let measure = || {
        let (mut pair, channel) = Pair::streaming()?;
        effort.alternate(scenario, "home", &[()], |()| {
            pair.rate(channel, testbed.cores, effort.round)
        })
    };
    let rounds = std::thread::scope(|scope| join(scope.spawn(measure)))?;
    Ok(Figure::all(scenario, "home", "senic", &["gbit_s"], &rounds[0], "in memory"))
}

impl Pair {
    /// Returns the receiver's end of the channel too.
    fn streaming() -> Result<(Self, ChannelId)> {
        let ([mut near, mut far], now) =
            ([Node::new(0, 16, true)?, Node::new(1, 16, false)?], Instant(0));
        far.add_peer(now, &near)?;
        let peer = near.add_peer(now, &far)?;
        let mut pair = Self { nodes: [near, far], packets: Vec::new(), now };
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
            .wanted
            .set(Offset(u64::MAX));
        Ok((pair, channel))
    }

    fn settle(&mut self) {
        for _ in 0..100 {
            self.exchange();
            self.be_home();
        }
    }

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

    fn be_home(&mut self) {
        if let Some(owner) = &mut self.nodes[0].spare_worker {
            owner.poll(self.now, &mut Outlet { from: 0, packets: &mut self.packets });
        }
    }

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
            (0..TURNS).for_each(|_| self.exchange());
            set_for_current(CoreId { id: cores[1] });
            let start = std::time::Instant::now();
            self.be_home();
            spent += start.elapsed();
        }
        ensure!(read(self) > before, "no byte arrived");
        Ok(vec![(read(self) - before) as f64 * 8e-9 / spent.as_secs_f64()])
    }
}
