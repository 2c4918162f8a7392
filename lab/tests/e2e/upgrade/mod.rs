//! `senicctl upgrade`, under load. `failures` has the upgrades that do not succeed.

mod failures;

use std::fs;
use std::io::{Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use senic_ipc::admin::RuleList;
use senic_lab::{Launcher, Layout, Mpi, Pattern, Setup, Transport, wait_until};

use crate::releases::released_program;
use crate::{Cluster, MIB, SOON, source, switched};

/// Tells a test's threads to end when it is dropped, so also when the test fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Cluster {
    /// Upgrades a node, and asserts that another process runs it then.
    #[track_caller]
    pub(crate) fn upgrade(&self, node: usize) {
        let old = self.daemons[node].pid().unwrap();
        let said = self.ctl(node, "upgrade");
        assert!(said.contains("has taken over") && !said.contains("warning"), "{said}");
        assert_ne!(self.daemons[node].pid().unwrap(), old);
    }

    /// Runs `work` while a stream flows in each direction, and while a client on each node opens one
    /// channel after another for a request and its reply. Checks every byte.
    fn under_mixed_load(&self, work: impl FnOnce()) {
        self.during_a_stream([0, 1], 50_000, || {
            self.during_a_stream([1, 0], 50_000, || self.during_requests(work))
        });
    }

    /// Runs `work` beside the requests of [`Self::under_mixed_load`], which go to port 3.
    fn during_requests(&self, work: impl FnOnce()) {
        let stop = &AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop = StopOnDrop(stop);
            for (from, to) in [(0, 1), (1, 0)] {
                let [client, server] = [from, to].map(|node| self.lab.nodes[node].client());
                let (peer, listener) = (&self.lab.nodes[to].name, server.listen(3).unwrap());
                scope.spawn(move || {
                    for request in (0..).take_while(|_| !stop.load(Relaxed)) {
                        let (mut near, mut far) =
                            (client.connect(peer, 3).unwrap(), listener.accept().unwrap());
                        let mut message = Vec::new();
                        near.send(Pattern::piece(request, 3000)).unwrap();
                        far.recv(&mut message).unwrap();
                        far.send(&message).unwrap();
                        near.recv(&mut message).unwrap();
                        assert_eq!(message, Pattern::piece(request, 3000));
                        thread::sleep(Duration::from_millis(2));
                    }
                });
            }
            work();
        });
    }

    /// Upgrades the two nodes in turn, beside the mixed load, an MPI job and iperf3 in the tunnel.
    fn upgrade_under_every_load(&self, count: usize) {
        self.shape_all(100);
        let (b, address) = (&self.lab.nodes[1], self.lab.nodes[1].tunnel[0]);
        let launcher = Launcher::new(&self.lab, Mpi::OpenMpi4, Transport::Senic, None).unwrap();
        let program = launcher.compile(source("lab/tests/e2e/upgrade/endure.c").as_ref()).unwrap();
        let (stop, log) = (launcher.file("stop"), self.lab.file("iperf3.log"));
        // The job begins while a new daemon still waits for its handshake.
        self.ctl(0, "filter deny 10.77.0.0/16 --protocol udp --port 7364");
        let log_has = |text| self.daemons[0].log().matches(text).count();
        let before = log_has("is running");
        let mut first = self.lab.nodes[0].ctl(&["upgrade"]).unwrap();
        wait_until("the new daemon", SOON, || (log_has("is running") > before).then_some(()))
            .unwrap();
        let mut job = launcher.start(1, &format!("{program} {}", stop.display())).unwrap();
        job.wait_for_line("starting", 12 * SOON).unwrap();
        self.ctl(0, "filter remove 10.77.0.0/16 --protocol udp --port 7364");
        job.wait_for_line("running", 12 * SOON).unwrap();
        first.finish(4 * SOON).unwrap();
        let _server = b.serve("iperf3 --server", 5201).unwrap();
        let iperf3 = format!(
            "iperf3 -c {address} -t 0 --bidir -b 10M --forceflush --logfile {}",
            log.display()
        );
        let mut client = self.lab.nodes[0].spawn(&iperf3).unwrap();

        self.under_mixed_load(|| (0..count).for_each(|round| self.upgrade(round % 2)));

        // Both of iperf3's connections must carry bytes in a second that begins now.
        let seen = fs::read_to_string(&log).unwrap().lines().count() + 2;
        let flows = |direction| {
            let text = fs::read_to_string(&log).unwrap();
            text.lines()
                .skip(seen)
                .any(|line| line.contains(direction) && !line.contains(" 0.00 Bytes"))
        };
        wait_until("iperf3", 4 * SOON, || (flows("[TX-C]") && flows("[RX-C]")).then_some(()))
            .unwrap();
        assert!(client.0.try_wait().unwrap().is_none());
        fs::write(stop, "").unwrap();
        assert!(job.finish(12 * SOON).unwrap().lines().any(|line| line == "passed"));
    }

    /// The descriptors and the resident memory of each idle daemon, and the descriptors of its supervisor.
    fn resources_after_upgrade(&self, node: usize) -> (usize, u64, usize) {
        let daemon = &self.daemons[node];
        daemon.wait_for("no channel", |status| status.channels == 0).unwrap();
        self.upgrade(node);
        wait_until("one daemon", SOON, || (daemon.children().ok()?.len() == 1).then_some(()))
            .unwrap();
        // A socket of the upgrade can be open for a moment longer. A leak shows in every sample.
        let samples = (0..10).map(|_| {
            thread::sleep(Duration::from_millis(50));
            daemon.resource_usage().unwrap()
        });
        let (descriptors, memory) = samples.min().unwrap();
        let supervisor =
            fs::read_dir(format!("/proc/{}/fd", daemon.process.0.id())).unwrap().count();
        (descriptors, memory, supervisor)
    }
}

fn assert_upgrades_harm_and_leak_nothing(backend: &'static str, count: usize) {
    let Some(cluster) = Cluster::wired(switched()) else { return };
    let cluster = cluster.start(|_| Setup::new(backend, "window = '256KiB'").with_tunnel());
    let before = [0, 1].map(|node| cluster.resources_after_upgrade(node));
    cluster.upgrade_under_every_load(count);
    for (node, before) in before.into_iter().enumerate() {
        let after = cluster.resources_after_upgrade(node);
        println!("descriptors, memory, the supervisor's descriptors: {before:?}, then {after:?}");
        assert!(after.0 <= before.0 && after.1 < before.1 + 4 * MIB && after.2 == before.2);
    }
}

#[test]
fn upgrades_under_every_load_harm_and_leak_nothing() {
    assert_upgrades_harm_and_leak_nothing("auto", 10);
}

#[test]
#[ignore = "make soak"]
fn a_hundred_upgrades_of_each_node_harm_and_leak_nothing() {
    ["auto", "xdp"]
        .into_iter()
        .for_each(|backend| assert_upgrades_harm_and_leak_nothing(backend, 200));
}

#[test]
fn the_filter_never_lapses_and_the_counters_go_on_whatever_the_backend() {
    let Some(cluster) = Cluster::running(Layout { rails: 1, ..switched() }, "") else { return };
    cluster.shape_all(100);
    cluster.ctl(0, "filter deny 10.77.0.2 --protocol icmp --for 1h");
    let counters = || {
        let rules: RuleList = serde_json::from_str(&cluster.ctl(0, "filter list --json")).unwrap();
        assert!(rules.rules[0].expires_in_s > Some(3500));
        let status = cluster.status(0);
        let (rail, path) = (&status.rails[0].traffic, &status.peers[0].paths[0].traffic);
        [rules.rules[0].packets, status.drops["filtered"], rail.tx_bytes, path.rx_bytes]
    };
    let mut ping = cluster.lab.nodes[1].spawn("ping -q -i 0.002 -c 1 -w 60 10.77.0.1").unwrap();
    let mut backend = "xdp";
    cluster.under_mixed_load(|| {
        for (next, hook) in [("xdp", "xdp"), ("auto", "tc"), ("auto", "tc"), ("xdp", "xdp")] {
            let config = cluster.config(0).replace(&format!("{backend:?}"), &format!("{next:?}"));
            cluster.lab.save_config(0, &config).unwrap();
            let (before, ()) = (counters(), cluster.upgrade(0));
            let after = counters();
            assert!(
                after.iter().zip(before).all(|(&after, before)| after >= before),
                "{before:?} {after:?}"
            );
            assert_eq!(cluster.status(0).rails[0].filter, hook);
            assert_eq!(cluster.sh(0, "ip link show r0").contains("xdp"), next == "xdp");
            backend = next;
        }
    });
    assert!(counters().iter().all(|&count| count > 0));
    assert!(ping.0.try_wait().unwrap().is_none(), "a denied ping was answered");
}

#[test]
fn a_peer_and_programs_of_the_first_release_go_on() {
    for backend in ["xdp", "tcp"] {
        let Some(mut cluster) = Cluster::wired(switched()) else { return };
        cluster.lab.nodes[1].senicd = released_program("senicd");
        let mut cluster = cluster.start(|_| Setup::new(backend, ""));
        cluster.shape_all(100);
        cluster.assert_refused(1, "upgrade", "too old to hand its node over; restart it");
        cluster.lab.nodes[0].senicctl = released_program("senicctl");
        let transfers = [cluster.transfer(0, 1, 9000), cluster.transfer(1, 0, 9000)];
        cluster.lab.nodes[0].senicctl = None;
        let handshakes = cluster.status(1).peers[0].handshakes;
        let mut pipes = transfers.map(|mut transfer| (transfer.pipes().unwrap(), transfer));
        let mut pass_a_piece = |offset| {
            for ((input, output), _) in &mut pipes {
                let mut piece = [0; 10_000];
                input.write_all(Pattern::piece(offset, piece.len())).unwrap();
                output.read_exact(&mut piece).unwrap();
                Pattern::check(offset, &piece).unwrap();
            }
        };
        pass_a_piece(0);
        cluster.under_mixed_load(|| (0..2).for_each(|_| cluster.upgrade(0)));
        pass_a_piece(1);
        assert!(cluster.status(1).peers[0].handshakes >= handshakes + 2);
        assert!(!cluster.daemons[1].log().contains("restarted"));
    }
}

#[test]
fn an_upgrade_applies_what_a_reload_holds_back_and_keeps_what_no_file_has() {
    let Some(cluster) = Cluster::wired(Layout { nodes: 3, ..switched() }) else { return };
    let cores = senic_host::allowed_cores().unwrap();
    let settings =
        format!("cores = {:?}\nmetrics = '127.0.0.1:9364'", &cores[..cores.len().min(2)]);
    let cluster = cluster.start(|_| Setup::new("auto", &settings).with_tunnel());
    cluster.shape_all(100);
    let listener = cluster.lab.nodes[1].client().listen(2).unwrap();
    let open =
        || (cluster.lab.nodes[0].client().connect("b", 2).unwrap(), listener.accept().unwrap());
    let mut idle = [(); 4].map(|()| open());

    // The file is invalid when `c` is removed, and lists it again afterwards.
    let original = cluster.config(0);
    cluster.lab.save_config(0, "[").unwrap();
    cluster.assert_refused(0, "peer remove c", "is disconnected");
    cluster.ctl(0, "rail disable r1");
    let changed = original
        .replace(&settings, &format!("cores = [{}]\nmetrics = '0.0.0.0:9364'", cores[0]))
        .replace("[tunnel]", "[tunnel]\ninterface = 'senic1'\nmtu = 9000");
    cluster.under_mixed_load(|| {
        for (config, interface, workers) in
            [(&changed, "senic1", 1), (&original, "senic0", cores.len().min(2))]
        {
            cluster.lab.save_config(0, config).unwrap();
            cluster.upgrade(0);
            let status = cluster.status(0);
            assert_eq!((status.peers.len(), status.rails[1].enabled), (1, false));
            let names = cluster
                .sh(0, &format!("cat /proc/{}/task/*/comm", cluster.daemons[0].pid().unwrap()));
            assert_eq!(names.matches("senic-worker").count(), workers);
            cluster.sh(
                0,
                &format!("ping -I {interface} -c 1 -w 20 {}", cluster.lab.nodes[1].tunnel[0]),
            );
            assert_eq!(cluster.sh(0, "ip -brief link").matches("senic").count(), 1);
            assert_eq!(cluster.sh(0, "ss -Hltn").contains("0.0.0.0:9364"), interface == "senic1");
            for (near, far) in &mut idle {
                let mut message = Vec::new();
                near.send(interface.as_bytes()).unwrap();
                far.recv(&mut message).unwrap();
                assert_eq!(message, interface.as_bytes());
            }
        }
    });

    cluster.lab.save_config(0, &original.replace("a.sock", "moved.sock")).unwrap();
    cluster.upgrade(0);
    assert!(!cluster.lab.nodes[0].socket.exists());
    senic::Client::new(cluster.lab.file("moved.sock")).connect("b", 2).unwrap();
}
