//! Interfaces that change while the daemon runs, and `senicctl doctor`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use senic_ipc::status::{State, Status};
use senic_lab::{Layout, Setup};

use crate::{Cluster, MIB, SOON};

impl Cluster {
    /// Creates the veth pair of rail `r1` again, with its addresses on both nodes.
    fn recreate_second_rail(&self) {
        let peer_namespace = self.lab.nodes[1].namespace().unwrap().path();
        self.sh(0, &format!("ip link add r1 type veth peer name r1 netns {peer_namespace}"));
        for node in 0..2 {
            let address = self.lab.nodes[node].addresses[1];
            self.sh(node, &format!("ip address add {address}/24 dev r1; ip link set r1 up"));
        }
    }

    /// Waits until node 0 has a path on `r1` that is up and that `wanted` accepts.
    fn wait_for_second_path(&self, what: &str, wanted: impl Fn(&senic_ipc::status::Path) -> bool) {
        let has_path = |status: &Status| {
            status.peers[0]
                .paths
                .iter()
                .any(|path| path.rail == "r1" && path.state == State::Up && wanted(path))
        };
        self.daemons[0].wait_for(what, has_path).unwrap();
    }
}

#[test]
fn an_interface_may_appear_late_and_be_deleted_and_made_again() {
    let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
    cluster.sh(0, "ip link delete r1");
    cluster.start_readdressed("xdp", &[], 1);
    assert!(cluster.ctl(0, "status").contains("r1 is absent: no such interface"));
    cluster.ctl(0, "reload");
    cluster.under_load(|| {
        for _ in 0..2 {
            cluster.recreate_second_rail();
            cluster.wait_for_paths(2);
            assert!(cluster.status(0).absent_rails.is_empty());
            cluster.sh(0, "ip link delete r1");
            cluster.daemons[0]
                .wait_for("its absence", |status| status.absent_rails.len() == 1)
                .unwrap();
        }
    });
    cluster.ctl(0, "rail remove r1");
    assert!(!cluster.config(0).contains("\"r1\""));
    cluster.daemons[0].wait_for("its removal", |status| status.absent_rails.is_empty()).unwrap();
}

#[test]
fn a_rail_follows_its_interfaces_mtu_and_addresses() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    cluster.under_load(|| {
        (0..2).for_each(|node| _ = cluster.sh(node, "ip link set r1 mtu 9000"));
        cluster.wait_for_second_path("jumbo frames", |path| path.packet_size == 8972);

        cluster.sh(1, "ip link set r1 address 02:00:00:00:00:77");
        cluster.daemons[0]
            .wait_for("the new address", |_| cluster.sh(0, "ip neigh show dev r1").contains(":77"))
            .unwrap();
        cluster.wait_for_paths(2);

        cluster.sh(1, "ip address flush dev r1; ip address add 10.77.1.9/24 dev r1");
        cluster.edit(0, "10.77.1.2", "10.77.1.9");
        cluster
            .wait_for_second_path("the new path", |path| path.address.to_string() == "10.77.1.9");
    });
}

#[test]
fn a_rail_keeps_its_address_when_one_is_added_and_waits_for_a_configured_address() {
    let Some(cluster) = Cluster::running(Layout { ipv6: true, ..Layout::default() }, "") else {
        return;
    };
    cluster.edit(0, "\"r1\"", "\"r1\"\naddress = \"fd77:1::1\"");
    cluster.ctl(0, "rail disable r1");
    cluster.sh(0, "ip address add fd77::99/64 dev r0; ip address delete fd77:1::1/64 dev r1");
    let status = cluster.daemons[0]
        .wait_for("its absence", |status| status.absent_rails.len() == 1)
        .unwrap();
    assert_eq!(status.rails[0].addresses, [cluster.lab.nodes[0].addresses[0]]);
    cluster.ctl(0, "reload");
    cluster.sh(0, "ip address add fd77:1::1/64 dev r1");
    assert!(
        !cluster.daemons[0].wait_for("its return", |status| status.rails.len() == 2).unwrap().rails
            [1]
        .enabled
    );
}

#[test]
fn a_tcp_connection_through_the_tunnel_outlives_a_killed_daemon_and_its_removal_leaves_no_trace() {
    let Some(cluster) = Cluster::wired(Layout::default()) else { return };
    let state = "ip -brief address | cut -c 1-9; ip -4 route; ip link | grep -c xdp || true";
    let before = cluster.sh(1, state);
    let mut cluster = cluster.start(|_| Setup::new("xdp", "").with_tunnel());
    let ([a, b], server_address) = (
        [0, 1].map(|node| cluster.lab.nodes[node].namespace().unwrap()),
        (cluster.lab.nodes[1].tunnel[0], 9000),
    );
    let listener = b.run(|| Ok(TcpListener::bind(server_address)?)).unwrap();
    let mut ends =
        [a.run(|| Ok(TcpStream::connect(server_address)?)).unwrap(), listener.accept().unwrap().0];
    for node in 0..2 {
        cluster.daemons[node].kill().unwrap();
        let killed = std::time::Instant::now();
        ends[1 - node].write_all(b"meanwhile").unwrap();
        cluster.daemons[node] = cluster.lab.start(node, &cluster.config(node)).unwrap();
        let mut arrived = [0; 9];
        ends[node].set_read_timeout(Some(4 * SOON)).unwrap();
        ends[node].read_exact(&mut arrived).unwrap();
        assert_eq!(&arrived, b"meanwhile");
        println!("from the kill until TCP delivered again: {:?}", killed.elapsed());
    }
    cluster.send(0, 1, MIB);
    cluster.daemons[1].stop().unwrap();
    cluster.ctl(1, "tunnel remove");
    assert_eq!(cluster.sh(1, state), before);
}

#[test]
fn the_doctors_commands_fix_what_it_finds() {
    let Some(cluster) = Cluster::wired(Layout { queues: 2, ..Layout::default() }) else { return };
    let config = cluster.lab.config(0, &Setup::new("xdp", "").with_rail("workers = 2"));
    let arguments =
        format!("doctor --config {}", cluster.lab.save_config(0, &config).unwrap().display());
    assert!(cluster.ctl(0, &arguments).contains("XDP in copy mode"));

    cluster.sh(0, "ip link set r0 down; ip link set r1 mtu 1000; ethtool -L r1 rx 1; ip address add 10.77.0.7/24 dev r1");
    let report = cluster.lab.nodes[0].run(&arguments).unwrap_err().to_string();
    // Apply only the doctor's fixes for this namespace's interfaces. The other fixes would change
    // the real host.
    let fixes = |report: &str| {
        Vec::from_iter(
            report
                .lines()
                .filter_map(|line| line.trim().strip_prefix("$ "))
                .filter(|fix| fix.contains("r0") || fix.contains("r1"))
                .map(String::from),
        )
    };
    // When veth has too few queues, it also reports that it has no XDP support.
    assert_eq!(fixes(&report).len(), 6, "{report}");
    cluster.sh(0, &fixes(&report).join("\n"));
    assert_eq!(fixes(&cluster.ctl(0, &arguments)), [""; 0]);
    cluster.assert_refused(0, "doctor r0 r9", "there is no such interface");
}

#[test]
fn a_rail_takes_the_address_that_its_peers_know_and_ignores_others() {
    let Some(cluster) = Cluster::wired(Layout { rails: 1, ..Layout::default() }) else { return };
    cluster.sh(0, "ip address add 169.254.7.7/16 scope link dev r0");
    let cluster = cluster.start(|_| Setup::new("auto", ""));
    cluster.under_load(|| {
        cluster.sh(0, "ip address add fd00::1/64 dev r0 nodad; ip address add 10.1.0.1/16 dev r0");
        // A reload looks at the interface again before it returns.
        cluster.ctl(0, "reload");
    });
    assert_eq!(cluster.status(0).rails[0].addresses, cluster.lab.nodes[0].addresses);
    assert!(!cluster.daemons[0].log().contains("closed"), "{}", cluster.daemons[0].log());
}

#[test]
fn status_says_when_rp_filter_drops_a_rails_packets() {
    let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
    cluster.sh(0, "ip address flush r1; ip address add 10.77.0.11/24 dev r1; sysctl net.ipv4.conf.all.rp_filter=1");
    cluster
        .daemons
        .push(cluster.lab.start(0, &cluster.lab.config(0, &Setup::new("udp", ""))).unwrap());
    let has_faults = |status: &Status, expected| {
        status.rails.iter().map(|rail| rail.host_fault.is_some()).eq(expected)
    };
    cluster.daemons[0].wait_for("the fault", |status| has_faults(status, [false, true])).unwrap();
    assert!(cluster.ctl(0, "status").contains("run `sysctl net/ipv4/conf/r1/rp_filter=2`"));
    cluster.sh(0, "sysctl net/ipv4/conf/r1/rp_filter=2");
    cluster.daemons[0].wait_for("its end", |status| has_faults(status, [false; 2])).unwrap();
}
