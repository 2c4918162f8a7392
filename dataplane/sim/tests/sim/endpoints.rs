//! Jobs whose ranks talk through endpoints.

use senic_sim::{Faults, Job, Rank, World};
use senic_wire::Cause;

use crate::{ms, node, pair, sent, set_faults};

fn job(nodes: &[usize], operations: usize, max_len: usize) -> Job {
    Job { seed: 1, nodes: nodes.into(), operations, max_len, has_rma: true, has_wildcards: false }
}

fn causes(world: &World) -> Vec<Option<Cause>> {
    world.ranks().iter().map(|rank| rank.failures.map(|(_, cause)| cause)).collect()
}

fn assert_all_succeed(world: &mut World) {
    assert!(world.settle(ms(60_000)), "the job stalled");
    assert!(causes(world).iter().all(Option::is_none), "{:?}", causes(world));
}

#[test]
fn a_job_outlives_a_rail() {
    let mut world = pair(node(&[1000, 1000]));
    world.start_job(job(&[0, 0, 1, 1], 40, 300_000));
    assert!(world.run_until(ms(1000), |world| world.ranks()[0].received[2] > 3));
    assert!(sent(&world).iter().all(|&bytes| bytes > 100_000), "{:?}", sent(&world));
    set_faults(&mut world, 0, Faults::CUT);
    assert_all_succeed(&mut world);
}

#[test]
fn ranks_of_one_node_need_no_network() {
    let mut world = pair(node(&[1000]));
    world.run_for(ms(100));
    set_faults(&mut world, 0, Faults::CUT);
    world.start_job(job(&[0, 0, 0], 40, 300_000));
    assert_all_succeed(&mut world);
    assert!(world.elapsed() < ms(200));
}

#[test]
fn a_rank_that_stops_reading_holds_up_no_other_job_on_its_trunk() {
    let mut world = pair(node(&[10_000]));
    world.start_job(Job { has_rma: false, ..job(&[0, 0, 0, 0, 1], 200, 64_000) });
    assert!(world.run_until(ms(1000), |world| world.ranks()[4].received[0] > 3));
    world.set_rank_running(4, false);
    let others = world.start_job(job(&[0, 1], 200, 64_000));
    assert!(
        world.run_until(ms(1000), |world| world.ranks()[others.clone()]
            .iter()
            .all(Rank::has_finished))
    );
    assert!(!world.ranks()[0].has_finished());
    world.set_rank_running(4, true);
    assert_all_succeed(&mut world);
}

#[test]
fn the_partners_of_a_dead_rank_or_node_get_errors_and_go_on_with_each_other() {
    type Fault = fn(&mut World);
    let faults: [(Fault, _); 3] = [
        (|world| world.kill_rank(2), Cause::Died),
        (|world| world.restart(1), Cause::NodeLost),
        (|world| set_faults(world, 0, Faults::CUT), Cause::NodeLost),
    ];
    for (fault, cause) in faults {
        let mut world = pair(node(&[1000]));
        world.start_job(Job { has_rma: false, ..job(&[0, 0, 1], 50, 200_000) });
        assert!(world.run_until(ms(1000), |world| world.ranks()[0].received[2] > 3));
        fault(&mut world);
        assert!(world.settle(ms(60_000)), "a rank hangs");
        assert_eq!(causes(&world)[..2], [Some(cause); 2]);
        assert_eq!(world.ranks()[0].received[..2], [50; 2]);
    }
}

#[test]
fn endpoints_take_turns_on_a_trunk_that_they_keep_full() {
    let mut world = pair(node(&[1000]));
    let busy = Job { has_rma: false, ..job(&[0, 1], 300, 64_000) };
    (0..48).for_each(|_| _ = world.start_job(busy.clone()));
    world.run_for(ms(400));
    let received = || world.ranks().iter().skip(1).step_by(2).map(|rank| rank.received[0]);
    let (least, most) = (received().min().unwrap(), received().max().unwrap());
    assert!(least > 10 && most < 2 * least, "from {least} to {most} messages");
}
