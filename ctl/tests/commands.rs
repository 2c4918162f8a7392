//! Tests of the `senicctl` commands that need no daemon.

#![cfg(test)]

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

use senic_config::Config;
use senic_keymgr::Identity;

fn senicctl(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_senicctl")).args(arguments).output().unwrap()
}

#[test]
fn a_generated_key_is_private_and_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.key");
    let generate = || senicctl(&["key", "generate", path.to_str().unwrap()]);
    let (first, second) = (generate(), generate());
    let identity = Identity::from_text(&std::fs::read_to_string(&path).unwrap()).unwrap();
    assert_eq!(first.stdout, format!("{}\n", identity.public_key()).as_bytes());
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(
        (first.status.code(), second.status.code(), second.stdout.len()),
        (Some(0), Some(1), 0)
    );
}

#[test]
fn bad_usage_exits_with_2() {
    for arguments in
        [&["send", "b"][..], &["listen", "65536"], &["ping", "b", "-c", "0"], &["nothing"]]
    {
        assert_eq!(senicctl(arguments).status.code(), Some(2), "{arguments:?}");
    }
}

/// A temporary folder that holds a host list, and the output of `senicctl cluster init` in `out`.
struct Cluster(tempfile::TempDir);

impl Cluster {
    /// Runs `senicctl cluster init` on this host list. Returns its stderr, as `Err` if it failed.
    fn init(&self, hosts: &str, flags: &[&str]) -> Result<String, String> {
        self.run("init", hosts, flags)
    }

    fn run(&self, command: &str, hosts: &str, flags: &[&str]) -> Result<String, String> {
        let [list, out] =
            ["hosts", "out"].map(|name| self.0.path().join(name).display().to_string());
        std::fs::write(&list, hosts).unwrap();
        let output = senicctl(
            &[
                &["cluster", command, &list, "--out", &out, "--socket", &format!("{out}/none")],
                flags,
            ]
            .concat(),
        );
        let messages = String::from_utf8(output.stderr).unwrap();
        if output.status.success() { Ok(messages) } else { Err(messages) }
    }

    /// Returns the contents of each generated file, by name.
    fn files(&self) -> BTreeMap<String, String> {
        let read = |entry: std::fs::DirEntry| {
            (
                entry.file_name().into_string().unwrap(),
                std::fs::read_to_string(entry.path()).unwrap(),
            )
        };
        std::fs::read_dir(self.0.path().join("out"))
            .into_iter()
            .flatten()
            .flatten()
            .map(read)
            .collect()
    }
}

fn cluster() -> Cluster {
    Cluster(tempfile::tempdir().unwrap())
}

/// The public key of a host that has made its own key pair.
const OWN_KEY: &str = "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=";

#[test]
fn cluster_init_run_again_keeps_what_exists() {
    let cluster = cluster();
    cluster.init(&format!("b 10.0.0.2\nc 10.0.0.3 fd00::3 {OWN_KEY}"), &[]).unwrap();
    let first = cluster.files();
    assert!(first.keys().eq([
        "b.key",
        "b.toml",
        "c.toml",
        "cluster.admin-key",
        "cluster.pub",
        "peers.toml"
    ]));

    let warnings = cluster.init("a 10.0.0.1\nb 10.0.0.9", &[]).unwrap();
    assert!(
        warnings.contains("b keeps its entry") && warnings.contains("c is not in the list"),
        "{warnings}"
    );
    let second = cluster.files();
    assert!(first.iter().all(|(name, text)| second[name].starts_with(text)));
    let config = Config::load(&cluster.0.path().join("out/a.toml")).unwrap();
    assert_eq!(config.tunnel.unwrap().addresses[0].to_string(), "10.78.0.3/16");
    assert_eq!(config.peers[1].public_keys[0].to_string(), OWN_KEY);
    assert_eq!(
        config.own_entry.unwrap().public_keys,
        [Identity::from_text(&second["a.key"]).unwrap().public_key()]
    );
    assert!(
        cluster.init("a 10.0.0.1", &["--auth", "secret"]).unwrap_err().contains("another --auth")
    );
}

#[test]
fn a_host_list_may_be_untidy_and_its_errors_name_the_line() {
    let peers = |hosts: &str| {
        let cluster = cluster();
        cluster.init(hosts, &["--auth", "secret"]).map(|_| cluster.files()["peers.toml"].clone())
    };
    let clean = peers("a 10.0.0.1 fd00::1\nb 10.0.0.2\n").unwrap();
    for hosts in [
        "\u{feff}# rack 1\r\n\"a\",\"10.0.0.1\",\"FD00::1\"\r\n\r\nb,10.0.0.2,\r\n",
        "10.0.0.1\tfd00::1\u{a0}a # first\r  10.0.0.2; b",
    ] {
        assert_eq!(peers(hosts).unwrap(), clean);
    }
    for (hosts, cause) in [
        (
            "name,address\na,10.0.0.1",
            "hosts:1: \"address\": expected an IP address, since name is the name",
        ),
        ("a 10.0.0.1\n\nb 10.0.0.300", "hosts:3: \"10.0.0.300\": expected an IP address"),
        ("a 10.0.0.1\nb 10.0.0.1", "hosts:2: 10.0.0.1 is on line 1 already"),
        ("a 10.0.0.1/24", "with no prefix length"),
        ("a 10.78.0.1", "choose another --tunnel-net"),
        ("peers 10.0.0.1", "is the peer file"),
        ("", "it lists no host"),
        ("n[1-3] 10.0.0.[1-2]", "\"n[1-3]\" stands for 3 hosts, but \"10.0.0.[1-2]\" for 2"),
        ("n[3-1] 10.0.0.1", "expected a range such as"),
        ("n[1-2 10.0.0.1", "lacks a ]"),
        ("n[1-99][1-4000000000]", "too many hosts"),
        ("localhost", "only loopback"),
    ] {
        let message = peers(hosts).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_line_with_ranges_stands_for_a_line_for_each_host() {
    let peers = |hosts: &str| {
        let cluster = cluster();
        cluster.init(hosts, &["--auth", "secret"]).unwrap();
        cluster.files()["peers.toml"].clone()
    };
    assert_eq!(
        peers("r[1-2]n[09-10],10.0.[1,2].[1, 5]"),
        peers("r1n09 10.0.1.1\nr1n10 10.0.1.5\nr2n09 10.0.2.1\nr2n10 10.0.2.5")
    );
}

#[test]
fn cluster_apply_without_a_daemon_signs_the_folders_list_and_says_what_is_left() {
    let cluster = cluster();
    cluster.init("a 10.0.0.1\nb 10.0.0.2\nc 10.0.0.3", &["--tunnel-net", "10.9.0.0/24"]).unwrap();
    let before = cluster.files();
    let hosts = "a 10.0.0.1\nb 10.0.0.7\nd 10.0.0.4";
    cluster.run("apply", hosts, &["--dry-run"]).unwrap();
    assert_eq!(cluster.files(), before);
    for _ in 0..2 {
        assert!(
            cluster
                .run("apply", hosts, &[])
                .unwrap_err()
                .contains("list 1 is signed, but no senicd")
        );
    }
    let load = || Config::load(&cluster.0.path().join("out/b.toml")).unwrap();
    assert_eq!(load().rails[0].address.unwrap().to_string(), "10.0.0.7");
    let tunnel_ips =
        load().peers.into_iter().map(|peer| format!("{} {}", peer.name, peer.tunnel_ips[0]));
    assert!(tunnel_ips.eq(["a 10.9.0.1/32", "d 10.9.0.4/32"]));
    assert_eq!(cluster.files()["b.key"], before["b.key"]);

    assert!(cluster.init("e 10.0.0.5", &[]).unwrap_err().contains("with `senicctl cluster apply`"));
    assert_eq!(load().membership.trusted_id().serial, 1);
    std::fs::remove_file(cluster.0.path().join("out/cluster.admin-key")).unwrap();
    let refusal = cluster.run("apply", "a 10.0.0.1", &[]).unwrap_err();
    assert!(refusal.contains("name the key with --admin-key"));
}

#[test]
fn cluster_apply_keeps_each_port_as_it_is_written() {
    let (cluster, hosts) = (cluster(), "a 10.0.0.1\nb 10.0.0.2\nc 10.0.0.3");
    cluster.init(hosts, &[]).unwrap();
    let list = cluster.files()["peers.toml"].replace("0.0.1\"]\nt", "0.0.1:7364\"]\nt");
    std::fs::write(cluster.0.path().join("out/peers.toml"), list.replace("10.0.0.2", "10.0.0.2:9"))
        .unwrap();
    cluster.run("apply", hosts, &[]).unwrap_err();
    for address in ["\"10.0.0.1:7364\"", "\"10.0.0.2:9\"", "\"10.0.0.3\""] {
        assert!(cluster.files()["peers.toml"].contains(address), "{address}");
    }
}
