//! What an operator can tell from `status`, `perf`, `latency`, `top` and the log.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use nix::sys::signal::Signal;
use senic_ipc::latency::{Latency, quantile};
use senic_ipc::status::{Path, State, Status};
use senic_lab::{Layout, Pattern, Setup, binary, wait_until};
use senic_wire::RELEASE;

use crate::{Cluster, MIB, SOON, switched};

impl Cluster {
    /// Waits until every path of node 0 reports `limit` as what keeps it from sending more.
    fn wait_for_limit(&self, limit: &str) {
        let has_limit =
            |status: &Status| status.peers[0].paths.iter().all(|path| path.limit == limit);
        self.daemons[0].wait_for(limit, has_limit).unwrap();
    }
}

#[test]
fn perf_tells_a_rate_cap_loss_and_a_small_mtu_apart() {
    let Some(cluster) = Cluster::wired(Layout { rails: 4, ..switched() }) else { return };
    let switch = cluster.lab.switch().unwrap();
    (0..4).for_each(|rail| switch.shape(rail, if rail == 1 { 10 } else { 200 }).unwrap());
    switch.set_loss(2, 0.08).unwrap();
    switch.filter(3, 0..2, "meta length > 1400 drop").unwrap();
    let cluster = cluster.start(|_| Setup::new("xdp", ""));

    let report: serde_json::Value =
        serde_json::from_str(&cluster.ctl(0, "perf b --time 1s --json")).unwrap();
    let paths: Vec<Path> = serde_json::from_value(report["paths"].clone()).unwrap();
    // The symptoms of a path are, in order: a low rate, loss, and a small packet size.
    let symptoms = |(index, path): (usize, &Path)| {
        let loss = report["paths"][index]["loss_at_half_rate"].as_f64().unwrap();
        [path.traffic.recent.tx_mbit_s < 12.0, loss > 0.04, path.packet_size < path.max_packet_size]
    };
    let expected = [[false; 3], [true, false, false], [false, true, false], [false, false, true]];
    assert_eq!(Vec::from_iter(paths.iter().enumerate().map(symptoms)), expected, "{report}");
    assert!(
        paths.iter().all(|path| path.limit == "network" && path.window.is_some()),
        "{paths:#?}"
    );

    let text = cluster.ctl(0, "perf b --time 300ms");
    println!("{text}");
    assert!(
        text.contains("r2 to 10.77.2.2 loses") && text.contains("1372 bytes, not 1472"),
        "{text}"
    );
    cluster.assert_refused(0, "perf z", "no peer is named");
    cluster.assert_refused(0, "perf b --time 11s", "100ms to 10s");
}

#[test]
fn the_status_tells_a_slow_reader_from_a_slow_writer_and_a_slow_network() {
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    cluster.shape_all(50);
    cluster.under_load(|| cluster.wait_for_limit("network"));

    let listener = cluster.lab.nodes[1].client().listen(2).unwrap();
    let (mut sender, receiver) =
        (cluster.lab.nodes[0].client().connect("b", 2).unwrap(), listener.accept().unwrap());
    sender.write_all(Pattern::piece(0, 1000)).unwrap();
    cluster.wait_for_limit("application");
    let writer = std::thread::spawn(move || Pattern::write(sender, 1 << 40));
    cluster.wait_for_limit("receiver");
    cluster.daemons[0]
        .wait_for("the table", |_| cluster.ctl(0, "status").contains(" receiver "))
        .unwrap();
    drop(receiver);
    assert!(writer.join().unwrap().is_err());
    cluster.wait_for_limit("application");
}

#[test]
fn a_rail_shows_its_link_and_what_its_rings_have_dropped() {
    for backend in ["xdp", "udp"] {
        let Some(cluster) = Cluster::wired(Layout::default()) else { return };
        let mut cluster = cluster.start(|_| Setup::new(backend, ""));
        let rail = cluster.status(1).rails.remove(0);
        assert_eq!(
            (rail.speed_mbit_s, rail.nic_errors, rail.ring_drops),
            (Some(10_000), Some(0), Some(0))
        );
        assert_eq!(cluster.status(1).peers[0].release.as_deref(), Some(RELEASE));

        // Overflow the paused daemon's receive ring with handshake initiations. They are sent from
        // the address and port that the peer's daemon has just released.
        cluster.daemons[0].stop().unwrap();
        cluster.daemons[1].signal(Signal::SIGSTOP).unwrap();
        let [from, to] = [0, 1].map(|node| cluster.lab.nodes[node].endpoint(0).unwrap().1);
        let socket =
            cluster.lab.nodes[0].namespace().unwrap().run(|| Ok(std::net::UdpSocket::bind(from)?));
        let (socket, packet) = (socket.unwrap(), [&[1, 1][..], &[0; 94]].concat());
        (0..30_000).for_each(|_| _ = socket.send_to(&packet, to));
        cluster.daemons[1].signal(Signal::SIGCONT).unwrap();
        assert!(cluster.status(1).rails[0].ring_drops > Some(0), "{backend}");
    }
}

#[test]
fn latency_exports_what_it_shows() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    cluster.send(0, 1, 16 * MIB);
    let shown: Latency = serde_json::from_str(&cluster.ctl(0, "latency b --json")).unwrap();
    let (log, mut tags) = (cluster.ctl(0, "latency --hdr-log"), Vec::new());
    for entry in IntervalLogIterator::new(log.as_bytes()) {
        let LogEntry::Interval(interval) = entry.unwrap() else { continue };
        let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
        let exported = Deserializer::new().deserialize::<u64, _>(&mut &bytes[..]).unwrap();
        // The export may hold more samples, since a probe's round trip may have been measured
        // between the two `latency` commands.
        let times = &shown.rails[tags.len()].rtt_ns;
        assert!(exported.len() >= times.iter().map(|bin| bin.1).sum() && !times.is_empty());
        assert!(exported.count_at(quantile(times, 0.5)) > 0);
        tags.push(interval.tag().unwrap().to_string());
    }
    assert_eq!(tags, ["r0", "r1"]);
    let text = cluster.ctl(0, "latency");
    assert!(text.contains("p99.9") && text.contains('█'), "{text}");
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
}

#[test]
fn top_marks_the_bad_rail_in_a_terminal_of_80_columns_with_100_peers() {
    let Some(mut cluster) = Cluster::running(switched(), "") else { return };
    let peer = |number| {
        let (key, name) = (BASE64_STANDARD.encode([number; 32]), "a-node-with-a-long-name");
        format!(
            "[[peer]]\nname = \"{name}-{number}\"\npublic_key = \"{key}\"\naddresses = [\"10.9.0.{number}\"]\n"
        )
    };
    cluster.edit(0, "[[peer]]", &((1..100).map(peer).collect::<String>() + "[[peer]]"));
    let (tmux, ctl) =
        (format!("tmux -u -S {}", cluster.lab.file("tmux").display()), binary("senicctl").unwrap());
    let socket = cluster.lab.nodes[0].socket.display();
    let _server = cluster.lab.nodes[0].spawn(&format!("{tmux} -f /dev/null -D")).unwrap();
    wait_until("tmux", SOON, || cluster.lab.file("tmux").exists().then_some(())).unwrap();
    let command = format!("{} --socket {socket} top; echo ended with $?; sleep 60", ctl.display());
    cluster.sh(0, &format!("{tmux} new-session -d -x 80 -y 24 '{command}'"));
    let wait_for = |cluster: &Cluster, text: &str| {
        let screen = || cluster.sh(0, &format!("{tmux} capture-pane -p"));
        let found =
            wait_until(text, 4 * SOON, || Some(screen()).filter(|screen| screen.contains(text)));
        found.unwrap_or_else(|error| panic!("{error}\n{}", screen()))
    };
    wait_for(&cluster, "1 of 100 peers up");
    cluster.lab.set_cut(1, true).unwrap();
    let screen = wait_for(&cluster, "\n!r1 ");
    assert!(screen.contains("\n r0 ") && screen.contains("of 101, worst first"), "{screen}");
    cluster.sh(0, &format!("{tmux} send-keys End"));
    let screen = wait_for(&cluster, "-101 of 101");
    println!("{screen}");
    assert!(screen.contains("…ame-99 down"), "{screen}");
    assert!(
        screen.lines().any(|line| line.starts_with(" b ") && line.ends_with("application")),
        "{screen}"
    );

    cluster.daemons[0].stop().unwrap();
    wait_for(&cluster, "senicd is not running");
    cluster.sh(0, &format!("{tmux} send-keys q"));
    wait_for(&cluster, "ended with 0");
}

#[test]
fn the_log_gives_each_change_its_cause_and_a_mismatch_names_both_sides() {
    let Some(mut cluster) = Cluster::running(switched(), "ciphers = [\"aes-256-gcm\"]") else {
        return;
    };
    let wait_for = |cluster: &Cluster, line: &str| {
        cluster.daemons[0].wait_for(line, |_| cluster.daemons[0].log().contains(line)).unwrap()
    };
    cluster.sh(0, "ip link set r0 down");
    wait_for(&cluster, "path r0 to 10.77.0.2 is down: its rail has no link");
    cluster.ctl(1, "rail disable r1");
    wait_for(&cluster, "path r1 to 10.77.1.2 is closed: the peer has given it up");
    cluster.sh(0, "ip link set r0 up");

    cluster.daemons[1].stop().unwrap();
    cluster.daemons[1] =
        cluster.lab.start(1, &cluster.config(1).replace("256-gcm", "128-gcm")).unwrap();
    let mismatch = format!(
        "offers versions 1, 2 with aes-128-gcm; this node runs senic {RELEASE} and offers versions 1, 2 with aes-256-gcm"
    );
    let peer = wait_for(&cluster, &mismatch).peers.remove(0);
    assert!(peer.state == State::Down && peer.trouble.unwrap().contains(&mismatch));
}
