//! Parses the host list that `senicctl cluster init` reads. Each line has a host's name, its
//! addresses and optionally its public key, in any order.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use senic_config::quote;
use senic_wire::limits::{MAX_PEERS, MAX_RAILS};
use senic_wire::{Name, PublicKey};

use crate::lines;

/// One line of the host list.
pub(super) struct Host {
    pub(super) name: Name,
    /// One address for each of the host's rails.
    pub(super) addresses: Vec<IpAddr>,
    /// The public key of a key pair that was made on the host itself; `None` if the line gives
    /// none.
    pub(super) public_key: Option<PublicKey>,
}

/// Reads the host list, and refuses a name, address or public key that occurs twice.
pub(super) fn read(file: &Path) -> Result<Vec<Host>> {
    let (mut hosts, mut first_lines) = (Vec::new(), HashMap::new());
    for (line, words) in lines::words(&lines::read(file)?) {
        let mut add = |host: Host| {
            ensure!(hosts.len() <= MAX_PEERS, "a node is limited to {MAX_PEERS} peers");
            // A host's name is also used in file names, and some file systems ignore case.
            let unique = host
                .addresses
                .iter()
                .map(ToString::to_string)
                .chain(host.public_key.map(|key| key.to_string()));
            for word in unique.chain([host.name.as_str().to_ascii_lowercase()]) {
                if let Some(first) = first_lines.insert(word.clone(), line) {
                    bail!("{word} is on line {first} already");
                }
            }
            hosts.push(host);
            Ok(())
        };
        parse(&words).and_then(&mut add).with_context(|| format!("{}:{line}", file.display()))?;
    }
    ensure!(!hosts.is_empty(), "{}: it lists no host", file.display());
    Ok(hosts)
}

/// Parses one line's words. A word that ends in `=` is a public key in Base64.
fn parse(words: &[&str]) -> Result<Host> {
    let (mut name, mut addresses, mut public_key) = (None::<Name>, Vec::new(), None);
    for &word in words {
        let word_error = |cause: &dyn std::fmt::Display| anyhow!("{}: {cause}", quote(word));
        if word.ends_with('=') {
            let key = word.parse().map_err(|cause| word_error(&cause))?;
            ensure!(public_key.replace(key).is_none(), "a host has one public key");
        } else if looks_like_address(word) {
            addresses.push(senic_config::host_address(word).map_err(|cause| word_error(&cause))?);
        } else if let Some(first) = name.replace(word.parse().map_err(|cause| word_error(&cause))?)
        {
            bail!(
                "{}: expected an IP address, since {first} is the name; start a heading with #",
                quote(word)
            );
        }
    }
    let name = name.context("the line has no name")?;
    ensure!(
        !name.as_str().eq_ignore_ascii_case("peers"),
        "peers.toml is the peer file, so no host can have that name"
    );
    ensure!(
        (1..=MAX_RAILS).contains(&addresses.len()),
        "{name} needs 1 to {MAX_RAILS} addresses, one for each rail"
    );
    Ok(Host { name, addresses, public_key })
}

/// Whether a word is meant as an IP address, so that a mistyped address is reported as one and is
/// not taken for a name.
fn looks_like_address(word: &str) -> bool {
    word.contains([':', '/'])
        || word.contains('.') && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}
