//! Failures that end a command or a stream, and the cause that each one reports.

use std::io::{Read, Write};
use std::process::{ChildStdin, ChildStdout};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use senic_lab::{Layout, Setup, Transfer, wait_until};

use crate::{Cluster, SOON, assert_fails};

/// Starts a transfer and passes a few bytes through it. Returns the transfer with the sender's
/// stdin and the listener's stdout, both still open.
fn transfer_in_progress(cluster: &Cluster) -> (Transfer, ChildStdin, ChildStdout) {
    let mut transfer = cluster.transfer(0, 1, 9000);
    let (mut input, mut output) = transfer.pipes().unwrap();
    input.write_all(b"so far").unwrap();
    output.read_exact(&mut [0; 6]).unwrap();
    (transfer, input, output)
}

#[test]
fn an_impossible_request_fails_at_once_with_the_cause() {
    let Some(mut cluster) = Cluster::running(Layout::default(), "") else { return };
    let node = &cluster.lab.nodes[0];
    let fails =
        |arguments: &[&str], cause| assert_fails(&mut node.ctl(arguments).unwrap(), SOON, cause);
    fails(&["send", "c", "9000"], "no peer is named \"c\"");
    fails(&["ping", "a"], "\"a\", which is this node");
    fails(&["send", "b", "9000"], "peer b, port 9000: nothing listens on that port");
    fails(&["send", "b", "9000", "--window", "1GiB"], "a window must be between");
    let _listener = node.client().listen(7).unwrap();
    fails(&["listen", "7"], "port 7 has a listener already");
    cluster.daemons[0].stop().unwrap();
    fails(&["send", "b", "9000"], "senicd is not running");
}

#[test]
fn a_wrong_key_is_reported_by_the_side_that_can_detect_it() {
    let Some(cluster) = Cluster::wired(Layout::default()) else { return };
    let (lab, setup) = (&cluster.lab, Setup::new("xdp", ""));
    let wrong_key = "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=";
    let _a = lab.start(0, &lab.config(0, &setup)).unwrap();
    let b =
        lab.start(1, &lab.config(1, &setup).replace(&lab.nodes[0].public_key, wrong_key)).unwrap();
    let mut sender = lab.nodes[0].ctl(&["send", "b", "9000"]).unwrap();
    assert_fails(&mut sender, Duration::from_secs(10), "peer b does not answer: ");
    assert!(b.status().unwrap().drops["wrong_key"] > 0);
    assert!(b.log().contains("correct the peer's public_key on this node"), "{}", b.log());
}

#[test]
fn a_peer_that_does_not_know_our_address_drops_us_in_xdp() {
    let Some(cluster) = Cluster::wired(Layout { rails: 1, ..Layout::default() }) else { return };
    let (lab, setup) = (&cluster.lab, Setup::new("xdp", ""));
    let b = lab.start(1, &lab.config(1, &setup).replace("10.77.0.1", "10.77.0.9")).unwrap();
    let _a = lab.start(0, &lab.config(0, &setup)).unwrap();
    let mut sender = lab.nodes[0].ctl(&["send", "b", "9000"]).unwrap();
    assert_fails(
        &mut sender,
        Duration::from_secs(10),
        "may lack this node's address or public key",
    );
    assert!(b.status().unwrap().drops["unknown_source"] > 0);
    wait_until("the log", SOON, || b.log().contains("(unknown_source)").then_some(())).unwrap();
}

#[test]
fn a_peer_that_dies_fails_the_stream_after_peer_timeout() {
    for dying in [0, 1] {
        let Some(mut cluster) = Cluster::running(Layout::default(), "peer_timeout = \"2s\"") else {
            return;
        };
        let (Transfer { sender, listener }, _input, _output) = transfer_in_progress(&cluster);
        let start = Instant::now();
        cluster.daemons[dying].process.signal(Signal::SIGKILL).unwrap();
        let mut clients = [sender, listener];
        assert_fails(&mut clients[dying], SOON, "the local senic has stopped");
        assert_fails(&mut clients[1 - dying], 2 * SOON, "longer than peer_timeout");
        assert!(start.elapsed() > Duration::from_secs(1));
    }
}

#[test]
fn a_peer_that_stops_or_restarts_fails_the_stream_without_waiting() {
    for (is_killed, cause) in [(false, "has shut down"), (true, "has restarted")] {
        let Some(mut cluster) = Cluster::running(Layout::default(), "") else { return };
        let (mut transfer, _input, _output) = transfer_in_progress(&cluster);
        if is_killed { cluster.daemons[1].kill() } else { cluster.daemons[1].stop() }.unwrap();
        assert!(!cluster.sh(1, "ip link show r0").contains("xdp"));
        cluster.daemons[1] =
            cluster.lab.start(1, &cluster.lab.config(1, &Setup::new("xdp", ""))).unwrap();
        assert_fails(&mut transfer.sender, SOON, cause);
        cluster.send(0, 1, 100_000);
    }
}

#[test]
fn a_stream_that_is_cut_off_is_complete_on_neither_side() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let (mut transfer, _input, _output) = transfer_in_progress(&cluster);
    transfer.sender.signal(Signal::SIGKILL).unwrap();
    assert_fails(&mut transfer.listener, SOON, "the stream was cut off");

    let (mut transfer, _input, _output) = transfer_in_progress(&cluster);
    transfer.listener.signal(Signal::SIGKILL).unwrap();
    assert_fails(&mut transfer.sender, SOON, "before reading everything");

    // The last byte reaches the listener, which cannot write it to its closed stdout.
    let (mut transfer, mut input, output) = transfer_in_progress(&cluster);
    drop(output);
    input.write_all(b"!").map(|()| drop(input)).unwrap();
    assert_fails(&mut transfer.listener, SOON, "cannot write to stdout");
    assert_fails(&mut transfer.sender, SOON, "before reading everything");
}
