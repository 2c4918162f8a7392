//! Many channels at once, and many in a row.

use std::fs;
use std::io::{Read, Write};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use senic::Options;
use senic_lab::{Layout, Pattern, wait_until};

use crate::{Cluster, MIB, SOON};

#[test]
fn a_thousand_channels_carry_checked_data_at_once() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let (client, listener) =
        (cluster.lab.nodes[0].client(), cluster.lab.nodes[1].client().listen(1).unwrap());
    let pairs = Vec::from_iter(
        (0..1000).map(|_| (client.connect("b", 1).unwrap(), listener.accept().unwrap())),
    );
    assert_eq!(cluster.status(1).channels, 1000);
    let (mut nears, mut fars): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    // Each has a stream of its own, and all have bytes under way in both directions.
    let (pieces, mut buffer) = (
        |round: u64| (0..).map(move |channel| Pattern::piece(channel * 61 + round, 30_000)),
        [0; 30_000],
    );
    for round in 0..10 {
        for channels in [&mut nears, &mut fars] {
            channels
                .iter_mut()
                .zip(pieces(round))
                .for_each(|(channel, piece)| channel.write_all(piece).unwrap());
        }
        for channels in [&mut fars, &mut nears] {
            for (channel, piece) in channels.iter_mut().zip(pieces(round)) {
                channel.read_exact(&mut buffer).unwrap();
                assert!(buffer == piece);
            }
        }
    }
}

#[test]
fn a_hundred_thousand_channels_leave_memory_and_descriptors_where_they_were() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let client = cluster.lab.nodes[0].client();
    let listeners =
        Vec::from_iter((0..8).map(|port| cluster.lab.nodes[1].client().listen(port).unwrap()));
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
        let holdings = |id: u32| {
            let pages = fs::read_to_string(format!("/proc/{id}/statm")).unwrap();
            (
                fs::read_dir(format!("/proc/{id}/fd")).unwrap().count(),
                pages.split(' ').nth(1).unwrap().parse::<u64>().unwrap() << 12,
            )
        };
        Vec::from_iter(cluster.daemons.iter().map(|daemon| holdings(daemon.process.0.id())))
    };
    let (before, after) = (churn(4000), churn(100_000));
    println!("descriptors and resident bytes: {before:?}, and then {after:?}");
    assert!(
        before
            .iter()
            .zip(&after)
            .all(|(before, after)| after.0 == before.0 && after.1 < before.1 + 8 * MIB)
    );
}
