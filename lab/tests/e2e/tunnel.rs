//! The IP tunnel, `senic0`: packet sizes, ordering, overload, routes and restarts.

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use senic_lab::{Layout, Pattern, Setup, wait_until};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Cluster, SOON, switched};

impl Cluster {
    /// Binds a UDP socket to a node's tunnel address. `family` is 0 for IPv4 and 1 for IPv6.
    fn udp_socket(&self, node: usize, family: usize) -> UdpSocket {
        let node = &self.lab.nodes[node];
        let socket = node
            .namespace()
            .unwrap()
            .run(|| Ok(UdpSocket::bind((node.tunnel[family], 0))?))
            .unwrap();
        socket.set_read_timeout(Some(SOON)).map(|()| socket).unwrap()
    }

    /// Sends one ping from node 0, and returns what `ping` prints whether or not it gets a reply.
    fn ping(&self, arguments: &str) -> String {
        self.sh(0, &format!("ping -c 1 -W 1 {arguments} 2>&1 || true"))
    }
}

#[test]
fn pings_of_every_size_come_back_whole() {
    let Some(cluster) = Cluster::tunnelled(Layout::default()) else { return };
    for (mtu, address) in [1280, 65_520]
        .into_iter()
        .flat_map(|mtu| cluster.lab.nodes[1].tunnel.map(|address| (mtu, address)))
    {
        (0..2).for_each(|node| _ = cluster.sh(node, &format!("ip link set senic0 mtu {mtu}")));
        for size in [0, 56, 1252, 1253, 65_000] {
            assert!(
                cluster.ping(&format!("-s {size} {address}")).contains(" 1 received"),
                "{size} bytes to {address}"
            );
        }
    }
    let open = || Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4))?);
    let mut socket = cluster.lab.nodes[0].namespace().unwrap().run(open).unwrap();
    socket.connect(&SocketAddr::new(cluster.lab.nodes[1].tunnel[0], 0).into()).unwrap();
    socket.set_read_timeout(Some(SOON)).unwrap();
    let mut reply = vec![0; 1 << 16];
    for size in 0..=65_000 {
        let mut request = [&[8, 0, 0, 0, 0, 0, 0, 0], Pattern::piece(size as u64, size)].concat();
        let sum = internet_checksum::checksum(&request);
        request[2..4].copy_from_slice(&sum);
        socket.send(&request).unwrap();
        let len = socket.read(&mut reply).unwrap();
        assert!(reply[28..len] == request[8..], "{size} bytes");
    }
}

#[test]
fn each_flow_stays_in_order_over_unequal_lossy_rails_and_several_queues() {
    let Some(cluster) = Cluster::wired(switched()) else { return };
    let core = senic_host::allowed_cores().unwrap()[0];
    let cluster =
        cluster.start(|_| Setup::new("xdp", format!("cores = [{core}, {core}]")).with_tunnel());
    assert!(cluster.sh(0, "ip -d link show senic0").contains("numqueues 2"));
    let switch = cluster.lab.switch().unwrap();
    switch.shape(0, 200).and(switch.shape(1, 50)).and(switch.set_loss(0, 0.02)).unwrap();
    for flow in 0..16 {
        let [client, server] = [0, 1].map(|node| cluster.udp_socket(node, flow % 2));
        let mut buffer = [0; 2000];
        for first in (0..300).step_by(30) {
            (first..first + 30).for_each(|number| {
                _ = client
                    .send_to(Pattern::piece(number, 2000), server.local_addr().unwrap())
                    .unwrap()
            });
            for (socket, echoes) in [(&server, true), (&client, false)] {
                for number in first..first + 30 {
                    let (len, from) = socket.recv_from(&mut buffer).unwrap();
                    assert!(
                        &buffer[..len] == Pattern::piece(number, 2000),
                        "flow {flow}, packet {number}"
                    );
                    echoes.then(|| socket.send_to(&buffer, from).unwrap());
                }
            }
        }
    }
}

#[test]
fn a_flood_is_dropped_at_tunnel_ingress_and_another_flow_gets_through() {
    let Some(cluster) = Cluster::tunnelled(switched()) else { return };
    cluster.shape_all(5);
    let [client, server] = [0, 1].map(|node| cluster.udp_socket(node, 0));
    // The flood is 24 MB, which the two 5 Mb/s rails would take 20 s to carry.
    for _ in 0..3000 {
        client.send_to(&[0; 8000], server.local_addr().unwrap()).unwrap();
        std::thread::sleep(Duration::from_micros(100));
    }
    assert!(
        cluster.ping("10.78.0.2").contains(" 1 received")
            || cluster.ping("10.78.0.2").contains(" 1 received")
    );
    assert!(cluster.status(0).drops["tunnel_full"] > 1500, "{:?}", cluster.status(0).drops);
}

#[test]
fn tunnel_ips_say_where_packets_go_and_where_they_may_come_from() {
    let Some(cluster) = Cluster::tunnelled(Layout::default()) else { return };
    assert!(cluster.ping("10.78.0.9").contains("Destination Host Unreachable"));
    assert!(cluster.ping("fd78::9").contains("Address unreachable"));
    assert_eq!(cluster.status(0).drops["tunnel_no_peer"], 2);

    cluster.sh(0, "ip address add 192.0.2.1/32 dev lo; ip address add 10.78.0.7/32 dev lo");
    for (count, source) in (1..).zip(["192.0.2.1", "10.78.0.7"]) {
        assert!(cluster.ping(&format!("-I {source} 10.78.0.2")).contains(" 0 received"));
        assert_eq!(cluster.status(1).drops["tunnel_wrong_source"], count);
    }
    cluster.edit(1, "[\"10.78.0.1\"", "[\"192.0.2.0/24\", \"10.78.0.1\"");
    assert!(cluster.ping("-I 192.0.2.1 10.78.0.2").contains(" 1 received"));
    cluster.sh(1, "ip link set senic0 down; ip link set senic0 up");
    for arguments in ["-I 192.0.2.1 10.78.0.2", "fd78::2"] {
        wait_until(arguments, SOON, || {
            cluster.ping(arguments).contains(" 1 received").then_some(())
        })
        .unwrap();
    }
    cluster.edit(1, "\"192.0.2.0/24\", ", "");
    assert!(!cluster.sh(1, "ip route").contains("192.0.2.0"));
}

#[test]
fn the_tunnel_interface_outlives_its_daemon_and_is_made_again_when_it_is_deleted() {
    let Some(mut cluster) = Cluster::tunnelled(Layout::default()) else { return };
    let ping_succeeds =
        |cluster: &Cluster| cluster.ping("10.78.0.2").contains(" 1 received").then_some(());
    ping_succeeds(&cluster).unwrap();
    cluster.daemons[1].kill().unwrap();
    cluster.sh(1, "ip route add 198.51.100.0/24 dev senic0");
    let index_and_routes =
        "cat /sys/class/net/senic0/ifindex; ip route | grep -o '^[^ ]* dev senic0'";
    let before = cluster.sh(1, index_and_routes);
    cluster.daemons[1] = cluster.lab.start(1, &cluster.config(1)).unwrap();
    assert_eq!(cluster.sh(1, index_and_routes), before);
    wait_until("an answer", SOON, || ping_succeeds(&cluster)).unwrap();
    assert_eq!(cluster.status(1).channels, 0);
    let error_kind = cluster.lab.nodes[0].client().connect("b", 0).err().map(|error| error.kind());
    assert_eq!(error_kind, Some(ErrorKind::ConnectionRefused), "the tunnel is on no port");

    cluster.sh(1, "ip link delete senic0");
    wait_until("the log", SOON, || {
        cluster.daemons[1].log().contains("it was deleted").then_some(())
    })
    .unwrap();
    wait_until("an answer", SOON, || ping_succeeds(&cluster)).unwrap();
    let threads = format!("cat /proc/{}/task/*/stat", cluster.daemons[1].pid().unwrap());
    wait_until("all threads to sleep", SOON, || {
        (!cluster.sh(1, &threads).contains(") R ")).then_some(())
    })
    .unwrap();
}

#[test]
fn no_packet_for_the_tunnel_leaves_in_plain_text_until_the_tunnel_is_removed() {
    let Some(mut cluster) = Cluster::tunnelled(Layout::default()) else { return };
    cluster.edit(0, "[\"10.78.0.2\"", "[\"192.0.2.0/24\", \"10.78.0.2\"");
    cluster.sh(
        0,
        "ip route add default via 10.77.0.2; ip address add fd77::1/64 dev r0 nodad
        ip route add default via fd77::2",
    );
    let leaks = |cluster: &Cluster| {
        let route = |to| cluster.sh(0, &format!("ip route get {to} 2>&1 || true"));
        ["10.78.0.2", "192.0.2.9", "fd78::2"].map(|to| route(to).contains("dev r0"))
    };
    let pid = cluster.daemons[0].pid().unwrap();
    for fault in [
        "ip route flush dev senic0; ip -6 route flush dev senic0",
        "ip address flush dev senic0",
        "ip link delete senic0",
        "ip link set senic0 down; ip link set senic0 name renamed",
    ] {
        cluster.sh(0, &format!("kill -STOP {pid}; {fault}"));
        assert_eq!(leaks(&cluster), [false; 3], "{fault}");
        cluster.sh(0, &format!("kill -CONT {pid}"));
        for to in ["10.78.0.2", "fd78::2"] {
            wait_until(fault, SOON, || cluster.ping(to).contains(" 1 received").then_some(()))
                .unwrap();
        }
    }
    assert!(!cluster.sh(0, "ip link").contains("renamed"));
    cluster.assert_refused(0, "tunnel remove", "senicd is using it");

    cluster.daemons[0].stop().unwrap();
    assert_eq!(leaks(&cluster), [false; 3]);
    let changed =
        cluster.config(0).replace("\"192.0.2.0/24\", ", "").replace("10.78.0.1/24", "10.78.0.1/25");
    cluster.daemons[0] = cluster.lab.start(0, &changed).unwrap();
    assert_eq!(leaks(&cluster), [false, true, false]);
    assert!(!cluster.sh(0, "ip route").contains("10.78.0.0/24"));

    // The interface gets another name, and a subnet that holds the rails' addresses.
    cluster.daemons[0].stop().unwrap();
    let changed = changed
        .replace("[tunnel]", "[tunnel]\ninterface = 'other0'")
        .replace("10.78.0.1/25", "10.78.0.1/8");
    cluster.daemons[0] = cluster.lab.start(0, &changed).unwrap();
    assert!(!cluster.sh(0, "ip link").contains("senic0"));
    wait_until("an answer", SOON, || {
        cluster.ping("10.78.0.2").contains(" 1 received").then_some(())
    })
    .unwrap();
    let guards = cluster.sh(0, "ip route show type unreachable | cut -d ' ' -f 2");
    assert_eq!(
        (guards.trim(), cluster.sh(0, "cat /sys/class/net/other0/owner").trim()),
        ("10.78.0.2", "0")
    );

    cluster.daemons[0].stop().unwrap();
    cluster.ctl(0, "tunnel remove");
    assert_eq!(leaks(&cluster), [true; 3]);
    assert!(!cluster.sh(0, "ip link").contains("other0"));
}
