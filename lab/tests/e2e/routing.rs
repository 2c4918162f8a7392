//! Rails follow the kernel's routes, rules and nexthops, and work on stacked interfaces.

use senic_ipc::status::Status;
use senic_lab::{Layout, Machine, NicModel};

use crate::{Cluster, MIB, switched};

impl Cluster {
    /// Builds two nodes with one rail each, on different subnets. The switch routes between them, as
    /// host 254 of each subnet. Node 0 has no route yet.
    fn routed() -> Option<Self> {
        let cluster = Self::wired(Layout { rails: 1, ..switched() })?;
        let script = "echo 1 > /proc/sys/net/ipv4/ip_forward
            ip link set n0r0 nomaster; ip address add 10.77.0.254/24 dev n0r0
            ip link set n1r0 nomaster; ip address add 10.88.0.254/24 dev n1r0";
        cluster.lab.switch().unwrap().namespace.sh(script).unwrap();
        cluster.sh(1, "ip address flush r0; ip address add 10.88.0.2/24 dev r0; ip route add default via 10.88.0.254");
        Some(cluster)
    }

    fn start_routed(&mut self, backend: &'static str) {
        self.start_readdressed(backend, &[("10.77.0.2", "10.88.0.2")], 1);
    }
}

#[test]
fn a_route_with_a_dead_first_gateway_carries_a_rail_as_it_does_ping() {
    let Some(mut cluster) = Cluster::routed() else { return };
    cluster.sh(
        0,
        "sysctl net.ipv4.fib_multipath_use_neigh=1
        ip neighbour add 10.77.0.253 dev r0 nud failed
        ip route add default nexthop via 10.77.0.253 nexthop via 10.77.0.254
        ping -c 1 -W 5 10.88.0.2",
    );
    for backend in ["xdp", "auto", "udp", "tcp"] {
        cluster.start_routed(backend);
        cluster.send_both_ways(MIB);
    }
    cluster.sh(0, "ip route replace default via 10.77.0.254");
    cluster.ctl(0, "reload");
    assert!(!cluster.daemons[0].log().contains("closed"), "{}", cluster.daemons[0].log());
}

#[test]
fn a_path_follows_rules_nexthops_and_routes() {
    for backend in ["xdp", "auto"] {
        let Some(mut cluster) = Cluster::routed() else { return };
        let route = "ip route replace default via 10.77.0.254";
        cluster.sh(0, route);
        cluster.start_routed(backend);
        let by_nexthop = "sysctl net.ipv4.nexthop_compat_mode=0
            ip nexthop add id 1 via 10.77.0.254 dev r0; ip route add default nhid 1";
        let by_source =
            "ip route add default via 10.77.0.254 table 7; ip rule add from 10.77.0.1 table 7";
        for (fault, repair) in [
            ("ip route add blackhole 10.88.0.2", "ip route delete 10.88.0.2"),
            ("ip rule add to 10.88.0.2 prohibit", "ip rule delete to 10.88.0.2"),
            ("ip route replace default via 10.77.0.253", route),
            ("ip route delete default", by_nexthop),
            (
                "ip nexthop replace id 1 via 10.77.0.253 dev r0",
                "ip nexthop replace id 1 via 10.77.0.254 dev r0",
            ),
            ("ip nexthop delete id 1", by_source),
            (
                "ip link set r0 down; ip link set r0 name x0",
                &format!("ip link set x0 name r0 up; {route}"),
            ),
        ] {
            cluster.sh(0, fault);
            let is_down = |status: &Status| status.peers[0].state != senic_ipc::status::State::Up;
            cluster.daemons[0].wait_for(fault, is_down).unwrap();
            cluster.sh(0, repair);
            cluster.wait_for_paths(1);
        }
        cluster.send_both_ways(MIB);
    }
}

#[test]
#[ignore = "make test-drivers"]
fn a_vlan_a_bond_and_a_vrf_each_carry_a_rail() {
    let layout = Layout { rails: 1, ..switched() };
    let Some(mut cluster) = Cluster::emulated(layout, Machine::new("6.12", NicModel::VirtioNet))
    else {
        return;
    };
    cluster.sh(0, "ip address flush r0; ip link set r0 down; ip link set r0 name nic");
    // The host's kernel need not have VLANs, so the tags end at a bridge in the emulated machine.
    let vlan =
        "ip link add v0 up type veth peer name v1; ip link set v1 up; ip link add name br0 up type bridge
        ip link add untagged link v1 up master br0 type vlan id 7; ip link set nic up master br0
        ip link add r0 link v0 type vlan id 7";
    for (kind, script) in [
        ("bond", "ip link add r0 type bond mode active-backup; ip link set nic master r0"),
        ("VLAN", vlan),
        (
            "VRF",
            "ip link add red up type vrf table 7; ip link set nic down nomaster; ip link set nic name r0 master red",
        ),
    ] {
        cluster.sh(0, &format!("ip link delete r0 || true; {script}; ip link set r0 up; ip address add 10.77.0.1/24 dev r0"));
        cluster.sh(1, "ip neighbour flush all");
        let backends = ["auto", "udp", "tcp"].into_iter().chain((kind == "VRF").then_some("xdp"));
        for backend in backends {
            println!("{kind}, {backend}");
            cluster.start_readdressed(backend, &[], 1);
            cluster.send_both_ways(MIB);
            cluster.daemons.drain(..).for_each(|mut daemon| daemon.stop().unwrap());
        }
    }
    cluster.assert_no_kernel_trace();
}
