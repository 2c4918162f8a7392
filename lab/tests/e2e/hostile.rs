//! Forged packets and misbehaving clients. Every flood has a fixed count.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rand::prelude::*;
use senic_ipc::control::{ChannelOptions, Request};
use senic_lab::{Layout, Setup, Tap, wait_until};
use senic_nic::frame::Headers;
use senic_wire::{HEADER_LEN, Header, Kind};

use crate::{Cluster, MIB, SOON, switched};

fn one_rail() -> Layout {
    Layout { rails: 1, ..switched() }
}

fn is(kind: Kind) -> impl Fn(&[u8]) -> bool {
    move |packet| Header::parse(packet).is_ok_and(|header| header.kind == kind)
}

impl Cluster {
    /// At the switch's port to that node.
    fn tap(&self, node: usize, listening: bool) -> Tap {
        Tap::open(&self.lab.switch().unwrap().namespace, &format!("n{node}r0"), listening).unwrap()
    }

    /// As from the other node.
    fn headers_to(&self, node: usize) -> Headers {
        let [from, to] = [1 - node, node].map(|node| self.lab.nodes[node].endpoint(0).unwrap());
        Headers::new(from, to).unwrap()
    }
}

#[test]
fn forged_packets_change_no_byte_and_each_kind_is_counted_under_its_reason() {
    for backend in ["xdp", "udp"] {
        let Some(cluster) = Cluster::wired(one_rail()) else { return };
        // So that each frame that is overheard is one packet.
        (0..2).for_each(|node| _ = cluster.sh(node, "ethtool -K r0 tx-udp-segmentation off"));
        let cluster = cluster.start(|_| Setup::new(backend, ""));
        cluster.shape_all(100);
        cluster.under_load(|| {
            let [a, b] = [0, 1].map(|node| cluster.lab.nodes[node].endpoint(0).unwrap());
            let overhear = |from, least: usize| {
                let tap = cluster.tap(1, true);
                let wanted = |packet: &[u8]| is(Kind::Data)(packet) && packet.len() >= least;
                Vec::from_iter((0..20).map(|_| tap.overhear(from, wanted).unwrap()))
            };
            let (real, own) = (overhear(a.1, 1000), overhear(b.1, 0));
            let stranger = Headers::new((a.0, "10.77.0.99:7364".parse().unwrap()), b).unwrap();
            let (tap, peer, rng) =
                (cluster.tap(1, false), cluster.headers_to(1), &mut SmallRng::seed_from_u64(1));

            let mut flood = |kind: &str, reason: &str, count: u64| {
                let before = cluster.status(1).drops;
                let grown = || -> BTreeMap<_, _> {
                    let all = cluster.status(1).drops.into_iter();
                    all.map(|(name, now)| (now - before[&name], name))
                        .filter(|&(more, _)| more > 0)
                        .map(|(more, name)| (name, more))
                        .collect()
                };
                // The shaper drops some of them.
                let mut sent = 0;
                while grown().values().sum::<u64>() < count && sent < 50 * count {
                    for _ in 0..10 {
                        let mut packet = if kind == "reflected" { &own } else { &real }
                            .choose(rng)
                            .unwrap()
                            .clone();
                        let place = rng.random_range(HEADER_LEN..packet.len());
                        match kind {
                            "random" => rng.fill_bytes(&mut packet),
                            "stub" => packet.truncate(place % 32),
                            "truncated" => packet.truncate(place.max(32)),
                            "flipped" => packet[place] ^= 1 << (place % 8),
                            "renumbered" => packet[12] ^= 1 << (place % 8),
                            "misindexed" => packet[6] ^= 1 << (place % 8),
                            _ => {}
                        }
                        tap.send(if kind == "stranger" { &stranger } else { &peer }, &packet);
                        sent += 1;
                    }
                }
                // It queues behind the last of them.
                cluster.ctl(0, "ping b -c 2 -i 50ms");
                let grown = grown();
                assert!(
                    grown.keys().eq([reason]) && (count..=sent).contains(&grown[reason]),
                    "{sent} {kind} on {backend}: {grown:?}"
                );
            };
            let kinds = [
                ("random", "malformed"),
                ("stub", "malformed"),
                ("truncated", "bad_tag"),
                ("flipped", "bad_tag"),
                ("renumbered", "bad_tag"),
                ("misindexed", "unknown_key"),
                ("replayed", "replay"),
                ("reflected", "unknown_key"),
                ("stranger", "unknown_source"),
            ];
            kinds.iter().for_each(|(kind, reason)| flood(kind, reason, 1000));
            let memory = cluster.daemons[1].process.peak_memory().unwrap();
            kinds.iter().for_each(|(kind, reason)| flood(kind, reason, 3000));
            assert!(cluster.daemons[1].process.peak_memory().unwrap() < memory + 2 * MIB);
        });
    }
}

#[test]
fn replayed_handshakes_disturb_nothing_and_forged_ones_keep_no_peer_out() {
    let Some(mut cluster) = Cluster::running(one_rail(), "") else { return };
    cluster.shape_all(100);
    let (ear, a) = (cluster.tap(1, true), cluster.lab.nodes[0].endpoint(0).unwrap().1);
    cluster.ctl(0, "key rotate");
    let old = [Kind::Initiation, Kind::Completion, Kind::Control]
        .map(|kind| ear.overhear(a, is(kind)).unwrap());
    drop(ear);
    let taps = [0, 1].map(|node| (cluster.tap(node, false), cluster.headers_to(node)));
    cluster.under_load(|| {
        cluster.ctl(0, "key rotate");
        let before = cluster.status(1).peers[0].handshakes;
        for packet in old.iter().cycle().take(300) {
            taps.iter().for_each(|(tap, headers)| _ = tap.send(headers, packet));
        }
        cluster.ctl(1, "ping a");
        assert_eq!(cluster.status(1).peers[0].handshakes, before);
    });

    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // 20,000 a second to each node, for half a minute at most.
        scope.spawn(|| {
            let (start, rng) = (Instant::now(), &mut SmallRng::seed_from_u64(1));
            for millisecond in (0..30_000).take_while(|_| !done.load(Relaxed)) {
                for (tap, headers) in taps.iter().cycle().take(40) {
                    let mut forged = old[0].clone();
                    rng.fill_bytes(&mut forged[12..]);
                    tap.send(headers, &forged);
                }
                std::thread::sleep(
                    Duration::from_millis(millisecond).saturating_sub(start.elapsed()),
                );
            }
        });
        cluster.daemons[1]
            .wait_for("the flood", |status| status.drops["wrong_recipient_key"] > 20_000)
            .unwrap();
        for node in [0, 1] {
            cluster.daemons[node].process.signal(Signal::SIGKILL).unwrap();
            cluster.daemons[node].process.finish(SOON).unwrap();
            cluster.daemons[node] = cluster.lab.start(node, &cluster.config(node)).unwrap();
            let start = Instant::now();
            cluster.ctl(node, ["ping b -c 1", "ping a -c 1"][node]);
            println!("under the flood, node {node} reconnected in {:?}", start.elapsed());
            assert!(start.elapsed() < SOON);
        }
        cluster.send(0, 1, MIB);
        done.store(true, Relaxed);
    });
}

#[test]
fn clients_that_write_noise_or_are_killed_harm_no_other_and_leak_nothing() {
    let Some(cluster) = Cluster::running(switched(), "window = \"64KiB\"") else { return };
    cluster.shape_all(100);
    // Its descriptors, and its mappings of channels.
    let holdings = |node: usize| {
        let process = format!("/proc/{}", cluster.daemons[node].process.0.id());
        let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
        (
            fs::read_dir(format!("{process}/fd")).unwrap().count(),
            maps.matches("senic-channel").count(),
        )
    };
    let (nodes, rng) = (&cluster.lab.nodes, &mut SmallRng::seed_from_u64(1));
    std::thread::sleep(Duration::from_millis(100));
    let before = [0, 1].map(holdings);
    cluster.under_load(|| {
        for round in 0..60 {
            let listener = nodes[1].client().listen(2 + round).unwrap();
            let choices = ChannelOptions {
                unreliable: round % 2 == 0,
                redundant: round % 3 == 0,
                ..ChannelOptions::default()
            };
            let request = Request::Connect { peer: "b".into(), port: 2 + round, choices };
            let [memory, doorbell] =
                nodes[0].client().ask(&request).unwrap().reply().unwrap().1.try_into().unwrap();
            let (memory, mut doorbell, mut far) =
                (File::from(memory), UnixStream::from(doorbell), listener.accept().unwrap());
            std::thread::spawn(move || std::io::copy(&mut far, &mut std::io::sink()));
            let mut noise = vec![0; memory.metadata().unwrap().len() as usize];
            rng.fill_bytes(&mut noise);
            memory.write_all_at(&noise[4096..], 4096).unwrap();
            for step in 0..50 {
                // First offsets that are plausible, so that the noise in the rings is read.
                let (value, at) = match step < round {
                    true => (u64::from(step) * 1000, 0),
                    false => {
                        (rng.next_u64() >> rng.random_range(0..64), 8 * rng.random_range(0..48))
                    }
                };
                memory.write_all_at(&value.to_ne_bytes(), at).unwrap();
                let _ = doorbell.write(&[1]);
                std::thread::sleep(Duration::from_micros(100));
            }
            memory.write_all_at(&noise, 0).unwrap();
            assert!(memory.set_len(0).is_err());
        }
        for round in 0..40 {
            let mut transfer = cluster.transfer(round % 2, 1 - round % 2, 100 + round as u16);
            let (mut input, mut output) = transfer.pipes().unwrap();
            std::thread::spawn(move || std::io::copy(&mut std::io::repeat(0), &mut input));
            std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()));
            std::thread::sleep(Duration::from_micros(rng.random_range(0..30_000)));
            let victim = if rng.random() { &mut transfer.sender } else { &mut transfer.listener };
            victim.signal(Signal::SIGKILL).unwrap();
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    let released = || ([0, 1].map(holdings) == before).then_some(());
    assert!(
        wait_until("the release", 2 * SOON, released).is_ok(),
        "{:?}, and before {before:?}",
        [0, 1].map(holdings)
    );
    assert_eq!([0, 1].map(|node| cluster.status(node).channels), [0; 2]);
}
