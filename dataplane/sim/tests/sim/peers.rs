//! How peers connect, restart, time out and shut down.

use senic_sim::{Faults, Flow, NodeSpec, Outcome, World};
use senic_transport::PathState;
use senic_wire::{DropReason, Fault};

use crate::{MB, assert_completes, ms, node, pair, run_to_byte, set_faults};

#[test]
fn peers_connect_without_traffic_and_stay_connected() {
    let mut world = pair(node(&[1000, 1000]));
    for (time, handshakes) in [(ms(2), 1), (ms(250_000), 3)] {
        world.run_for(time);
        for peer in [world.peer(0, 1), world.peer(1, 0)] {
            assert_eq!((peer.connected, peer.handshakes, peer.paths.len()), (true, handshakes, 2));
            assert!(peer.paths.iter().all(|path| path.stats.state() == PathState::Up));
        }
    }
}

#[test]
fn a_restart_fails_the_old_channels_and_admits_new_ones() {
    for restarted in [0, 1] {
        let mut world = pair(node(&[1000, 1000]));
        let old = world.start_flow(Flow::one_way(0, 1, 100 * MB));
        run_to_byte(&mut world, old, MB);
        world.restart(restarted);
        assert!(world.settle(ms(100)));
        assert_eq!(world.outcomes(old)[1 - restarted], Some(Outcome::Failed(Fault::PeerRestarted)));
        let new = world.start_flow(Flow::one_way(0, 1, MB));
        assert_completes(&mut world, new);
    }
}

#[test]
fn silence_fails_channels_after_peer_timeout_and_not_before() {
    let mut world = pair(NodeSpec { peer_timeout: ms(5000), ..node(&[1000]) });
    let flow = world.start_flow(Flow::one_way(0, 1, 20 * MB));
    run_to_byte(&mut world, flow, MB);
    set_faults(&mut world, 0, Faults::CUT);
    world.run_for(ms(4900));
    assert_eq!(world.outcomes(flow), [None, None]);
    world.run_for(ms(200));
    assert_eq!(world.outcomes(flow), [Some(Outcome::Failed(Fault::PeerSilent)); 2]);

    set_faults(&mut world, 0, Faults::default());
    let new = world.start_flow(Flow::one_way(0, 1, MB));
    assert_completes(&mut world, new);
}

#[test]
fn a_node_that_was_given_up_learns_of_it() {
    let long_timeout = NodeSpec { peer_timeout: ms(60_000), ..node(&[1000]) };
    let short_timeout = NodeSpec { peer_timeout: ms(1000), ..node(&[1000]) };
    let mut world = World::new(1, vec![long_timeout, short_timeout]);
    let flow = world.start_flow(Flow::one_way(0, 1, 20 * MB));
    run_to_byte(&mut world, flow, MB);
    set_faults(&mut world, 0, Faults::CUT);
    world.run_for(ms(2000));
    set_faults(&mut world, 0, Faults::default());
    assert!(world.settle(ms(2000)));
    assert_eq!(world.outcomes(flow)[0], Some(Outcome::Failed(Fault::PeerRestarted)));
}

#[test]
fn bytes_acknowledged_before_a_goodbye_reach_a_paused_owner() {
    for owner in [0, 1] {
        let mut world = pair(node(&[10, 10]));
        let flow = world.start_flow(Flow::one_way(0, 1, 50_000));
        run_to_byte(&mut world, flow, 1);
        world.pause_worker(1, owner, ms(1000));
        world.run_for(ms(500));
        world.shut_down(0);
        world.run_for(ms(1000));
        assert_eq!(world.ends(flow)[1].received, 50_000);
    }
}

#[test]
fn paths_recover_after_packets_were_redirected_between_rails() {
    for seed in 0..20 {
        let mut world = World::new(seed, vec![node(&[1000, 1000]); 2]);
        (0..2).for_each(|rail| {
            set_faults(&mut world, rail, Faults { redirection: 0.5, ..Faults::default() })
        });
        for _ in 0..5 {
            world.run_for(ms(2000));
            world.rekey(0, 1);
        }
        (0..2).for_each(|rail| set_faults(&mut world, rail, Faults::default()));
        world.run_for(ms(10_000));
        let paths = world.peer(0, 1).paths;
        assert_eq!(paths.iter().filter(|path| path.stats.state() == PathState::Up).count(), 2);
    }
}

#[test]
fn retries_to_many_absent_peers_are_paced_and_one_that_starts_connects_at_once() {
    const ABSENT: usize = 600;
    // A node that does not list node 0 never answers it, and counts each of its packets as a drop.
    let mut specs = vec![NodeSpec { excluded_peers: vec![0], ..node(&[1000]) }; 1 + ABSENT];
    specs[0] = node(&[1000]);
    let mut world = World::new(1, specs);
    let received = |world: &World, node| world.drops(node, DropReason::UnknownSource);
    let total = |world: &World| (1..=ABSENT).map(|node| received(world, node)).sum::<u64>();
    world.run_for(ms(50));
    assert!((1..=ABSENT).all(|node| received(&world, node) > 0));

    world.run_for(ms(10_000));
    let before = total(&world);
    world.run_for(ms(10_000));
    // A handshake sends its initiation six times.
    let handshakes_per_second = (total(&world) - before) / 6 / 10;
    assert!((80..=120).contains(&handshakes_per_second), "{handshakes_per_second}");

    world.reconfigure(7, |spec| spec.excluded_peers.clear());
    assert!(world.run_until(ms(2), |world| world.peer(0, 7).connected));
}
