//! Parses the host list that `senicctl cluster` reads. Each line has a host's name, its addresses and
//! optionally its public key, in any order. A line with ranges stands for several hosts.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use senic_config::quote;
use senic_wire::limits::{MAX_KEYS_IN_ROTATION, MAX_PEERS, MAX_RAILS};
use senic_wire::{Name, PublicKey};

use crate::lines;
use crate::ranges;

/// One host of the list.
pub(super) struct Host {
    pub(super) name: Name,
    /// One address for each of the host's rails.
    pub(super) addresses: Vec<IpAddr>,
    /// The public key of a key pair that was made on the host itself, if the line gives one; two while
    /// one replaces the other.
    pub(super) public_keys: Vec<PublicKey>,
}

/// Reads the host list, and refuses a name, address or public key that occurs twice.
pub(super) fn read(file: &Path) -> Result<Vec<Host>> {
    let (mut hosts, mut first_lines) = (Vec::new(), HashMap::new());
    for (line, words) in lines::words(&lines::read(file)?) {
        let mut add = |host: Host| {
            ensure!(hosts.len() <= MAX_PEERS, "a node is limited to {MAX_PEERS} peers");
            let addresses = host.addresses.iter().map(ToString::to_string);
            let unique = addresses.chain(host.public_keys.iter().map(ToString::to_string));
            // A host's name is also used in file names, and some file systems ignore case.
            for word in unique.chain([host.name.as_str().to_ascii_lowercase()]) {
                if let Some(first) = first_lines.insert(word.clone(), line) {
                    bail!("{word} is on line {first} already");
                }
            }
            hosts.push(host);
            Ok(())
        };
        let mut add_line = || {
            let most = 1 + MAX_RAILS + MAX_KEYS_IN_ROTATION;
            ensure!(
                words.len() <= most,
                "a host has 1 to {MAX_RAILS} addresses, one for each rail"
            );
            let expanded = ranges::expand_line(&words, MAX_PEERS + 1)?;
            expanded.iter().try_for_each(|words| add(parse(words)?))
        };
        add_line().with_context(|| format!("{}:{line}", file.display()))?;
    }
    ensure!(!hosts.is_empty(), "{}: it lists no host", file.display());
    Ok(hosts)
}

/// Parses one host's words. A word that ends in `=` is a public key in Base64. The first name is the
/// node's, and later ones are host names that stand for their addresses. If there is no address, the
/// node's name is such a host name too.
fn parse(words: &[String]) -> Result<Host> {
    let (mut name, mut addresses, mut public_keys) = (None::<Name>, Vec::new(), Vec::new());
    for word in words {
        let word_error = |cause: &dyn std::fmt::Display| anyhow!("{}: {cause}", quote(word));
        if word.ends_with('=') {
            public_keys.push(word.parse().map_err(|cause| word_error(&cause))?);
        } else if looks_like_address(word) {
            addresses.push(senic_config::host_address(word).map_err(|cause| word_error(&cause))?);
        } else if let Some(first) = name {
            addresses.extend(resolve(word).map_err(|cause| {
                word_error(&format_args!(
                    "expected an IP address, since {first} is the name, or a host name, but {cause}; \
                    start a heading with #"
                ))
            })?);
        } else {
            name = Some(word.parse().map_err(|cause| word_error(&cause))?);
        }
    }
    let name = name.context("the line has no name")?;
    ensure!(
        !name.as_str().eq_ignore_ascii_case("peers"),
        "peers.toml is the peer file, so no host can have that name"
    );
    ensure!(
        public_keys.len() <= MAX_KEYS_IN_ROTATION,
        "a host has one public key, or two while one replaces the other"
    );
    let needs = format!("{name} needs 1 to {MAX_RAILS} addresses, one for each rail");
    if addresses.is_empty() {
        addresses = resolve(name.as_str()).map_err(|cause| anyhow!("{needs}: {cause}"))?;
    }
    ensure!(addresses.len() <= MAX_RAILS, needs);
    Ok(Host { name, addresses, public_keys })
}

/// Whether a word is meant as an IP address, so that a mistyped address is reported as one and is
/// not taken for a name.
fn looks_like_address(word: &str) -> bool {
    word.contains([':', '/'])
        || word.contains('.') && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

/// A host name's IPv4 addresses, or else its IPv6 addresses, in ascending order.
fn resolve(name: &str) -> Result<Vec<IpAddr>> {
    // The resolver would read a number as an IPv4 address.
    let is_name = name.bytes().any(|byte| !byte.is_ascii_digit());
    let found = is_name.then(|| (name, 0).to_socket_addrs().ok()).flatten();
    let all = found.context("that name does not resolve")?.map(|address| address.ip());
    let is_usable =
        |ip: &IpAddr| !ip.is_loopback() && senic_config::host_address(&ip.to_string()).is_ok();
    let mut addresses = Vec::from_iter(all.filter(is_usable));
    addresses.sort_unstable();
    addresses.dedup();
    let is_ipv4 = addresses
        .first()
        .context("that name has only loopback or link-local addresses here")?
        .is_ipv4();
    addresses.retain(|ip| ip.is_ipv4() == is_ipv4);
    Ok(addresses)
}
