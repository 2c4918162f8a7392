//! Changes to a running cluster.

use std::fs;
use std::io::{Read, Write};
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use senic_ipc::status::State;
use senic_lab::{Layout, Setup};

use crate::{Cluster, MIB, assert_fails, switched};

/// The limit on waiting for what takes milliseconds, on a machine that may be very busy.
const TIMEOUT: Duration = Duration::from_secs(20);

/// A daemon ends a session this long after a reload has removed the session's key, secret or
/// cipher, unless a new handshake has replaced the session.
const REVOCATION_GRACE: Duration = Duration::from_secs(5);

/// A running cluster whose rails are shaped to 100 Mb/s, so that a stream leaves the cores time for
/// the commands.
fn shaped_cluster(layout: Layout, settings: &str) -> Option<Cluster> {
    Cluster::running(layout, settings).inspect(|cluster| cluster.shape_all(100))
}

/// Holds senic's port on 10.9.9.9, a second address of the first node's r1. A reload that moves the
/// rail there fails only after it has closed the rail.
fn occupy_port(cluster: &Cluster) -> UdpSocket {
    cluster.sh(0, "ip address add 10.9.9.9/32 dev r1");
    let node = &cluster.lab.nodes[0];
    let port = node.endpoint(1).unwrap().1.port();
    node.namespace().unwrap().run(|| Ok(UdpSocket::bind(("10.9.9.9", port))?)).unwrap()
}

#[test]
fn a_hundred_rotations_lose_nothing_also_from_both_ends_and_with_loss() {
    let Some(cluster) = shaped_cluster(switched(), "") else { return };
    for (nodes, loss) in [(0..1, 0.0), (0..2, 0.0), (0..2, 0.02)] {
        (0..2).for_each(|rail| cluster.lab.switch().unwrap().set_loss(rail, loss).unwrap());
        let before = cluster.status(0).peers[0].handshakes;
        cluster.under_load(|| {
            for _ in 0..100 {
                let commands = nodes
                    .clone()
                    .map(|node| cluster.lab.nodes[node].ctl(&["key", "rotate"]).unwrap());
                for mut command in Vec::from_iter(commands) {
                    let (status, errors) = command.finish(TIMEOUT).unwrap();
                    assert!(status.success(), "{errors}");
                }
            }
        });
        assert!(cluster.status(0).peers[0].handshakes >= before + 100);
    }
}

#[test]
fn a_node_is_added_and_revoked_under_load() {
    let Some(mut cluster) = Cluster::wired(Layout { nodes: 3, ..switched() }) else { return };
    cluster.shape_all(100);
    // The first two nodes start without the third as a peer. Their files have a comment and CRLF
    // line ends, which `peer add` and `peer remove` must keep.
    for node in 0..3 {
        let config =
            cluster.lab.config(node, &Setup::new("xdp", "# a comment")).replace('\n', "\r\n");
        let end = if node < 2 { config.rfind("\r\n[[peer]]").unwrap() } else { config.len() };
        cluster.daemons.push(cluster.lab.start(node, &config[..end]).unwrap());
    }
    let (before, c) = (cluster.config(0), &cluster.lab.nodes[2]);
    let add = format!(
        "peer add c --public-key {} --address {},{}",
        c.public_key, c.addresses[0], c.addresses[1]
    );
    cluster.under_load(|| {
        let handshakes = cluster.status(0).peers[0].handshakes;
        cluster.ctl(0, &add);
        cluster.assert_refused(0, &add, "there is a peer named c already");
        cluster.send(2, 0, MIB);
        for daemon in &cluster.daemons[..2] {
            daemon.wait_for("a difference", |status| status.peers[0].peer_list_differs).unwrap();
        }
        assert!(
            cluster.ctl(0, "status").contains("its peer list differs")
                && cluster.ctl(0, "peer list").contains(&c.public_key)
        );
        cluster.ctl(1, &add);
        cluster.daemons[0]
            .wait_for("agreement", |status| status.peers.iter().all(|peer| !peer.peer_list_differs))
            .unwrap();

        let mut transfer = cluster.transfer(2, 0, 9000);
        let (mut input, mut output) = transfer.pipes().unwrap();
        input.write_all(b"!").and_then(|()| output.read_exact(&mut [0])).unwrap();
        assert!(cluster.ctl(0, "peer remove c").contains("from this node only"));
        assert_fails(&mut transfer.listener, TIMEOUT, "was removed from the configuration");
        assert_fails(&mut transfer.sender, TIMEOUT, "has removed this node");
        let drops_before = cluster.status(0).drops["unknown_source"];
        cluster.daemons[0]
            .wait_for("the removed node's next handshake", |status| {
                status.drops["unknown_source"] > drops_before
            })
            .unwrap();
        assert_eq!(cluster.status(0).peers[0].handshakes, handshakes);
    });
    assert_eq!(cluster.config(0), before);
}

#[test]
fn a_key_a_secret_and_the_cipher_are_replaced_under_load() {
    let Some(mut cluster) = Cluster::wired(switched()) else { return };
    cluster.shape_all(100);
    let generate = |words: &str, file| {
        cluster.ctl(0, &format!("key generate {words}{}", cluster.lab.file(file).display()))
    };
    let (old, new) =
        (cluster.lab.nodes[0].public_key.clone(), generate("", "new.key").trim().to_owned());
    ["old.secret", "new.secret"]
        .into_iter()
        .for_each(|file| assert_eq!(generate("--secret ", file), ""));
    cluster = cluster.start(|_| Setup::new("xdp", "secret_file = \"old.secret\""));
    cluster.under_load(|| {
        cluster.edit(1, &format!("\"{old}\""), &format!("[\"{old}\", \"{new}\"]"));
        cluster.edit(0, "a.key", "new.key");
        cluster.edit(1, &format!("\"{old}\", "), "");
        (0..2).for_each(|node| {
            cluster.edit(node, "\"old.secret\"", "[\"old.secret\", \"new.secret\"]")
        });
        (0..2).for_each(|node| cluster.edit(node, "\"old.secret\", ", ""));
        cluster.edit(0, "secret_file", "ciphers = [\"aes-128-gcm\"]\nsecret_file");
        let edited_at = Instant::now();
        cluster.daemons[1]
            .wait_for("the new cipher", |status| {
                status.peers[0].cipher.as_deref() == Some("aes-128-gcm")
            })
            .unwrap();
        // The stream must outlast the time at which a session with an old credential is ended.
        let outlast = REVOCATION_GRACE + Duration::from_secs(1);
        std::thread::sleep(outlast.saturating_sub(edited_at.elapsed()));
        assert_eq!(cluster.status(1).peers[0].cipher.as_deref(), Some("aes-128-gcm"));
        assert_eq!(cluster.status(0).public_key, new);
    });
}

#[test]
fn rails_are_disabled_removed_and_added_under_load() {
    let Some(cluster) = shaped_cluster(switched(), "") else { return };
    cluster.under_load(|| {
        for node in [0, 1] {
            cluster.ctl(node, "rail disable r0");
            cluster.edit(node, "\"xdp\"", "\"auto\"");
            cluster.wait_for_paths(1);
            assert!(!cluster.status(node).rails[0].enabled);
            cluster.ctl(node, "rail enable r0");
            cluster.wait_for_paths(2);

            cluster.ctl(node, "rail remove r0");
            cluster.wait_for_paths(1);
            assert!(
                !cluster.sh(node, "ip link show r0").contains("xdp")
                    && !cluster.config(node).contains("\"r0\"")
            );
            cluster.assert_refused(node, "rail remove r1", "there is no rail");
            cluster.assert_refused(node, "rail add r9", "rail r9: no such interface");
            cluster.ctl(node, "rail add r0 --backend xdp");
            cluster.wait_for_paths(2);
            assert!(!cluster.config(node).contains("\"r9\""));

            cluster.edit(node, "\"xdp\"", "\"udp\"");
            assert_eq!(
                Vec::from_iter(cluster.status(node).rails.into_iter().map(|rail| rail.backend)),
                ["xdp", "udp"]
            );
        }
    });
    cluster.wait_for_paths(2);
    assert_eq!(cluster.status(0).peers[0].handshakes, 1);
    assert!(cluster.split(&[]).iter().all(|&mebibytes| mebibytes >= 8));
}

#[test]
fn a_bad_file_changes_nothing_and_sighup_applies_a_good_one() {
    let Some(mut cluster) = shaped_cluster(switched(), "#") else { return };
    let good = cluster.config(0).replacen("#", "window = \"8KiB\"\n#", 1);
    let _socket = occupy_port(&cluster);
    cluster.under_load(|| {
        let without_peer = &good[..good.rfind("[[peer]]").unwrap()];
        for (old, new, cause) in [
            ("#", "prot = 1", "a.toml:5: unknown field `prot`"),
            ("a.key", "none.key", "none.key: No such file"),
            ("\"r1\"", "\"r9\"", "rail r9: no such interface"),
            ("\"r1\"", "\"r1\"\naddress = \"10.8.8.8\"", "rail r1: it lacks the address"),
            ("\"r1\"", "\"r1\"\naddress = \"10.9.9.9\"", "rail r1: cannot bind"),
        ] {
            cluster.lab.save_config(0, &without_peer.replace(old, new)).unwrap();
            cluster.assert_refused(0, "reload", cause);
            let status = cluster.status(0);
            assert_eq!(
                (status.rails.len(), status.peers[0].state, status.peers[0].handshakes),
                (2, State::Up, 1)
            );
        }
    });
    cluster.wait_for_paths(2);
    cluster
        .lab
        .save_config(
            0,
            &format!("{good}\n[[filter]]\naction = \"deny\"\nsource = \"192.0.2.0/24\""),
        )
        .unwrap();
    cluster.daemons[0].process.signal(Signal::SIGHUP).unwrap();
    cluster.daemons[0].wait_for("the rule", |status| status.rules == 1).unwrap();
}

#[test]
fn a_reload_applies_what_it_can_and_lists_what_waits_for_a_restart() {
    let Some(cluster) = Cluster::running(Layout::default(), "#") else { return };
    let config =
        cluster.config(0).replacen("#", "cores = [0]\nmetrics = '127.0.0.1:9'\nspin = '1ms'", 1);
    cluster.lab.save_config(0, &config[..config.rfind("[[peer]]").unwrap()]).unwrap();
    for said in [
        "reloaded: peer b removed, `spin`;",
        "a new `metrics` takes a restart, a new `cores` takes a restart",
    ] {
        cluster.assert_refused(0, "reload", said);
    }
    assert!(cluster.status(0).peers.is_empty());
    assert!(cluster.ctl(1, "reload").contains("nothing to apply"));
}

#[test]
fn a_peer_is_removed_whatever_is_wrong_with_the_file() {
    let Some(cluster) = Cluster::wired(Layout { nodes: 6, rails: 1, ..switched() }) else { return };
    let cluster = cluster.start(|_| Setup::new("udp", "#"));
    let has_peer = |name| cluster.status(0).peers.iter().any(|peer| peer.name == name);
    let change = |old, new| {
        _ = cluster.lab.save_config(0, &cluster.config(0).replacen(old, new, 1)).unwrap()
    };
    for (name, old, new, warning) in [
        ("b", "#", "metrics = '127.0.0.1:9'", "a new `metrics` takes a restart"),
        ("c", "#", "prot = 1", "unknown field `prot`"),
        ("d", "\"r0\"", "\"r9\"", "no such interface"),
    ] {
        change(old, new);
        let said = cluster.ctl(0, &format!("peer remove {name}"));
        assert!(said.contains(warning) && !has_peer(name), "{said}");
        assert!(!cluster.config(0).contains(&format!("name = \"{name}\"")));
        change(new, old);
    }

    change("#", "not TOML");
    cluster.assert_refused(0, "peer remove e", "a restart would bring it back");
    change("not TOML", "#");
    assert!(cluster.ctl(0, "reload").contains("peer e stays removed") && !has_peer("e"));
    cluster.ctl(0, "peer remove e");
    assert!(!cluster.ctl(0, "reload").contains("stays removed") && !has_peer("e") && has_peer("f"));

    let config = cluster.config(0);
    let entry = config.split("[[").find(|entry| entry.contains("name = \"f\"")).unwrap();
    cluster.lab.save_config(0, &format!("{config}\n[[{entry}")).unwrap();
    cluster.assert_refused(0, "peer remove f", "lists it a second time");
    assert!(cluster.ctl(0, "reload").contains("peer f stays removed") && !has_peer("f"));

    cluster.lab.save_config(0, &config.replace(&format!("[[{entry}"), "")).unwrap();
    let key = entry.split('"').find(|word| word.ends_with('=') && word.len() == 44).unwrap();
    cluster.ctl(0, &format!("peer add f --public-key {key} --address 10.77.0.6"));
    assert!(has_peer("f"));
}

#[test]
fn a_daemon_starts_at_once_after_its_predecessor_was_killed() {
    let Some(mut cluster) = Cluster::tunnelled(Layout::default()) else { return };
    for _ in 0..10 {
        cluster.daemons[0].process.signal(Signal::SIGKILL).unwrap();
        cluster.daemons[0] = cluster.lab.start(0, &cluster.config(0)).unwrap();
    }
    cluster.wait_for_paths(2);
}

#[test]
fn a_report_whose_reader_has_gone_ends_in_silence() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    for command in ["top", "status", "jobs"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut senicctl = cluster.lab.nodes[0].command(senic_lab::binary("senicctl").unwrap());
        let output = senicctl
            .arg("--socket")
            .arg(&cluster.lab.nodes[0].socket)
            .arg(command)
            .stdout(writer)
            .output()
            .unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn the_files_of_cluster_init_work_as_they_are() {
    for auth in ["keys", "secret", "both"] {
        let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
        let [hosts, out] = ["hosts", ""].map(|name| cluster.lab.file(name).display().to_string());
        fs::write(&hosts, "a 10.77.0.1 10.77.1.1\nb 10.77.0.2 10.77.1.2\n").unwrap();
        cluster.ctl(0, &format!("cluster init {hosts} --out {out} --auth {auth}"));
        for (node, name) in ["a", "b"].into_iter().enumerate() {
            let config = format!("socket = \"{name}.sock\"\n{}", cluster.config(node));
            cluster.daemons.push(cluster.lab.start(node, &config).unwrap());
        }
        cluster.send(0, 1, MIB);
        assert!(!cluster.status(0).peers[0].peer_list_differs);
        assert_eq!(
            cluster.ctl(0, "peer remove b").contains("the secret must be replaced"),
            auth == "secret"
        );
        assert!(!fs::read_to_string(cluster.lab.file("peers.toml")).unwrap().contains("10.77.0.2"));
    }
}

#[test]
fn the_daemon_keeps_few_capabilities_and_dumps_no_core() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let process = format!("/proc/{}", cluster.daemons[0].pid().unwrap());
    for thread in fs::read_dir(format!("{process}/task")).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        // The control thread keeps NET_ADMIN, NET_RAW and IPC_LOCK, the coscheduler keeps SYS_NICE,
        // and every other thread keeps no capability.
        let privileged = [("senic-control", 0x7000), ("senic-cosched", 0x80_0000)];
        let kept = privileged
            .iter()
            .find(|(name, _)| status.contains(name))
            .map_or(0, |&(_, capabilities)| capabilities);
        assert!(
            status.contains(&format!("CapPrm:\t{kept:016x}")) && status.contains("NoNewPrivs:\t1"),
            "{status}"
        );
    }
    let limits = fs::read_to_string(format!("{process}/limits")).unwrap();
    assert!(
        limits
            .lines()
            .any(|line| line.split_whitespace().eq("Max core file size 0 0 bytes".split(' ')))
    );
}

#[test]
fn a_reload_opens_a_recreated_interface_anew_and_a_failed_one_keeps_the_healthy_rails() {
    let Some(cluster) = shaped_cluster(switched(), "#") else { return };
    cluster.sh(0, "ip link delete r0");
    let _socket = occupy_port(&cluster);
    let good = cluster.config(0);
    let without_first = good.replacen("[[rail]]\ninterface = \"r0\"\nbackend = \"xdp\"", "", 1);
    cluster
        .lab
        .save_config(0, &without_first.replace("\"r1\"", "\"r1\"\naddress = \"10.9.9.9\""))
        .unwrap();
    cluster.assert_refused(0, "reload", "rail r1: cannot bind");
    cluster.send(0, 1, MIB);

    cluster.sh(0, "ip link delete r1; for r in 0 1; do ip link add r$r up type veth peer name x$r; ip address add 10.77.$r.1/24 dev r$r; done");
    cluster.lab.save_config(0, &good).unwrap();
    cluster.ctl(0, "reload");
    assert_eq!(cluster.sh(0, "ip link show").matches("prog/xdp").count(), 2);
}
