//! Scale: many channels at once, many channels in a row, and many nodes.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use senic::Options;
use senic_ipc::status::{Peer, State, Status};
use senic_lab::{Layout, Pattern, Setup, wait_until};

use crate::{Cluster, MIB, SOON, switched};

#[test]
fn a_thousand_channels_carry_checked_data_at_once() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    senic_host::raise_descriptor_limit().unwrap();
    let (client, listener) =
        (cluster.lab.nodes[0].client(), cluster.lab.nodes[1].client().listen(1).unwrap());
    let pairs = Vec::from_iter(
        (0..1000).map(|_| (client.connect("b", 1).unwrap(), listener.accept().unwrap())),
    );
    assert_eq!(cluster.status(1).channels, 1000);
    let (mut connected, mut accepted): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    // Each channel carries different bytes, and all channels have data in flight in both directions
    // at once.
    let (pieces, mut buffer) = (
        |round: u64| (0..).map(move |channel| Pattern::piece(channel * 61 + round, 30_000)),
        [0; 30_000],
    );
    for round in 0..10 {
        for channels in [&mut connected, &mut accepted] {
            channels
                .iter_mut()
                .zip(pieces(round))
                .for_each(|(channel, piece)| channel.write_all(piece).unwrap());
        }
        for channels in [&mut accepted, &mut connected] {
            for (channel, piece) in channels.iter_mut().zip(pieces(round)) {
                channel.read_exact(&mut buffer).unwrap();
                assert!(buffer == piece);
            }
        }
    }
}

#[test]
fn idle_channels_wait_in_a_long_backlog_take_little_memory_and_give_it_back() {
    const CHANNELS: u64 = 4096;
    let limits = "limits = { memory_per_user = '32GiB', memory_per_peer = '32GiB' }";
    let Some(cluster) = Cluster::running(Layout::default(), limits) else { return };
    senic_host::raise_descriptor_limit().unwrap();
    let resident = || [0, 1].map(|node| cluster.daemons[node].resource_usage().unwrap().1);
    let (client, listener) =
        (cluster.lab.nodes[0].client(), cluster.lab.nodes[1].client().listen(1).unwrap());
    let at_start = resident();
    let growth = || {
        std::iter::zip(resident(), at_start)
            .map(|(now, before)| now.saturating_sub(before))
            .max()
            .unwrap()
    };
    for count in [500, CHANNELS] {
        let connected = Vec::from_iter((0..count).map(|_| client.connect("b", 1).unwrap()));
        assert!(growth() < count * (64 << 10), "{} bytes for {count} channels", growth());
        connected.into_iter().for_each(|_| drop(listener.accept().unwrap()));
        let is_released = || (0..2).all(|node| cluster.status(node).channels == 0).then_some(());
        wait_until("the release", 4 * SOON, is_released).unwrap();
        assert!(growth() < 30_000_000, "{} bytes after {count} channels", growth());
    }
}

#[test]
fn twenty_thousand_channels_leave_memory_and_descriptors_where_they_were() {
    check_churn(20_000);
}

#[test]
#[ignore = "make soak"]
fn a_hundred_thousand_channels_leave_memory_and_descriptors_where_they_were() {
    check_churn(100_000);
}

fn check_churn(channels: usize) {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let client = cluster.lab.nodes[0].client();
    let listeners =
        Vec::from_iter((0..8).map(|port| cluster.lab.nodes[1].client().listen(port).unwrap()));
    // Opens, uses and closes `count` channels, and then returns each daemon's number of open
    // descriptors and resident bytes.
    let churn = |count: usize| {
        std::thread::scope(|scope| {
            for (port, listener) in (0..).zip(&listeners) {
                let (client, mut message) = (&client, Vec::new());
                scope.spawn(move || {
                    for _ in 0..count / 8 {
                        client
                            .connect_with("b", port, &Options::default())
                            .unwrap()
                            .send(b"!")
                            .unwrap();
                        assert!(
                            listener.accept().unwrap().recv(&mut message).unwrap()
                                && message == b"!"
                        );
                    }
                });
            }
        });
        wait_until("the release", SOON, || {
            (0..2).all(|node| cluster.status(node).channels == 0).then_some(())
        })
        .unwrap();
        std::thread::sleep(Duration::from_millis(100));
        Vec::from_iter(cluster.daemons.iter().map(|daemon| daemon.resource_usage().unwrap()))
    };
    let (before, after) = (churn(4000), churn(channels));
    println!("descriptors and resident bytes: {before:?}, and then {after:?}");
    assert!(
        before
            .iter()
            .zip(&after)
            .all(|(before, after)| after.0 == before.0 && after.1 < before.1 + 8 * MIB)
    );
}

#[test]
fn thirty_two_nodes_connect_and_restart_in_turn_without_disturbing_the_others() {
    const NODES: usize = 32;
    let Some(mut cluster) = Cluster::wired(Layout { nodes: NODES, ..switched() }) else { return };
    cluster.lab.pin_neighbours().unwrap();
    let began = Instant::now();
    cluster.daemons = cluster.lab.start_together(|_| Setup::new("xdp", "")).unwrap();
    println!("from the first start until all paths were up: {:?}", began.elapsed());

    let has_both_paths =
        |peer: &Peer| peer.paths.iter().filter(|path| path.state == State::Up).count() == 2;
    for node in 0..NODES {
        let (name, others) =
            (cluster.lab.nodes[node].name.clone(), [1, 2].map(|step| (node + step) % NODES));
        let [from, to] = others.map(|other| &cluster.lab.nodes[other]);
        let listener = to.client().listen(node as u16).unwrap();
        let (mut sender, receiver) =
            (from.client().connect(&to.name, node as u16).unwrap(), listener.accept().unwrap());
        let log_lengths = Vec::from_iter(cluster.daemons.iter().map(|daemon| daemon.log().len()));
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| Pattern::read(receiver, |_| {}).unwrap());
            let writer = scope
                .spawn(move || Pattern::write(&mut sender, 4 * MIB).and_then(|()| sender.finish()));
            cluster.daemons[node].stop().unwrap();
            cluster.daemons[node] = cluster.lab.start(node, &cluster.config(node)).unwrap();
            cluster.daemons[node]
                .wait_for("all paths", |status: &Status| status.peers.iter().all(has_both_paths))
                .unwrap();
            assert_eq!(reader.join().unwrap(), 4 * MIB);
            writer.join().unwrap().unwrap();
        });
        for other in (0..NODES).filter(|&other| other != node) {
            let log = cluster.daemons[other].log();
            let is_unexpected =
                |line: &&str| !line.contains(&format!("peer {name}:")) && !line.contains("is up");
            assert_eq!(
                log[log_lengths[other]..].lines().find(is_unexpected),
                None,
                "after {name}'s restart"
            );
        }
    }
}
