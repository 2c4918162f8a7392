//! Hand-overs from one instance of a node to the next. `chaos` has them among its faults too.

use std::time::Duration;

use senic_sim::{Faults, Flow, Messages, NodeSpec, Outcome};
use senic_wire::{ChannelParams, Fault};

use crate::{ENDLESS, MB, assert_completes, ms, node, pair, run_to_byte, set_faults};

fn both_ways(bytes: u64) -> Flow {
    Flow { bytes: [bytes; 2], ..Flow::one_way(0, 1, 0) }
}

#[test]
fn a_stream_stalls_for_little_more_than_the_pause_on_either_node() {
    for node_index in [0, 1] {
        let mut world = pair(node(&[1000, 1000]));
        let flow = world.start_flow(both_ways(8 * MB));
        run_to_byte(&mut world, flow, 2 * MB);
        world.hand_over(node_index, ms(10), |_| {});
        assert_completes(&mut world, flow);
        let stalls = world.ends(flow).each_ref().map(|end| end.longest_stall);
        assert!(stalls.iter().all(|&stall| stall < ms(13)), "{stalls:?}");
        assert_eq!([world.peer(0, 1).handshakes, world.peer(1, 0).handshakes], [2; 2]);
    }
}

#[test]
fn both_ends_hand_over_at_any_distance_in_time() {
    for microseconds in (0..400).step_by(20) {
        let mut world = pair(node(&[1000, 1000]));
        let flow = world.start_flow(both_ways(MB));
        run_to_byte(&mut world, flow, 1);
        world.hand_over(0, Duration::ZERO, |_| {});
        world.run_for(Duration::from_micros(microseconds));
        world.hand_over(1, Duration::ZERO, |_| {});
        assert_completes(&mut world, flow);
    }
}

#[test]
fn channels_with_gaps_outlive_any_change_in_the_number_of_workers() {
    let mut world = pair(NodeSpec { misdirected: true, batches: 1, ..node(&[500; 4]) });
    set_faults(&mut world, 0, Faults { loss: 0.1, ..Faults::default() });
    world.run_for(ms(50));
    let mut flows = Vec::new();
    for (step, workers) in [1, 3, 3, 2, 4, 4, 1, 2].into_iter().enumerate() {
        flows.extend([(); 4].map(|()| world.start_flow(both_ways(MB))));
        world.run_for(ms(5));
        world.hand_over(step % 2, ms(1), |spec| spec.workers = workers);
    }
    flows.into_iter().for_each(|flow| assert_completes(&mut world, flow));
}

#[test]
fn an_unreliable_channel_repeats_no_message_and_loses_only_those_in_flight() {
    let mut world = pair(node(&[100]));
    let messages = Some(Messages { count: 2000, size: 100, interval: Duration::from_micros(50) });
    let params = ChannelParams { unreliable: true, ..ChannelParams::default() };
    let flow = world.start_flow(Flow { messages, params, ..Flow::one_way(0, 1, 0) });
    set_faults(&mut world, 0, Faults { duplication: 0.4, ..Faults::default() });
    for node_index in [0, 1, 0, 1] {
        world.run_for(ms(20));
        world.hand_over(node_index, ms(5), |_| {});
    }
    assert_completes(&mut world, flow);
    assert!(world.ends(flow)[1].delays().len() > 1900, "{}", world.ends(flow)[1].delays().len());
}

#[test]
fn the_channels_fail_if_the_peer_has_restarted_is_silent_or_is_no_longer_listed() {
    for fault in [Fault::PeerRestarted, Fault::PeerSilent, Fault::Revoked] {
        let mut world = pair(node(&[100]));
        let flow = world.start_flow(Flow::one_way(0, 1, ENDLESS));
        run_to_byte(&mut world, flow, 1);
        world.hand_over(0, ms(1), |spec| {
            spec.excluded_peers.extend((fault == Fault::Revoked).then_some(1))
        });
        match fault {
            Fault::PeerRestarted => world.restart(1),
            _ => set_faults(&mut world, 0, Faults::CUT),
        }
        assert!(world.settle(ms(40_000)));
        assert_eq!(world.outcomes(flow)[0], Some(Outcome::Failed(fault)));
    }
}
