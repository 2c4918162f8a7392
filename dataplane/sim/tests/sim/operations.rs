//! Changes to the configuration of a running node.

use senic_sim::{Flow, FlowId, NodeSpec, Outcome, World};
use senic_transport::{Group, PathState};
use senic_wire::{Cipher, Fault, Kind, RailId};

use crate::{
    ENDLESS, MB, assert_completes, dropping, ms, node, pair, run_to_byte, sent, set_faults,
};

/// A node's index, and a change to its spec.
type Change = (usize, fn(&mut NodeSpec));

/// Two nodes with this spec, and an endless flow between them that has begun to deliver.
fn under_load(spec: NodeSpec) -> (World, FlowId) {
    let mut world = pair(spec);
    let flow = world.start_flow(Flow::one_way(0, 1, ENDLESS));
    run_to_byte(&mut world, flow, 1);
    (world, flow)
}

/// Applies the changes under load, and asserts that the flow neither ends nor stalls. After each
/// change, enough time passes for a revoked session to end.
fn assert_unnoticed(spec: NodeSpec, changes: &[Change]) -> World {
    let (mut world, flow) = under_load(spec);
    for &(node, change) in changes {
        world.reconfigure(node, change);
        world.run_for(ms(6000));
    }
    assert_eq!(world.outcomes(flow), [None; 2]);
    assert!(world.ends(flow)[1].longest_stall < ms(20), "{:?}", world.ends(flow)[1].longest_stall);
    world
}

#[test]
fn a_key_is_replaced_with_an_overlap_and_no_outage() {
    assert_unnoticed(
        node(&[10]),
        &[
            (1, |spec| spec.peer_keys = vec![0, 1]),
            (0, |spec| spec.key = 1),
            (1, |spec| spec.peer_keys = vec![1]),
        ],
    );
}

#[test]
fn a_secret_is_replaced_with_an_overlap_and_no_outage() {
    let [both, new]: [fn(&mut NodeSpec); 2] =
        [|spec| spec.secrets = vec![1, 2], |spec| spec.secrets = vec![2]];
    for peer_keys in [vec![], vec![0]] {
        let spec = NodeSpec { secrets: vec![1], peer_keys, ..node(&[10]) };
        assert_unnoticed(spec, &[(0, both), (1, both), (1, new), (0, new)]);
    }
}

#[test]
fn the_cipher_changes_under_a_running_channel() {
    let world = assert_unnoticed(node(&[10]), &[(1, |spec| spec.ciphers = vec![Cipher::Aes128])]);
    assert_eq!([world.peer(0, 1).cipher, world.peer(1, 0).cipher], [Some(Cipher::Aes128); 2]);
}

#[test]
fn a_change_of_nothing_makes_no_handshake() {
    assert_eq!(assert_unnoticed(node(&[10]), &[(0, |_| {}), (1, |_| {})]).peer(0, 1).handshakes, 1);
}

#[test]
fn a_shorter_timeout_does_not_end_an_idle_peer() {
    let mut world = pair(node(&[10]));
    world.run_for(ms(1900));
    world.reconfigure(0, |spec| spec.peer_timeout = ms(200));
    assert!(!world.run_until(ms(5000), |world| !world.peer(0, 1).connected));
}

#[test]
fn a_peer_that_cannot_show_the_new_key_or_secret_is_cut_off() {
    let changes: [fn(&mut NodeSpec); 2] =
        [|spec| spec.peer_keys = vec![1], |spec| spec.secrets = vec![2]];
    for change in changes {
        let (mut world, flow) = under_load(NodeSpec { secrets: vec![1], ..node(&[10]) });
        world.reconfigure(1, change);
        world.run_for(ms(5100));
        assert_eq!(
            world.outcomes(flow),
            [Fault::RemovedByPeer, Fault::Revoked].map(|fault| Some(Outcome::Failed(fault)))
        );
        assert!(!world.run_until(ms(10_000), |world| world.peer(1, 0).connected));
    }
}

#[test]
fn a_removed_peer_is_cut_off_at_once_and_the_others_go_on() {
    let mut world = World::new(1, vec![node(&[100]); 3]);
    let flows = [1, 2].map(|from| world.start_flow(Flow::one_way(from, 0, 5 * MB)));
    run_to_byte(&mut world, flows[0], MB);
    world.run_for(ms(1));
    assert!(world.peer(1, 0).peer_list_differs, "node 0 alone knows both others");
    world.reconfigure(0, |spec| spec.excluded_peers = vec![1]);
    world.run_for(ms(1));
    assert_eq!(world.outcomes(flows[0])[1], Some(Outcome::Failed(Fault::Revoked)));
    assert_completes(&mut world, flows[1]);
    assert!(!world.peer(2, 0).peer_list_differs && !world.peer(0, 2).peer_list_differs);

    world.reconfigure(0, |spec| spec.excluded_peers.clear());
    let again = world.start_flow(Flow::one_way(1, 0, MB));
    assert_completes(&mut world, again);
}

#[test]
fn a_disabled_rail_is_left_by_both_sides_until_it_is_enabled() {
    for side in [0, 1] {
        let (mut world, flow) = under_load(node(&[10, 10]));
        let up = |world: &World| {
            [0, 1].map(|node| {
                world
                    .peer(node, 1 - node)
                    .paths
                    .iter()
                    .filter(|path| path.stats.state() == PathState::Up)
                    .count()
            })
        };
        world.run_for(ms(100));
        world.reconfigure(side, |spec| spec.disabled_rails = vec![0]);
        world.run_for(ms(50));
        assert!(!world.run_until(ms(2000), |world| up(world) != [1, 1]));
        world.reconfigure(side, |spec| spec.disabled_rails.clear());
        assert!(world.run_until(ms(1000), |world| up(world) == [2, 2]));
        assert!(world.ends(flow)[1].longest_stall < ms(100));
    }
}

#[test]
fn a_session_expires_although_the_network_blocks_new_handshakes() {
    let mut world =
        pair(NodeSpec { rekey_interval: ms(1000), peer_timeout: ms(1000), ..node(&[10]) });
    world.run_for(ms(100));
    set_faults(&mut world, 0, dropping(Kind::Initiation));
    assert!(world.run_until(ms(15_000), |world| !world.peer(0, 1).connected));
}

#[test]
fn a_session_ends_with_this_nodes_own_key() {
    let (mut world, flow) = under_load(node(&[10]));
    world.reconfigure(0, |spec| spec.key = 1);
    world.run_for(ms(5100));
    assert_eq!(world.outcomes(flow)[0], Some(Outcome::Failed(Fault::Revoked)));
}

#[test]
fn an_open_channel_follows_a_change_of_its_group() {
    let (mut world, _) = under_load(node(&[100, 100]));
    for rail in [0, 1] {
        let group =
            Group { name: "default".parse().unwrap(), rails: vec![RailId(rail)], weights: None };
        world.reconfigure(0, |spec| spec.groups = vec![group]);
        world.run_for(ms(100));
        let before = sent(&world);
        world.run_for(ms(200));
        let grown = [rail, 1 - rail].map(|rail| sent(&world)[rail] - before[rail]);
        assert!(grown[0] > 2 * MB && grown[1] < 10_000, "{grown:?}");
    }
}
