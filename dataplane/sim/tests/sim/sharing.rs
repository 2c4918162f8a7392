//! Sharing a bottleneck with other paths, and with TCP.

use std::time::Duration;

use senic_sim::{CubicId, Flow, FlowId, NodeSpec, RailSpec, World};
use senic_transport::Count;

use crate::rails::{start_bulk_flow, steady_goodput};
use crate::{ENDLESS, assert_at_least, goodputs, ms, node};

/// The rate of the crowded rail, in Mb/s.
const RATE: u32 = 200;

/// Jain's fairness index, which is 1 if all rates are equal.
fn jain_index(rates: &[f64]) -> f64 {
    rates.iter().sum::<f64>().powi(2)
        / rates.iter().map(|rate| rate * rate).sum::<f64>()
        / rates.len() as f64
}

/// A world in which node 0 has one rail of [`RATE`] behind a queue of this length, and the other
/// nodes have faster rails.
fn bottleneck(queue: Duration, senders: usize) -> World {
    let mut specs = vec![node(&[10_000]); senders + 1];
    specs[0].rails[0] = RailSpec { queue, ..RailSpec::new(0, f64::from(RATE) * 1e6) };
    World::new(1, specs)
}

/// Starts an endless flow to node 0 from each of the next nodes.
fn start_senders(world: &mut World, senders: usize) -> Vec<FlowId> {
    (1..=senders).map(|from| world.start_flow(Flow::one_way(from, 0, ENDLESS))).collect()
}

/// The shares of [`RATE`] that the flows and the connections get over the next `time`.
fn shares(world: &mut World, flows: &[FlowId], cubics: &[CubicId], time: Duration) -> [f64; 2] {
    let delivered = |world: &World| cubics.iter().map(|&id| world.cubic_delivered(id)).sum::<u64>();
    let before = delivered(world);
    let senic = goodputs(world, flows, time).iter().sum();
    let tcp = (delivered(world) - before) as f64 * 8e-6 / time.as_secs_f64();
    [senic, tcp].map(|rate| rate / f64::from(RATE))
}

/// The longest queueing delay in front of node 0 over the next second.
fn longest_queue(world: &mut World) -> Duration {
    let sample = |_| {
        world.run_for(ms(10));
        world.queue_delay(0)
    };
    (0..100).map(sample).max().unwrap()
}

#[test]
fn beside_cubic_each_side_keeps_a_quarter_whichever_starts_first() {
    for queue in [1, 3, 30, 100] {
        for cubic_is_first in [false, true] {
            let (mut world, time) = (bottleneck(ms(queue), 1), ms(500 + 35 * queue));
            world.run_for(ms(100));
            let early = cubic_is_first.then(|| world.start_cubic(0));
            world.run_for(time * u32::from(cubic_is_first));
            let flows = start_senders(&mut world, 1);
            world.run_for(ms(200));
            let cubic = early.unwrap_or_else(|| world.start_cubic(0));
            world.run_for(time);
            let [senic, tcp] = shares(&mut world, &flows, &[cubic], 2 * time);
            assert_at_least(&format!("senic, with {queue} ms of queue"), senic, 0.25);
            assert_at_least(&format!("CUBIC, with {queue} ms of queue"), tcp, 0.25);
        }
    }
}

#[test]
fn many_cubic_connections_keep_half_of_the_rail() {
    for queue in [5, 30] {
        let mut world = bottleneck(ms(queue), 1);
        let flows = start_senders(&mut world, 1);
        let cubics = [(); 8].map(|()| world.start_cubic(0));
        world.run_for(ms(2000));
        let [senic, tcp] = shares(&mut world, &flows, &cubics, ms(3000));
        assert_at_least("senic beside eight", senic, 0.05);
        assert_at_least("eight CUBIC connections", tcp, 0.45);
    }
}

#[test]
fn the_queue_is_short_before_cubic_comes_and_after_it_has_gone() {
    for (senders, short) in [(1, ms(4)), (4, ms(12))] {
        let mut world = bottleneck(ms(50), senders);
        let flows = start_senders(&mut world, senders);
        let assert_short_queue = |world: &mut World| {
            let queue = longest_queue(world);
            assert!(queue < short, "{senders} paths keep a queue of {queue:?}");
        };
        world.run_for(ms(500));
        assert_short_queue(&mut world);
        let cubic = world.start_cubic(0);
        world.run_for(ms(2000));
        let [senic, tcp] = shares(&mut world, &flows, &[cubic], ms(4000));
        assert_at_least(&format!("{senders} paths"), senic, 0.25);
        assert_at_least(&format!("CUBIC beside {senders} paths"), tcp, 0.5 / (senders + 1) as f64);
        world.stop_cubic(cubic);
        world.run_for(ms(3000));
        assert_short_queue(&mut world);
        assert_at_least("alone again", shares(&mut world, &flows, &[], ms(200))[0], 0.92);
    }
}

#[test]
fn sixteen_paths_do_not_take_each_other_for_tcp() {
    let mut world = bottleneck(ms(50), 16);
    for from in 1..=16 {
        world.run_for(ms(37));
        world.start_flow(Flow::one_way(from, 0, ENDLESS));
    }
    world.run_for(ms(500));
    let queue = (0..5).map(|_| longest_queue(&mut world)).max().unwrap();
    assert!(queue < ms(12), "{queue:?}");
}

#[test]
fn eight_senders_share_a_short_queue_fairly_and_lose_little() {
    let mut world = bottleneck(ms(2), 8);
    let flows = start_senders(&mut world, 8);
    let total = |world: &World, count| -> f64 {
        (1..=8).map(|from| world.peer(from, 0).paths[0].stats.counts()[count] as f64).sum()
    };
    let acked_and_sent =
        |world: &World| [Count::AckedBytes, Count::SentBytes].map(|count| total(world, count));
    world.run_for(ms(1000));
    let before = acked_and_sent(&world);
    let rates = goodputs(&mut world, &flows, ms(2000));
    let after = acked_and_sent(&world);
    assert_at_least("8 senders", rates.iter().sum::<f64>() / f64::from(RATE), 0.92);
    assert_at_least("their fairness", jain_index(&rates), 0.95);
    assert_at_least("delivered", (after[0] - before[0]) / (after[1] - before[1]), 0.95);
}

#[test]
fn a_short_queue_is_not_overflowed_for_long() {
    for (rate, queue_us) in [(10, 8000), (200, 2000), (500, 500), (5000, 200)] {
        let mut narrow = node(&[rate]);
        narrow.rails[0].queue = Duration::from_micros(queue_us);
        let mut world = World::new(1, vec![node(&[10_000]), narrow]);
        let (flow, time) =
            (start_bulk_flow(&mut world, 2), ms((200_000 / rate).clamp(150, 2000).into()));
        world.run_for(time);
        let counts = |world: &World| world.peer(0, 1).paths[0].stats.counts();
        let before = counts(&world);
        assert_at_least(
            "short queue",
            goodputs(&mut world, &[flow], time)[0] / f64::from(rate),
            0.92,
        );
        let counts = counts(&world) - before;
        assert_at_least(
            "delivered",
            counts[Count::AckedBytes] as f64 / counts[Count::SentBytes] as f64,
            0.99,
        );
    }
}

#[test]
fn paths_that_overflow_one_short_queue_together_give_way() {
    let spec = |rails| NodeSpec::new(vec![RailSpec::new(0, 2e8); rails]);
    let mut world = World::new(1, vec![spec(2), spec(1)]);
    start_bulk_flow(&mut world, 2);
    world.run_for(ms(3000));
    let paths = world.peer(0, 1).paths;
    let [acked, sent] = [Count::AckedBytes, Count::SentBytes]
        .map(|count| paths.iter().map(|path| path.stats.counts()[count] as f64).sum::<f64>());
    assert_eq!(paths.len(), 2);
    assert_at_least("delivered by two paths", acked / sent, 0.9);
}

#[test]
fn sixty_four_senders_fill_one_receiver_fairly() {
    let mut world = World::new(1, vec![node(&[2500, 2500]); 65]);
    let start = |from| {
        world.run_for(ms(2));
        world.start_flow(Flow::one_way(from, 0, ENDLESS))
    };
    let flows: Vec<_> = (1..=64).map(start).collect();
    world.run_for(ms(200));
    let rates = goodputs(&mut world, &flows, ms(700));
    assert_at_least("64 senders", rates.iter().sum::<f64>() / 5000.0, 0.85);
    assert_at_least("their fairness", jain_index(&rates), 0.9);
}

#[test]
fn channels_share_paths_and_peers_share_a_rail() {
    for peers in [[1, 1, 1], [1, 2, 3]] {
        let mut world = World::new(1, vec![node(&[500, 500]); 4]);
        let start = |to| {
            world.run_for(ms(100));
            world.start_flow(Flow::one_way(0, to, ENDLESS))
        };
        let flows = peers.map(start);
        world.run_for(ms(500));
        assert_at_least("fairness", jain_index(&goodputs(&mut world, &flows, ms(1000))), 0.95);
    }
}

#[test]
fn the_load_moves_off_a_busy_rail_and_back() {
    let mut world = World::new(1, vec![node(&[500, 500]), node(&[500, 500]), node(&[500])]);
    let flow = world.start_flow(Flow::one_way(1, 0, ENDLESS));
    let competitor = world.start_flow(Flow::one_way(2, 0, ENDLESS));
    world.run_for(ms(200));
    let rates = goodputs(&mut world, &[flow, competitor], ms(300));
    assert!(rates[0] > 650.0 && rates[1] > 180.0, "{rates:?}");
    world.kill_application(competitor, 0);
    assert_at_least("alone again", steady_goodput(&mut world, flow, ms(100)) / 1000.0, 0.92);
}
