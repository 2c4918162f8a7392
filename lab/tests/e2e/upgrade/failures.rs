//! Upgrades that fail, after each of which the old daemon goes on.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};

use nix::sys::signal::Signal;
use senic_lab::{Layout, Setup, binary, wait_until};

use crate::releases::released_program;
use crate::{Cluster, SOON, assert_fails, switched};

impl Cluster {
    /// Wires two nodes, of which the first runs `senicd` by a link that the test can replace.
    fn with_linked_program() -> Option<Self> {
        let mut cluster = Self::wired(Layout { rails: 1, ..switched() })?;
        std::os::unix::fs::symlink(binary("senicd").unwrap(), cluster.lab.file("senicd")).unwrap();
        cluster.lab.nodes[0].senicd = Some(cluster.lab.file("senicd"));
        Some(cluster)
    }

    /// Starts those two nodes, with a tunnel.
    fn upgradable(settings: &str) -> Option<Self> {
        let setup = |_| Setup::new("xdp", settings).with_tunnel();
        let cluster = Self::with_linked_program()?.start(setup);
        cluster.shape_all(100);
        Some(cluster)
    }

    /// Makes the first node's next daemon a shell script, in which `$senicd` is the real program.
    fn install_script(&self, script: &str) {
        let (file, senicd) = (self.lab.file("senicd"), binary("senicd").unwrap());
        let _ = fs::remove_file(&file);
        fs::write(&file, format!("#!/bin/sh\nsenicd={}\n{script}\n", senicd.display())).unwrap();
        fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Asserts that an upgrade fails with this cause, and leaves the old daemon alone.
    #[track_caller]
    fn assert_upgrade_fails(&self, cause: &str) {
        let old = self.daemons[0].children().unwrap();
        self.assert_refused(0, "upgrade", cause);
        let is_alone = || (self.daemons[0].children().unwrap() == old).then_some(());
        wait_until("the new daemon's end", SOON, is_alone).unwrap();
    }
}

#[test]
fn a_new_daemon_that_cannot_run_is_reported_with_the_cause() {
    let Some(cluster) = Cluster::upgradable("#") else { return };
    let good = cluster.config(0);
    cluster.under_mixed_load(|| {
        for (old, new, cause) in [
            ("#", "prot = 1", "a.toml:4: unknown field `prot`"),
            ("#", "cores = [100000]", "cannot run on core 100000"),
            ("\"r0\"", "\"r9\"", "rail r9: no such interface"),
            ("\"a\"", "\"z\"", "a new `name` takes a restart"),
            ("[tunnel]", "[tunnel]\ninterface = 'lo'", "tunnel lo: it exists already"),
        ] {
            cluster.lab.save_config(0, &good.replace(old, new)).unwrap();
            cluster.assert_upgrade_fails(cause);
        }
        cluster.lab.save_config(0, &good).unwrap();
        fs::remove_file(cluster.lab.file("senicd")).unwrap();
        cluster.assert_upgrade_fails("senicd: No such file");
        let first_release = released_program("senicd").unwrap();
        cluster.install_script(&format!("exec {} \"$@\"", first_release.display()));
        cluster.assert_upgrade_fails("too old to take over");
        // The script is a later release, which no longer reads this one's format.
        let offer = r#"{"offer": {"release": "9.0.0", "formats": 2}}"#;
        cluster.install_script(&format!(
            "bash -c 'printf %s \"$0\" >&$1; sleep 1' '{offer}' ${{1##*,}}"
        ));
        cluster.assert_upgrade_fails("senicd 9.0.0 reads version 2 of the hand-over");
        cluster.install_script("exec $senicd \"$@\"");
        cluster.upgrade(0);
    });
}

#[test]
fn a_new_daemon_that_dies_or_hangs_at_any_step_loses_nothing() {
    let Some(cluster) = Cluster::upgradable("peer_timeout = '3s'") else { return };
    let listener = cluster.lab.nodes[1].client().listen(2).unwrap();
    let mut parked = cluster.lab.nodes[0].client().connect("b", 2).unwrap();
    let mut far = listener.accept().unwrap();
    far.set_timeout(Some(SOON));
    let killed = "has exited or been killed";
    cluster.under_mixed_load(|| {
        // strace gives the new daemon's main thread a signal or an error at a system call. The three calls
        // of `sendmsg` are the reports, of which the third would take over. Each document is read in two
        // calls.
        let [document, channel] = ["-P /memfd:senic-document", "-P /memfd:senic-channel"];
        for (call, fault, only_on, cause) in [
            ("sendmsg", "signal=KILL:error=EIO:when=1", "", killed),
            ("recvmsg", "signal=KILL:when=3", "", killed),
            ("bpf", "signal=KILL:when=20", "", killed),
            ("sendmsg", "signal=KILL:error=EIO:when=2", "", killed),
            ("read", "signal=KILL:when=3", document, killed),
            ("mmap", "signal=KILL:when=2", channel, killed),
            ("sendmsg", "signal=KILL:error=EIO:when=3", "", killed),
            ("sendmsg", "signal=STOP:when=2", "", "does not answer"),
            ("sendmsg", "delay_enter=1200000:when=3", "", "does not answer"),
            ("read", "error=EIO:when=3", document, "cannot read the hand-over"),
            ("mmap", "error=ENOMEM:when=2", channel, "cannot read the hand-over"),
        ] {
            println!("{call} {fault}");
            let trace =
                format!("strace -D -o /dev/null {only_on} -e {call} --inject={call}:{fault}");
            cluster.install_script(&format!("exec {trace} $senicd \"$@\""));
            cluster.assert_upgrade_fails(cause);
            parked.send(b"still here").unwrap();
            far.recv(&mut Vec::new()).unwrap();
        }
        assert_eq!(cluster.status(0).rails[0].filter, "xdp");
        cluster.sh(0, &format!("ping -c 1 -w 20 {}", cluster.lab.nodes[1].tunnel[0]));
    });
}

#[test]
fn a_change_or_a_stop_ends_an_upgrade_that_is_preparing() {
    let Some(mut cluster) = Cluster::upgradable("") else { return };
    cluster.install_script("exec sleep 60");
    let start = |cluster: &Cluster| {
        let command = cluster.lab.nodes[0].ctl(&["upgrade"]).unwrap();
        let has_begun = || (cluster.daemons[0].children().unwrap().len() == 2).then_some(());
        wait_until("the new daemon", SOON, has_begun).map(|()| command).unwrap()
    };
    let mut command = start(&cluster);
    cluster.assert_refused(0, "upgrade", "another upgrade is under way");
    cluster.ctl(0, "peer remove b");
    assert_fails(&mut command, SOON, "has changed meanwhile; try again");
    wait_until("its end", SOON, || {
        (cluster.daemons[0].children().unwrap().len() == 1).then_some(())
    })
    .unwrap();
    let mut command = start(&cluster);
    cluster.daemons[0].stop().unwrap();
    assert_fails(&mut command, SOON, "cannot upgrade");
}

#[test]
fn signals_to_the_first_process_reach_the_latest_daemon() {
    let Some(mut cluster) = Cluster::upgradable("") else { return };
    (0..2).for_each(|node| cluster.upgrade(node));
    cluster.daemons[0].process.signal(Signal::SIGHUP).unwrap();
    wait_until("a reload", SOON, || cluster.daemons[0].log().contains("reloaded").then_some(()))
        .unwrap();
    cluster.daemons[0].stop().unwrap();
    assert!(!cluster.lab.nodes[0].socket.exists() && !cluster.sh(0, "ip link").contains("xdp"));

    cluster.daemons[1].signal(Signal::SIGKILL).unwrap();
    let (status, _) = cluster.daemons[1].process.finish(SOON).unwrap();
    assert_eq!(
        std::os::unix::process::ExitStatusExt::signal(&status),
        Some(Signal::SIGKILL as i32)
    );
}

#[test]
fn a_daemon_that_prepares_changes_nothing_on_the_host() {
    let Some(cluster) = Cluster::with_linked_program() else { return };
    let cluster = cluster.start(|_| Setup::new("udp", ""));
    let rule = "filter = [{ action = 'deny', source = '0.0.0.0/0', protocol = 'icmp' }]";
    let config = cluster.lab.config(0, &Setup::new("auto", rule).with_tunnel());
    cluster.lab.save_config(0, &config).unwrap();
    let hang = "strace -D -o /dev/null -e sendmsg --inject=sendmsg:delay_enter=20s:when=2";
    cluster.install_script(&format!("exec {hang} $senicd \"$@\""));
    let _command = cluster.lab.nodes[0].ctl(&["upgrade"]).unwrap();
    let has_opened_its_rail = || cluster.daemons[0].log().matches("rail r0: udp").nth(1).map(drop);
    wait_until("the new daemon", SOON, has_opened_its_rail).unwrap();
    cluster.ctl(1, "ping a -c 1");
    cluster.sh(1, "ping -c 1 -w 5 10.77.0.1");
    assert!(!cluster.sh(0, "ip link").contains("senic0"));
}

#[test]
fn a_rail_whose_xdp_fails_afterwards_keeps_its_traffic_and_its_filter() {
    let Some(cluster) = Cluster::upgradable("") else { return };
    cluster.ctl(0, "filter deny 10.77.0.2 --protocol icmp");
    // An application can erase the version of its channel's layout, and must not block upgrades by that.
    let (memfd, _doorbell, _far) = cluster.raw_channel(2, Default::default());
    fs::File::from(memfd).write_all_at(&[0; 2], 4094).unwrap();
    let xdp = "backend = \"xdp\"";
    let with_address = cluster.config(0).replace(xdp, &format!("{xdp}\naddress = '10.77.0.1'"));
    cluster.under_load(|| {
        cluster.lab.save_config(0, &with_address).unwrap();
        cluster.upgrade(0);
        assert_eq!(cluster.status(0).rails[0].backend, "xdp");
        // A veth has one queue here, which is too few for two workers.
        let core = senic_host::allowed_cores().unwrap()[0];
        let two_workers = with_address.replace(xdp, &format!("{xdp}\nworkers = 2"));
        cluster.lab.save_config(0, &format!("cores = [{core}, {core}]\n{two_workers}")).unwrap();
        cluster.assert_refused(0, "upgrade", "but: rail r0 uses udp and not xdp: it has fewer");
        assert!(cluster.lab.nodes[1].sh("ping -c 1 -W 0.2 10.77.0.1").is_err());
    });
}
