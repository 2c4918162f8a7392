//! From key files and a peer's entry to what the handshake needs.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_config::{Config, Peer};
use senic_keymgr::{Credentials, Identity, KeyFileError, MAX_KEY_FILE, PeerAuthenticator, Secret};
use senic_transport::PeerSetup;
use zeroize::Zeroizing;

use crate::about;

/// Without a key file, the identity is `current` or else a new one.
pub(crate) fn load(config: &Config, current: Option<&Arc<Identity>>) -> io::Result<Credentials> {
    let identity = match (&config.key_file, current) {
        (Some(file), _) => read_key_file(file, Identity::from_text)?.into(),
        (None, Some(current)) => current.clone(),
        (None, None) => Identity::generate(&mut UnwrapErr(SysRng)).into(),
    };
    let secrets = config.secret_files.iter().map(|file| read_key_file(file, Secret::from_text));
    Ok(Credentials { identity, secrets: secrets.collect::<io::Result<_>>()? })
}

fn read_key_file<T>(file: &Path, parse: fn(&str) -> Result<T, KeyFileError>) -> io::Result<T> {
    let read = || {
        let text = Zeroizing::new(senic_config::read_text(file, MAX_KEY_FILE)?);
        let key = parse(&text).map_err(io::Error::other)?;
        match file.metadata()?.permissions().mode() & 0o777 {
            mode if mode & 0o077 == 0 => Ok(key),
            mode => Err(io::Error::other(format!(
                "its mode {mode:o} lets others read or change it; run `chmod 600` on it"
            ))),
        }
    };
    read().map_err(|error| about(format_args!("key file {}", file.display()), error))
}

pub(crate) fn peer_setup(
    config: &Config,
    credentials: &Credentials,
    peer: &Peer,
) -> io::Result<PeerSetup> {
    let authenticator =
        PeerAuthenticator::new(credentials, [config.name, peer.name], &peer.public_keys);
    let authenticator =
        authenticator.map_err(|weak| io::Error::other(format!("peer {}: {weak}", peer.name)))?;
    Ok(PeerSetup {
        name: peer.name,
        authenticator,
        addresses: peer.addresses.clone(),
        digest: digest(peer),
    })
}

/// Nodes compare it, so its input is part of the protocol.
pub(crate) fn digest(Peer { name, public_keys, addresses, tunnel_ips }: &Peer) -> u64 {
    let mut words: Vec<_> = public_keys.iter().map(ToString::to_string).collect();
    words.extend(addresses.iter().map(ToString::to_string));
    words.extend(tunnel_ips.iter().map(ToString::to_string));
    words.sort_unstable();
    senic_keymgr::digest(format!("{name} {}", words.join(" ")).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entrys_digest_is_that_of_its_sorted_words() {
        let peer = Peer {
            name: "b".parse().unwrap(),
            public_keys: Vec::new(),
            addresses: ["[fd00::2]:9", "10.77.0.2:7364"].map(|text| text.parse().unwrap()).into(),
            tunnel_ips: vec!["10.78.0.2".parse().unwrap()],
        };
        assert_eq!(
            digest(&peer),
            senic_keymgr::digest(b"b 10.77.0.2:7364 10.78.0.2/32 [fd00::2]:9")
        );
    }
}
