//! What `auto` does on a NIC without zero-copy mode: kernel sockets, behind the filter on the tc hook.

use std::io::{Read, Write};
use std::net::IpAddr;

use senic_ipc::status::{State, Status};
use senic_lab::{Layout, Pattern, Setup};

use crate::{Cluster, MIB, switched};

impl Cluster {
    /// Builds a network, and starts connected daemons with default settings.
    fn with_defaults(layout: Layout) -> Option<Self> {
        Some(Self::wired(layout)?.start(|_| Setup::new("auto", "")))
    }

    /// How many datagrams a node's kernel has delivered to UDP sockets.
    fn udp_datagrams(&self, node: usize) -> u64 {
        let sum =
            "nstat -asz UdpInDatagrams Udp6InDatagrams | awk '{ sum += $2 } END { print sum }'";
        self.sh(node, sum).trim().parse().unwrap()
    }

    /// Has node 1 echo one message of each of these sizes from node 0.
    fn ping_pong(&self, sizes: impl Iterator<Item = usize>) {
        let listener = self.lab.nodes[1].client().listen(2).unwrap();
        let mut near = self.lab.nodes[0].client().connect("b", 2).unwrap();
        let (mut far, mut message) = (listener.accept().unwrap(), Vec::new());
        for size in sizes {
            near.send(Pattern::piece(0, size)).unwrap();
            assert!(far.recv(&mut message).unwrap());
            far.write_all(&message).unwrap();
            near.read_exact(&mut message).unwrap();
            Pattern::check(0, &message).unwrap();
        }
    }
}

#[test]
fn bulk_keeps_the_offloads_and_small_messages_bypass_the_kernels_udp() {
    for (ipv6, workers) in [(false, 1), (true, 2)] {
        let Some(cluster) = Cluster::wired(Layout { ipv6, rails: 1, ..switched() }) else { return };
        let offloads = cluster.lab.switch().unwrap().namespace.sh("ethtool -k n1r0").unwrap();
        let cluster =
            cluster.start(|_| Setup::new("auto", "").with_rail(format!("workers = {workers}")));
        let rail = cluster.status(1).rails.remove(0);
        assert_eq!([rail.backend, rail.mode, rail.filter], ["udp", "kernel", "tc"]);
        assert_eq!(rail.fallback, None);
        assert_eq!(
            cluster.lab.switch().unwrap().namespace.sh("ethtool -k n1r0").unwrap(),
            offloads
        );

        cluster.send(0, 1, 256 * MIB);
        let datagrams = cluster.udp_datagrams(1);
        assert!(datagrams < 256 * MIB / 1472 / 4, "{datagrams}");
        cluster.ping_pong(std::iter::repeat_n(64, 2000));
        assert!(cluster.udp_datagrams(1) - datagrams < 1000, "{datagrams}");
        cluster.ping_pong((0..600).map(|round| [1, 1400, 3000, 70_000, 9][round % 5]));
    }
}

#[test]
fn the_rules_count_each_packet_once_and_stay_while_the_rail_has_no_address() {
    let Some(cluster) = Cluster::with_defaults(Layout::default()) else { return };
    cluster.ctl(1, "filter allow 10.77.0.0/16 --port 7364");
    cluster.send(0, 1, 64 * MIB);
    let (packets, full_packets) = (cluster.rules()[0].packets, 64 * MIB / 1421);
    assert!((full_packets..2 * full_packets).contains(&packets), "{packets}");

    cluster.ctl(1, "filter deny 10.77.0.0/16 --protocol icmp");
    cluster.sh(1, "ip address flush dev r0");
    cluster.daemons[1].wait_for("its absence", |status| status.absent_rails.len() == 1).unwrap();
    cluster.sh(1, "ip address add 10.77.0.2/32 dev lo; ip route add 10.77.0.0/24 dev r0");
    assert!(!cluster.can_ping(""));
    cluster.ctl(1, "rail remove r0");
    assert!(cluster.can_ping(""));
}

#[test]
fn a_path_that_the_hosts_firewall_blocks_goes_down() {
    let Some(cluster) = Cluster::with_defaults(Layout::default()) else { return };
    cluster.under_load(|| {
        cluster.sh(
            1,
            "nft add table inet lab
            nft add chain inet lab in '{ type filter hook input priority 0; }'
            nft add rule inet lab in iif r0 udp dport 7364 drop",
        );
        cluster.wait_for_first_path(State::Down);
        cluster.sh(1, "nft delete table inet lab");
        cluster.wait_for_first_path(State::Up);
    });
}

#[test]
fn nics_that_come_to_share_a_subnet_move_to_xdp_unless_arp_is_strict() {
    for (ignore, backend) in [(0, "xdp"), (1, "udp")] {
        let Some(cluster) = Cluster::with_defaults(Layout::default()) else { return };
        cluster.sh(
            0,
            &format!(
                "sysctl net.ipv4.conf.all.arp_ignore={ignore} net.ipv4.conf.all.arp_announce=2
                ip address flush dev r1; ip address add 10.77.0.11/24 dev r1"
            ),
        );
        let has_moved = |status: &Status| {
            status.rails.iter().any(|rail| rail.addresses == [IpAddr::from([10, 77, 0, 11])])
                && status.rails.iter().filter(|rail| rail.backend == backend).count() == 2
        };
        cluster.daemons[0].wait_for(backend, has_moved).unwrap();
    }
}
