use senic_lab::{Layout, Setup};

use crate::{Cluster, MIB};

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
    // veth receives on the queue that the sender used, and only the kernel sends on any but the first.
    let cores = senic_host::allowed_cores().unwrap();
    let steer = format!("printf %x {} > /sys/class/net/r0/queues/tx-5/xps_cpus", 1 << cores[0]);
    cluster.sh(0, &format!("unshare -m sh -ec 'mount -t sysfs sysfs /sys; {steer}'"));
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
    let second = |backend| {
        let config = cluster.lab.config(0, &Setup::new(backend, "port = 7365"));
        cluster.lab.start(0, &config.replace("a.sock", "second.sock"))
    };
    let refusal = format!("{:#}", second("xdp").err().unwrap());
    assert!(refusal.contains("rail r0: another XDP program is attached"), "{refusal}");
    let rail = second("auto").unwrap().status().unwrap().rails.remove(0);
    assert_eq!(rail.backend, "udp");
    assert!(rail.fallback.unwrap().starts_with("another XDP program is attached"));
    cluster.send(0, 1, MIB);
}
