//! Compatibility of the first release's daemon, library and files with the current code.
//! `lab/build-releases` builds that release.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use senic_lab::{Layout, Setup, binary};
use serde_json::Value;

use crate::{Cluster, MIB, source};

/// The version of the first release.
const FIRST_RELEASE: &str = "0.1.0";

/// Returns the absolute path of a file in the first release's source and build tree.
fn released(path: &str) -> PathBuf {
    let file = source(&format!("target/releases/{FIRST_RELEASE}/{path}"));
    fs::canonicalize(&file).unwrap_or_else(|_| panic!("{file} is missing; run lab/build-releases"))
}

/// Returns the path of one of the first release's programs, as `Node::senicd` and `Node::senicctl`
/// take it.
pub(crate) fn released_program(name: &str) -> Option<PathBuf> {
    Some(released(&format!("target/debug/{name}")))
}

/// Adds to `found` the path of every leaf in a JSON document, such as `.rails[].mode`.
fn collect_json_paths(value: &Value, path: &str, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, value)| collect_json_paths(value, &format!("{path}.{key}"), found)),
        Value::Array(items) => {
            items.iter().for_each(|item| collect_json_paths(item, &format!("{path}[]"), found))
        }
        _ => _ = found.insert(path.into()),
    }
}

#[test]
fn nodes_of_both_releases_talk_on_every_backend() {
    for backends in [["xdp", "xdp"], ["udp", "xdp"], ["xdp", "udp"], ["tcp", "tcp"]] {
        let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
        cluster.lab.nodes[0].senicd = released_program("senicd");
        cluster.lab.nodes[0].senicctl = released_program("senicctl");
        let cluster = cluster.start(|node| Setup::new(backends[node], "").with_tunnel());
        cluster.send_both_ways(4 * MIB);
        cluster.sh(0, &format!("ping -c 1 -w 20 -s 20000 {}", cluster.lab.nodes[1].tunnel[0]));
        let current = cluster.status(1);
        assert_eq!(current.peers[0].release.as_deref(), Some(FIRST_RELEASE));
        assert_ne!(current.release, FIRST_RELEASE);
    }
}

#[test]
fn each_releases_programs_work_with_the_others_daemon() {
    let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
    cluster.lab.nodes[0].senicd = released_program("senicd");
    cluster.lab.nodes[1].senicctl = released_program("senicctl");
    let cluster = cluster.start(|_| Setup::new("xdp", "metrics = '127.0.0.1:9364'"));
    cluster.send_both_ways(4 * MIB);
    for (node, peer) in [(0, "b"), (1, "a")] {
        for arguments in [
            "status",
            "top",
            "latency",
            "peer list",
            "filter deny 192.0.2.1",
            "filter list",
            "reload",
        ] {
            cluster.ctl(node, arguments);
        }
        cluster.ctl(node, &format!("ping {peer} -c 1"));
    }

    // Collects the metric names and the status keys that a node exposes.
    let names = |node: usize, senicctl: PathBuf| {
        let socket = cluster.lab.nodes[node].socket.display();
        let status =
            cluster.sh(node, &format!("{} --socket {socket} status --json", senicctl.display()));
        let fetch = r"exec 3<> /dev/tcp/127.0.0.1/9364; printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3; cat <&3";
        let page = cluster.sh(node, &format!("bash -c \"{fetch}\""));
        let mut found = BTreeSet::from_iter(
            page.lines().filter(|line| line.starts_with("# TYPE")).map(String::from),
        );
        collect_json_paths(&serde_json::from_str(&status).unwrap(), "", &mut found);
        found
    };
    let (first, current) =
        (names(0, released("target/debug/senicctl")), names(1, binary("senicctl").unwrap()));
    assert!(first.contains(".rails[].mode") && first.contains("# TYPE senic_rail_up gauge"));
    assert_eq!(Vec::from_iter(first.difference(&current)), [""; 0]);
}

#[test]
fn a_c_program_built_against_the_first_library_runs_with_either() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let [source, include, first] =
        ["client/examples/hello.c", "client/include", "target/debug"].map(released);
    let (hello, current) =
        (cluster.lab.file("hello"), binary("senicd").unwrap().with_file_name(""));
    let [source, include, hello, socket] =
        [&source, &include, &hello, &cluster.lab.nodes[0].socket].map(|path| path.display());
    cluster.sh(0, &format!("cc {source} -I {include} -L {} -lsenic -o {hello}", first.display()));
    let server = format!(
        "SENIC_SOCKET={} {}examples/echo 7",
        cluster.lab.nodes[1].socket.display(),
        current.display()
    );
    let _server = cluster.lab.nodes[1].spawn(&format!("env {server}")).unwrap();
    cluster.daemons[1].wait_for("the server", |status| status.listeners == [7]).unwrap();
    for library in [first, current] {
        let run =
            format!("SENIC_SOCKET={socket} LD_LIBRARY_PATH={} {hello} b 7", library.display());
        assert_eq!(cluster.sh(0, &run), "b says hello, world\n");
    }
}

#[test]
fn files_written_by_the_first_release_load_without_loss() {
    let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
    let (folder, ctl) = (cluster.lab.file(""), released("target/debug/senicctl"));
    fs::write(cluster.lab.file("hosts"), "a 10.77.0.1 10.77.1.1\nb 10.77.0.2 10.77.1.2\n").unwrap();
    let init = "cluster init hosts --auth both --out .";
    cluster.sh(0, &format!("cd {}; rm a.key b.key; {} {init}", folder.display(), ctl.display()));
    for node in 0..2 {
        let socket = format!("socket = {:?}\n", cluster.lab.nodes[node].socket);
        cluster.lab.nodes[node].senicd = released_program("senicd");
        cluster.daemons.push(cluster.lab.start(node, &(socket + &cluster.config(node))).unwrap());
    }
    let key = cluster.lab.nodes[0].public_key.clone();
    cluster.ctl(0, &format!("peer add c --public-key {key} --address 10.77.0.3"));
    cluster.ctl(0, "filter deny 192.0.2.0/24 --protocol tcp --port 22");
    let stored = |cluster: &Cluster| {
        let status = cluster.status(0);
        let peers =
            status.peers.into_iter().map(|peer| (peer.name, peer.public_keys, peer.addresses));
        (status.public_key, Vec::from_iter(peers), cluster.ctl(0, "filter list"))
    };
    let before = stored(&cluster);
    assert!(before.1.len() == 2 && before.2.contains("192.0.2.0/24"), "{before:?}");

    cluster.daemons[0].stop().unwrap();
    cluster.lab.nodes[0].senicd = None;
    cluster.daemons[0] = cluster.lab.start(0, &cluster.config(0)).unwrap();
    assert_eq!(stored(&cluster), before);
    cluster.wait_for_paths(2);
    cluster.send_both_ways(MIB);
}
