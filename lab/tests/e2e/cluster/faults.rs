//! What `status`, `events` and `cluster status` say about a bad NIC, port, cable or node.

use std::time::Instant;

use nix::sys::signal::Signal;
use rand::prelude::*;
use senic_ipc::status::{Path, State, Status};
use senic_lab::{Layout, Setup};
use serde_json::Value;

use crate::{Cluster, switched};

/// A fault, as scripts for the switch or the node, with the words that the first line must have. In a
/// script, PORT is the switch's port, RAIL the node's interface and ADDRESS its address.
enum Fault {
    /// An nftables rule for what the node sends.
    Sent(&'static str),
    /// A script for the switch, and one that repairs it.
    Switch([&'static str; 2]),
    Node([&'static str; 2]),
    Paused,
    Stopped,
}

const FAULTS: [(Fault, &str); 12] = [
    (Fault::Sent("udp dport 7364 drop"), "carries nothing"),
    (Fault::Sent("numgen random mod 100 < 20 drop"), "loses packets (sending"),
    (
        Fault::Switch(["ip link set PORT mtu 1300", "ip link set PORT mtu 1500"]),
        "takes only small packets",
    ),
    (
        Fault::Switch([
            "tc qdisc add dev PORT root tbf rate 10mbit burst 10000 limit 30000",
            "tc qdisc del dev PORT root",
        ]),
        "is slow (receiving",
    ),
    (
        Fault::Switch([
            "nft 'add table netdev out; add chain netdev out c { type filter hook egress device PORT priority 0; }; \
            add rule netdev out c numgen random mod 100 < 20 drop'",
            "nft delete table netdev out",
        ]),
        "loses packets (receiving",
    ),
    (Fault::Switch(["ip link set PORT down", "ip link set PORT up"]), "has no link"),
    (Fault::Node(["ip link set RAIL mtu 1300", "ip link set RAIL mtu 1500"]), "has the MTU 1300"),
    (
        Fault::Node([
            "ip address del ADDRESS/24 dev RAIL; ip address add ADDRESS00/24 dev RAIL",
            "ip address flush dev RAIL; ip address add ADDRESS/24 dev RAIL",
        ]),
        "cannot be opened with",
    ),
    (
        Fault::Node([
            "nft 'add table inet f; add chain inet f in { type filter hook input priority 0; }; \
            add rule inet f in iifname RAIL udp dport 7364 drop'",
            "nft delete table inet f",
        ]),
        // Single packets bypass the firewall for a while, so the rail may be down or lossy.
        "",
    ),
    (
        Fault::Switch(["ip link set PORT nomaster", "ip link set PORT master BRIDGE"]),
        "carries nothing",
    ),
    (Fault::Paused, "does not answer"),
    (Fault::Stopped, "has shut down"),
];

impl Cluster {
    fn problems(&self, node: usize) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.ctl(node, "cluster status --json")).unwrap();
        report["problems"].as_array().unwrap().clone()
    }

    fn set_fault(&mut self, fault: &Fault, [node, rail]: [usize; 2], is_on: bool) {
        let fill = |[on, off]: &[&str; 2]| {
            let address = self.lab.nodes[node].addresses[rail].to_string();
            (if is_on { on } else { off })
                .replace("PORT", &format!("n{node}r{rail}"))
                .replace("BRIDGE", &format!("br{rail}"))
                .replace("RAIL", &format!("r{rail}"))
                .replace("ADDRESS00", &format!("10.77.{rail}.200"))
                .replace("ADDRESS", &address)
        };
        let switch = self.lab.switch().unwrap();
        match fault {
            Fault::Sent(rule) => {
                switch.filter(rail, [node], if is_on { rule } else { "" }).unwrap()
            }
            Fault::Switch(scripts) => _ = switch.namespace.sh(&fill(scripts)).unwrap(),
            Fault::Node(scripts) => _ = self.sh(node, &fill(scripts)),
            Fault::Paused => self.daemons[node]
                .signal(if is_on { Signal::SIGSTOP } else { Signal::SIGCONT })
                .unwrap(),
            Fault::Stopped if is_on => self.daemons[node].stop().unwrap(),
            Fault::Stopped => self.restart(node),
        }
    }

    /// Puts each fault on a random node in turn, and checks the first line on another.
    fn check_faults(&mut self, seed: u64) {
        let (mut rng, nodes) = (StdRng::seed_from_u64(seed), self.daemons.len());
        for (fault, words) in &FAULTS {
            let at @ [node, rail] = [rng.random_range(0..nodes), rng.random_range(0..2)];
            let asker = (node + rng.random_range(1..nodes)) % nodes;
            self.set_fault(fault, at, true);
            let is_node = matches!(fault, Fault::Paused | Fault::Stopped);
            let began = Instant::now();
            let problems = self.problems(asker);
            let first = problems.first().cloned().unwrap_or_default();
            println!("{:.1?}, {} lines: {}", began.elapsed(), problems.len(), first["text"]);
            let rail = if is_node { Value::Null } else { format!("r{rail}").into() };
            let expected = (&Value::from(&*self.lab.nodes[node].name), &rail);
            assert_eq!(
                (&first["node"], &first["rail"]),
                expected,
                "seed {seed}, {words}: {problems:#?}"
            );
            assert!(first["text"].as_str().unwrap().contains(words), "seed {seed}: {problems:#?}");
            self.set_fault(fault, at, false);
            self.wait_for_all_paths();
        }
    }
}

#[test]
fn cluster_status_names_the_node_and_the_rail_of_each_fault() {
    let Some(mut cluster) = Cluster::initialized(5, 5) else { return };
    assert_eq!(cluster.ctl(0, "cluster status"), "");
    cluster.check_faults(1);
}

#[test]
#[ignore = "make soak"]
fn cluster_status_names_each_fault_among_sixteen_nodes_and_none_in_a_healthy_cluster() {
    let Some(mut cluster) = Cluster::initialized(16, 16) else { return };
    cluster.check_faults(rand::random());
    let ring = Vec::from_iter((0..16).chain([0]));
    for megabits in [None, Some(100)] {
        megabits.into_iter().for_each(|megabits| cluster.shape_all(megabits));
        let mut check = || {
            for node in 0..3 {
                let began = Instant::now();
                assert_eq!(cluster.ctl(node, "cluster status"), "");
                println!("no line in {:.1?}, shaped to {megabits:?}", began.elapsed());
            }
        };
        check();
        cluster.during_streams(&ring, &mut check);
    }
}

#[test]
fn a_nic_that_has_never_answered_is_one_down_path_on_both_ends_with_why() {
    let Some(mut cluster) = Cluster::wired(Layout { rails: 3, ..switched() }) else { return };
    cluster.lab.switch().unwrap().filter(1, [1], "udp dport 7364 drop").unwrap();
    let start = |node, typo| {
        let config = cluster.lab.config(node, &Setup::new("auto", ""));
        cluster.lab.start(node, &config.replace("10.77.2.2", typo)).unwrap()
    };
    cluster.daemons = vec![start(0, "10.77.9.2"), start(1, "10.77.2.2")];
    let has = |status: &Status, expected: [Option<&str>; 3]| {
        let paths = &status.peers[0].paths;
        let is_like = |(path, why): (&Path, Option<&str>)| match why {
            None => path.state == State::Up,
            Some(why) => path.state == State::Down && path.trouble.as_ref().unwrap().contains(why),
        };
        paths.len() == 3 && paths.iter().zip(expected).all(is_like)
    };
    let (never, typo) = (Some("has never answered"), Some("the peer has no such address"));
    cluster.daemons[0].wait_for("both", |status| has(status, [None, never, typo])).unwrap();
    cluster.daemons[1].wait_for("both", |status| has(status, [None, never, never])).unwrap();
    cluster.wait_for_event(0, "! peer b: path r1 to 10.77.1.2 is down: it has never answered");
    cluster.wait_for_event(0, "the latest came from 10.77.2.2");
    assert!(cluster.ctl(0, "top").contains("\n!r1 "));
    let lines = cluster.ctl(0, "cluster status --no-load");
    assert!(
        lines.starts_with("b rail r2: is listed with 10.77.9.2, but it has 10.77.2.2\n"),
        "{lines}"
    );

    cluster.ctl(1, "rail disable r1");
    for daemon in &cluster.daemons {
        daemon.wait_for("no entry for r1", |status| status.peers[0].paths.len() == 2).unwrap();
    }
    cluster.upgrade(1);
    cluster.wait_for_event(1, "rail r1: is disabled");
    assert!(cluster.ctl(1, "events").contains("path r1 to 10.77.1.1 is down"));
}

#[test]
fn a_slow_rail_and_a_lossy_one_are_marked_on_both_ends() {
    let Some(cluster) = Cluster::wired(Layout { rails: 3, ..switched() }) else { return };
    let switch = cluster.lab.switch().unwrap();
    (0..3).for_each(|rail| switch.shape(rail, if rail == 1 { 20 } else { 200 }).unwrap());
    let cluster = cluster.start(|_| Setup::new("auto", ""));
    let switch = cluster.lab.switch().unwrap();
    switch.filter(2, [0], "numgen random mod 100 < 30 drop").unwrap();
    cluster.under_load(|| {
        for daemon in &cluster.daemons {
            let is_marked =
                |status: &Status| status.peers[0].paths[1].slow && status.peers[0].paths[2].lossy;
            let paths = daemon.wait_for("the marks", is_marked).unwrap().peers.remove(0).paths;
            assert_eq!([paths[0].slow, paths[0].lossy], [false; 2]);
        }
    });
    switch.filter(2, [0], "").unwrap();
    cluster.wait_for_event(1, "! peer a: path r2 to 10.77.2.1 is lossy");
    let text = cluster.ctl(1, "status");
    println!("{text}");
    assert!(text.contains("r1 to 10.77.1.1 is slow"), "{text}");

    let report: Value =
        serde_json::from_str(&cluster.ctl(1, "perf --all --both -t 200ms --json")).unwrap();
    for direction in ["paths", "reverse_paths"] {
        let rate = |path: usize| {
            report["peers"][0][direction][path]["recent"]["tx_mbit_s"].as_f64().unwrap()
        };
        assert!(rate(1) > 0.0 && rate(1) < 30.0, "{report}");
    }
    assert_eq!(report["peers"][0]["reverse_paths"][1]["address"], "10.77.1.2");
}
