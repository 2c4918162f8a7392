//! Rekeying under load, under loss and under replays.

use senic_sim::{Faults, Flow, NodeSpec};
use senic_transport::Count;
use senic_wire::DropReason;

use crate::{ENDLESS, MB, assert_completes, ms, node, pair, run_to_byte, set_faults};

#[test]
fn keys_change_on_a_timer_without_losing_a_packet() {
    let mut world = pair(NodeSpec { rekey_interval: ms(10), ..node(&[500, 500]) });
    let flow = world.start_flow(Flow::one_way(0, 1, 25 * MB));
    assert_completes(&mut world, flow);
    let peer = world.peer(0, 1);
    assert!(peer.handshakes >= 10, "{} handshakes", peer.handshakes);
    assert!(peer.paths.iter().all(|path| path.stats.counts()[Count::Retransmits] == 0));
    assert_eq!(world.drops(1, DropReason::UnknownKey), 0);
}

#[test]
fn keys_change_before_their_limit_whichever_side_sends() {
    for (from, to) in [(0, 1), (1, 0)] {
        let mut world = pair(NodeSpec { key_limit: 2 * MB, ..node(&[500]) });
        let flow = world.start_flow(Flow::one_way(from, to, 20 * MB));
        assert_completes(&mut world, flow);
        assert!(world.peer(0, 1).handshakes >= 20 / 2);
        assert!(world.ends(flow)[1].longest_stall < ms(1));
    }
}

#[test]
fn a_key_at_its_limit_stops_its_path_until_the_next_comes() {
    let mut world = pair(NodeSpec { key_limit: 2 * MB, ..node(&[1000]) });
    let flow = world.start_flow(Flow::one_way(0, 1, 10 * MB));
    run_to_byte(&mut world, flow, 1);
    world.pause_control(0, ms(500));
    world.run_for(ms(400));
    assert!((MB..=2 * MB).contains(&world.ends(flow)[1].received));
    assert_completes(&mut world, flow);
}

#[test]
fn rail_loss_during_rekey_delivers_once() {
    for microseconds in (0..400).step_by(25) {
        let mut world = pair(node(&[1000, 1000]));
        let flow = world.start_flow(Flow::one_way(0, 1, 2 * MB));
        run_to_byte(&mut world, flow, 1);
        world.rekey(0, 1);
        world.rekey(1, 0);
        world.run_for(std::time::Duration::from_micros(microseconds));
        set_faults(&mut world, 0, Faults::CUT);
        assert_completes(&mut world, flow);
    }
}

#[test]
fn a_flood_of_old_handshakes_does_not_hold_up_a_new_one() {
    let mut world = pair(node(&[1000]));
    for _ in 0..400 {
        world.run_for(ms(5));
        world.rekey(0, 1);
    }
    world.run_for(ms(5000));
    let before = world.peer(0, 1).handshakes;
    world.rekey(0, 1);
    for _ in 0..100 {
        world.replay(200);
        world.run_for(std::time::Duration::from_micros(10));
    }
    assert_eq!(world.peer(0, 1).handshakes, before + 1);
    assert!(world.drops(1, DropReason::Replay) > 1000);
}

#[test]
fn a_hundred_rotations_lose_nothing_from_either_end_or_both_and_with_loss() {
    for (initiators, loss) in [(&[0][..], 0.0), (&[1], 0.0), (&[0, 1], 0.0), (&[0, 1], 0.1)] {
        let mut world = pair(node(&[20, 20]));
        let flow = world.start_flow(Flow::one_way(0, 1, ENDLESS));
        run_to_byte(&mut world, flow, 1);
        (0..2).for_each(|rail| set_faults(&mut world, rail, Faults { loss, ..Faults::default() }));
        for _ in 0..100 {
            let before = world.peer(0, 1).handshakes;
            initiators.iter().for_each(|&node| world.rekey(node, 1 - node));
            assert!(world.run_until(ms(10_000), |world| world.peer(0, 1).handshakes > before));
            world.replay(5);
            world.run_for(ms(10));
        }
        let received = world.ends(flow)[1].received;
        run_to_byte(&mut world, flow, received + MB);
        assert_eq!((world.outcomes(flow), world.drops(1, DropReason::BadTag)), ([None; 2], 0));
    }
}
