//! Unmodified programs, through the tunnel and through `senicctl forward`.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::sys::signal::Signal;
use senic_lab::{Launcher, Layout, Mpi, Pattern, Process, Transport, wait_until};

use crate::{Cluster, MIB, SOON, source, switched};

impl Cluster {
    /// Starts an rsync server on node 1 at `address`. The server offers `files/big`, which holds 64
    /// MiB of the test stream.
    fn rsync_server(&self, address: &str) -> Process {
        let (folder, config) = (self.lab.file("files"), self.lab.file("rsyncd.conf"));
        fs::create_dir(&folder)
            .and_then(|()| Pattern::write(File::create(folder.join("big"))?, 64 * MIB))
            .unwrap();
        fs::write(
            &config,
            format!(
                "[files]\npath = {}\nuse chroot = no\nuid = 0\nlog file = /dev/null\n",
                folder.display()
            ),
        )
        .unwrap();
        let command = format!(
            "rsync --daemon --no-detach --address {address} --config {} --log-file /dev/null",
            config.display()
        );
        self.lab.nodes[1].serve(&command, 873).unwrap()
    }

    /// Has node 0 fetch `files/big` from the rsync server at `from`, and checks the copy.
    fn rsync(&self, from: &str) {
        let copy = self.lab.file("copy");
        self.sh(0, &format!("rsync --timeout 30 rsync://{from}/files/big {}", copy.display()));
        assert_eq!(Pattern::read(File::open(&copy).unwrap(), |_| {}).unwrap(), 64 * MIB);
        fs::remove_file(copy).unwrap();
    }

    /// Forwards TCP port 7000 on node 0's loopback to `to`, a port or a Unix socket on node 1.
    /// Returns the processes of `forward in` and `forward out`, in that order.
    fn forward(&self, to: &str) -> [Process; 2] {
        let inward = self.lab.nodes[1].ctl(&["forward", "in", "7", to, "--from", "a"]).unwrap();
        self.daemons[1].wait_for("the listener", |status| status.listeners == [7]).unwrap();
        let (ctl, node) = (senic_lab::binary("senicctl").unwrap(), &self.lab.nodes[0]);
        let outward =
            format!("{} --socket {} forward out 7000 b 7", ctl.display(), node.socket.display());
        [inward, node.serve(&outward, 7000).unwrap()]
    }
}

#[test]
fn iperf3_uses_both_rails_with_unsegmented_packets_and_survives_a_silent_cut() {
    let Some(cluster) = Cluster::tunnelled(switched()) else { return };
    cluster.shape_all(500);
    // With an MTU of 1500, only segmentation offload can make the tunnel's packets large.
    (0..2).for_each(|node| _ = cluster.sh(node, "ip link set senic0 mtu 1500"));
    let _server = cluster.lab.nodes[1].serve("iperf3 --server --one-off", 5201).unwrap();
    let report = std::thread::scope(|scope| {
        let client = scope.spawn(|| cluster.sh(0, "iperf3 --json --client 10.78.0.2 --time 5"));
        let both_rails_carry = |status: &senic_ipc::status::Status| {
            status.peers[0].paths.iter().all(|path| path.traffic.tx_bytes > 8 * MIB)
        };
        cluster.daemons[0].wait_for("traffic on both rails", both_rails_carry).unwrap();
        cluster.lab.set_cut(0, true).unwrap();
        client.join().unwrap()
    });
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(
        report["error"].is_null() && report["intervals"][4]["sum"]["bytes"].as_u64() > Some(0),
        "{report}"
    );

    let link: serde_json::Value =
        serde_json::from_str(&cluster.sh(1, "ip -s -j link show senic0")).unwrap();
    let [bytes, packets] =
        ["bytes", "packets"].map(|what| link[0]["stats64"]["rx"][what].as_u64().unwrap());
    assert!(bytes / packets > 9000, "{bytes} bytes came in {packets} packets");
}

#[test]
fn rsync_works_through_the_tunnel() {
    let Some(cluster) = Cluster::tunnelled(Layout::default()) else { return };
    let _server = cluster.rsync_server("::");
    cluster.rsync("[fd78::2]");
}

#[test]
fn an_mpi_all_reduce_over_three_nodes_uses_only_the_tunnel() {
    let Some(cluster) = Cluster::tunnelled(Layout { nodes: 3, ..switched() }) else { return };
    (0..2).for_each(|rail| {
        cluster.lab.switch().unwrap().filter(rail, 0..3, "meta l4proto tcp drop").unwrap()
    });
    let cores = [senic_host::allowed_cores().unwrap()[0]; 3];
    let launcher =
        Launcher::new(&cluster.lab, Mpi::OpenMpi4, Transport::Tcp("senic0"), Some(&cores)).unwrap();
    let program = launcher.compile(source("lab/tests/e2e/allreduce.c").as_ref()).unwrap();
    let mut job = launcher.start(1, &format!("--mca mpi_yield_when_idle 1 {program}")).unwrap();
    let output = job.finish(Duration::from_secs(120)).unwrap();
    assert!((0..3).all(|rank| output.contains(&format!("rank {rank} of 3: 0 wrong"))), "{output}");
    assert!(
        cluster
            .status(2)
            .peers
            .iter()
            .flat_map(|peer| &peer.paths)
            .map(|path| path.traffic.rx_bytes)
            .sum::<u64>()
            > 4 * MIB
    );
}

#[test]
fn rsync_works_through_a_forward_also_after_a_restart_of_the_daemon() {
    let Some(mut cluster) = Cluster::running(Layout::default(), "") else { return };
    let _processes = (cluster.rsync_server("127.0.0.1"), cluster.forward("873"));
    cluster.rsync("127.0.0.1:7000");
    cluster.daemons[1].stop().unwrap();
    cluster.daemons[1] = cluster.lab.start(1, &cluster.config(1)).unwrap();
    cluster.daemons[1].wait_for("the listener", |status| status.listeners == [7]).unwrap();
    cluster.rsync("127.0.0.1:7000");
}

#[test]
fn a_forward_passes_on_a_half_close_and_resets_on_a_failure() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let path = cluster.lab.file("server.sock");
    let (server, [mut inward, _outward]) =
        (UnixListener::bind(&path).unwrap(), cluster.forward(path.to_str().unwrap()));
    let connect = || {
        let client_socket = cluster.lab.nodes[0]
            .namespace()
            .unwrap()
            .run(|| Ok(TcpStream::connect("127.0.0.1:7000")?))
            .unwrap();
        client_socket.set_read_timeout(Some(2 * SOON)).unwrap();
        (client_socket, server.accept().unwrap().0)
    };
    let (mut client_socket, mut server_socket) = connect();
    client_socket
        .write_all(b"question")
        .and_then(|()| client_socket.shutdown(Shutdown::Write))
        .unwrap();
    assert_eq!(std::io::read_to_string(&mut server_socket).unwrap(), "question");
    std::thread::sleep(Duration::from_millis(1200));
    server_socket.write_all(b"answer").map(|()| drop(server_socket)).unwrap();
    assert_eq!(std::io::read_to_string(&mut client_socket).unwrap(), "answer");
    wait_until("the release", SOON, || (cluster.status(0).channels == 0).then_some(())).unwrap();

    // The buffers of both directions are full when the client closes its socket.
    let (mut client_socket, mut server_socket) = connect();
    client_socket
        .set_write_timeout(Some(SOON / 10))
        .and(server_socket.set_write_timeout(Some(SOON / 10)))
        .unwrap();
    assert!(
        Pattern::write(&mut client_socket, 1 << 30).is_err()
            && Pattern::write(&mut server_socket, 1 << 30).is_err()
    );
    drop(client_socket);
    std::thread::spawn(move || std::io::copy(&mut server_socket, &mut std::io::sink()));
    wait_until("the release", SOON, || (cluster.status(0).channels == 0).then_some(())).unwrap();

    let (mut client_socket, _far) = connect();
    inward.signal(Signal::SIGKILL).unwrap();
    assert_eq!(client_socket.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}
