//! What a rank is told when it cannot reach its daemon or its partner. `failures.c` has the ranks'
//! side.

use std::os::unix::process::ExitStatusExt;

use senic_lab::{Job, Layout, Setup};
use senic_wire::Cause;

use super::{RANK_TIMEOUT, assert_all_succeed};
use crate::Cluster;
use crate::releases::released_program;

/// Waits for a rank to succeed, and asserts that it met `count` errors, each with `cause` in its
/// text.
#[track_caller]
fn assert_errors(rank: &mut Job, count: usize, cause: Cause) {
    let (output, cause) = (rank.finish(RANK_TIMEOUT).unwrap(), cause.to_string());
    let errors = Vec::from_iter(output.lines().filter(|line| line.starts_with("error: ")));
    assert!(errors.len() == count && errors.iter().all(|line| line.contains(&cause)), "{output}");
}

/// Returns a command that runs a program with this uid.
fn as_user(uid: u32) -> String {
    format!("setpriv --reuid {uid} --regid {uid} --clear-groups --pdeathsig KILL")
}

#[test]
fn without_a_daemon_the_provider_offers_nothing_and_logs_why() {
    let Some(cluster) = Cluster::wired(Layout::default()) else { return };
    let mut ranks = cluster.start_ranks_under(&[(0, "env FI_LOG_LEVEL=warn")], "messages");
    let error = ranks[0].finish(RANK_TIMEOUT).unwrap_err().to_string();
    let refusal = |line: &str| line.contains("fi_getinfo") && line.ends_with("No data available");
    assert!(error.lines().any(refusal) && error.contains("senicd is not running"), "{error}");
}

#[test]
fn a_killed_rank_fails_what_its_partners_await_from_it() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    for nodes in [[0, 1, 0], [0, 0, 1]] {
        let mut ranks = cluster.start_ranks(&nodes, "partners_are_killed");
        for rank in &mut ranks[1..] {
            let (status, _) = rank.process.finish(RANK_TIMEOUT).unwrap();
            assert_eq!(status.signal(), Some(libc::SIGKILL), "{}", rank.output());
        }
        assert_errors(&mut ranks[0], 5, Cause::Died);
    }
}

#[test]
fn a_receive_from_a_rank_that_died_before_its_first_message_fails() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let mut ranks = cluster.start_ranks(&[0, 1], "a_partner_is_killed_before_its_first_message");
    ranks[1].process.finish(RANK_TIMEOUT).unwrap();
    cluster.wait_until_no_job(1);
    drop(ranks[0].process.0.stdin.take());
    assert_errors(&mut ranks[0], 1, Cause::NoEndpoint);
}

#[test]
fn a_killed_daemon_fails_the_ranks_on_its_node_and_their_partners() {
    let Some(mut cluster) = Cluster::running(Layout::default(), "peer_timeout = \"2s\"") else {
        return;
    };
    let mut ranks = cluster.start_ranks(&[0, 1], "a_daemon_is_killed");
    ranks.iter_mut().for_each(|rank| _ = rank.wait_for_line("ready", RANK_TIMEOUT).unwrap());
    drop(cluster.daemons.pop());
    assert_all_succeed(&mut ranks);
    assert_errors(&mut ranks[0], 3, Cause::NodeLost);
    assert_errors(&mut ranks[1], 3, Cause::Stopped);
}

#[test]
fn another_user_is_refused_unless_the_targets_node_lists_both_in_one_entry() {
    let Some(cluster) = Cluster::wired(Layout::default()) else { return };
    let entries =
        "[[endpoint_access]]\nusers = [2001, 2002]\n[[endpoint_access]]\nusers = [2002, 2003]";
    let cluster = cluster.start(|node| Setup::new("xdp", ["", entries][node]));
    // Each end is a node and a uid.
    let start = |(from, sender), (to, target), test| {
        cluster.start_ranks_under(&[(from, &as_user(sender)), (to, &as_user(target))], test)
    };
    for (sender, target) in [
        ((0, 2001), (1, 2003)),
        ((0, 0), (1, 2001)),
        ((1, 2001), (1, 2003)),
        ((1, 2001), (0, 2002)),
    ] {
        let mut ranks = start(sender, target, "the_target_refuses");
        assert_all_succeed(&mut ranks);
        assert_errors(&mut ranks[0], 2, Cause::Denied);
    }
    let test = "tagged_messages_of_every_size_arrive";
    assert_all_succeed(&mut start((0, 2004), (1, 2004), test));
    assert_all_succeed(&mut start((1, 2001), (1, 2002), test));
    // Messages go both ways, so between nodes both must have the entry.
    cluster.edit(0, "\n[[rail]]", &format!("{entries}\n[[rail]]"));
    assert_all_succeed(&mut start((0, 2001), (1, 2002), test));
}

#[test]
fn a_send_to_a_node_of_the_first_release_says_that_it_is_too_old() {
    let Some(mut cluster) = Cluster::running(Layout::default(), "") else { return };
    // That release has no endpoints, so the address is one from before the node was downgraded.
    let mut ranks = cluster.start_ranks(&[0, 1], "the_target_is_replaced");
    ranks[0].wait_for_line("ready", RANK_TIMEOUT).unwrap();
    ranks[1].finish(RANK_TIMEOUT).unwrap();
    cluster.daemons[1].stop().unwrap();
    cluster.lab.nodes[1].senicd = released_program("senicd");
    cluster.daemons[1] = cluster.lab.start(1, &cluster.config(1)).unwrap();
    let is_old = |status: &senic_ipc::status::Status| {
        status.peers[0].release.as_ref().is_some_and(|release| *release != status.release)
    };
    cluster.daemons[0].wait_for("the old peer", is_old).unwrap();
    drop(ranks[0].process.0.stdin.take());
    assert_errors(&mut ranks[0], 1, Cause::TooOld);
    assert!(ranks[0].output().contains("too old"));
}
