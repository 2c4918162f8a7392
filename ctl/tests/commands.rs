//! What `senicctl` does without a daemon.

#![cfg(test)]

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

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
