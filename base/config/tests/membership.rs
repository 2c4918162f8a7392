//! Tests of the signed list's format.

#![cfg(test)]

use senic_config::{Config, ListError, Membership, SignedList, Trust};
use senic_keymgr::AdminKey;

const PEERS: &str = "[[peer]]\nname = \"b\"\naddresses = [\"10.0.0.2\"]\n";

fn signed() -> (SignedList, Trust) {
    let (key, cluster) = (AdminKey::generate(&mut rand::rng()), "c1".parse().unwrap());
    let trust = Trust { cluster, admin_keys: vec![key.public_key()] };
    (SignedList::sign(&key, cluster, 7, PEERS).unwrap(), trust)
}

#[test]
fn a_list_that_an_editor_has_saved_is_the_same_list() {
    let (list, trust) = signed();
    let saved = format!("\u{feff}{}\r\n\r\n", list.text().replace('\n', " \r\n"));
    assert_eq!(SignedList::parse(&saved).as_ref(), Ok(&list));
    assert_eq!(
        (list.id().serial, SignedList::stated_serial(&saved), trust.check(&list)),
        (7, 7, Ok(()))
    );
    let other = Trust { cluster: "c2".parse().unwrap(), ..trust };
    assert_eq!(other.check(&list), Err(ListError::OtherCluster));
}

#[test]
fn no_byte_of_a_list_can_be_changed() {
    let text = signed().0.text().to_string();
    for (index, old) in text.char_indices() {
        let mut changed = text.clone();
        changed.replace_range(index..=index, if old == 'A' { "B" } else { "A" });
        assert!(SignedList::parse(&changed).is_err(), "{changed}");
        assert!(SignedList::parse(&text[..index.min(text.len() - 2)]).is_err());
    }
}

/// Lists that users have stored must stay valid.
#[test]
fn version_1_of_the_format_stays_as_it_is() {
    let key = AdminKey::from_text(&format!("senic-admin-key-v1:{}=", "A".repeat(43))).unwrap();
    let list = SignedList::sign(&key, "c1".parse().unwrap(), 7, PEERS).unwrap();
    assert_eq!(list.id().digest, 17_662_283_424_370_282_764, "{}", list.text());
}

#[test]
fn withdrawing_a_signer_lets_no_older_list_back_in() {
    let folder = tempfile::tempdir().unwrap();
    let [kept, withdrawn] = [(); 2].map(|()| AdminKey::generate(&mut rand::rng()));
    let trust = Trust { cluster: "c1".parse().unwrap(), admin_keys: vec![kept.public_key()] };
    let sign = |key, serial| SignedList::sign(key, trust.cluster, serial, PEERS).unwrap();
    let file = folder.path().join("senic.toml");
    let config = "name = \"a\"\nsecret_file = \"secret\"\n[[rail]]\ninterface = \"eth0\"\n";
    std::fs::write(&file, config).unwrap();
    std::fs::write(folder.path().join(Trust::FILE_NAME), trust.to_text()).unwrap();
    let load = || Config::load(&file).unwrap().membership;
    for list in [sign(&kept, 3), sign(&withdrawn, u64::MAX)] {
        Membership { list: Some(list), ..load() }.store_list().unwrap();
    }
    let is_taken = |serial| load().check_newer(&sign(&kept, serial)).is_ok();
    assert_eq!([2, 3, 4].map(is_taken), [false, true, true]);
}
