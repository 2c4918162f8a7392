//! The transport's behaviour, in virtual time.

#![cfg(test)]

mod channel_params;
mod channels;
mod chaos;
mod endpoints;
mod hand_over;
mod keys;
mod membership;
mod messaging;
mod operations;
mod peers;
mod rails;
mod sharing;
mod stolen_keys;

use std::time::Duration;

use senic_sim::{Faults, FlowId, NodeSpec, Outcome, RailSpec, World};
use senic_transport::Count;
use senic_wire::Kind;

const MB: u64 = 1_000_000;
/// The length of a stream that no test runs long enough to finish.
const ENDLESS: u64 = 1 << 50;
/// The outcomes of a flow that both sides have completed.
const COMPLETE: [Option<Outcome>; 2] = [Some(Outcome::Complete); 2];

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A node with a rail of each rate, in Mb/s, each on a switch of its own.
fn node(rates: &[u32]) -> NodeSpec {
    NodeSpec::new(
        rates
            .iter()
            .enumerate()
            .map(|(switch, &rate)| RailSpec::new(switch, f64::from(rate) * 1e6)),
    )
}

/// A world of two nodes with the same spec.
fn pair(spec: NodeSpec) -> World {
    World::new(1, vec![spec.clone(), spec])
}

/// Faults that drop every packet of one kind.
fn dropping(kind: Kind) -> Faults {
    Faults { dropped_kind: Some(kind), ..Faults::default() }
}

/// Sets the faults of one rail on nodes 0 and 1, and so in both directions.
fn set_faults(world: &mut World, rail: usize, faults: Faults) {
    world.set_faults(0, rail, faults);
    world.set_faults(1, rail, faults);
}

/// Runs until the flow's acceptor has received this many bytes.
fn run_to_byte(world: &mut World, flow: FlowId, byte: u64) {
    assert!(world.run_until(ms(10_000), |world| world.ends(flow)[1].received >= byte));
}

/// Each flow's goodput in Mb/s over the next `time`.
fn goodputs(world: &mut World, flows: &[FlowId], time: Duration) -> Vec<f64> {
    let received =
        |world: &World| flows.iter().map(|&flow| world.ends(flow)[1].received).collect::<Vec<_>>();
    let before = received(world);
    world.run_for(time);
    let rate = |(after, before)| (after - before) as f64 * 8e-6 / time.as_secs_f64();
    received(world).into_iter().zip(before).map(rate).collect()
}

/// Bytes that node 0 has sent on each of its paths to node 1, in the order of their rails.
fn sent(world: &World) -> Vec<u64> {
    let mut paths = world.peer(0, 1).paths;
    paths.sort_by_key(|path| path.route.rail);
    paths.iter().map(|path| path.stats.counts()[Count::SentBytes]).collect()
}

/// Asserts that a measurement reaches a minimum, and prints both for `--nocapture`.
#[track_caller]
fn assert_at_least(what: &str, figure: f64, least: f64) {
    println!("{what}: {figure:.3} (at least {least})");
    assert!(figure >= least, "{what}: {figure} is below {least}");
}

/// Runs until all flows have ended, and asserts that both sides completed this one.
fn assert_completes(world: &mut World, flow: FlowId) {
    assert!(world.settle(ms(20_000)), "it stalled at byte {}", world.ends(flow)[1].received);
    assert_eq!(world.outcomes(flow), COMPLETE);
}
