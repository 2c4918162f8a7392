//! Rails that fail and recover while a stream flows over them.

use senic_lab::{Pattern, Setup};

use crate::{Cluster, MIB, SOON, switched};

#[test]
fn a_transfer_survives_a_silent_cut() {
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    let mut cut = false;
    let cut_once = |arrived| {
        if arrived > 32 * MIB && !std::mem::replace(&mut cut, true) {
            cluster.lab.set_cut(0, true).unwrap();
        }
    };
    cluster.transfer(0, 1, 9000).run(128 * MIB, cut_once).unwrap();

    let mut ping = cluster.lab.nodes[0].ctl(&["ping", "b", "--count", "1"]).unwrap();
    let lines = std::io::read_to_string(ping.0.stdout.take().unwrap()).unwrap();
    assert!(ping.finish(SOON).unwrap().0.success());
    assert!(
        lines.starts_with("b by r0 to 10.77.0.2: no answer\nb by r1 to 10.77.1.2: "),
        "{lines}"
    );
    assert!(lines.ends_with(" µs\n"), "{lines}");
}

#[test]
fn every_kind_of_outage_and_its_repair_is_detected() {
    for backend in ["xdp", "udp", "tcp"] {
        let Some(cluster) = Cluster::wired(switched()) else { return };
        let cluster = cluster.start(|_| Setup::new(backend, ""));
        cluster.shape_all(100);
        let switch = cluster.lab.switch().unwrap();
        let link = |state| _ = cluster.sh(0, &format!("ip link set r0 {state}"));
        let drop_from = |node, rule| switch.filter(0, [node], rule).unwrap();
        let cut_all = |cut| (0..2).for_each(|rail| cluster.lab.set_cut(rail, cut).unwrap());
        let outage = |begin: &dyn Fn(), paths_left, end: &dyn Fn()| {
            begin();
            cluster.wait_for_paths(paths_left);
            end();
            cluster.wait_for_paths(2);
        };
        cluster.during_a_stream([0, 1], Pattern::LONGEST, || {
            outage(&|| link("down"), 1, &|| link("up"));
            outage(&|| drop_from(0, "drop"), 1, &|| drop_from(0, ""));
            outage(&|| drop_from(1, "drop"), 1, &|| drop_from(1, ""));
            outage(&|| cut_all(true), 0, &|| cut_all(false));
            ["down", "up"].repeat(10).into_iter().for_each(link);
        });
        cluster.wait_for_paths(2);
        let split = cluster.split(&[]);
        assert!(split.iter().all(|&mebibytes| mebibytes >= 4), "{backend}: {split:?}");
    }
}

#[test]
fn the_packet_size_shrinks_when_large_packets_vanish() {
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    cluster.during_a_stream([0, 1], Pattern::LONGEST, || {
        let drop_large_packets =
            |rail| cluster.lab.switch().unwrap().filter(rail, 0..2, "ip length > 1400 drop");
        (0..2).try_for_each(drop_large_packets).unwrap();
        let sizes_fit = |status: &senic_ipc::status::Status| {
            status.peers[0].paths.iter().all(|path| path.packet_size == 1400 - 28)
        };
        cluster.daemons[0].wait_for("smaller packets", sizes_fit).unwrap();
    });
}
