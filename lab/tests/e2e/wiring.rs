//! Backends on different networks: MTUs, address families, receive queues, shared subnets and
//! routers.

use senic_lab::{Layout, Setup};

use crate::{Cluster, MIB, switched};

#[test]
fn the_backends_talk_to_each_other_at_any_mtu_in_both_families() {
    for (mtu, ipv6) in [(1280, true), (1500, false), (3498, false), (9000, false), (9000, true)] {
        for backends in [["xdp", "xdp"], ["xdp", "udp"], ["udp", "udp"]] {
            let Some(cluster) = Cluster::wired(Layout { mtu, ipv6, ..Layout::default() }) else {
                return;
            };
            let cluster = cluster.start(|node| Setup::new(backends[node], ""));
            cluster.send(0, 1, 8 * MIB);
            cluster.send(1, 0, 8 * MIB);
            let headers = if ipv6 { 48 } else { 28 };
            assert!(cluster.paths(0).iter().all(|path| path.packet_size == mtu - headers));
        }
    }
}

#[test]
fn every_receive_queue_is_covered() {
    let Some(cluster) = Cluster::wired(Layout { queues: 8, rails: 1, ..Layout::default() }) else {
        return;
    };
    // Veth receives on the queue that the sender used, and only a kernel socket sends on a queue
    // other than the first. So the sender uses `udp`, and XPS steers it to queue 5.
    let cores = senic_host::allowed_cores().unwrap();
    let steer = format!("printf %x {} > /sys/class/net/r0/queues/tx-5/xps_cpus", 1 << cores[0]);
    cluster.sh(0, &steer);
    let pinned = format!("cores = [{}]", cores[0]);
    let cluster = cluster.start(|node| Setup::new(["udp", "xdp"][node], &pinned));
    cluster.send(0, 1, 16 * MIB);
    let redirected = cluster.sh(1, "ethtool -S r0 | grep rx_queue_5_xdp_redirect");
    assert!(redirected.rsplit(' ').next().unwrap().trim().parse::<u64>().unwrap() > 10_000);
}

#[test]
fn the_hosts_own_traffic_passes() {
    for ipv6 in [false, true] {
        let layout = Layout { ipv6, ..Layout::default() };
        let Some(cluster) = Cluster::running(layout, "") else { return };
        cluster.sh(0, "ip neighbour flush all");
        for size in [56, 5000] {
            let answer =
                cluster.sh(0, &format!("ping -c 1 -W 5 -s {size} {}", layout.address(1, 0)));
            assert!(answer.contains("1 received"), "{answer}");
        }
        cluster.send(0, 1, MIB);
    }
}

#[test]
fn auto_falls_back_and_says_why_but_xdp_does_not() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let start_second_daemon = |backend| {
        let config = cluster
            .lab
            .config(0, &Setup::new(backend, "port = 7365").with_rail(crate::drivers::COPY));
        cluster.lab.start(0, &config.replace("a.sock", "second.sock"))
    };
    let start_error = format!("{:#}", start_second_daemon("xdp").err().unwrap());
    assert!(start_error.contains("rail r0: another XDP program is attached"), "{start_error}");
    let rail = start_second_daemon("auto").unwrap().status().unwrap().rails.remove(0);
    assert_eq!(rail.backend, "udp");
    assert!(rail.fallback.unwrap().starts_with("another XDP program is attached"));
    cluster.send(0, 1, MIB);
}

#[test]
fn the_tcp_backend_works_where_udp_is_blocked() {
    for ipv6 in [false, true] {
        let Some(cluster) = Cluster::wired(Layout { ipv6, ..switched() }) else { return };
        let block =
            |rail| cluster.lab.switch().unwrap().filter(rail, 0..2, "meta l4proto udp drop");
        (0..2).try_for_each(block).unwrap();
        let cluster = cluster.start(|_| Setup::new("tcp", ""));
        cluster.send(0, 1, 32 * MIB);
        cluster.send(1, 0, 32 * MIB);
        let connections = cluster.sh(0, "ss --no-header --tcp state established");
        assert_eq!(connections.lines().count(), 2, "{connections}");
    }
}

/// Returns how many KiB the switch has sent to each of node 1's two interfaces.
fn received_kib(cluster: &Cluster) -> Vec<u64> {
    let script = "for port in n1r0 n1r1; do ip -s link show $port | tail -1; done";
    let lines = cluster.lab.switch().unwrap().namespace.sh(script).unwrap();
    lines
        .lines()
        .map(|line| line.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10)
        .collect()
}

#[test]
fn nics_on_one_subnet_are_paired_even_when_arp_confuses_them() {
    let Some(mut cluster) = Cluster::wired(switched()) else { return };
    cluster.shape_all(200);
    cluster
        .lab
        .switch()
        .unwrap()
        .namespace
        .sh("for port in n0r1 n1r1; do ip link set $port master br0; done")
        .unwrap();
    for node in 0..2 {
        cluster.sh(
            node,
            &format!("ip address flush r1; ip address add 10.77.0.1{}/24 dev r1", node + 1),
        );
    }
    // Install the neighbour entries that ARP flux produces: node 1's first NIC answers for the
    // address of its second.
    let first_mac =
        cluster.sh(1, "ip -brief link show r0").split_whitespace().nth(2).unwrap().to_owned();
    for rail in ["r0", "r1"] {
        cluster.sh(
            0,
            &format!("ip neighbour replace 10.77.0.12 lladdr {first_mac} dev {rail} nud permanent"),
        );
    }
    let replacements = [("10.77.1.1", "10.77.0.11"), ("10.77.1.2", "10.77.0.12")];
    cluster.start_readdressed("xdp", &replacements, 2);
    cluster.split(&[]);
    assert!(
        received_kib(&cluster).iter().all(|&kibibytes| kibibytes > 8 << 10),
        "{:?}",
        received_kib(&cluster)
    );
    assert!(cluster.daemons[0].log().contains("arp_ignore=1"));

    cluster.start_readdressed("udp", &replacements, 2);
    assert!(cluster.split(&[]).iter().all(|&mebibytes| mebibytes > 2));
}

#[test]
fn routed_rails_with_default_routes_get_one_path_each() {
    let Some(mut cluster) = Cluster::wired(switched()) else { return };
    cluster.shape_all(200);
    let router = &cluster.lab.switch().unwrap().namespace;
    router.sh("echo 1 > /proc/sys/net/ipv4/ip_forward").unwrap();
    for (node, rail) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let (subnet, port) = (format!("10.{}.{rail}", 77 + node), format!("n{node}r{rail}"));
        router
            .sh(&format!("ip link set {port} nomaster; ip address add {subnet}.254/24 dev {port}"))
            .unwrap();
        cluster.sh(
            node,
            &format!(
                "ip address flush r{rail}; ip address add {subnet}.{}/24 dev r{rail}",
                node + 1
            ),
        );
        cluster.sh(node, &format!("ip route add default via {subnet}.254 metric {rail}"));
    }
    for backend in ["xdp", "udp"] {
        cluster.start_readdressed(
            backend,
            &[("10.77.0.2", "10.78.0.2"), ("10.77.1.2", "10.78.1.2")],
            2,
        );
        let split = cluster.split(&[]);
        assert!(split.len() == 2 && split.iter().all(|&mebibytes| mebibytes >= 4), "{split:?}");
    }
}

#[test]
fn a_nic_with_both_families_gets_one_path() {
    let Some(mut cluster) = Cluster::wired(Layout { rails: 1, ..Layout::default() }) else {
        return;
    };
    (0..2).for_each(|node| {
        _ = cluster.sh(node, &format!("ip address add fd77::{}/64 dev r0 nodad", node + 1))
    });
    cluster.start_readdressed(
        "xdp",
        &[("10.77.0.1", "10.77.0.1\", \"fd77::1"), ("10.77.0.2", "10.77.0.2\", \"fd77::2")],
        1,
    );
    cluster.send(0, 1, MIB);
    cluster.wait_for_paths(1);
}
