//! The package's systemd unit, together with systemd-networkd, in an emulated machine.
//!
//! systemd runs node 0's daemon, so `cluster.daemons[0]` is the daemon of node 1.

use std::io::Write;
use std::thread;
use std::time::Duration;

use senic_ipc::status::{State, Status};
use senic_lab::NicModel::Igb;
use senic_lab::{Machine, Pattern, Setup, Transfer, wait_until};

use crate::drivers::one_rail;
use crate::{Cluster, MIB, SOON};

impl Cluster {
    /// Boots the machine, installs the package and a configuration in it, and starts its peer's daemon.
    /// Returns the package's path too.
    fn with_unit() -> Option<(Self, String)> {
        let machine = Machine { systemd: true, ..Machine::new("6.18", Igb) };
        let mut cluster = Self::emulated(one_rail(), machine)?;
        let setup = Setup::new("auto", "").with_tunnel();
        let config = cluster.lab.save_config(0, &cluster.lab.config(0, &setup)).unwrap();
        cluster.daemons.push(cluster.lab.start(1, &cluster.lab.config(1, &setup)).unwrap());
        let package = cluster.package(1);
        let install = format!(
            "ip address flush dev r0
            printf '[Match]\\nName=r0\\n[Network]\\nAddress=10.77.0.1/24\\n' > /etc/systemd/network/r0.network
            systemctl enable --now systemd-networkd
            : > /var/lib/dpkg/triggers/File
            dpkg --no-triggers --force-unsafe-io --install {package}
            cp {} /etc/senic/senic.toml; cp {} /etc/senic",
            config.display(),
            cluster.lab.file("a.key").display(),
        );
        cluster.sh(0, &install);
        cluster.wait_for_link();
        Some((cluster, package))
    }

    /// Waits until the unit's daemon has carried full-size frames in zero-copy mode, and both nodes
    /// have their path up.
    fn wait_for_unit(&self) {
        let is_ready = || {
            let status: Status =
                serde_json::from_str(&self.lab.nodes[0].sh("senicctl status --json").ok()?).ok()?;
            let rail = status.rails.first()?;
            (rail.mode == "zero-copy"
                && rail.xdp.as_ref()?.proven
                && status.peers[0].state == State::Up)
                .then_some(())
        };
        let found = wait_until("the unit", 12 * SOON, is_ready);
        assert!(
            found.is_ok(),
            "{}",
            self.sh(0, "journalctl --no-pager -u senicd -u systemd-networkd")
        );
        self.wait_for_paths(1);
    }

    /// How many times the emulated machine's `r0` has lost its carrier.
    fn carrier_down_count(&self) -> u32 {
        self.sh(0, "cat /sys/class/net/r0/carrier_down_count").trim().parse().unwrap()
    }
}

#[test]
fn the_unit_runs_beside_a_network_manager_that_removes_addresses_when_the_link_resets() {
    let Some((cluster, _)) = Cluster::with_unit() else { return };
    let before = cluster.carrier_down_count();
    cluster.sh(0, "systemctl enable --now senicd");
    cluster.wait_for_unit();
    let journal = cluster.sh(0, "journalctl --no-pager -u senicd");
    assert!(journal.contains("it has no IP address"), "the address never went:\n{journal}");

    let [a, b] = [0, 1].map(|node| &cluster.lab.nodes[node]);
    let send = || {
        Transfer::start(a, b, &cluster.daemons[0], 9000, &[]).unwrap().run(4 * MIB, |_| {}).unwrap()
    };
    cluster.while_pinging(0, 1500, send);
    cluster.sh(
        0,
        &format!(
            "systemctl reload senicd; senicctl filter deny 192.0.2.1; ping -c 1 -w 20 {}",
            b.tunnel[0]
        ),
    );
    assert_eq!(cluster.carrier_down_count(), before + 1);

    cluster.sh(0, "systemctl kill --signal KILL senicd");
    let has_new_handshake = |status: &Status| status.peers[0].handshakes > 1;
    let restarted = wait_until("a restart", 24 * SOON, || {
        cluster.daemons[0].status().ok().filter(has_new_handshake)
    });
    assert!(
        restarted.is_ok(),
        "{}",
        cluster.sh(0, "journalctl --no-pager -u senicd -u systemd-networkd")
    );
    cluster.wait_for_unit();
    send();
    assert!(cluster.sh(0, "senicctl filter list").contains("192.0.2.1"));
    assert!(!cluster.sh(0, "systemctl stop senicd; ip link show r0").contains("xdp"));
    cluster.assert_no_kernel_trace();
}

#[test]
#[ignore = "make test-drivers"]
fn apt_installs_a_newer_package_while_a_transfer_goes_on() {
    let Some((cluster, package)) = Cluster::with_unit() else { return };
    cluster.sh(0, "systemctl enable --now senicd");
    cluster.wait_for_unit();
    let unit = || cluster.sh(0, "systemctl show --property MainPID,NRestarts,ActiveState senicd");
    // The supervisor's children, each with the file that it runs.
    let daemons = || {
        cluster.sh(0, "main=$(systemctl show --property MainPID --value senicd)
                for pid in $(cat /proc/$main/task/$main/children); do echo $pid $(readlink /proc/$pid/exe); done")
    };
    let (unit_before, daemon_before) = (unit(), daemons());
    let newer = cluster.newer_package(1, &package);
    let [a, b] = [0, 1].map(|node| &cluster.lab.nodes[node]);
    let mut transfer = Transfer::start(a, b, &cluster.daemons[0], 9000, &[]).unwrap();
    let (mut input, output) = transfer.pipes().unwrap();
    let reader = thread::spawn(|| Pattern::read(output, |_| {}));
    cluster.daemons[0].wait_for("the channel", |status| status.channels > 0).unwrap();

    // The machine has the host's files, of which apt needs neither the policy nor the sources.
    let install = format!(
        "rm -rf /usr/sbin/policy-rc.d /etc/apt/sources.list /etc/apt/sources.list.d/*
        apt install --yes {newer} 2>&1"
    );
    let mut sent = 0;
    let said = thread::scope(|scope| {
        let apt = scope.spawn(|| a.sh(&install));
        // The stream is slow, so that apt gets most of the emulated processors' time.
        while !apt.is_finished() && input.write_all(Pattern::piece(sent, 10_000)).is_ok() {
            sent += 10_000;
            thread::sleep(Duration::from_millis(50));
        }
        apt.join().unwrap().unwrap()
    });
    let journal = || cluster.sh(0, "journalctl --no-pager -u senicd");
    assert!(said.contains("has taken over") && !said.contains("has failed"), "{said}{}", journal());
    input.write_all(Pattern::piece(sent, Pattern::LONGEST)).unwrap();
    drop(input);
    assert_eq!(reader.join().unwrap().unwrap(), sent + Pattern::LONGEST as u64);
    for process in [&mut transfer.sender, &mut transfer.listener] {
        let (status, errors) = process.finish(4 * SOON).unwrap();
        assert!(status.success(), "{errors}");
    }

    // The link to a file that dpkg has replaced ends in " (deleted)".
    let daemon = daemons();
    assert_eq!(daemon.split_once(' ').unwrap().1, "/usr/bin/senicd\n");
    assert_ne!(daemon, daemon_before);
    assert_eq!(unit(), unit_before);
    cluster.wait_for_unit();
    cluster.assert_no_kernel_trace();
}

#[test]
#[ignore = "make test-drivers"]
fn the_serving_unit_takes_a_copy_as_an_ordinary_user() {
    let Some((cluster, _)) = Cluster::with_unit() else { return };
    cluster.sh(
        0,
        "install -d -o nobody /srv/data; mkdir /etc/senic/serve
        echo 'ARGUMENTS=/srv/data --from b' > /etc/senic/serve/nobody
        systemctl enable --now senic-serve@nobody",
    );
    cluster.wait_for_unit();
    let copy = || cluster.lab.nodes[1].run(&format!("cp {} a:", crate::source("LICENSE"))).ok();
    wait_until("the copy", 12 * SOON, copy).unwrap();
    assert_eq!(cluster.sh(0, "stat -c %U /srv/data/LICENSE"), "nobody\n");
}
