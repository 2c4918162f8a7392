//! Decides which credentials identify a peer, and provides the cheap check that a handshake packet
//! must pass before any Diffie-Hellman is spent on it.
//!
//! Two MACs end each handshake packet. A forger cannot compute the second: its key needs the
//! cluster secret or, where there is none, one of the two nodes' private keys. The first only tells
//! the operator which setting is wrong. Neither takes part in the security of the session, which
//! rests on Noise alone.
//!
//! While a public key or a secret is being replaced, an authenticator has two sets of MAC keys, and
//! accepts a packet under either.

use ring::{hkdf, hmac};
use senic_wire::{DropReason, Name, PublicKey};
use subtle::ConstantTimeEq;

use crate::{ControlPacket, Credentials, Secret};

/// Bytes in one MAC, which is a truncated HMAC-SHA256.
const MAC_LEN: usize = 16;

/// Bytes of the two MACs that end a handshake packet.
pub const MACS_LEN: usize = 2 * MAC_LEN;

/// Authenticates the handshakes of one peer, with keys that are computed in advance.
pub struct PeerAuthenticator {
    /// The peer's configured public keys. If there are none, any key is accepted from a peer that
    /// holds a cluster secret.
    public_keys: Vec<PublicKey>,
    /// One set for each cluster secret or, if there is no secret, for each of the peer's public
    /// keys.
    pub(crate) mac_keys: Vec<MacKeys>,
}

/// The keys for the MACs on handshake packets, all derived from one `source`.
pub(crate) struct MacKeys {
    pub(crate) source: KeySource,
    /// The keys for the first and the second MAC of packets to the peer.
    outgoing: [hmac::Key; 2],
    /// The keys for the first and the second MAC of packets from the peer.
    incoming: [hmac::Key; 2],
}

/// What a set of MAC keys is derived from: one of the peer's public keys, or a cluster secret.
pub(crate) enum KeySource {
    Key(PublicKey),
    Secret(Secret),
}

/// What a peer authenticated with in a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerCredential {
    /// The peer's static public key.
    pub key: PublicKey,
    /// A digest of the cluster secret, which is enough to tell this node's secrets apart. `None` if
    /// no secret was used.
    secret: Option<u64>,
}

/// A configured public key is a point of low order, so its Diffie-Hellman result would be no
/// secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("no node can have this public key; use the one that `senicctl key generate` printed")]
pub struct WeakKey;

impl PeerAuthenticator {
    /// Builds the authenticator that the node named `own` uses for the node named `peer`, whose
    /// public keys are `keys`. With neither a secret nor a key, it rejects every packet.
    pub fn new(
        credentials: &Credentials,
        [own, peer]: [Name; 2],
        keys: &[PublicKey],
    ) -> Result<Self, WeakKey> {
        let Credentials { identity, secrets } = credentials;
        let by_key = |&key: &PublicKey| {
            let shared = identity.secret.diffie_hellman(&key.0.into());
            let to = |to: PublicKey| [derive(&[], &[&to.0]), derive(shared.as_bytes(), &[&to.0])];
            let (outgoing, incoming) = (to(key), to(identity.public_key()));
            let mac_keys = MacKeys { source: KeySource::Key(key), outgoing, incoming };
            shared.was_contributory().then_some(mac_keys).ok_or(WeakKey)
        };
        let by_secret = |secret: &Secret| {
            let keys = |from, to| [derive(&**secret.0, &[]), derive_for_names(secret, [from, to])];
            let (outgoing, incoming) = (keys(own, peer), keys(peer, own));
            MacKeys { source: KeySource::Secret(secret.clone()), outgoing, incoming }
        };
        let mut mac_keys = keys.iter().map(by_key).collect::<Result<_, _>>()?;
        if !secrets.is_empty() {
            mac_keys = secrets.iter().map(by_secret).collect();
        }
        Ok(Self { public_keys: keys.into(), mac_keys })
    }

    /// Whether `credential` is acceptable now, so that a session that began with it may continue.
    pub fn admits(&self, credential: PeerCredential) -> bool {
        (self.public_keys.is_empty() || self.public_keys.contains(&credential.key))
            && self.mac_keys.iter().any(|mac_keys| mac_keys.accepts(credential))
    }

    /// Verifies a handshake packet's MACs, and returns the index of the set of MAC keys that they
    /// match. On failure it prefers the reason from a set whose first MAC matched, which is the
    /// more specific.
    pub fn check(&self, packet: &[u8]) -> Result<usize, DropReason> {
        let mut best_reason = None;
        for (index, mac_keys) in self.mac_keys.iter().enumerate() {
            match mac_keys.check(packet) {
                Ok(_) => return Ok(index),
                Err(reason @ (DropReason::WrongKey | DropReason::WrongName)) => {
                    best_reason = Some(reason)
                }
                Err(reason) => best_reason = best_reason.or(Some(reason)),
            }
        }
        Err(best_reason.unwrap_or(DropReason::WrongKey))
    }

    /// Whether a handshake packet looks as if the node named `from` has made it for this authenticator's
    /// peer, which is named `to`. Anybody can make it look so: this serves only to explain a mistake.
    pub fn is_for_peer(&self, [from, to]: [Name; 2], packet: &[u8]) -> bool {
        let Some((message, macs)) = packet.split_last_chunk::<MACS_LEN>() else { return false };
        let (first, second) = macs.split_at(MAC_LEN);
        self.mac_keys.iter().any(|mac_keys| match &mac_keys.source {
            KeySource::Key(_) => is_valid(&mac_keys.outgoing[0], message, first),
            KeySource::Secret(secret) => {
                is_valid(&derive_for_names(secret, [from, to]), message, second)
            }
        })
    }
}

impl MacKeys {
    /// The credential of a peer that has authenticated with `key` under these MAC keys.
    pub(crate) fn credential(&self, key: PublicKey) -> PeerCredential {
        match &self.source {
            KeySource::Key(_) => PeerCredential { key, secret: None },
            KeySource::Secret(secret) => PeerCredential { key, secret: Some(secret.fingerprint()) },
        }
    }

    /// Whether these MAC keys come from the credential's secret or, if it has none, from its public
    /// key.
    pub(crate) fn accepts(&self, credential: PeerCredential) -> bool {
        self.credential(credential.key) == credential
            && !matches!(self.source, KeySource::Key(key) if key != credential.key)
    }

    pub(crate) fn add_macs(&self, mut packet: ControlPacket) -> ControlPacket {
        for mac in self.outgoing.each_ref().map(|key| hmac::sign(key, &packet)) {
            packet.extend(mac.as_ref()[..MAC_LEN].iter().copied());
        }
        packet
    }

    /// Verifies both MACs, and returns the packet without them.
    pub(crate) fn check<'a>(&self, packet: &'a [u8]) -> Result<&'a [u8], DropReason> {
        let (message, macs) = packet.split_last_chunk::<MACS_LEN>().ok_or(DropReason::Malformed)?;
        let reasons = match self.source {
            KeySource::Key(_) => [DropReason::WrongRecipient, DropReason::WrongKey],
            KeySource::Secret(_) => [DropReason::WrongSecret, DropReason::WrongName],
        };
        for ((key, mac), reason) in self.incoming.iter().zip(macs.chunks(MAC_LEN)).zip(reasons) {
            if !is_valid(key, message, mac) {
                return Err(reason);
            }
        }
        Ok(message)
    }
}

fn is_valid(key: &hmac::Key, message: &[u8], mac: &[u8]) -> bool {
    hmac::sign(key, message).as_ref()[..MAC_LEN].ct_eq(mac).into()
}

/// The key for the second MAC of packets from the first of these nodes to the second.
fn derive_for_names(secret: &Secret, [from, to]: [Name; 2]) -> hmac::Key {
    derive(&**secret.0, &[from.as_str().as_bytes(), b" ", to.as_str().as_bytes()])
}

/// Derives a MAC key with HKDF-SHA256. The salt is part of the protocol.
fn derive(secret: &[u8], info: &[&[u8]]) -> hmac::Key {
    let key = hkdf::Salt::new(hkdf::HKDF_SHA256, b"senic gate").extract(secret);
    #[expect(clippy::expect_used, reason = "fails only for outputs of over 8 KB")]
    key.expand(info, hmac::HMAC_SHA256).expect("short output").into()
}

#[cfg(feature = "audit")]
impl PeerAuthenticator {
    /// Appends valid MACs to `message`, so that a fuzzer's bytes reach the code behind the MAC
    /// check. Returns `None` if the result would be too long for a packet, or there are no MAC
    /// keys.
    pub fn add_macs(&self, message: &[u8]) -> Option<ControlPacket> {
        let packet = ControlPacket::try_from(message).ok()?;
        let mac_keys = self.mac_keys.first().filter(|_| packet.remaining_capacity() >= MACS_LEN)?;
        Some(mac_keys.add_macs(packet))
    }
}
