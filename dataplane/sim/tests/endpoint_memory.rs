//! The memory of endpoints and multiplexers. This counts the whole heap, so it is one test in a program
//! of its own.

use std::time::Duration;

use peak_alloc::PeakAlloc;
use senic_sim::{Job, NodeSpec, RailSpec, World};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// The bytes of each endpoint's two rings, which it has however few partners it has.
const RINGS: usize = 2 * senic_mux::MIN_RING;

#[test]
fn a_thousand_endpoints_that_all_talk_take_under_4_kib_for_each_partner() {
    let ranks = 1000;
    let spec = NodeSpec::new([RailSpec::new(0, 100e9)]);
    let mut world = World::new(1, vec![spec.clone(), spec]);
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    let nodes = (0..ranks).map(|rank| rank % 2).collect();
    world.start_job(Job {
        seed: 1,
        nodes,
        operations: 1,
        max_len: 64,
        has_rma: false,
        has_wildcards: true,
    });
    assert!(world.settle(Duration::from_secs(60)), "the job stalled");
    assert!(
        world.ranks().iter().all(|rank| rank.failures.is_none() && rank.received == vec![1; ranks])
    );
    let per_partner = (HEAP.peak_usage() - before - ranks * RINGS) / (ranks * ranks);
    println!(
        "at most {per_partner} bytes for each partner, in the process and the daemon together"
    );
    assert!(per_partner < 4096);
}
