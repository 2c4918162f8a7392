//! Whatever an attacker gains by stealing a key, a secret or a session ends when that is replaced.

use std::sync::Arc;
use std::time::Duration;

use senic_sim::{Faults, Flow, NodeSpec, Outcome, World};
use senic_wire::{Fault, Kind, RailId};

use crate::{ENDLESS, MB, assert_completes, dropping, ms, node, pair, run_to_byte, set_faults};

#[test]
fn handshakes_that_were_blocked_with_the_old_secret_pass_with_the_new() {
    let mut world = pair(NodeSpec { secrets: vec![1], ..node(&[10]) });
    let flow = world.start_flow(Flow::one_way(0, 1, ENDLESS));
    run_to_byte(&mut world, flow, 1);
    (0..2).for_each(|node| world.forge_highest_attempt(node));
    world.rekey(0, 1);
    world.run_for(ms(100));
    assert_eq!(world.peer(0, 1).handshakes, 1);

    for secrets in [&[1, 2][..], &[2]] {
        (0..2).for_each(|node| world.reconfigure(node, |spec| spec.secrets = secrets.into()));
    }
    world.run_for(ms(6000));
    assert_eq!(world.outcomes(flow), [None; 2]);
}

/// Shortens the rekey interval and the peer timeout, so that keys expire after 14 s.
fn shorten_key_lifetime(spec: &mut NodeSpec) {
    (spec.rekey_interval, spec.peer_timeout) = (ms(1000), ms(1000));
}

fn pair_with_short_key_lifetime() -> World {
    let mut spec = node(&[10, 10]);
    shorten_key_lifetime(&mut spec);
    pair(spec)
}

/// Runs for `time`, and returns the rails of those of node 1's two paths that were neither removed
/// nor replaced meanwhile.
fn surviving_rails(world: &mut World, time: Duration) -> Vec<RailId> {
    let before = world.peer(1, 0).paths;
    assert_eq!(before.len(), 2);
    world.run_for(time);
    let after = world.peer(1, 0).paths;
    let kept =
        before.iter().filter(|old| after.iter().any(|new| Arc::ptr_eq(&old.stats, &new.stats)));
    kept.map(|path| path.route.rail).collect()
}

#[test]
fn a_path_ends_in_time_although_the_network_keeps_its_new_keys_from_being_used() {
    let mut world = pair_with_short_key_lifetime();
    world.run_for(ms(100));
    set_faults(&mut world, 1, dropping(Kind::Data));
    assert_eq!(surviving_rails(&mut world, ms(15_000)), [RailId(0)]);
}

#[test]
fn keys_that_are_made_late_in_a_session_end_with_it() {
    let mut world = pair_with_short_key_lifetime();
    set_faults(&mut world, 1, Faults::CUT);
    world.run_for(ms(100));
    set_faults(&mut world, 0, dropping(Kind::Initiation));
    world.run_for(ms(8000));
    set_faults(&mut world, 1, dropping(Kind::Initiation));
    world.run_for(ms(2000));
    set_faults(&mut world, 0, Faults::default());
    set_faults(&mut world, 1, dropping(Kind::Control));
    assert_eq!(surviving_rails(&mut world, ms(5000)), [RailId(0)]);
}

#[test]
fn shorter_times_hold_for_the_keys_in_use() {
    for (dropped_kind, rails, left) in
        [(Kind::Data, 1..2, &[RailId(0)][..]), (Kind::Initiation, 0..2, &[])]
    {
        let mut world = pair(node(&[10, 10]));
        world.run_for(ms(100));
        rails.for_each(|rail| set_faults(&mut world, rail, dropping(dropped_kind)));
        (0..2).for_each(|node| world.reconfigure(node, shorten_key_lifetime));
        assert_eq!(surviving_rails(&mut world, ms(15_000)), left);
    }
}

#[test]
fn no_path_outlasts_the_key_or_secret_that_it_came_from() {
    let changes: [fn(&mut NodeSpec); 2] = [|spec| spec.key = 1, |spec| spec.secrets = vec![2]];
    for change in changes {
        let mut world =
            pair(NodeSpec { secrets: vec![1, 2], peer_keys: vec![0, 1], ..node(&[10]) });
        world.run_for(ms(100));
        assert_eq!(world.peer(1, 0).paths.len(), 1);
        // Node 1 still accepts the old key or secret, and gets no offer that would replace its
        // path.
        world.set_faults(1, 0, dropping(Kind::Control));
        world.reconfigure(0, change);
        world.run_for(ms(100));
        let peer = world.peer(1, 0);
        assert_eq!((peer.handshakes, peer.paths.len()), (2, 0));
    }
}

#[test]
fn a_node_learns_that_a_copy_of_it_has_ended_its_channels() {
    for copied in [0, 1] {
        for (copies, initiator) in [(1, 0), (1, 1), (3, 0), (300, 1)] {
            let mut world = pair(NodeSpec { peer_timeout: ms(60_000), ..node(&[10]) });
            let old = world.start_flow(Flow::one_way(copied, 1 - copied, ENDLESS));
            run_to_byte(&mut world, old, 1);
            (0..copies).for_each(|_| world.impersonate(copied, ms(100)));
            assert!(world.peer(1 - copied, copied).handshakes > copies);
            world.rekey(initiator, 1 - initiator);
            let has_failed = |world: &World| {
                world.outcomes(old) == [Some(Outcome::Failed(Fault::PeerRestarted)); 2]
            };
            assert!(world.run_until(ms(5000), has_failed), "{copied}, {copies}, {initiator}");
            let new = world.start_flow(Flow::one_way(copied, 1 - copied, MB));
            assert_completes(&mut world, new);
        }
    }
}
