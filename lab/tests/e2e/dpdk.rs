//! The `dpdk` backend on DPDK's virtual devices.

use senic_ipc::status::State;
use senic_lab::{Layout, Setup};

use crate::{Cluster, MIB};

/// The setting that lets DPDK start without huge pages or PCI devices.
const NO_HUGE_PAGES: &str = r#"dpdk_arguments = ["--no-huge", "--no-pci", "-m", "256"]"#;

impl Cluster {
    /// Removes the kernel's address from a node's `r0`, so that DPDK can use the address, and
    /// returns a `dpdk` setup. `settings` go at the top of the file, and `rail_settings` into the
    /// rail's table.
    fn dpdk_setup(&self, node: usize, settings: &str, rail_settings: &str) -> Setup {
        self.sh(node, "ip address flush dev r0");
        Setup::new("dpdk", format!("{NO_HUGE_PAGES}\n{settings}")).with_rail(rail_settings)
    }

    /// Returns a setup in which node 0 runs DPDK's `af_packet` driver on `r0`, with this address.
    fn af_packet_setup(&self, address: &str) -> Setup {
        self.dpdk_setup(
            0,
            "",
            &format!("device = \"net_af_packet0,iface=r0\"\naddress = \"{address}\""),
        )
    }
}

fn one_rail() -> Layout {
    Layout { rails: 1, ..Layout::default() }
}

#[test]
fn two_daemons_talk_over_memif_with_any_mtu_and_number_of_workers() {
    for (ipv6, mtu, workers) in [(false, 1500, 1), (true, 9000, 2)] {
        let Some(mut cluster) = Cluster::wired(Layout { ipv6, ..one_rail() }) else { return };
        let setup = |node: usize| {
            let (role, address) =
                (["server", "client"][node], cluster.lab.nodes[node].addresses[0]);
            let device = format!(
                "net_memif0,role={role},socket-abstract=no,socket={}",
                cluster.lab.file("memif").display()
            );
            let cores = senic_host::allowed_cores().unwrap().into_iter().cycle().take(workers);
            let rail_settings = format!(
                "device = {device:?}\naddress = \"{address}\"\nmtu = {mtu}\nworkers = {workers}"
            );
            cluster.dpdk_setup(
                node,
                &format!("cores = {:?}", Vec::from_iter(cores)),
                &rail_settings,
            )
        };
        cluster.daemons = cluster.lab.start_all(setup).unwrap();
        cluster.wait_for_paths(workers);
        cluster.send(0, 1, 64 * MIB);
        cluster.send(1, 0, 64 * MIB);
        let size = mtu - if ipv6 { 48 } else { 28 };
        let has_full_size_paths = |status: &senic_ipc::status::Status| {
            status.peers[0].paths.iter().all(|path| path.packet_size == size)
        };
        let status = cluster.daemons[0].wait_for("full packets", has_full_size_paths).unwrap();
        assert_eq!((&*status.rails[0].backend, status.drops["bad_tag"]), ("dpdk", 0));
    }
}

#[test]
fn a_dpdk_rail_resolves_and_answers_neighbours_and_applies_filter_rules() {
    for ipv6 in [false, true] {
        let Some(mut cluster) = Cluster::wired(Layout { ipv6, ..one_rail() }) else { return };
        let [own, other] = [0, 1].map(|node| cluster.lab.nodes[node].addresses[0]);
        let setup = |node| {
            if node == 0 {
                cluster.af_packet_setup(&own.to_string())
            } else {
                Setup::new("xdp", "")
            }
        };
        cluster.daemons = cluster.lab.start_all(setup).unwrap();
        cluster.send(0, 1, 16 * MIB);
        cluster.send(1, 0, 16 * MIB);
        let mac = cluster.sh(0, "cat /sys/class/net/r0/address");
        assert!(cluster.sh(1, &format!("ip neigh show {own}")).contains(mac.trim()));

        let threads = format!("/proc/{}/task/*/status", cluster.daemons[0].pid().unwrap());
        let capabilities = cluster.sh(0, &format!("grep -h CapPrm $(grep -l eal-intr {threads})"));
        assert_eq!(capabilities, "CapPrm:\t0000000000000000\n");

        cluster.ctl(0, &format!("filter deny {other} --protocol udp --port 7364"));
        let is_cut = |status: &senic_ipc::status::Status| {
            status.peers[0].state == State::Down && status.drops["filtered"] > 0
        };
        cluster.daemons[0].wait_for("the rule", is_cut).unwrap();
        cluster.sh(1, "ip link set r0 address 02:00:00:00:00:77");
        cluster.ctl(0, &format!("filter remove {other} --protocol udp --port 7364"));
        cluster.wait_for_paths(1);
    }
}

#[test]
fn a_dpdk_rail_reaches_a_peer_through_its_gateway_and_survives_a_reload_and_an_upgrade() {
    let Some(mut cluster) = Cluster::wired(Layout { switched: true, ..one_rail() }) else { return };
    let router = "ip address add 10.77.0.254/24 dev br0; ip address add 10.77.9.254/24 dev br0
        echo 1 > /proc/sys/net/ipv4/ip_forward";
    cluster.lab.switch().unwrap().namespace.sh(router).unwrap();
    cluster.sh(1, "ip route add 10.77.9.0/24 via 10.77.0.254");
    let mut setups = [cluster.af_packet_setup("10.77.9.1/24"), Setup::new("xdp", "")];
    setups[0].rail += "gateway = \"10.77.9.254\"\n";
    let start = |node| {
        let config = cluster.lab.config(node, &setups[node]).replace("10.77.0.1\"", "10.77.9.1\"");
        cluster.lab.start(node, &config).unwrap()
    };
    cluster.daemons = (0..2).map(start).collect();
    cluster.wait_for_paths(1);
    cluster.edit(0, "10.77.9.1/24", "10.77.9.1/16");
    cluster.edit(0, "10.77.9.1/16", "10.77.9.1/24");
    cluster.under_load(|| cluster.upgrade(0));
    cluster.lab.save_config(0, &cluster.config(0).replace("iface=r0", "iface=lo")).unwrap();
    cluster.assert_refused(0, "reload", "a new `device`, `mtu` or `workers` takes a restart");
}
