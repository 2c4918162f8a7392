//! Channel parameters: latency, redundant and unreliable channels, and groups of rails.

use std::time::Duration;

use senic_sim::{Faults, Flow, FlowId, Messages, NodeSpec, World};
use senic_transport::Count;
use senic_transport::Group;
use senic_wire::{ChannelParams, RailId};

use crate::{
    ENDLESS, MB, assert_at_least, assert_completes, goodputs, ms, node, pair, sent, set_faults,
};

/// The parameters of an ordinary channel: reliable, encrypted, and on any rail.
const PLAIN: ChannelParams = ChannelParams {
    latency: false,
    redundant: false,
    unreliable: false,
    tunnel: false,
    trunk: false,
    protection: senic_wire::Protection::Encrypt,
    group: None,
};

/// Waits for the paths to come up, and starts a flow that sends one message every 500 µs.
fn start_messages(world: &mut World, params: ChannelParams, count: u64, size: usize) -> FlowId {
    world.run_for(ms(100));
    let messages = Some(Messages { count, size, interval: Duration::from_micros(500) });
    world.start_flow(Flow { params, messages, ..Flow::one_way(0, 1, 0) })
}

/// The longest delay of any message but the first hundred, which wait for the channel to open and
/// for queues to shrink.
fn worst_delay(world: &World, flow: FlowId) -> Duration {
    *world.ends(flow)[1].delays()[100..].iter().max().unwrap()
}

fn group(name: &str, rails: &[usize], weights: Option<&[u16]>) -> Group {
    let rails = rails.iter().copied().map(RailId).collect();
    Group { name: name.parse().unwrap(), rails, weights: weights.map(Vec::from) }
}

#[test]
fn latency_traffic_takes_the_fastest_path_whole() {
    for (workers, slow) in [(1, 0), (2, 0), (2, 1)] {
        let mut spec = NodeSpec { workers, ..node(&[1000, 1000]) };
        spec.rails[slow].delay = Duration::from_micros(400);
        let mut world = pair(spec);
        let flow =
            start_messages(&mut world, ChannelParams { latency: true, ..PLAIN }, 400, 10_000);
        assert_completes(&mut world, flow);
        assert!(sent(&world)[slow] < 20_000, "{:?}", sent(&world));
        assert!(worst_delay(&world, flow) < Duration::from_micros(130));
    }
}

#[test]
fn latency_traffic_goes_before_bulk() {
    let worst = [false, true].map(|latency| {
        let mut world = pair(node(&[500, 500]));
        let bulk = [(); 4].map(|()| world.start_flow(Flow::one_way(0, 1, ENDLESS)));
        let flow = start_messages(&mut world, ChannelParams { latency, ..PLAIN }, 600, 64);
        assert_at_least(
            "bulk beside",
            goodputs(&mut world, &bulk, ms(300)).iter().sum::<f64>() / 1000.0,
            0.9,
        );
        worst_delay(&world, flow)
    });
    assert!(worst[1] < Duration::from_micros(500) && worst[1] < worst[0] / 2, "{worst:?}");
}

#[test]
fn a_redundant_channel_does_not_notice_a_cut() {
    for (workers, shards, rail) in
        [(1, 1, 0), (1, 1, 1), (2, 1, 0), (2, 1, 1), (4, 2, 0), (4, 2, 1)]
    {
        let worst = [Faults::default(), Faults::CUT].map(|faults| {
            let mut world = pair(NodeSpec { workers, shards, ..node(&[1000, 1000]) });
            let flow =
                start_messages(&mut world, ChannelParams { redundant: true, ..PLAIN }, 1000, 1000);
            world.run_for(ms(100));
            set_faults(&mut world, rail, faults);
            assert_completes(&mut world, flow);
            worst_delay(&world, flow)
        });
        println!("redundant, without and with a cut: {worst:?}");
        // The other copy may cross between two workers on each node.
        assert!(worst[1] <= worst[0] + Duration::from_micros(4), "{worst:?}");
    }
}

#[test]
fn an_unreliable_channel_delivers_whole_messages_once_and_never_stalls() {
    for (size, redundant, expected) in
        [(100, false, 0.95), (10_000, false, 0.67), (10_000, true, 0.98)]
    {
        let mut world = pair(node(&[1000, 1000]));
        let flow = start_messages(
            &mut world,
            ChannelParams { unreliable: true, redundant, ..PLAIN },
            2000,
            size,
        );
        world.run_for(ms(5));
        let faults = Faults { loss: 0.05, duplication: 0.05, ..Faults::default() };
        (0..2).for_each(|rail| set_faults(&mut world, rail, faults));
        assert_completes(&mut world, flow);
        let share = world.ends(flow)[1].delays().len() as f64 / 2000.0;
        println!("unreliable, {size} B: {share} arrive, within {:?}", worst_delay(&world, flow));
        assert!((share - expected).abs() < 0.05 && worst_delay(&world, flow) < ms(5));
        assert!(
            world.peer(0, 1).paths.iter().all(|path| path.stats.counts()[Count::Retransmits] == 0)
        );
    }
}

#[test]
fn an_unreliable_channel_is_striped_and_loses_nothing_on_a_clean_network() {
    let mut world = pair(node(&[500, 500]));
    let flow = start_messages(&mut world, ChannelParams { unreliable: true, ..PLAIN }, 400, 50_000);
    assert_completes(&mut world, flow);
    assert_eq!(world.ends(flow)[1].delays().len(), 400);
    assert!(sent(&world).iter().all(|&bytes| bytes > 5 * MB), "{:?}", sent(&world));
}

#[test]
fn an_unreliable_channel_loses_nothing_to_a_rail_that_is_disabled() {
    for side in [0, 1] {
        let mut world = pair(node(&[500, 500]));
        let flow =
            start_messages(&mut world, ChannelParams { unreliable: true, ..PLAIN }, 400, 50_000);
        assert!(world.run_until(ms(1000), |world| world.ends(flow)[1].delays().len() >= 100));
        world.reconfigure(side, |spec| spec.disabled_rails = vec![0]);
        assert_completes(&mut world, flow);
        assert_eq!(world.ends(flow)[1].delays().len(), 400);
        assert_eq!([0, 1].map(|node| world.peer(node, 1 - node).paths.len()), [1; 2]);
    }
}

#[test]
fn a_group_keeps_to_its_rails_for_as_long_as_one_works() {
    let groups = vec![group("default", &[0, 1], None), group("small", &[2], None)];
    for (name, own) in [(None, &[0, 1][..]), (Some("small"), &[2])] {
        let mut world = pair(NodeSpec { groups: groups.clone(), ..node(&[500; 3]) });
        world.run_for(ms(10));
        let params = ChannelParams { group: name.map(|name| name.parse().unwrap()), ..PLAIN };
        let flow = world.start_flow(Flow { params, ..Flow::one_way(0, 1, 30 * MB) });
        world.run_for(ms(100));
        let used: Vec<_> = (0..3).filter(|&rail| sent(&world)[rail] > 10_000).collect();
        assert_eq!(used, own);
        own.iter().for_each(|&rail| set_faults(&mut world, rail, Faults::CUT));
        assert_completes(&mut world, flow);
    }
}

#[test]
fn weights_fix_the_split_also_after_an_outage() {
    for workers in [1, 2] {
        let groups = vec![group("default", &[0, 1], Some(&[1, 3]))];
        let mut world = pair(NodeSpec { workers, groups, ..node(&[500, 500]) });
        let flow = world.start_flow(Flow::one_way(0, 1, ENDLESS));
        for faults in [Faults::CUT, Faults::default()] {
            world.run_for(ms(300));
            set_faults(&mut world, 0, faults);
        }
        world.run_for(ms(250));
        let before = sent(&world);
        assert_at_least("weighted", goodputs(&mut world, &[flow], ms(300))[0] / 666.0, 0.9);
        let [light, heavy] = [0, 1].map(|rail| (sent(&world)[rail] - before[rail]) as f64);
        assert!((heavy / light - 3.0).abs() < 0.1, "{light} and {heavy}");
    }
}

#[test]
fn a_slow_second_copy_makes_up_for_a_lost_first() {
    let mut world = pair(node(&[10_000, 100]));
    world.run_for(ms(100));
    let messages = Some(Messages { count: 100, size: 10_000, interval: Duration::from_micros(20) });
    let params = ChannelParams { unreliable: true, redundant: true, ..PLAIN };
    world.set_faults(0, 0, Faults { loss: 0.02, ..Faults::default() });
    let flow = world.start_flow(Flow { params, messages, ..Flow::one_way(0, 1, 0) });
    assert_completes(&mut world, flow);
    assert_eq!(world.ends(flow)[1].delays().len(), 100);
}
