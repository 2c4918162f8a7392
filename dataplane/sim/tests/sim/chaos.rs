//! Random topologies under random faults. `SENIC_SEEDS=0..10000` chooses the seeds.

use std::time::Duration;

use rand::prelude::*;
use senic_sim::{Faults, Flow, FlowId, Job, Messages, NodeSpec, Outcome, RailSpec, World};
use senic_transport::Group;
use senic_wire::{ChannelParams, Cipher, Protection, RailId, Window};

use crate::{COMPLETE, ms};

#[test]
fn every_byte_arrives_once_and_in_order_or_the_failure_is_reported() {
    let seeds = std::env::var("SENIC_SEEDS").unwrap_or("0..200".into());
    let (from, to) = seeds.split_once("..").expect("FROM..TO");
    (from.parse().unwrap()..to.parse().unwrap()).for_each(run);
}

fn run(seed: u64) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let mut specs: Vec<_> = (0..rng.random_range(2..=3)).map(|_| random_node(rng)).collect();
    let mut world = World::new(seed, specs.clone());
    // Only a run with fatal faults may fail channels. In the others, every flow must complete.
    let fatal_faults = rng.random_ratio(1, 3);
    let mut flows = Vec::new();
    for _ in 0..rng.random_range(5..40) {
        let node = rng.random_range(0..specs.len());
        let peer = if node == 0 { rng.random_range(1..specs.len()) } else { 0 };
        let rail = rng.random_range(0..specs[node].rails.len());
        match rng.random_range(0..if fatal_faults { 20 } else { 16 }) {
            0..3 => flows.push(world.start_flow(random_flow(rng, [node, peer]))),
            3 | 4 => world.set_faults(node, rail, random_faults(rng)),
            5 => world.set_faults(node, rail, Faults::CUT),
            6 => world.set_faults(node, rail, Faults::default()),
            7 => world.pause_worker(node, rail % specs[node].workers, random_time(rng)),
            8 => world.pause_control(node, random_time(rng)),
            9 if rng.random() => world.rekey(node, peer),
            9 => world.replay(100),
            10 => world.reconfigure(node, |spec| change_settings(spec, rng)),
            11 => _ = world.start_job(random_job(rng, [node, peer])),
            12 => hand_over(&mut world, node, &mut specs[node], rng),
            13 => {
                hand_over(&mut world, node, &mut specs[node], rng);
                world.run_for(random_time(rng) * rng.random_range(0..2) / 100);
                hand_over(&mut world, peer, &mut specs[peer], rng);
            }
            14 => world.fail_hand_over(node, random_time(rng)),
            15 | 16 if world.ranks().is_empty() => {}
            15 => {
                let (rank, stops) =
                    (rng.random_range(0..world.ranks().len()), rng.random::<bool>());
                world.set_rank_running(rank, !stops);
                world.set_rank_receiving(rank, stops);
            }
            16 => world.kill_rank(rng.random_range(0..world.ranks().len())),
            17 => world.restart(node),
            18 => flows
                .choose(rng)
                .into_iter()
                .for_each(|&flow| world.kill_application(flow, rail % 2)),
            _ => world.run_for(ms(rng.random_range(0..40_000))),
        }
        world.run_for(random_time(rng));
    }

    // One rail of each node is repaired. The others stay as bad as they are.
    (0..specs.len()).for_each(|node| world.set_faults(node, 0, Faults::default()));
    for rank in 0..world.ranks().len() {
        world.set_rank_running(rank, true);
        world.set_rank_receiving(rank, true);
    }
    assert!(world.settle(ms(120_000)), "stalled: {:?}", outcomes(&world, &flows));
    assert!(fatal_faults || world.ranks().iter().all(|rank| rank.failures.is_none()));
    for &flow in &flows {
        let outcomes = world.outcomes(flow);
        assert!(fatal_faults || outcomes == COMPLETE, "{flow:?}: {outcomes:?}");
        // Completion on one side means that the other has every byte.
        let [opener, acceptor] = world.ends(flow);
        if outcomes.contains(&Some(Outcome::Complete)) {
            assert_eq!((opener.written, opener.received), (acceptor.received, acceptor.written));
        }
    }

    world.run_for(ms(if fatal_faults { 10_000 } else { 0 }));
    let last = world.start_flow(Flow::one_way(1, 0, 100_000));
    assert!(world.settle(ms(20_000)), "the nodes did not recover");
    assert_eq!(world.outcomes(last), COMPLETE);
}

/// Hands a node over to an instance with a random number of workers, which `known` is told of.
fn hand_over(world: &mut World, node: usize, known: &mut NodeSpec, rng: &mut SmallRng) {
    known.workers = rng.random_range(1..=known.rails.len());
    world.hand_over(node, random_time(rng), |spec| spec.workers = known.workers);
}

fn outcomes(world: &World, flows: &[FlowId]) -> Vec<[Option<Outcome>; 2]> {
    flows.iter().map(|&flow| world.outcomes(flow)).collect()
}

/// A random node, whose first rail is on the switch that all nodes share.
fn random_node(rng: &mut SmallRng) -> NodeSpec {
    let rail = |index| RailSpec {
        switch: if index == 0 { 0 } else { rng.random_range(0..3) },
        bits_per_second: 10_f64.powf(rng.random_range(7.5..10.5)),
        delay: Duration::from_secs_f64(10_f64.powf(rng.random_range(-5.5..-2.0))),
        queue: Duration::from_micros(rng.random_range(200..5000)),
        mtu: *[1280, 1500, 9000].choose(rng).unwrap(),
    };
    let mut rails: Vec<_> = (0..4).map(rail).collect();
    rails.truncate(rng.random_range(1..=4));
    let members: Vec<_> = (rng.random_range(0..rails.len())..rails.len()).map(RailId).collect();
    let weights =
        rng.random::<bool>().then(|| members.iter().map(|_| rng.random_range(1..20)).collect());
    let group = Group { name: "some".parse().unwrap(), rails: members, weights };
    let spec = NodeSpec::new(rails);
    NodeSpec {
        workers: rng.random_range(1..=spec.rails.len()),
        shards: *[1, 1, 2, 3].choose(rng).unwrap(),
        misdirected: rng.random_ratio(1, 4),
        has_specific_routes: rng.random(),
        groups: vec![group],
        secrets: vec![0],
        batches: *[1, 2, 64].choose(rng).unwrap(),
        rekey_interval: ms(*[1000, 120_000].choose(rng).unwrap()),
        key_limit: *[1 << 20, spec.key_limit].choose(rng).unwrap(),
        ..spec
    }
}

/// Changes settings at random, but leaves all nodes a rail, a cipher and a secret in common.
fn change_settings(spec: &mut NodeSpec, rng: &mut SmallRng) {
    spec.shards = rng.random_range(1..=2);
    spec.disabled_rails = (1..spec.rails.len()).filter(|_| rng.random()).collect();
    spec.ciphers = [&Cipher::ALL[..], &[Cipher::Aes256]].choose(rng).unwrap().to_vec();
    spec.secrets = [&[0][..], &[0, 1], &[2, 0]].choose(rng).unwrap().to_vec();
}

fn random_flow(rng: &mut SmallRng, nodes: [usize; 2]) -> Flow {
    let window = Window::new(1 << rng.random_range(12..=20)).unwrap();
    let max_bytes = (50 * window.bytes() as u64).min(1 << 20);
    let bytes =
        [(); 2].map(|()| rng.random_range(0..max_bytes) >> *[0, 0, 8, 20].choose(rng).unwrap());
    let [latency, redundant, unreliable, grouped] = [(); 4].map(|()| rng.random_ratio(1, 4));
    let protection = *[Protection::Encrypt, Protection::Authenticate].choose(rng).unwrap();
    let params = ChannelParams {
        latency,
        redundant,
        unreliable,
        protection,
        tunnel: false,
        trunk: false,
        group: "some".parse().ok().filter(|_| grouped),
    };
    let flow = Flow { nodes, bytes, messages: None, params, window, has_listener: true };
    let size = rng.random_range(16..(window.bytes() / 4).min(20_000));
    let messages =
        Messages { count: rng.random_range(0..100), size, interval: random_time(rng).max(ms(1)) };
    if unreliable { Flow { bytes: [0; 2], messages: Some(messages), ..flow } } else { flow }
}

fn random_job(rng: &mut SmallRng, nodes: [usize; 2]) -> Job {
    let (operations, max_len) = *[(60, 600), (8, 20_000), (2, 200_000)].choose(rng).unwrap();
    let nodes = (0..rng.random_range(2..=4)).map(|_| *nodes.choose(rng).unwrap()).collect();
    Job {
        seed: rng.random(),
        nodes,
        operations,
        max_len,
        has_rma: rng.random(),
        has_wildcards: false,
    }
}

fn random_faults(rng: &mut SmallRng) -> Faults {
    let [loss, duplication, reordering, corruption, marking, redirection] =
        [(); 6].map(|()| *[0.0, 0.0, 0.01, 0.1, 0.4].choose(rng).unwrap());
    Faults {
        loss,
        duplication,
        reordering,
        corruption,
        marking,
        redirection,
        dropped_kind: None,
        max_packet: rng.random_ratio(1, 4).then(|| rng.random_range(1200..3000)),
    }
}

/// A time from 10 µs to 300 ms, spread evenly over the orders of magnitude.
fn random_time(rng: &mut SmallRng) -> Duration {
    Duration::from_secs_f64(10_f64.powf(rng.random_range(-5.0..-0.5)))
}
