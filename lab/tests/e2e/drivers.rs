//! Linux's real drivers, on NICs that QEMU emulates. Node 0 is the emulated machine, and node 1 is
//! its peer in a namespace.
//!
//! `make test` runs the tests that are not ignored, and `make test-drivers` runs them all.
//! `docs/nics.md` repeats the table at the end of this file.

use std::process::Stdio;

use senic_ipc::status::{Rail, State, Status};
use senic_lab::NicModel::{E1000e, Igb, VirtioNet, Vmxnet3};
use senic_lab::{Layout, Machine, NicModel, Process, Setup};

use crate::{Cluster, MIB, SOON};

/// The size in bytes of an IPv4 header plus a UDP or ICMP header.
const HEADER_BYTES: usize = 28;

/// The layout for an emulated machine: one switched rail with four queues.
pub(crate) fn one_rail() -> Layout {
    Layout { rails: 1, queues: 4, ..crate::switched() }
}

impl Cluster {
    /// Starts or restarts the emulated node's daemon. If no daemon runs yet, first starts the
    /// peer's, on `xdp`.
    pub(crate) fn restart_guest(&mut self, setup: &Setup) {
        if self.daemons.is_empty() {
            self.wait_for_link();
            let peer = self.lab.start(1, &self.lab.config(1, &Setup::new("xdp", "").with_tunnel()));
            self.daemons.push(peer.unwrap());
        } else {
            self.daemons.remove(0).stop().unwrap();
        }
        self.daemons.insert(0, self.lab.start(0, &self.lab.config(0, setup)).unwrap());
    }

    /// Waits until the emulated node's kernel can ping the peer with a large packet.
    pub(crate) fn wait_for_link(&self) {
        let (mtu, peer) = ("$(cat /sys/class/net/r0/mtu)", self.lab.nodes[1].addresses[0]);
        self.sh(0, &format!("for try in $(seq 60); do ping -c 1 -W 1 {peer} -s $(({mtu} - 48)) && exit; sleep 0.5; done; exit 1"));
    }

    /// Waits until the emulated node's rail is in `mode`, has carried full-size frames if it uses
    /// XDP, and the paths of both nodes are up at their largest packet size. Returns the rail's
    /// status.
    pub(crate) fn wait_for_mode(&self, mode: &str) -> Rail {
        let has_full_size_paths = |status: &Status| {
            let is_at_max_size = |path: &senic_ipc::status::Path| {
                path.state == State::Up && path.packet_size == path.max_packet_size
            };
            !status.peers[0].paths.is_empty() && status.peers[0].paths.iter().all(is_at_max_size)
        };
        let is_ready = |status: &Status| {
            let is_in_mode =
                |rail: &Rail| rail.mode == mode && rail.xdp.as_ref().is_none_or(|xdp| xdp.proven);
            status.rails.first().is_some_and(is_in_mode) && has_full_size_paths(status)
        };
        let rail = self.daemons[0].wait_for(mode, is_ready).unwrap().rails.remove(0);
        self.daemons[1].wait_for("the path back", has_full_size_paths).unwrap();
        rail
    }

    /// Runs `work` while the peer's kernel pings the emulated node on a rail at the full MTU, and
    /// checks that every ping is answered. A transfer can overflow the emulated NIC's receive ring. So if
    /// senic has lost packets on that way too, a ping may be lost, provided that the next one is not.
    pub(crate) fn while_pinging(&self, rail: usize, mtu: usize, work: impl FnOnce()) {
        let (size, address) = (mtu - HEADER_BYTES, self.lab.nodes[0].addresses[rail]);
        let (done, mut sh) = (self.lab.file("done"), self.lab.nodes[1].command("sh"));
        let script = format!(
            "once() {{ ping -q -c 1 -W 10 -M do -s {size} {address}; }}
            for round in $(seq 3000); do once || {{ echo lost >&2; once; }} || exit 1
                [ ! -e {0} ] || exec rm {0}; sleep 0.1; done; exit 1",
            done.display()
        );
        let lost_bytes = || {
            let paths = self.daemons.last().unwrap().status().unwrap().peers.remove(0).paths;
            paths.iter().map(|path| path.traffic.lost_bytes).sum::<u64>()
        };
        let lost_before = lost_bytes();
        sh.args(["-c", &script]).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut pings = Process::spawn(&mut sh).unwrap();
        work();
        std::fs::write(done, "").unwrap();
        let (status, losses) = pings.finish(6 * SOON).unwrap();
        let is_explained = losses.is_empty() || lost_bytes() > lost_before;
        assert!(status.success() && is_explained, "a ping went unanswered: {losses}");
    }

    /// Steers all traffic to each receive queue in turn with RSS, and checks that none of senic's
    /// packets misses AF_XDP.
    fn check_every_queue(&self) {
        let table = self.sh(0, "ethtool -x r0");
        let queues: usize =
            table.split(" with ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!(queues > 1, "{table}");
        let kernel_packets = || self.status(0).rails[0].xdp.as_ref().map(|xdp| xdp.kernel_packets);
        let before = kernel_packets();
        for queue in 0..queues {
            self.sh(0, &format!("ethtool -X r0 start {queue} equal 1"));
            self.send(1, 0, MIB);
        }
        self.sh(0, "ethtool -X r0 default");
        assert_eq!(kernel_packets(), before);
    }

    /// Takes the link down and up, first by its carrier and then with `ip link`, and checks that
    /// the rail returns in `mode` each time.
    fn check_link_flaps(&self, mode: &str) {
        let guest = self.lab.nodes[0].guest().unwrap();
        let by_cable = |up| guest.set_link(0, up).unwrap();
        let by_command =
            |up| _ = self.sh(0, if up { "ip link set r0 up" } else { "ip link set r0 down" });
        for set_link in [&by_cable as &dyn Fn(bool), &by_command] {
            set_link(false);
            let is_down =
                |status: &Status| !status.rails[0].link_up && status.peers[0].state == State::Down;
            self.daemons[0].wait_for("the link to go", is_down).unwrap();
            set_link(true);
            self.wait_for_mode(mode);
            self.send_both_ways(MIB);
        }
    }

    /// Upgrades the emulated node in the midst of a transfer, and checks that its rail returns to `mode`.
    pub(crate) fn check_upgrade(&self, mode: &str) {
        let mut upgrade = Some(|| self.ctl(0, "upgrade"));
        let once = |_| _ = upgrade.take().map(|upgrade| upgrade());
        self.transfer(1, 0, 9000).run(4 * MIB, once).unwrap();
        self.wait_for_mode(mode);
    }

    /// Kills the emulated node's daemon with SIGKILL, and checks that a new one reaches `mode`. The
    /// new daemon is configured to keep its packets in huge pages, and is left running.
    fn check_restart_after_kill(&mut self, setup: &Setup, mode: &str) {
        self.sh(0, "echo 64 > /proc/sys/vm/nr_hugepages; kill -9 $(pidof -s senicd)");
        self.daemons[0].process.finish(4 * SOON).unwrap();
        let setup = setup.clone().with_rail(format!("{}huge_pages = true", setup.rail));
        self.daemons[0] = self.lab.start(0, &self.lab.config(0, &setup)).unwrap();
        self.wait_for_mode(mode);
        self.send_both_ways(MIB);
        let free = self.sh(0, "cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
        assert_eq!(free.trim().parse::<u32>().unwrap() < 64, mode != "kernel", "{free}");
    }

    /// Sets the MTU, checks that the rail reaches `mode`, and sends `bytes` each way. Returns the
    /// rail's status. The daemons are stopped for the change, since drivers refuse a new MTU while
    /// they have an XDP program.
    fn check_mtu(&mut self, setup: &Setup, mtu: usize, mode: &str, bytes: u64) -> Rail {
        self.daemons.drain(..).for_each(|mut daemon| daemon.stop().unwrap());
        let switch = &self.lab.switch().unwrap().namespace;
        switch.sh(&format!("ip link set n0r0 mtu {mtu}; ip link set n1r0 mtu {mtu}")).unwrap();
        (0..2).for_each(|node| _ = self.sh(node, &format!("ip link set r0 mtu {mtu}")));
        self.restart_guest(setup);
        let rail = self.wait_for_mode(mode);
        self.while_pinging(0, mtu, || self.send_both_ways(bytes));
        assert_eq!(self.paths(0)[0].max_packet_size, mtu - HEADER_BYTES);
        rail
    }

    /// Checks that a rail with default settings uses kernel sockets behind the tc program, that the
    /// rules guard the host, and that a killed daemon's program passes everything and is replaced.
    fn check_kernel_sockets(&mut self) {
        let setup = Setup::new(
            "auto",
            "filter = [{ action = 'deny', source = '0.0.0.0/0', protocol = 'icmp' }]",
        );
        let can_ping = |cluster: &Self| cluster.lab.nodes[1].sh("ping -c 1 -W 2 10.77.0.1").is_ok();
        self.restart_guest(&setup);
        let rail = self.wait_for_mode("kernel");
        assert_eq!((&*rail.filter, rail.fallback), ("tc", None));
        self.send_both_ways(4 * MIB);
        self.check_upgrade("kernel");
        assert!(!can_ping(self));
        // Only before Linux 6.6 is there such a qdisc.
        if self.lab.nodes[0].sh("tc qdisc delete dev r0 clsact").is_ok() {
            let is_back =
                || self.sh(0, "tc filter show dev r0 ingress").contains("senic").then_some(());
            senic_lab::wait_until("the filter", 4 * SOON, is_back).unwrap();
        }
        assert!(!can_ping(self));
        assert!(self.daemons[0].log().matches("removed from tc").count() <= 1);
        self.sh(0, "kill -9 $(pidof -s senicd)");
        self.daemons[0].process.finish(4 * SOON).unwrap();
        self.sh(1, "ping -c 1 -w 20 10.77.0.1");
        self.daemons[0] = self.lab.start(0, &self.lab.config(0, &setup)).unwrap();
        assert_eq!(self.wait_for_mode("kernel").filter, "tc");
        assert!(!can_ping(self));
        self.daemons[0].stop().unwrap();
        assert_eq!(self.sh(0, "tc filter show dev r0 ingress"), "");
    }

    /// Asserts that the emulated machine's kernel has logged no stack trace.
    pub(crate) fn assert_no_kernel_trace(&self) {
        let log = self.sh(0, "dmesg");
        assert!(!log.contains("Call Trace"), "{log}");
    }
}

/// The `mode` that a rail is expected to show in the status, at each MTU.
struct Expected {
    /// The mode at MTU 1500 and at MTU 3000.
    mode: &'static str,
    /// The outcome at MTU 9000.
    jumbo: Jumbo,
}

/// What a rail is expected to do with jumbo frames.
struct Jumbo {
    /// The rail's `mode` in the status.
    mode: &'static str,
    /// Part of the reason that the status gives for a fallback; empty if there is no fallback.
    reason: &'static str,
}

/// Tests one row of the table with `backend = "auto"`. `rail_settings` are extra TOML lines for the
/// rail.
fn run(
    kernel: &'static str,
    nic: NicModel,
    rail_settings: &str,
    Expected { mode, jumbo }: Expected,
) {
    let Some(mut cluster) = Cluster::emulated(one_rail(), Machine::new(kernel, nic)) else {
        return;
    };
    let setup = Setup::new("auto", "").with_rail(rail_settings).with_tunnel();
    // Jumbo frames are tested first, because the emulated vmxnet3 loses them once it has had an XDP
    // program.
    let Rail { fallback, xdp, .. } = cluster.check_mtu(&setup, 9000, jumbo.mode, 4 * MIB);
    let reason = fallback.or(xdp.and_then(|xdp| xdp.zero_copy_fallback)).unwrap_or_default();
    assert!(
        reason.contains(jumbo.reason) && reason.is_empty() == jumbo.reason.is_empty(),
        "{reason}"
    );
    cluster.check_mtu(&setup, 3000, mode, 4 * MIB);
    cluster.check_mtu(&setup, 1500, mode, 64 * MIB);
    cluster.sh(0, &format!("ping -c 1 -w 20 -s 20000 {}", cluster.lab.nodes[1].tunnel[0]));
    let log = cluster.daemons[0].log();
    assert_eq!(log.contains("no multi-buffer XDP program"), kernel == "5.10", "{log}");
    // The BPF verifier's limit is a million instructions, and its count for one program differs
    // tenfold between kernels. Linux 5.10 does not report the count.
    let counts =
        cluster.sh(0, "cat /proc/$(pidof -s senicd)/fdinfo/* | sed -n 's/^verified_insns://p'");
    let highest = counts.split_whitespace().map(|count| count.parse::<u32>().unwrap()).max();
    assert!(highest.map_or(kernel == "5.10", |count| count < 100_000), "{counts}");
    // `virtio_net` has let its receive hash be set since Linux 5.18.
    if matches!((nic, kernel), (Igb, _) | (VirtioNet, "6.1" | "6.12" | "6.18")) {
        cluster.check_every_queue();
    }
    cluster.check_link_flaps(mode);
    cluster.check_upgrade(mode);
    cluster.check_restart_after_kill(&setup, mode);
    if !matches!((nic, kernel), (Igb | VirtioNet, "6.18")) {
        cluster.check_kernel_sockets();
    }
    cluster.assert_no_kernel_trace();
}

/// Defines one test for each row. The columns are the test's name, the kernel, the NIC, extra TOML
/// lines for the rail, the expected mode, and the expected outcome with jumbo frames.
macro_rules! table {
    ($($(#[$attribute:meta])? $name:ident: $kernel:literal, $nic:ident, $rail_settings:expr, $mode:literal, $jumbo:expr;)*) => {$(
        #[test]
        $(#[$attribute])?
        fn $name() {
            run($kernel, $nic, $rail_settings, Expected { mode: $mode, jumbo: $jumbo });
        }
    )*};
}

/// The rail setting that asks for copy mode, in place of zero-copy mode or kernel sockets.
pub(crate) const COPY: &str = "copy_mode = true";
/// The rail falls back to kernel sockets, because AF_XDP lacks multi-buffer support before Linux
/// 6.6.
const KERNEL_TOO_OLD: Jumbo = Jumbo { mode: "kernel", reason: "need Linux 6.6" };
/// The rail falls back to kernel sockets, because the driver refuses XDP at this MTU.
const MTU_TOO_LARGE: Jumbo = Jumbo { mode: "kernel", reason: "RX buffer size is too small" };
/// The rail uses kernel sockets, because the driver refuses zero-copy mode at this MTU.
const NO_JUMBO_ZERO_COPY: Jumbo = Jumbo { mode: "kernel", reason: "no zero-copy mode for jumbo" };

table! {
    igb_on_6_18: "6.18", Igb, "", "zero-copy", NO_JUMBO_ZERO_COPY;
    igb_on_5_10: "5.10", Igb, COPY, "copy", KERNEL_TOO_OLD;
    #[ignore = "make test-drivers"] igb_on_6_18_in_copy_mode: "6.18", Igb, COPY, "copy", MTU_TOO_LARGE;
    #[ignore = "make test-drivers"] igb_on_6_12: "6.12", Igb, COPY, "copy", MTU_TOO_LARGE;
    #[ignore = "make test-drivers"] igb_on_6_1: "6.1", Igb, COPY, "copy", KERNEL_TOO_OLD;
    #[ignore = "make test-drivers"] virtio_on_6_18: "6.18", VirtioNet, "", "zero-copy", NO_JUMBO_ZERO_COPY;
    #[ignore = "make test-drivers"] virtio_on_6_18_in_copy_mode: "6.18", VirtioNet, COPY, "copy", Jumbo { mode: "copy", reason: "" };
    #[ignore = "make test-drivers"] virtio_on_6_12: "6.12", VirtioNet, COPY, "copy", Jumbo { mode: "copy", reason: "" };
    #[ignore = "make test-drivers"] virtio_on_6_1: "6.1", VirtioNet, COPY, "copy", KERNEL_TOO_OLD;
    #[ignore = "make test-drivers"] virtio_on_5_10: "5.10", VirtioNet, COPY, "copy", KERNEL_TOO_OLD;
    #[ignore = "make test-drivers"] vmxnet3_on_6_18: "6.18", Vmxnet3, COPY, "copy", Jumbo { mode: "kernel", reason: "MTU" };
    #[ignore = "make test-drivers"] e1000e_on_6_12: "6.12", E1000e, COPY, "kernel", Jumbo { mode: "kernel", reason: "does not support XDP" };
}
