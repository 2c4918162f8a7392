//! The transport's behaviour, in virtual time.

#![cfg(test)]

mod channels;
mod chaos;
mod keys;
mod peers;

use std::time::Duration;

use senic_sim::{Faults, FlowId, NodeSpec, Outcome, RailSpec, World};

const MB: u64 = 1_000_000;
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

fn pair(spec: NodeSpec) -> World {
    World::new(1, vec![spec.clone(), spec])
}

/// In both directions.
fn set_faults(world: &mut World, rail: usize, faults: Faults) {
    world.set_faults(0, rail, faults);
    world.set_faults(1, rail, faults);
}

fn run_to_byte(world: &mut World, flow: FlowId, byte: u64) {
    assert!(world.run_until(ms(10_000), |world| world.ends(flow)[1].received >= byte));
}

fn assert_completes(world: &mut World, flow: FlowId) {
    assert!(world.settle(ms(20_000)), "it stalled at byte {}", world.ends(flow)[1].received);
    assert_eq!(world.outcomes(flow), COMPLETE);
}
