//! The list of hosts: on each line a name, its addresses and perhaps its public key, in any order.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use senic_config::quote;
use senic_wire::limits::{MAX_PEERS, MAX_RAILS};
use senic_wire::{Name, PublicKey};

use crate::lines;

pub(super) struct Host {
    pub(super) name: Name,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) public_key: Option<PublicKey>,
}

pub(super) fn read(file: &Path) -> Result<Vec<Host>> {
    let (mut hosts, mut first_lines) = (Vec::new(), HashMap::new());
    for (line, words) in lines::words(&lines::read(file)?) {
        let mut add = |host: Host| {
            ensure!(hosts.len() <= MAX_PEERS, "a node is limited to {MAX_PEERS} peers");
            // Names are file names too, and some file systems ignore their case.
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

fn parse(words: &[&str]) -> Result<Host> {
    let (mut name, mut addresses, mut public_key) = (None::<Name>, Vec::new(), None);
    for &word in words {
        let blame = |cause: &dyn std::fmt::Display| anyhow!("{}: {cause}", quote(word));
        if word.ends_with('=') {
            let key = word.parse().map_err(|cause| blame(&cause))?;
            ensure!(public_key.replace(key).is_none(), "a host has one public key");
        } else if is_meant_for_an_address(word) {
            addresses.push(senic_config::host_address(word).map_err(|cause| blame(&cause))?);
        } else if let Some(first) = name.replace(word.parse().map_err(|cause| blame(&cause))?) {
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

fn is_meant_for_an_address(word: &str) -> bool {
    word.contains([':', '/'])
        || word.contains('.') && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}
