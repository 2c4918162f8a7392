//! How a membership list spreads, and the questions that carry it.

use rand::prelude::*;
use senic_sim::{Faults, Members};
use senic_transport::NoAnswer;
use senic_wire::ListId;

use crate::{ms, node, pair, set_faults};

/// Bytes of a list for each node in it.
const ENTRY_BYTES: usize = 160;

fn list(serial: u64) -> ListId {
    ListId { serial, digest: serial }
}

#[test]
fn an_answer_arrives_whole_through_loss_and_duplication_or_its_question_fails_with_why() {
    let mut world = pair(node(&[1000, 1000]));
    assert_eq!(world.ask([0, 1], 1, ms(100)), Err(NoAnswer::PeerDown));
    world.run_for(ms(10));
    let faults = Faults { loss: 0.2, duplication: 0.1, ..Faults::default() };
    (0..2).for_each(|rail| set_faults(&mut world, rail, faults));
    for len in [1, 319, 320, 321, 5120, 5121, 200_000] {
        assert_eq!(world.ask([len as usize % 2, 1 - len as usize % 2], len, ms(20_000)), Ok(()));
    }
    assert_eq!(world.ask([0, 1], 0, ms(5000)), Err(NoAnswer::Declined));
    assert_eq!(world.ask([0, 1], 2 << 20, ms(5000)), Err(NoAnswer::TooLong));
    (0..2).for_each(|rail| set_faults(&mut world, rail, Faults::CUT));
    assert_eq!(world.ask([0, 1], 1, ms(1000)), Err(NoAnswer::TimedOut));
    assert_eq!(world.ask([0, 1], 1, ms(60_000)), Err(NoAnswer::PeerDown));
}

#[test]
fn no_nodes_traffic_for_a_list_grows_with_the_square_of_the_nodes() {
    let copies = [125, 1000].map(|count| {
        let mut members = Members::new(1, count, count * ENTRY_BYTES);
        members.apply(0, list(1));
        let time = members.run_until(ms(2000), |members| members.holders(list(1)) == count);
        let copies = members.most_traffic() as f64 / (count * ENTRY_BYTES) as f64;
        println!(
            "{count} nodes: {time:?}, and the busiest has traffic of {copies:.1} times the list"
        );
        assert_eq!(members.holders(list(1)), count);
        copies
    });
    assert!(copies[1] < 1.2 * copies[0] && copies[1] < 16.0);
}

#[test]
fn a_list_reaches_a_thousand_nodes_through_partitions_restarts_and_liars() {
    const NODES: usize = 1000;
    let (mut members, mut rng) =
        (Members::new(2, NODES, NODES * ENTRY_BYTES), StdRng::seed_from_u64(2));
    (700..NODES).for_each(|node| members.set_partition(node, (node < 950).then_some(1)));
    (1..3).for_each(|node| members.lie(node, list(u64::MAX)));
    let rival = ListId { serial: 1, digest: 7 };
    members.apply(0, list(1));
    members.apply(700, rival);
    for _ in 0..100 {
        let node = rng.random_range(3..700);
        members.set_partition(node, None);
        members.run_until(ms(5), |_| false);
        members.set_partition(node, Some(0));
    }
    members.run_until(ms(3000), |members| members.holders(list(1)) == 700);
    assert_eq!([list(1), rival].map(|list| members.holders(list)), [700, 250]);

    (700..NODES).for_each(|node| members.set_partition(node, Some(0)));
    let time = members.run_until(ms(2000), |members| members.holders(rival) == NODES);
    let copies = members.most_traffic() as f64 / (NODES * ENTRY_BYTES) as f64;
    println!("healed in {time:?}, and the busiest has traffic of {copies:.1} times the list");
    assert!(members.holders(rival) == NODES && copies < 50.0);
}
