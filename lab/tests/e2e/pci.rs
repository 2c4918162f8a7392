//! The `dpdk` backend in an emulated machine, on PCI devices and on a NIC that it shares with the
//! kernel's driver.

use senic_lab::NicModel::{self, Igb, VirtioNet};
use senic_lab::{Layout, Machine, Setup};

use crate::drivers::one_rail;
use crate::{Cluster, MIB, SOON};

impl Cluster {
    /// Builds a cluster whose emulated node has huge pages, an IOMMU and the `vfio-pci` module.
    fn for_dpdk(layout: Layout, nic: NicModel) -> Option<Self> {
        let cluster = Self::emulated(layout, Machine { iommu: true, ..Machine::new("6.12", nic) })?;
        cluster.sh(0, "echo 128 > /proc/sys/vm/nr_hugepages; modprobe vfio-pci");
        cluster.wait_for_link();
        Some(cluster)
    }

    /// Binds the PCI device at this sysfs path to `vfio-pci`, and returns its PCI address.
    fn bind_vfio(&self, path: &str) -> String {
        let script = format!(
            "cd -P {path}; device=$(pwd | grep -o '0000:..:..\\..' | tail -n 1); cd /sys/bus/pci
            echo vfio-pci > devices/$device/driver_override
            [ ! -e devices/$device/driver ] || echo $device > devices/$device/driver/unbind
            echo $device > drivers_probe; echo $device"
        );
        self.sh(0, &script).trim().into()
    }

    /// Starts or restarts both daemons, each with only its first rail. The emulated node's rail is
    /// the DPDK `device`, with `address` and the extra TOML lines in `rail_settings`.
    fn start_dpdk(&mut self, device: &str, address: &str, rail_settings: &str) {
        let rail_settings =
            format!("device = {device:?}\naddress = \"{address}\"\n{rail_settings}");
        let start = |(node, setup): (usize, &Setup)| {
            let config =
                self.lab.config(node, setup).replace("\"10.77.0.1\"", &format!("{address:?}"));
            let config = config.replace(", \"10.77.1.1\"", "").replace(", \"10.77.1.2\"", "");
            let entries = config.split("\n\n").filter(|entry| !entry.contains("\"r1\""));
            self.lab.start(node, &Vec::from_iter(entries).join("\n\n")).unwrap()
        };
        self.daemons.drain(..).for_each(|mut daemon| _ = daemon.process.stop(4 * SOON).unwrap());
        let setups = [Setup::new("dpdk", "").with_rail(rail_settings), Setup::new("xdp", "")];
        self.daemons = setups.iter().enumerate().map(start).collect();
        self.wait_for_mode("poll");
    }
}

/// Tests transfers, a link flap and a restart with DPDK on the first NIC. The kernel keeps the
/// second NIC, and is pinged there.
fn carry_transfers(nic: NicModel) {
    let Some(mut cluster) = Cluster::for_dpdk(Layout { rails: 2, mtu: 9000, ..one_rail() }, nic)
    else {
        return;
    };
    let device = cluster.bind_vfio("/sys/class/net/r0/device");
    cluster.start_dpdk(&device, "10.77.0.1", "");
    cluster.while_pinging(1, 9000, || cluster.send_both_ways(64 * MIB));

    let guest = cluster.lab.nodes[0].guest().unwrap();
    guest.set_link(0, false).unwrap();
    cluster.daemons[0].wait_for("the link to go", |status| !status.rails[0].link_up).unwrap();
    cluster.wait_for_paths(0);
    guest.set_link(0, true).unwrap();
    cluster.wait_for_mode("poll");
    cluster.send_both_ways(MIB);
    cluster.check_upgrade("poll");

    cluster.sh(0, "kill -9 $(pidof -s senicd)");
    cluster.start_dpdk(&device, "10.77.0.1", "mtu = 9000\nworkers = 2");
    cluster.wait_for_paths(2);
    cluster.wait_for_mode("poll");
    cluster.send_both_ways(8 * MIB);
    assert!(cluster.paths(0).iter().all(|path| path.packet_size == 8972));
    cluster.assert_no_kernel_trace();
}

#[test]
fn igb_through_vfio_carries_transfers() {
    carry_transfers(Igb);
}

#[test]
#[ignore = "make test-drivers"]
fn virtio_through_vfio_carries_transfers() {
    carry_transfers(VirtioNet);
}

#[test]
#[ignore = "make test-drivers"]
fn a_virtual_function_carries_transfers_beside_its_physical_one() {
    let Some(mut cluster) = Cluster::for_dpdk(one_rail(), Igb) else { return };
    cluster.sh(
        0,
        "cd /sys/class/net/r0/device; echo 0 > sriov_drivers_autoprobe; echo 1 > sriov_numvfs
        ip link set r0 vf 0 mac 52:54:00:77:00:09",
    );
    cluster.wait_for_link();
    let device = cluster.bind_vfio("/sys/class/net/r0/device/virtfn0");
    cluster.start_dpdk(&device, "10.77.0.9", "");
    cluster.while_pinging(0, 1500, || cluster.send_both_ways(4 * MIB));
}

/// DPDK's tap driver, given a remote interface, takes traffic from that interface while the kernel
/// keeps it, as the mlx5 driver does.
#[test]
#[ignore = "make test-drivers"]
fn a_nic_that_the_kernel_shares_gives_dpdk_only_senics_ports() {
    let Some(mut cluster) = Cluster::for_dpdk(one_rail(), VirtioNet) else { return };
    let device = "net_tap0,remote=r0";
    let wrong_address =
        Setup::new("dpdk", "").with_rail(format!("device = {device:?}\naddress = '10.77.0.9'"));
    let start_error =
        cluster.lab.start(0, &cluster.lab.config(0, &wrong_address)).err().unwrap().to_string();
    assert!(start_error.contains("must have 10.77.0.9 on it"), "{start_error}");
    cluster.start_dpdk(device, "10.77.0.1", "");
    cluster.while_pinging(0, 1500, || cluster.send_both_ways(8 * MIB));
}
