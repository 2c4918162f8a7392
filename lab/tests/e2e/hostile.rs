//! Forged packets and misbehaving clients. Every flood has a limit on its number of packets.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rand::prelude::*;
use rustix::fs::{FallocateFlags, fallocate};
use senic::Channel;
use senic_ipc::Region;
use senic_ipc::control::{ChannelOptions, Request};
use senic_lab::{Layout, Pattern, Setup, Tap, wait_until};
use senic_nic::frame::Headers;
use senic_wire::{Fault, HEADER_LEN, Header, Kind, Offset};

use crate::{Cluster, MIB, switched};

/// The limit on waiting for what takes milliseconds, on a machine that may be very busy.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Bytes before the rings in a channel's memory: the page with the control block and the hints.
const RINGS_AT: usize = 4096;

fn one_rail() -> Layout {
    Layout { rails: 1, ..switched() }
}

fn has_kind(kind: Kind) -> impl Fn(&[u8]) -> bool {
    move |packet| Header::parse(packet).is_ok_and(|header| header.kind == kind)
}

impl Cluster {
    /// A tap on the switch port that leads to the node's first rail.
    fn tap(&self, node: usize, listening: bool) -> Tap {
        Tap::open(&self.lab.switch().unwrap().namespace, &format!("n{node}r0"), listening).unwrap()
    }

    /// The Ethernet, IP and UDP headers of a packet that the other node sends to this one.
    fn headers_to(&self, node: usize) -> Headers {
        let [from, to] = [1 - node, node].map(|node| self.lab.nodes[node].endpoint(0).unwrap());
        Headers::new(from, to).unwrap()
    }

    /// Pings the other node from this one, until an answer comes.
    fn wait_for_pong(&self, node: usize) {
        let words = format!("ping {} -c 1", self.lab.nodes[1 - node].name);
        wait_until("an answer to a ping", TIMEOUT, || self.lab.nodes[node].run(&words).ok())
            .unwrap();
    }

    /// Opens a channel from the first node without the library. Returns that end's memfd and
    /// doorbell, and the far end as an ordinary channel.
    pub(crate) fn raw_channel(
        &self,
        port: u16,
        options: ChannelOptions,
    ) -> (OwnedFd, UnixStream, Channel) {
        let listener = self.lab.nodes[1].client().listen(port).unwrap();
        let request = Request::Connect { peer: "b".into(), port, choices: options };
        let (_, files) = self.lab.nodes[0].client().ask(&request).unwrap().reply().unwrap();
        let [memfd, doorbell] = files.try_into().unwrap();
        (memfd, doorbell.into(), listener.accept().unwrap())
    }
}

#[test]
fn forged_packets_change_no_byte_and_each_kind_is_counted_under_its_reason() {
    for backend in ["xdp", "udp"] {
        let Some(cluster) = Cluster::wired(one_rail()) else { return };
        // Without segmentation offload, each captured frame is one packet.
        (0..2).for_each(|node| _ = cluster.sh(node, "ethtool -K r0 tx-udp-segmentation off"));
        let cluster = cluster.start(|_| Setup::new(backend, ""));
        cluster.shape_all(100);
        cluster.under_load(|| {
            let [a, b] = [0, 1].map(|node| cluster.lab.nodes[node].endpoint(0).unwrap());
            let capture = |from, min_len: usize| {
                let tap = cluster.tap(1, true);
                let wanted =
                    |packet: &[u8]| has_kind(Kind::Data)(packet) && packet.len() >= min_len;
                Vec::from_iter((0..20).map(|_| tap.overhear(from, wanted).unwrap()))
            };
            let (from_a, from_b) = (capture(a.1, 1000), capture(b.1, 0));
            let unknown_source =
                Headers::new((a.0, "10.77.0.99:7364".parse().unwrap()), b).unwrap();
            let (tap, peer, rng) =
                (cluster.tap(1, false), cluster.headers_to(1), &mut SmallRng::seed_from_u64(1));

            // Sends `b` forgeries of one kind until it has dropped `count`, all for this reason.
            let mut flood = |kind: &str, reason: &str, count: u64| {
                let before = cluster.status(1).drops;
                let new_drops = || -> BTreeMap<_, _> {
                    let all = cluster.status(1).drops.into_iter();
                    all.map(|(name, now)| (now - before[&name], name))
                        .filter(|&(more, _)| more > 0)
                        .map(|(more, name)| (name, more))
                        .collect()
                };
                // The shaper drops some forgeries, so more than `count` may have to be sent.
                let mut sent = 0;
                while new_drops().values().sum::<u64>() < count && sent < 50 * count {
                    for _ in 0..10 {
                        let mut packet = if kind == "reflected" { &from_b } else { &from_a }
                            .choose(rng)
                            .unwrap()
                            .clone();
                        let index = rng.random_range(HEADER_LEN..packet.len());
                        match kind {
                            "random" => rng.fill_bytes(&mut packet),
                            "too short" => packet.truncate(index % 32),
                            "truncated" => packet.truncate(index.max(32)),
                            "flipped" => packet[index] ^= 1 << (index % 8),
                            "wrong packet number" => packet[12] ^= 1 << (index % 8),
                            "wrong key index" => packet[6] ^= 1 << (index % 8),
                            _ => {}
                        }
                        tap.send(
                            if kind == "wrong source" { &unknown_source } else { &peer },
                            &packet,
                        );
                        sent += 1;
                    }
                }
                // A ping queues behind the last forgery, so all are counted when it is answered.
                // The second ping covers a forgery that another core was still delivering.
                (0..2).for_each(|_| cluster.wait_for_pong(0));
                let new_drops = new_drops();
                assert!(
                    new_drops.keys().eq([reason]) && (count..=sent).contains(&new_drops[reason]),
                    "{sent} {kind} on {backend}: {new_drops:?}"
                );
            };
            let kinds = [
                ("random", "malformed"),
                ("too short", "malformed"),
                ("truncated", "bad_tag"),
                ("flipped", "bad_tag"),
                ("wrong packet number", "bad_tag"),
                ("wrong key index", "unknown_key"),
                ("replayed", "replay"),
                ("reflected", "unknown_key"),
                ("wrong source", "unknown_source"),
            ];
            kinds.iter().for_each(|(kind, reason)| flood(kind, reason, 1000));
            let memory = cluster.daemons[1].peak_memory().unwrap();
            kinds.iter().for_each(|(kind, reason)| flood(kind, reason, 3000));
            assert!(cluster.daemons[1].peak_memory().unwrap() < memory + 2 * MIB);
        });
    }
}

#[test]
fn replayed_handshakes_disturb_nothing_and_forged_ones_keep_no_peer_out() {
    let Some(mut cluster) = Cluster::running(one_rail(), "") else { return };
    cluster.shape_all(100);
    let (listening_tap, a) = (cluster.tap(1, true), cluster.lab.nodes[0].endpoint(0).unwrap().1);
    cluster.ctl(0, "key rotate");
    let captured = [Kind::Initiation, Kind::Completion, Kind::Control]
        .map(|kind| listening_tap.overhear(a, has_kind(kind)).unwrap());
    drop(listening_tap);
    let taps = [0, 1].map(|node| (cluster.tap(node, false), cluster.headers_to(node)));
    cluster.under_load(|| {
        cluster.ctl(0, "key rotate");
        let before = cluster.status(1).peers[0].handshakes;
        for packet in captured.iter().cycle().take(300) {
            taps.iter().for_each(|(tap, headers)| _ = tap.send(headers, packet));
        }
        // Both nodes have read the replays when the pings behind those have been answered.
        (0..2).for_each(|node| cluster.wait_for_pong(node));
        assert_eq!(cluster.status(1).peers[0].handshakes, before);
    });

    std::thread::scope(|scope| {
        // The flood sends each node 20,000 forged initiations a second. It ends when `_keep_flooding`
        // is dropped, or after two minutes' worth.
        let (_keep_flooding, stop) = mpsc::channel::<()>();
        let (taps, initiation) = (&taps, &captured[0]);
        let flood = scope.spawn(move || {
            let (start, rng) = (Instant::now(), &mut SmallRng::seed_from_u64(1));
            for millisecond in 0..120_000 {
                for (tap, headers) in taps.iter().cycle().take(40) {
                    let mut forged = initiation.clone();
                    rng.fill_bytes(&mut forged[12..]);
                    tap.send(headers, &forged);
                }
                let pause = Duration::from_millis(millisecond).saturating_sub(start.elapsed());
                if stop.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected) {
                    break;
                }
            }
        });
        cluster.daemons[1]
            .wait_for("the flood", |status| status.drops["wrong_recipient_key"] > 20_000)
            .unwrap();
        for node in [0, 1] {
            cluster.daemons[node].kill().unwrap();
            cluster.daemons[node] = cluster.lab.start(node, &cluster.config(node)).unwrap();
            let start = Instant::now();
            cluster.wait_for_pong(node);
            println!("under the flood, node {node} reconnected in {:?}", start.elapsed());
        }
        cluster.send(0, 1, MIB);
        assert!(!flood.is_finished(), "the nodes reconnected only after the flood");
    });
}

#[test]
fn clients_that_write_noise_or_are_killed_harm_no_other_and_leak_nothing() {
    let Some(cluster) = Cluster::running(switched(), "window = \"64KiB\"") else { return };
    cluster.shape_all(100);
    // A daemon's open descriptors with what each refers to, and its mappings of channels.
    let resources = |node: usize| -> BTreeSet<String> {
        let process = format!("/proc/{}", cluster.daemons[node].pid().unwrap());
        let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
        let descriptors = fs::read_dir(format!("{process}/fd")).unwrap().filter_map(|entry| {
            let path = entry.unwrap().path();
            Some(format!("{} -> {}", path.display(), fs::read_link(&path).ok()?.display()))
        });
        let mappings = maps.lines().filter(|line| line.contains("senic-channel"));
        descriptors.chain(mappings.map(String::from)).collect()
    };
    let (before, rng) = ([0, 1].map(resources), &mut SmallRng::seed_from_u64(1));
    cluster.under_load(|| {
        for round in 0..60 {
            let options = ChannelOptions {
                unreliable: round % 2 == 0,
                redundant: round % 3 == 0,
                ..ChannelOptions::default()
            };
            let (memfd, mut doorbell, mut far) = cluster.raw_channel(2 + round, options);
            let memory = File::from(memfd);
            std::thread::spawn(move || std::io::copy(&mut far, &mut std::io::sink()));
            let mut noise = vec![0; memory.metadata().unwrap().len() as usize];
            rng.fill_bytes(&mut noise);
            memory.write_all_at(&noise[RINGS_AT..], RINGS_AT as u64).unwrap();
            for step in 0..50 {
                // The first steps set plausible write offsets, so that the worker reads the noise in
                // the send ring. The later ones put any value anywhere in the control block.
                let (value, at) = match step < round {
                    true => (u64::from(step) * 1000, 0),
                    false => {
                        (rng.next_u64() >> rng.random_range(0..64), 8 * rng.random_range(0..48))
                    }
                };
                memory.write_all_at(&value.to_ne_bytes(), at).unwrap();
                let _ = doorbell.write(&[1]);
                // The pause lets the worker see most values. No assertion depends on its length.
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
            // The kill comes at a random stage of the transfer.
            std::thread::sleep(Duration::from_micros(rng.random_range(0..30_000)));
            let victim = if rng.random() { &mut transfer.sender } else { &mut transfer.listener };
            victim.signal(Signal::SIGKILL).unwrap();
            victim.finish(TIMEOUT).unwrap();
        }
    });
    let leaked = || Vec::from_iter((0..2).flat_map(|node| &resources(node) - &before[node]));
    let released = wait_until("the release", TIMEOUT, || leaked().is_empty().then_some(()));
    assert!(released.is_ok(), "{:?}", leaked());
    assert_eq!([0, 1].map(|node| cluster.status(node).channels), [0; 2]);
}

#[test]
fn a_client_that_punches_holes_in_its_memory_harms_no_other_channel() {
    const WINDOW: usize = 64 << 10;
    // With one rail there is one worker, which owns both channels.
    let Some(cluster) = Cluster::running(one_rail(), "window = \"64KiB\"") else { return };
    cluster.shape_all(100);
    cluster.under_load(|| {
        let (memfd, mut doorbell, far) = cluster.raw_channel(2, ChannelOptions::default());
        let (mut far_reader, far_writer) = far.split();
        far_reader.set_timeout(Some(TIMEOUT));
        std::thread::spawn(|| Pattern::write(far_writer, u64::MAX));
        let reader = std::thread::spawn(move || far_reader.read(&mut [0]));
        let region = Region::open(&memfd).unwrap();
        let control_block = region.control_block();
        let punch_hole = |at: usize, len: usize| {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&memfd, flags, at as u64, len as u64).unwrap();
        };

        // Both rings lose their pages again and again while the worker goes round them. The send
        // ring reads as zeroes, which are empty messages, and the far reader skips those.
        for lap in 1..=20 {
            let goal = Offset(lap * WINDOW as u64);
            control_block.set_written(goal);
            let lap_done = || {
                let progress = control_block.progress();
                assert_eq!(progress.fault, None);
                control_block.set_consumed(progress.filled);
                let _ = doorbell.write(&[1]);
                punch_hole(RINGS_AT, 2 * WINDOW);
                (progress.freed >= goal && progress.filled >= goal).then_some(())
            };
            wait_until("a lap of both rings", TIMEOUT, lap_done).unwrap();
        }

        // A hole in the first page sets the client's offsets back to zero, which fails the channel.
        punch_hole(0, RINGS_AT);
        let _ = doorbell.write(&[1]);
        let fault = wait_until("the channel to fail", TIMEOUT, || control_block.progress().fault);
        assert_eq!(fault.unwrap(), Fault::Corrupted);
        assert_eq!(reader.join().unwrap().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    });
    cluster.send_both_ways(MIB);
}
