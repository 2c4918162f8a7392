//! The channel options of `senicctl send`: rail groups, weights, redundancy and unreliable
//! delivery.

use std::io::Write;

use senic_lab::{Layout, Transfer};

use crate::{Cluster, SOON, assert_fails, switched};

/// Two rail groups: one with only `r1`, and one that weights `r0` and `r1` three to one.
const GROUPS: &str = r#"group = [
    { name = "second", rails = ["r1"] },
    { name = "weighted", rails = ["r0", "r1"], weights = [3, 1] },
]"#;

#[test]
fn the_flags_of_send_choose_the_rails() {
    let Some(cluster) = Cluster::running(switched(), GROUPS) else { return };
    cluster.shape_all(200);
    let split = cluster.split(&["--group", "second"]);
    assert!(split[0] == 0 && split[1] >= 32, "{split:?}");
    let split = cluster.split(&["--group", "weighted"]);
    assert!((22..=29).contains(&split[0]) && (6..=12).contains(&split[1]), "{split:?}");
    let split = cluster.split(&["--redundant", "--class", "latency"]);
    assert!(split.iter().sum::<u64>() > 48, "{split:?}");
    let mut sender = cluster.lab.nodes[0].ctl(&["send", "b", "1", "--group", "third"]).unwrap();
    assert_fails(&mut sender, SOON, "no [[group]] is named \"third\"");
}

#[test]
fn unreliable_lines_arrive_whole_and_once_or_not_at_all() {
    let Some(cluster) = Cluster::running(Layout { rails: 1, ..switched() }, "") else { return };
    let (nodes, line) = (&cluster.lab.nodes, |number| format!("{number:03999}\n"));
    cluster.lab.switch().unwrap().set_loss(0, 0.05).unwrap();
    let mut transfer =
        Transfer::start(&nodes[0], &nodes[1], &cluster.daemons[1], 1, &["--unreliable"]).unwrap();
    let (mut input, output) = transfer.pipes().unwrap();
    let reader = std::thread::spawn(|| std::io::read_to_string(output).unwrap());
    cluster.daemons[1].wait_for("the channel", |status| status.channels == 1).unwrap();
    for number in 0..500 {
        input.write_all(line(number).as_bytes()).unwrap();
        // The sender makes one message of each read, so wait until it has drained the pipe before
        // writing the next line.
        while rustix::io::ioctl_fionread(&input).unwrap() > 0 {
            std::thread::yield_now();
        }
    }
    drop(input);
    assert!(transfer.sender.finish(4 * SOON).unwrap().0.success());

    let text = reader.join().unwrap();
    let numbers: std::collections::BTreeSet<_> =
        text.lines().map(|line| line.parse::<u32>().unwrap()).collect();
    assert_eq!(text.len(), 4000 * numbers.len());
    assert!((300..500).contains(&numbers.len()), "{} lines", numbers.len());
    assert_eq!(cluster.paths(0)[0].traffic.retransmits, 0);
}
