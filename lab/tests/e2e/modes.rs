//! A rail's mode: zero-copy AF_XDP, copy-mode AF_XDP, or kernel sockets.
//!
//! A mode is *proven* once full-size frames have gone both ways in it. When frames do not flow, the
//! rail falls back to the next mode. The host's own traffic must continue throughout.

use std::os::fd::OwnedFd;

use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, XdpUmemReg, XdpUmemRegFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use senic_host::Netlink;
use senic_ipc::status::{State, Status};
use senic_lab::NicModel::Igb;
use senic_lab::{Layout, Machine, Setup, Tap};
use senic_nic::frame::Headers;
use senic_wire::{Header, KeyIndex, Kind, PacketNumber, Protection};

use crate::drivers::{COPY, one_rail};
use crate::{Cluster, MIB, switched};

/// The reason that the status gives when only the frames sent by AF_XDP are lost.
const AF_XDP_IS_DROPPED: &str =
    "pings that the kernel sends are answered and those that AF_XDP sends are not";

impl Cluster {
    /// Has the switch drop what node 0 sends by AF_XDP on a rail. The node's kernel marks its own
    /// packets with DSCP CS1, and the switch drops the unmarked ones.
    fn drop_af_xdp(&self, rail: usize) {
        self.sh(
            0,
            "nft add table inet lab
            nft add chain inet lab out '{ type filter hook postrouting priority 0; }'
            nft add rule inet lab out ip dscp set cs1",
        );
        self.lab.switch().unwrap().filter(rail, [0], "ip dscp cs0 drop").unwrap();
    }

    /// Binds an AF_XDP socket to queue 0 of one of node 0's interfaces. This imitates the socket of
    /// a killed daemon, which may stay bound for a while.
    fn hold_queue(&self, interface: &str) -> OwnedFd {
        let bind = || {
            let socket =
                socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
            let addr = vec![0_u8; 8192].leak().as_ptr().addr().next_multiple_of(4096) as u64;
            let flags = XdpUmemRegFlags::empty();
            let page = XdpUmemReg {
                addr,
                len: 4096,
                chunk_size: 4096,
                headroom: 0,
                flags,
                tx_metadata_len: 0,
            };
            sockopt::set_xdp_umem_reg(&socket, page)?;
            sockopt::set_xdp_umem_fill_ring_size(&socket, 1)?;
            sockopt::set_xdp_umem_completion_ring_size(&socket, 1)?;
            sockopt::set_xdp_rx_ring_size(&socket, 1)?;
            let link = Netlink::new()?.link(interface)?.index;
            rustix::net::bind(&socket, &SocketAddrXdp::new(SocketAddrXdpFlags::XDP_COPY, link, 0))?;
            Ok(socket)
        };
        self.lab.nodes[0].namespace().unwrap().run(bind).unwrap()
    }

    /// Starts node 0 with backend `xdp` on `r0` and `auto` on `r1`, and node 1 with `xdp` on both. All
    /// rails ask for copy mode.
    fn start_xdp_and_auto(&mut self) {
        let config =
            |node, backend| self.lab.config(node, &Setup::new(backend, "").with_rail(COPY));
        let configs = [config(0, "auto").replacen("\"auto\"", "\"xdp\"", 1), config(1, "xdp")];
        self.daemons = (0..2).map(|node| self.lab.start(node, &configs[node]).unwrap()).collect();
    }

    /// Waits until exactly `rails` of a node's rails have proven their XDP mode, and returns the
    /// node's status.
    fn wait_until_proven(&self, node: usize, rails: usize) -> Status {
        let proven = |status: &Status| {
            status.rails.iter().flat_map(|rail| &rail.xdp).filter(|xdp| xdp.proven).count()
        };
        self.daemons[node].wait_for("the proof", |status| proven(status) == rails).unwrap()
    }
}

#[test]
fn a_rail_proves_its_mode_with_no_daemon_on_the_peer_and_not_before_a_frame_has_flowed() {
    for ipv6 in [false, true] {
        let Some(mut cluster) = Cluster::wired(Layout { ipv6, mtu: 9000, ..switched() }) else {
            return;
        };
        cluster.lab.set_cut(1, true).unwrap();
        cluster.daemons.push(
            cluster
                .lab
                .start(0, &cluster.lab.config(0, &Setup::new("auto", "").with_rail(COPY)))
                .unwrap(),
        );
        cluster.wait_until_proven(0, 1);
        assert!(cluster.ctl(0, "status").contains("r1 has not yet carried a full-size frame"));
        cluster.lab.set_cut(1, false).unwrap();
        cluster.wait_until_proven(0, 2);
    }
}

#[test]
fn rules_that_deny_pings_do_not_cause_a_fallback() {
    let Some(cluster) = Cluster::wired(Layout::default()) else { return };
    let rule = "filter = [{ action = 'deny', source = '0.0.0.0/0', protocol = 'icmp' }]";
    let cluster = cluster.start(|_| Setup::new("auto", rule).with_rail(COPY));
    (0..2).for_each(|node| _ = cluster.wait_until_proven(node, 2));
}

#[test]
fn when_frames_do_not_flow_auto_falls_back_and_xdp_fails_with_the_reason() {
    let Some(mut cluster) = Cluster::wired(switched()) else { return };
    (0..2).for_each(|rail| cluster.drop_af_xdp(rail));
    cluster.start_xdp_and_auto();
    let is_done =
        |status: &Status| status.absent_rails.len() == 1 && status.peers[0].state == State::Up;
    let status = cluster.daemons[0].wait_for("both rails to give up on AF_XDP", is_done).unwrap();
    assert!(status.absent_rails[0].cause.contains(AF_XDP_IS_DROPPED), "{status:?}");
    assert!(status.rails[0].fallback.as_ref().unwrap().contains(AF_XDP_IS_DROPPED), "{status:?}");
    assert!(!cluster.sh(0, "ip link").contains("xdp"));
    cluster.send_both_ways(MIB);

    cluster.lab.switch().unwrap().filter(0, [0], "").unwrap();
    cluster.ctl(0, "reload");
    cluster.wait_until_proven(0, 1);
}

#[test]
fn a_busy_queue_is_bound_once_it_is_released() {
    let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
    let holders = ["r0", "r1"].map(|interface| cluster.hold_queue(interface));
    cluster.start_xdp_and_auto();
    let status = cluster.status(0);
    let causes = [&status.absent_rails[0].cause, status.rails[0].fallback.as_ref().unwrap()];
    assert!(causes.iter().all(|cause| cause.contains("holds one of its queues")), "{causes:?}");
    cluster.wait_for_paths(1);
    cluster.under_load(|| {
        drop(holders);
        cluster.wait_until_proven(0, 2);
        cluster.wait_for_paths(2);
    });
}

#[test]
fn a_rail_without_its_address_keeps_its_program_and_its_sockets() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let maps = format!("/proc/{}/maps", cluster.daemons[0].pid().unwrap());
    let program_and_sockets = || {
        cluster
            .sh(0, &format!("ip link show r1 | grep -o 'prog/xdp id [0-9]*'; grep socket: {maps}"))
    };
    let before = program_and_sockets();
    cluster.sh(0, "ip address flush dev r1");
    cluster.daemons[0].wait_for("its absence", |status| status.absent_rails.len() == 1).unwrap();
    assert_eq!(program_and_sockets(), before);
    cluster.sh(0, "ip address add 10.77.1.1/24 dev r1");
    cluster.wait_until_proven(0, 2);
    cluster.wait_for_paths(2);
    assert_eq!(program_and_sockets(), before);
    cluster.ctl(0, "rail remove r1");
    assert!(!cluster.sh(0, "ip link show r1").contains("xdp"));
}

#[test]
fn packets_that_miss_af_xdp_are_counted_and_new_queues_get_sockets() {
    let Some(cluster) = Cluster::wired(Layout { queues: 128, rails: 1, ..Layout::default() })
    else {
        return;
    };
    cluster.sh(1, "ethtool -L r0 tx 2; ethtool -K r0 tx-udp-segmentation off");
    cluster.sh(0, "ethtool -L r0 rx 2");
    let cluster = cluster.start(|node| Setup::new(["xdp", "udp"][node], ""));
    let kernel_packets = || cluster.status(0).rails[0].xdp.as_ref().unwrap().kernel_packets;
    let before = kernel_packets();
    cluster.sh(1, "ping -c 1 10.77.0.1 > /dev/null; head -c 3000 /dev/zero | bash -c 'cat > /dev/udp/10.77.0.1/7364'");
    cluster.daemons[0].wait_for("the fragments", |_| kernel_packets() == before + 1).unwrap();
    assert!(cluster.ctl(0, "status").contains("by the kernel's socket, not by AF_XDP"));

    let kernel_memory = || {
        cluster.sh(
            0,
            "awk '/^(VmallocUsed|SUnreclaim)/ { sum += $2 } END { print sum }' /proc/meminfo",
        )
    };
    let kibibytes = || kernel_memory().trim().parse::<i64>().unwrap();
    let (maps, before) = (format!("/proc/{}/maps", cluster.daemons[0].pid().unwrap()), kibibytes());
    cluster.sh(0, "ethtool -L r0 rx 128");
    let sockets = || cluster.sh(0, &format!("grep -o 'socket:.*' {maps} | sort -u | wc -l"));
    cluster.daemons[0].wait_for("more sockets", |_| sockets() == "128\n").unwrap();
    // Sockets that shared one UMEM would take about 1 GiB.
    assert!(kibibytes() - before < 256 << 10, "{} KiB", kibibytes() - before);
    cluster.wait_for_paths(1);
    cluster.send_both_ways(MIB);
}

#[test]
fn a_udp_peers_kernel_merges_the_packets_of_an_xdp_rail() {
    let Some(cluster) = Cluster::wired(Layout { rails: 1, ..Layout::default() }) else { return };
    // On veth, GRO needs batches, and a sender that has no segmentation offload.
    cluster.sh(0, "ethtool -K r0 tso off");
    cluster.sh(1, "ethtool -K r0 gro on; echo 1000000 > /sys/class/net/r0/gro_flush_timeout");
    let cluster = cluster.start(|node| Setup::new(["xdp", "udp"][node], ""));
    cluster.send(0, 1, 16 * MIB);
    let counter = |name| {
        cluster
            .sh(1, &format!("nstat -asz {name} | awk '/Udp/ {{ print $2 }}'"))
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    assert_eq!(counter("UdpInCsumErrors"), 0);
    assert!(counter("UdpInDatagrams") < 16 * MIB / 1472 / 2, "{}", counter("UdpInDatagrams"));
}

#[test]
fn on_igb_a_stopped_daemon_blocks_no_host_traffic_and_each_fault_has_a_fallback() {
    let Some(mut cluster) = Cluster::emulated(one_rail(), Machine::new("6.18", Igb)) else {
        return;
    };
    cluster.sh(0, "ethtool -G r0 rx 4096");
    let config = cluster.lab.config(0, &Setup::new("auto", "").with_rail("workers = 2"));
    cluster.wait_for_link();
    let report = cluster.ctl(
        0,
        &format!("doctor --config {}", cluster.lab.save_config(0, &config).unwrap().display()),
    );
    assert!(report.contains("zero-copy") && report.contains("rx-flow-hash udp4 sdfn"), "{report}");
    cluster.restart_guest(&Setup::new("auto", ""));
    cluster.wait_for_mode("zero-copy");

    // Handshake initiations pass the XDP program, so they overflow the socket's receive ring while
    // the daemon is stopped.
    let header = Header {
        kind: Kind::Initiation,
        protection: Protection::Encrypt,
        index: KeyIndex(0),
        number: PacketNumber(1),
    };
    let (packet, peer) =
        ([&header.to_bytes()[..], &[0; 80]].concat(), cluster.lab.nodes[1].endpoint(0).unwrap());
    let headers = Headers::new(peer, cluster.lab.nodes[0].endpoint(0).unwrap()).unwrap();
    let tap = Tap::open(&cluster.lab.switch().unwrap().namespace, "n0r0", false).unwrap();
    cluster.sh(0, "kill -STOP $(pidof senicd)");
    for _ in 0..40 {
        (0..200).for_each(|_| _ = tap.send(&headers, &packet));
        cluster.sh(1, "ping -c 1 -W 10 -s 1472 10.77.0.1");
    }
    cluster.sh(0, "kill -CONT $(pidof senicd)");
    let statistics = cluster.wait_for_mode("zero-copy").xdp.unwrap().statistics;
    assert!(
        statistics["rx_ring_full"] > 0 && statistics["rx_fill_ring_empty_descs"] == 0,
        "{statistics:?}"
    );

    cluster.drop_af_xdp(0);
    cluster.restart_guest(&Setup::new("auto", ""));
    let is_copying = |status: &Status| status.rails.first().is_some_and(|rail| rail.mode == "copy");
    cluster.daemons[0].wait_for("copy mode", is_copying).unwrap();
    cluster.lab.switch().unwrap().filter(0, [0], "").unwrap();
    let reason = cluster.wait_for_mode("copy").xdp.unwrap().zero_copy_fallback;
    assert!(reason.is_some_and(|reason| reason.contains(AF_XDP_IS_DROPPED)));
    cluster.send_both_ways(MIB);

    // The emulated NIC's UDP segmentation offload is broken, so the daemon must turn it off.
    cluster.restart_guest(&Setup::new("udp", ""));
    cluster.wait_for_mode("kernel");
    cluster.send(0, 1, 64 * MIB);
    assert!(cluster.ctl(0, "status").contains("UDP segmentation offload is off"));
    cluster.assert_no_kernel_trace();
}
