//! Tests that `senicd` starts, or says why it cannot. These tests need no privilege.

#![cfg(test)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use senic_lab::{Lab, Setup};

/// Runs `senicd` with this configuration until it exits. Returns its exit code and its stderr.
fn senicd(lab: &Lab, config: &str, flags: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_senicd"));
    let output = command
        .arg("--config")
        .arg(lab.save_config(0, config).unwrap())
        .args(flags)
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn files_with_a_bom_crlf_and_stray_spaces_are_accepted() {
    let lab = Lab::loopback(1).unwrap();
    let key = fs::read_to_string(lab.file("a.key")).unwrap();
    fs::write(lab.file("a.key"), format!("\u{feff}\r\n  {} \t\r\n\r\n", key.trim())).unwrap();
    let config = format!("\u{feff}{}", lab.config(0, &Setup::new("udp", "")).replace('\n', "\r\n"));
    assert_eq!(senicd(&lab, &config, &["--check"]).0, Some(0));
    assert!(!lab.nodes[0].socket.exists());

    let mut daemon = lab.start(0, &config).unwrap();
    assert_eq!(daemon.status().unwrap().public_key, lab.nodes[0].public_key);
    daemon.stop().unwrap();
    assert!(!lab.nodes[0].socket.exists());
}

#[test]
fn a_startup_error_names_the_object_and_the_cause() {
    let lab = Lab::loopback(1).unwrap();
    let good = lab.config(0, &Setup::new("udp", "#"));
    let zero_key = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    for (old, new, cause) in [
        ("#", "prot = 1", "a.toml:4: unknown field `prot`"),
        ("#", "cores = [100000]", "cores: cannot run on core 100000"),
        ("a.key", "missing.key", "missing.key: No such file"),
        ("a.key", "a.toml", "a.toml: this is not a private key"),
        ("a.sock", "a.key", "a file that is not a socket is there"),
        ("\"lo\"", "\"senic-none\"", "rail senic-none: no such interface"),
        ("\"udp\"", "\"xdp\"", "rail lo: it is not an Ethernet interface"),
        (&lab.nodes[1].public_key, zero_key, "peer b: no node can have this public key"),
    ] {
        let (code, message) = senicd(&lab, &good.replace(old, new), &[]);
        assert!(code == Some(1) && message.contains(cause), "{message}");
    }
    for mode in [0o640, 0o604, 0o600] {
        fs::set_permissions(lab.file("a.key"), fs::Permissions::from_mode(mode)).unwrap();
        assert_eq!(senicd(&lab, &good, &["--check"]).1.contains("run `chmod 600`"), mode != 0o600);
    }
    fs::write(lab.file("a.toml.filter"), "{").unwrap();
    assert!(senicd(&lab, &good, &[]).1.contains("a.toml.filter: EOF while parsing"));
    fs::remove_file(lab.file("a.toml.filter")).unwrap();
    let _first = lab.start(0, &good).unwrap();
    assert!(senicd(&lab, &good, &[]).1.contains("another senicd is using it"));
}

#[test]
fn the_daemon_notifies_systemd_when_ready() {
    let lab = Lab::loopback(1).unwrap();
    let (path, mut message) = (lab.file("notify"), [0; 64]);
    let systemd = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    let config = lab.save_config(0, &lab.config(0, &Setup::new("udp", ""))).unwrap();
    let mut command = lab.nodes[0].command(env!("CARGO_BIN_EXE_senicd"));
    let _daemon =
        senic_lab::Process::spawn(command.env("NOTIFY_SOCKET", path).arg("--config").arg(config))
            .unwrap();
    let len = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..len], b"READY=1\n");
    assert!(lab.nodes[0].client().listen(1).is_ok());
}
