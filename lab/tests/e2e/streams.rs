//! Streams between two daemons: integrity, striping, encryption and flow control.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::Signal;
use senic_lab::{Layout, Pattern, Process, Setup, wait_until};

use crate::{Cluster, MIB, switched};

/// The limit on waiting for what takes milliseconds, on a machine that may be very busy.
const TIMEOUT: Duration = Duration::from_secs(20);

/// `cores` is the line of the configuration that says which workers there are.
fn streams_arrive_intact(cores: &str) {
    let Some(cluster) = Cluster::running(Layout::default(), cores) else { return };
    for len in [0, 1, 5 << 30] {
        cluster.send(0, 1, len);
    }
    for daemon in &cluster.daemons {
        let status = daemon.wait_for("channels to close", |status| status.channels == 0).unwrap();
        assert!(status.rails.iter().all(|rail| (&*rail.backend, &*rail.mode) == ("xdp", "copy")));
        assert!(daemon.peak_memory().unwrap() < 256 * MIB);
    }
    // The streams came by AF_XDP: the kernel's UDP sockets have received next to no datagrams.
    let counters = cluster.sh(1, "grep Udp: /proc/net/snmp | tail -1");
    assert!(counters.split(' ').nth(1).unwrap().parse::<u64>().unwrap() < 1000, "{counters}");
}

#[test]
fn streams_arrive_intact_with_one_worker() {
    streams_arrive_intact(&format!("cores = [{}]", senic_host::allowed_cores().unwrap()[0]));
}

#[test]
fn streams_arrive_intact_with_two_workers() {
    let cores = senic_host::allowed_cores().unwrap();
    streams_arrive_intact(&format!("cores = [{}, {}]", cores[0], cores[cores.len() - 1]));
}

#[test]
fn loss_on_both_rails_and_constant_rekeying_change_no_byte() {
    let Some(cluster) = Cluster::running(switched(), "rekey_interval = \"100ms\"") else { return };
    (0..2).for_each(|rail| cluster.lab.switch().unwrap().set_loss(rail, 0.02).unwrap());
    let handshakes = || cluster.status(0).peers[0].handshakes;
    let before = handshakes();
    // On a fast machine, one stream may end before the keys have changed twice.
    let send_until_rekeyed = || {
        cluster.send(0, 1, 256 * MIB);
        (handshakes() >= before + 2).then_some(())
    };
    wait_until("two handshakes", TIMEOUT, send_until_rekeyed).unwrap();
    assert!(cluster.paths(0).iter().all(|path| path.traffic.retransmits > 0));
}

#[test]
fn both_shaped_rails_carry_a_share_and_the_wire_shows_no_plaintext() {
    const PLAINTEXT: &[u8] = b"attack at dawn! ";
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    let (switch, len) = (cluster.lab.switch().unwrap(), 64 * MIB);
    let captures = [0, 1].map(|rail| {
        switch.shape(rail, 500).unwrap();
        let file = cluster.lab.file(&format!("{rail}.pcap"));
        let mut command = switch.namespace.command("tcpdump");
        command.args([
            "-i",
            &format!("br{rail}"),
            "-B",
            "131072",
            "-s",
            "1600",
            "-U",
            "-Z",
            "root",
            "-w",
        ]);
        let mut tcpdump = Process::spawn(command.arg(&file).stderr(Stdio::piped())).unwrap();
        let mut messages = BufReader::new(tcpdump.0.stderr.as_mut().unwrap()).lines();
        assert!(messages.any(|line| line.unwrap().contains("listening on")));
        (tcpdump, file)
    });

    let mut transfer = cluster.transfer(0, 1, 9000);
    let (mut input, mut output) = transfer.pipes().unwrap();
    let (sent, mut arrived) = (PLAINTEXT.repeat(len as usize / PLAINTEXT.len()), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| input.write_all(&sent).map(|()| drop(input)).unwrap());
        output.read_to_end(&mut arrived).unwrap();
    });
    assert!(arrived == sent);

    let paths = cluster.paths(1);
    assert!(paths.iter().map(|path| path.traffic.rx_bytes).sum::<u64>() > len);
    for ((mut tcpdump, file), path) in captures.into_iter().zip(paths) {
        assert!(path.traffic.rx_bytes > len / 4, "{path:?}");
        let captured_all =
            || (file.metadata().unwrap().len() > path.traffic.rx_bytes).then_some(());
        wait_until("the capture to hold all that arrived", TIMEOUT, captured_all).unwrap();
        tcpdump.signal(Signal::SIGTERM).unwrap();
        assert!(!std::fs::read(file).unwrap().windows(8).any(|bytes| *bytes == PLAINTEXT[..8]));
    }
}

#[test]
fn a_stopped_reader_stops_its_sender_and_no_other_channel() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let mut stalled = cluster.transfer(0, 1, 9001);
    let (input, output) = stalled.pipes().unwrap();
    let writer = std::thread::spawn(move || Pattern::write(input, 1024 * MIB));
    cluster.daemons[0]
        .wait_for("the sender to run out of credit", |status| {
            status.peers[0].paths.iter().any(|path| path.limit == "receiver")
        })
        .unwrap();
    cluster.send(0, 1, 512 * MIB);

    assert!(!writer.is_finished());
    let arrived: u64 = cluster.paths(1).iter().map(|path| path.traffic.rx_bytes).sum();
    assert!(arrived < 1024 * MIB, "{arrived} bytes crossed");
    assert_eq!(Pattern::read(output, |_| {}).unwrap(), 1024 * MIB);
    assert!(stalled.sender.finish(TIMEOUT).unwrap().0.success());
    assert!(cluster.daemons.iter().all(|daemon| daemon.peak_memory().unwrap() < 256 * MIB));
}

#[test]
fn nodes_with_different_cipher_libraries_exchange_streams_through_loss() {
    let Some(cluster) = Cluster::wired(switched()).filter(|_| cfg!(target_arch = "x86_64")) else {
        return;
    };
    let libraries = ["ipsec-mb", "ring"];
    let cluster =
        cluster.start(|node| Setup::new("auto", format!("cipher_library = {:?}", libraries[node])));
    assert_eq!([0, 1].map(|node| cluster.status(node).cipher_library), libraries);
    assert!(cluster.ctl(0, "status").contains("AES-GCM by ipsec-mb"));
    cluster.lab.switch().unwrap().set_loss(1, 0.02).unwrap();
    cluster.send_both_ways(128 * MIB);
    assert_eq!([0, 1].map(|node| cluster.status(node).drops["bad_tag"]), [0; 2]);
}
