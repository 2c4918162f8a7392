//! Reads the key files, chooses the cipher's library, and turns a peer's configuration entry into
//! what the handshake needs.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_config::{Config, Peer};
use senic_keymgr::{
    CipherLibrary, Credentials, Identity, KeyFileError, MAX_KEY_FILE, PeerAuthenticator, Secret,
};
use senic_transport::PeerSetup;
use zeroize::Zeroizing;

use crate::with_context;

/// Reads the node's identity and the cluster's secrets. If no key file is configured, the identity
/// is `current`, or a newly generated one if that is `None`.
pub(crate) fn load(config: &Config, current: Option<&Arc<Identity>>) -> io::Result<Credentials> {
    let identity = match (&config.key_file, current) {
        (Some(file), _) => read_key_file(file, Identity::from_text)?.into(),
        (None, Some(current)) => current.clone(),
        (None, None) => Identity::generate(&mut UnwrapErr(SysRng)).into(),
    };
    let secrets = config.secret_files.iter().map(|file| read_key_file(file, Secret::from_text));
    Ok(Credentials { identity, secrets: secrets.collect::<io::Result<_>>()? })
}

/// The configured implementation of AES-GCM, or else the fastest.
pub(crate) fn cipher_library(config: &Config) -> io::Result<CipherLibrary> {
    let wanted = config.cipher_library.map(|library| match library {
        senic_config::CipherLibrary::Ring => "ring",
        senic_config::CipherLibrary::IpsecMb => "ipsec-mb",
    });
    let mut available = CipherLibrary::available().iter().copied();
    available.find(|library| wanted.is_none_or(|name| name == library.name())).ok_or_else(|| {
        io::Error::other(format!(
            "cipher_library: {} is not installed, or fails its test on this CPU; leave the key out",
            wanted.unwrap_or("ring")
        ))
    })
}

/// Reads and parses a key file. Fails if its mode gives the group or other users any access.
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
    read().map_err(|error| with_context(format_args!("key file {}", file.display()), error))
}

/// Builds the transport's description of a peer, with the authenticator for its handshakes.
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

/// Hashes a peer's entry, for the peer list digest. Nodes compare that digest, so the text that is
/// hashed here is part of the protocol.
pub(crate) fn digest(Peer { name, public_keys, addresses, tunnel_ips }: &Peer) -> u64 {
    let mut fields: Vec<_> = public_keys.iter().map(ToString::to_string).collect();
    fields.extend(addresses.iter().map(ToString::to_string));
    fields.extend(tunnel_ips.iter().map(ToString::to_string));
    fields.sort_unstable();
    senic_keymgr::digest(format!("{name} {}", fields.join(" ")).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peer_digest_hashes_the_name_and_the_sorted_fields() {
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
