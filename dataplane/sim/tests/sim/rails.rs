//! Filling rails, and riding through their failures.

use std::time::Duration;

use senic_sim::{Faults, Flow, FlowId, NodeSpec, RailSpec, World};
use senic_transport::PathState;
use senic_wire::Window;

use crate::{
    ENDLESS, MB, assert_at_least, assert_completes, goodputs, ms, node, pair, sent, set_faults,
};

/// A node with a rail for each pair of rate in Mb/s and round-trip time in µs.
fn node_with_rtts(rails: &[(u32, u64)]) -> NodeSpec {
    let rail = |(switch, &(rate, rtt)): (usize, &(u32, u64))| RailSpec {
        delay: Duration::from_micros(rtt / 2),
        ..RailSpec::new(switch, f64::from(rate) * 1e6)
    };
    NodeSpec::new(rails.iter().enumerate().map(rail))
}

/// Starts an endless flow from node 0 to node 1, with a window of this many MiB.
pub(crate) fn start_bulk_flow(world: &mut World, mebibytes: u64) -> FlowId {
    world.start_flow(Flow {
        window: Window::new(mebibytes << 20).unwrap(),
        ..Flow::one_way(0, 1, ENDLESS)
    })
}

/// Runs for `time` to warm up, and returns the flow's goodput in Mb/s over another `time`.
pub(crate) fn steady_goodput(world: &mut World, flow: FlowId, time: Duration) -> f64 {
    world.run_for(time);
    goodputs(world, &[flow], time)[0]
}

#[test]
fn one_channel_fills_unequal_rails() {
    for rates in [&[500, 500][..], &[250; 4], &[800, 200], &[900, 10]] {
        for workers in [1, rates.len()] {
            let mut world = pair(NodeSpec { workers, ..node(rates) });
            let flow = start_bulk_flow(&mut world, 2);
            let share =
                steady_goodput(&mut world, flow, ms(300)) / f64::from(rates.iter().sum::<u32>());
            assert_at_least(&format!("{rates:?}"), share, 0.92);
        }
    }
}

#[test]
fn four_rails_of_100_gigabits_are_filled_and_a_cut_stalls_under_a_millisecond() {
    let mut spec = node_with_rtts(&[(100_000, 10); 4]);
    spec.rails.iter_mut().for_each(|rail| rail.queue = Duration::from_micros(200));
    let mut world = pair(spec);
    let flow = start_bulk_flow(&mut world, 16);
    assert_at_least("4x100G", steady_goodput(&mut world, flow, ms(3)) / 400e3, 0.9);
    set_faults(&mut world, 0, Faults::CUT);
    assert_at_least("3x100G", steady_goodput(&mut world, flow, ms(2)) / 300e3, 0.9);
    let stall = world.ends(flow)[1].longest_stall;
    println!("4x100G stall: {stall:?}");
    assert!(stall < ms(1));
}

#[test]
fn rails_with_very_different_delays_add_up() {
    let mut world = pair(node_with_rtts(&[(1000, 20_000), (1000, 80_000)]));
    let flow = start_bulk_flow(&mut world, 64);
    assert_at_least("20 and 80 ms", steady_goodput(&mut world, flow, ms(3000)) / 2000.0, 0.85);
}

#[test]
fn random_loss_on_long_rails_is_not_taken_for_congestion() {
    let mut world = pair(node_with_rtts(&[(1000, 10_000); 2]));
    (0..2)
        .for_each(|rail| set_faults(&mut world, rail, Faults { loss: 0.01, ..Faults::default() }));
    let flow = start_bulk_flow(&mut world, 16);
    assert_at_least("10 ms, 1% loss", steady_goodput(&mut world, flow, ms(1000)) / 2000.0, 0.7);
}

#[test]
fn a_lossy_rail_does_not_drag_a_good_one_down() {
    let mut world = pair(node(&[500, 500]));
    set_faults(&mut world, 0, Faults { loss: 0.5, ..Faults::default() });
    let flow = start_bulk_flow(&mut world, 2);
    assert_at_least("50% loss on one", steady_goodput(&mut world, flow, ms(1000)) / 500.0, 0.9);
}

#[test]
fn a_path_that_gets_longer_is_filled_again() {
    let mut world = pair(node(&[1000]));
    let flow = start_bulk_flow(&mut world, 8);
    world.run_for(ms(100));
    world.set_delay(0, 0, ms(10));
    world.run_for(ms(1500));
    assert_at_least(
        "after a change of route",
        steady_goodput(&mut world, flow, ms(500)) / 1000.0,
        0.9,
    );
}

#[test]
fn a_cut_in_either_direction_barely_stalls_and_the_repaired_rail_is_used_again() {
    for cut in [&[0][..], &[1], &[0, 1]] {
        let mut world = pair(node(&[500, 500]));
        let flow = start_bulk_flow(&mut world, 2);
        world.run_for(ms(50));
        cut.iter().for_each(|&node| world.set_faults(node, 0, Faults::CUT));
        assert_at_least("one of two", steady_goodput(&mut world, flow, ms(400)) / 500.0, 0.92);
        set_faults(&mut world, 0, Faults::default());
        assert_at_least("repaired", steady_goodput(&mut world, flow, ms(250)) / 1000.0, 0.92);
        assert!(
            world.ends(flow)[1].longest_stall < ms(5),
            "{:?}",
            world.ends(flow)[1].longest_stall
        );
    }
}

#[test]
fn a_flapping_rail_costs_the_steady_one_nothing() {
    let mut world = pair(node(&[500, 500]));
    let flow = start_bulk_flow(&mut world, 2);
    world.run_for(ms(50));
    let flap = |step: u64| {
        set_faults(
            &mut world,
            0,
            if step.is_multiple_of(2) { Faults::CUT } else { Faults::default() },
        );
        goodputs(&mut world, &[flow], ms(7))[0]
    };
    assert_at_least("flapping", (0..100).map(flap).sum::<f64>() / 100.0 / 500.0, 1.0);
}

#[test]
fn the_packet_size_follows_the_path_down_and_up() {
    let mut spec = node(&[1000]);
    spec.rails[0].mtu = 9000;
    let mut world = pair(spec);
    let flow = start_bulk_flow(&mut world, 2);
    for (max_packet, time) in [(None, 10), (Some(1452), 100), (Some(1200), 100), (None, 5100)] {
        world.set_faults(0, 0, Faults { max_packet, ..Faults::default() });
        world.set_reading(flow, 1, time < 1000);
        world.run_for(ms(time));
        world.set_reading(flow, 1, true);
        assert_eq!(world.peer(0, 1).paths[0].stats.packet_size(), max_packet.unwrap_or(8972));
        assert_at_least("goodput", steady_goodput(&mut world, flow, ms(30)) / 1000.0, 0.9);
    }
}

#[test]
fn any_wiring_gets_the_fewest_paths_that_use_every_nic() {
    // Each case lists the switch of each local rail and of each remote rail, and the expected
    // number of paths.
    for (local, remote, paths) in [
        (&[0, 0, 0, 0][..], &[0, 0, 0, 0][..], 4),
        (&[0], &[0, 0, 0], 3),
        (&[0, 0, 0], &[0, 0], 3),
        (&[0, 1, 2], &[2, 0, 1], 3),
        (&[0, 1, 3], &[2, 1, 1], 2),
    ] {
        let spec = |switches: &[usize]| NodeSpec {
            has_specific_routes: false,
            ..NodeSpec::new(switches.iter().map(|&switch| RailSpec::new(switch, 1e8)))
        };
        let mut world = World::new(1, vec![spec(local), spec(remote)]);
        let flow = start_bulk_flow(&mut world, 2);
        world.run_for(ms(1500));
        for view in [world.peer(0, 1), world.peer(1, 0)] {
            assert_eq!(view.paths.len(), paths, "{local:?} to {remote:?}");
        }
        let reach =
            |own: &[usize], other: &[usize]| own.iter().filter(|one| other.contains(one)).count();
        let most = 100.0 * reach(local, remote).min(reach(remote, local)) as f64;
        assert_at_least("any wiring", goodputs(&mut world, &[flow], ms(300))[0] / most, 0.9);
    }
}

#[test]
fn a_dead_nics_partner_is_put_to_use_until_the_repair() {
    let spec = NodeSpec::new([RailSpec::new(0, 1e8); 2]);
    let mut world = pair(spec);
    let up = |world: &World| {
        let paths = world.peer(1, 0).paths.into_iter();
        paths.filter(|path| path.stats.state() == PathState::Up).count()
    };
    world.run_for(ms(100));
    world.set_faults(0, 0, Faults::CUT);
    world.run_for(ms(3000));
    assert_eq!(up(&world), 2);
    world.set_faults(0, 0, Faults::default());
    world.run_for(ms(3000));
    assert_eq!((up(&world), sent(&world).len()), (2, 2));
    let flow = start_bulk_flow(&mut world, 2);
    assert_at_least("both again", steady_goodput(&mut world, flow, ms(200)) / 200.0, 0.9);
}

#[test]
fn every_worker_of_a_rail_gets_a_path_and_every_path_is_needed() {
    let spec = |rails: usize, shards: usize| NodeSpec {
        workers: rails * shards,
        shards,
        ..NodeSpec::new((0..rails).map(|_| RailSpec::new(0, 1e9)))
    };
    for (local, remote) in
        [((1, 3), (1, 3)), ((1, 2), (1, 3)), ((1, 4), (4, 1)), ((4, 1), (1, 4)), ((2, 2), (1, 4))]
    {
        let mut world = World::new(1, vec![spec(local.0, local.1), spec(remote.0, remote.1)]);
        world.run_for(ms(3000));
        let flow = world.start_flow(Flow::one_way(0, 1, 20 * MB));
        assert_completes(&mut world, flow);
        let sent = sent(&world);
        assert_eq!(
            sent.len(),
            (local.0 * local.1).max(remote.0 * remote.1),
            "{local:?} {remote:?}"
        );
        assert!(sent.iter().all(|&bytes| bytes > MB), "{local:?} {remote:?}: {sent:?}");

        world.reconfigure(1, |spec| spec.shards = 1);
        world.run_for(ms(3000));
        assert_eq!(world.peer(0, 1).paths.len(), (local.0 * local.1).max(remote.0));
    }
}
