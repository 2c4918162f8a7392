//! Reliable channels: delivery, flow control, refusal, and damaged or misdirected packets.

use senic_sim::{Faults, Flow, NodeSpec, Outcome, RailSpec, World};
use senic_transport::ConnectError;
use senic_transport::Count;
use senic_wire::{DropReason, Refusal, Window};

use crate::{COMPLETE, MB, assert_completes, ms, node, pair, run_to_byte, set_faults};

#[test]
fn streams_of_any_length_cross_in_both_directions() {
    for workers in [1, 2] {
        let mut world = pair(NodeSpec { workers, ..node(&[1000, 1000]) });
        for bytes in [[0, 0], [1, 0], [0, 1], [1421, 1422], [5 * MB, 3 * MB]] {
            let flow = world.start_flow(Flow { bytes, ..Flow::one_way(0, 1, 0) });
            assert_completes(&mut world, flow);
        }
    }
}

#[test]
fn a_clean_network_sees_no_resend_and_no_drop() {
    let mut world = pair(node(&[500, 500]));
    let flow = world.start_flow(Flow::one_way(0, 1, 20 * MB));
    assert_completes(&mut world, flow);
    let paths = world.peer(0, 1).paths;
    assert_eq!(paths.len(), 2);
    for path in paths {
        assert!(path.stats.counts()[Count::SentBytes] > 9 * MB);
        assert_eq!(path.stats.counts()[Count::Retransmits], 0);
    }
    for reason in DropReason::ALL {
        assert_eq!([0, 1].map(|node| world.drops(node, reason)), [0, 0], "{reason:?}");
    }
}

#[test]
fn a_stopped_reader_stops_only_its_own_sender() {
    let mut world = pair(node(&[1000, 1000]));
    let window = Window::new(64 << 10).unwrap();
    let stuck = world.start_flow(Flow { window, ..Flow::one_way(0, 1, 10 * MB) });
    world.set_reading(stuck, 1, false);
    let free = world.start_flow(Flow::one_way(0, 1, 10 * MB));
    world.run_for(ms(60_000));
    assert_eq!(world.outcomes(free), COMPLETE);
    assert_eq!(world.ends(stuck)[0].written, 2 * window.bytes() as u64);
    world.set_reading(stuck, 1, true);
    assert_completes(&mut world, stuck);
}

#[test]
fn a_port_without_a_listener_refuses() {
    let mut world = pair(node(&[1000]));
    let flow = world.start_flow(Flow { has_listener: false, ..Flow::one_way(0, 1, MB) });
    assert!(world.settle(ms(10)));
    let refused = Outcome::NotOpened(ConnectError::Refused(Refusal::NoListener));
    assert_eq!(world.outcomes(flow), [Some(refused), None]);
}

#[test]
fn a_killed_application_cuts_the_other_side_off() {
    for side in [0, 1] {
        let mut world = pair(node(&[1000, 1000]));
        let flow = world.start_flow(Flow::one_way(0, 1, 50 * MB));
        run_to_byte(&mut world, flow, MB);
        world.kill_application(flow, side);
        assert!(world.settle(ms(100)));
        assert_eq!(world.outcomes(flow)[1 - side], Some(Outcome::CutOff));
    }
}

#[test]
fn damaged_packets_are_counted_and_their_bytes_resent() {
    let mut world = pair(node(&[1000, 1000]));
    let faults = Faults {
        loss: 0.02,
        duplication: 0.02,
        reordering: 0.02,
        corruption: 0.02,
        ..Faults::default()
    };
    (0..2).for_each(|rail| set_faults(&mut world, rail, faults));
    let flow = world.start_flow(Flow::one_way(0, 1, 10 * MB));
    assert_completes(&mut world, flow);
    assert!(world.drops(1, DropReason::BadTag) > 50 && world.drops(1, DropReason::Replay) > 50);
}

#[test]
fn a_paused_owner_with_a_full_queue_loses_nothing() {
    for owner in [0, 1] {
        let mut world = pair(NodeSpec { batches: 1, ..node(&[10_000, 10_000]) });
        let flow = world.start_flow(Flow::one_way(0, 1, 20 * MB));
        run_to_byte(&mut world, flow, 5 * MB);
        world.pause_worker(1, owner, ms(20));
        world.run_for(ms(30));
        world.pause_worker(1, 1 - owner, ms(20));
        assert_completes(&mut world, flow);
        assert!(world.drops(1, DropReason::QueueFull) > 0);
    }
}

#[test]
fn packets_on_the_wrong_workers_queue_find_their_path() {
    let mut world = pair(NodeSpec { misdirected: true, ..node(&[1000, 1000, 1000]) });
    let flow = world.start_flow(Flow::one_way(0, 1, 10 * MB));
    assert_completes(&mut world, flow);
    assert!(
        world
            .peer(1, 0)
            .paths
            .iter()
            .all(|path| path.stats.counts()[Count::ReceivedBytes] > 2 * MB)
    );
}

#[test]
fn a_descheduled_peer_causes_no_resends() {
    let mut world = pair(node(&[1000]));
    let flow = world.start_flow(Flow::one_way(0, 1, 10 * MB));
    run_to_byte(&mut world, flow, 2 * MB);
    world.pause_worker(1, 0, ms(50));
    assert_completes(&mut world, flow);
    assert_eq!(world.peer(0, 1).paths[0].stats.counts()[Count::Retransmits], 0);
}

#[test]
fn a_channel_opens_although_the_network_has_redirected_a_path_to_a_disabled_rail() {
    for seed in 0..40 {
        let [near, far] = [1, 2].map(|rails| NodeSpec::new(vec![RailSpec::new(0, 1e9); rails]));
        let mut world = World::new(seed, vec![near, NodeSpec { disabled_rails: vec![1], ..far }]);
        world.set_faults(0, 0, Faults { redirection: 0.5, ..Faults::default() });
        world.run_for(ms(2000));
        world.set_faults(0, 0, Faults::default());
        let flow = world.start_flow(Flow::one_way(0, 1, 1000));
        assert_completes(&mut world, flow);
    }
}
