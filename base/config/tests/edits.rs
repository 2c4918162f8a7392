//! Tests of adding and removing entries, and of saving a file atomically.

#![cfg(test)]

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use senic_config::{Edited, Files, PendingFile};

const SAMPLE: &str = r#"# The node.
name = "a"
secret_file = "s"

[[rail]] # fast
interface = "r0"

# Rack 1.
[[peer]]
name = 'b'   # goes with its line
# Stays.
addresses = [
    "10.0.0.2",
    "10.0.1.2",
]

[[peer]]
name = "c"
addresses = ["10.0.0.3"]"#;

/// Applies `change` to a file that holds `text`. Returns the new text, or the cause of the error.
fn edit(text: &str, change: impl FnOnce(Files) -> Edited) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    change(Files::read(file.path()).unwrap().0)
        .map(|(source, _)| source.text)
        .map_err(|error| error.cause)
}

#[test]
fn an_edit_keeps_comments_line_ends_and_every_other_entry() {
    for as_saved in
        [|text: &str| text.into(), |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"))]
            as [fn(&str) -> String; 2]
    {
        let (head, tail) = (
            &SAMPLE[..SAMPLE.find("[[peer]]").unwrap()],
            &SAMPLE[SAMPLE.rfind("\n[[peer]]").unwrap()..],
        );
        assert_eq!(
            edit(&as_saved(SAMPLE), |files| files.remove_peer("b")),
            Ok(as_saved(&format!("{head}# Stays.\n{tail}")))
        );

        let added =
            edit(&as_saved(SAMPLE), |files| files.add_rail(&BTreeMap::from([("interface", "r1")])))
                .unwrap();
        assert_eq!(added, as_saved(&format!("{SAMPLE}\n\n[[rail]]\ninterface = \"r1\"\n")));
        assert_eq!(
            edit(&added, |files| files.remove_rail(1)),
            Ok(as_saved(&format!("{SAMPLE}\n")))
        );
    }
}

#[test]
fn an_edit_that_would_make_the_file_invalid_is_refused() {
    let injected = BTreeMap::from([("interface", "r1\"\nbackend = \"udp")]);
    assert!(
        edit(SAMPLE, |files| files.add_rail(&injected))
            .unwrap_err()
            .contains("expected an interface's name")
    );
    assert!(
        edit(SAMPLE, |files| files.remove_rail(0)).unwrap_err().starts_with("there is no rail")
    );
    let inline =
        "name = 'a'\nsecret_file = 's'\nrail = [{ interface = 'r0' }, { interface = 'r1' }]";
    assert!(
        edit(inline, |files| files.remove_rail(0)).unwrap_err().contains("not an inline table")
    );
}

#[test]
fn saving_keeps_the_mode_and_a_link_and_leaves_no_other_file() {
    let folder = tempfile::tempdir().unwrap();
    let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
    fs::write(&file, "old").and_then(|()| symlink(&file, &link)).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    drop(PendingFile::write(&link, b"never").unwrap());
    assert_eq!(fs::read(&file).unwrap(), b"old");
    PendingFile::write(&link, b"new").and_then(PendingFile::publish).unwrap();
    assert_eq!(
        (fs::read(&file).unwrap(), file.metadata().unwrap().permissions().mode() & 0o777),
        (b"new".into(), 0o640)
    );
    assert!(link.is_symlink() && fs::read_dir(&folder).unwrap().count() == 2);
}
