//! Tests of parsing and validating a configuration file.

use std::path::Path;
use std::time::Duration;

use senic_config::{Backend, Config};

const SAMPLE: &str = r#"name = "a"
key_file = "a.key"
cores = [0]

[[rail]]
interface = "r0"
backend = "xdp"

[[rail]]
interface = "r1"

[[peer]]
name = "a"
public_key = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE="
addresses = ["10.77.0.1"]

[[peer]]
name = "b"
public_key = "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI="
addresses = ["10.77.0.2", "[fd00::2]:9"]

[[group]]
name = "small"
rails = ["r1", "r0"]
weights = [3, 1]
"#;

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, Path::new("/etc/senic/a.toml")).map_err(|error| error.to_string())
}

#[test]
fn defaults_are_filled_in_and_the_own_entry_is_ignored() {
    let config = parse(SAMPLE).unwrap();
    assert_eq!(config.key_file.unwrap(), Path::new("/etc/senic/a.key"));
    assert_eq!((config.port, config.peer_timeout), (7364, Duration::from_secs(30)));
    assert_eq!([config.rails[0].backend, config.rails[1].backend], [Backend::Xdp, Backend::Auto]);
    let group = &config.groups[0];
    assert_eq!(
        (group.rails[0].0, group.rails[1].0, group.weights.clone()),
        (1, 0, Some(vec![3, 1]))
    );
    let [peer] = &config.peers[..] else { panic!("{:?}", config.peers) };
    assert_eq!(peer.addresses, ["10.77.0.2:7364", "[fd00::2]:9"].map(|text| text.parse().unwrap()));
}

#[test]
fn crlf_a_byte_order_mark_and_stray_whitespace_change_nothing() {
    let crlf = SAMPLE.replace('\n', "\r\n");
    let padded = SAMPLE.replace("AgI=\"", "AgI= \"");
    for text in [&crlf, &format!("\u{feff}{crlf}"), &padded, SAMPLE.trim_end()] {
        assert_eq!(parse(text), parse(SAMPLE));
    }
}

#[test]
fn an_error_names_file_line_and_cause() {
    for (old, new, expected) in [
        ("cores = [0]", "core = [0]", "3: unknown field `core`"),
        ("cores = [0]", "cores = []", "3: list 1 to 64 cores"),
        ("cores = [0]", "port = 0", "3: a port is 1 to 65535"),
        ("cores = [0]", "peer_timeout = 30", "3: invalid type: integer `30`, expected a time with"),
        ("cores = [0]", "peer_timeout = \"1ms\"", "3: this time must be between"),
        ("cores = [0]", "window = \"1KiB\"", "3: \"1KiB\": a window must be between"),
        ("\"xdp\"", "\"XDP\"", "7: unknown variant `XDP`"),
        ("\"r1\"", "\"r0\"", "10: r0 is a rail already"),
        ("name = \"b\"", "name = \"b\\u001b\"", "18: \"b\\u{1b}\": a name is 1 to 63"),
        ("name = \"b\"", "name = \"a\"", "18: there is a peer named a already"),
        ("name = \"b\"\n", "", "17: missing field `name`"),
        ("AgI=", "Ag", "19: \"AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg\": a public key is 44"),
        ("10.77.0.2", "10.77.0.2/24", "20: \"10.77.0.2/24\": expected an IP address"),
        ("[fd00::2]:9", "10.77.0.2:7364", "20: peer b has this address already"),
        ("[\"r1\", ", "[\"r2\", ", "24: no [[rail]] has the interface r2"),
        ("[\"r1\", ", "[\"r0\", ", "24: r0 is in this group already"),
        ("[3, 1]", "[3]", "25: give each rail one weight"),
        ("[3, 1]", "[3, 0]", "25: give each rail one weight"),
        ("cores = [0]", "[coscheduling]\npolicy = \"gang\"", "4: unknown variant `gang`"),
        ("cores = [0]", "[coscheduling]\nspin = \"2s\"", "4: this time is 1s at most"),
        ("cores = [0]", "ciphers = []", "3: list a cipher"),
        ("cores = [0]", "secret_file = [\"1\", \"2\", \"3\"]", "3: name one secret"),
        ("cores = [0]", "admin_group = \"no-such\"", "3: \"no-such\": this host has no such group"),
        ("cores = [0]", "[[access]]\nports = \"9-1\"", "4: \"9-1\": expected a port"),
        (
            "cores = [0]",
            "[[filter]]\naction = \"deny\"\nsource = \"10/8\"",
            "5: \"10/8\": expected an IP",
        ),
        (
            "cores = [0]",
            "[[filter]]\naction = \"deny\"\nsource = \"::1\"\nprotocol = 1\nport = 1",
            "4: only tcp, udp",
        ),
        ("public_key = \"AgI", "# \"", "18: peer b needs a `public_key`"),
        ("interface = \"r1\"", "", "9: a rail needs an `interface` or an `address`"),
        ("\"xdp\"", "\"xdp\"\nworkers = 0", "8: a rail has 1 to 16 workers"),
        ("\"xdp\"", "\"tcp\"\nworkers = 2", "8: a tcp rail has one worker"),
        ("\"xdp\"", "\"udp\"\nbusy_poll = true", "8: only the xdp backend"),
        ("\"xdp\"", "\"xdp\"\nmtu = 9000", "8: only a rail with backend = \"dpdk\""),
        (
            "\"xdp\"",
            "\"xdp\"\naddress = \"10.0.0.1/24\"",
            "8: expected an IP address, with no prefix",
        ),
        ("\"xdp\"", "\"dpdk\"", "5: a dpdk rail needs a `device` and an `address`"),
        (
            "\"xdp\"",
            "\"dpdk\"\ndevice = \"x\"\naddress = \"10.0.0.1/24\"\ngateway = \"10.0.1.1\"",
            "10: give `address` the prefix",
        ),
        ("[fd00::2]:9", "fe80::1", "20: \"fe80::1\": a link-local"),
    ] {
        let text = SAMPLE.replace(old, new);
        for text in [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let message = parse(&text).unwrap_err();
            assert!(message.starts_with(&format!("/etc/senic/a.toml:{expected}")), "{message}");
        }
    }
}

#[test]
fn an_endless_or_binary_file_is_refused_with_the_cause() {
    let cause = |path: &Path| Config::load(path).unwrap_err().cause;
    assert_eq!(cause(Path::new("/dev/zero")), "the file is over the limit of 16.0 MiB");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"\xff\xfen\0a\0").unwrap();
    assert!(cause(file.path()).starts_with("save the file as UTF-8"));
}

#[test]
fn long_dotted_keys_are_refused_before_they_are_parsed() {
    let keys = (0..30_000).map(|line| format!("k{line}{} = 1\n", ".a".repeat(70)));
    let error = parse(&keys.collect::<String>()).unwrap_err();
    assert!(error.starts_with("/etc/senic/a.toml:15: a file is limited to 1000 dots"), "{error}");

    let dots = ".".repeat(5000);
    let valid = format!("# {dots}\nsocket = '{dots}'\nlimits.channels_per_user = 7\n{SAMPLE}");
    assert!(parse(&valid).is_ok());
}

#[test]
fn a_flood_of_tables_is_refused_before_it_is_parsed() {
    for (start, table) in [("x = [", "{a=1},"), ("", "[[a]]\nb=1\n"), ("x = [", "[[[[1]]]],")] {
        let error = parse(&format!("{start}{}", table.repeat(700_001))).unwrap_err();
        assert!(error.contains("a file is limited to 700000 brackets"), "{error}");
    }
}

#[test]
fn an_error_quotes_only_the_ends_of_a_long_key_or_value() {
    let long = "é".repeat(1 << 20);
    for line in [format!("'{long}' = 1"), format!("window = '{long}'"), format!("port = '{long}'")]
    {
        let error = parse(&format!("{line}\n{SAMPLE}")).unwrap_err();
        assert!(error.starts_with("/etc/senic/a.toml:1: ") && error.chars().count() < 1000);
    }
}

#[test]
fn a_name_or_port_that_waits_for_a_restart_changes_no_peer() {
    let running = parse(SAMPLE).unwrap();
    for (text, key) in [
        (SAMPLE.replace("name = \"a\"", "name = \"a2\""), "`name`"),
        (SAMPLE.replacen("name = \"a\"", "name = \"b\"", 1), "`name`"),
        (format!("port = 9\n{SAMPLE}"), "`port`"),
    ] {
        let mut new = parse(&text).unwrap();
        assert_eq!(new.hold_back(&running), [key]);
        assert_eq!(new.peers, running.peers);
    }
}
