//! Whom a node takes for one of its peers, and the cheap check that a handshake packet passes
//! before any Diffie-Hellman is spent on it.
//!
//! Two MACs end the packet. A forger cannot make the second: its key needs the cluster's secret
//! or, where there is none, one of the two private keys. The first only tells the operator which
//! setting is wrong. Neither takes part in the security of the session, which rests on Noise alone.
//!
//! While a key or a secret is being replaced, a authenticator has two locks, and either opens it.

use ring::{hkdf, hmac};
use senic_wire::{DropReason, Name, PublicKey};
use subtle::ConstantTimeEq;

use crate::{ControlPacket, Credentials, Secret};

const MAC_LEN: usize = 16;

/// Bytes of the two MACs that end a handshake packet.
pub const MACS_LEN: usize = 2 * MAC_LEN;

/// What this node precomputes about one peer.
pub struct PeerAuthenticator {
    /// With none, any key will do.
    keys: Vec<PublicKey>,
    pub(crate) mac_keys: Vec<MacKeys>,
}

pub(crate) struct MacKeys {
    pub(crate) source: KeySource,
    outgoing: [hmac::Key; 2],
    incoming: [hmac::Key; 2],
}

pub(crate) enum KeySource {
    Key(PublicKey),
    Secret(Secret),
}

/// What a peer has shown in a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerCredential {
    pub key: PublicKey,
    /// A digest, which is enough to tell this node's own secrets apart.
    secret: Option<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("no node can have this public key; use the one that `senicctl key generate` printed")]
pub struct WeakKey;

impl PeerAuthenticator {
    /// With neither a secret nor a key, nobody passes.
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
            let lock = MacKeys { source: KeySource::Key(key), outgoing, incoming };
            shared.was_contributory().then_some(lock).ok_or(WeakKey)
        };
        let by_secret = |secret: &Secret| {
            let keys = |from: Name, to: Name| {
                let names = [from.as_str().as_bytes(), b" ", to.as_str().as_bytes()];
                [derive(&**secret.0, &[]), derive(&**secret.0, &names)]
            };
            let (outgoing, incoming) = (keys(own, peer), keys(peer, own));
            MacKeys { source: KeySource::Secret(secret.clone()), outgoing, incoming }
        };
        let mut mac_keys = keys.iter().map(by_key).collect::<Result<_, _>>()?;
        if !secrets.is_empty() {
            mac_keys = secrets.iter().map(by_secret).collect();
        }
        Ok(Self { keys: keys.into(), mac_keys })
    }

    /// Whether a session that began with this proof could begin now.
    pub fn admits(&self, proof: PeerCredential) -> bool {
        (self.keys.is_empty() || self.keys.contains(&proof.key))
            && self.mac_keys.iter().any(|lock| lock.fits(proof))
    }

    /// Returns the place of the lock that the packet opens.
    pub fn check(&self, packet: &[u8]) -> Result<usize, DropReason> {
        let mut nearest = None;
        for (place, lock) in self.mac_keys.iter().enumerate() {
            match lock.check(packet) {
                Ok(_) => return Ok(place),
                Err(reason @ (DropReason::WrongKey | DropReason::WrongName)) => {
                    nearest = Some(reason)
                }
                Err(reason) => nearest = nearest.or(Some(reason)),
            }
        }
        Err(nearest.unwrap_or(DropReason::WrongKey))
    }
}

impl MacKeys {
    pub(crate) fn proof(&self, key: PublicKey) -> PeerCredential {
        match &self.source {
            KeySource::Key(_) => PeerCredential { key, secret: None },
            KeySource::Secret(secret) => PeerCredential { key, secret: Some(secret.fingerprint()) },
        }
    }

    pub(crate) fn fits(&self, proof: PeerCredential) -> bool {
        self.proof(proof.key) == proof
            && !matches!(self.source, KeySource::Key(key) if key != proof.key)
    }

    pub(crate) fn add_macs(&self, mut packet: ControlPacket) -> ControlPacket {
        for mac in self.outgoing.each_ref().map(|key| hmac::sign(key, &packet)) {
            packet.extend(mac.as_ref()[..MAC_LEN].iter().copied());
        }
        packet
    }

    /// Returns the packet without its MACs.
    pub(crate) fn check<'a>(&self, packet: &'a [u8]) -> Result<&'a [u8], DropReason> {
        let (message, macs) = packet.split_last_chunk::<MACS_LEN>().ok_or(DropReason::Malformed)?;
        let reasons = match self.source {
            KeySource::Key(_) => [DropReason::WrongRecipient, DropReason::WrongKey],
            KeySource::Secret(_) => [DropReason::WrongSecret, DropReason::WrongName],
        };
        for ((key, mac), reason) in self.incoming.iter().zip(macs.chunks(MAC_LEN)).zip(reasons) {
            if hmac::sign(key, message).as_ref()[..MAC_LEN].ct_ne(mac).into() {
                return Err(reason);
            }
        }
        Ok(message)
    }
}

fn derive(secret: &[u8], info: &[&[u8]]) -> hmac::Key {
    let key = hkdf::Salt::new(hkdf::HKDF_SHA256, b"senic gate").extract(secret);
    #[expect(clippy::expect_used, reason = "fails only for outputs of over 8 KB")]
    key.expand(info, hmac::HMAC_SHA256).expect("short output").into()
}

#[cfg(feature = "audit")]
impl PeerAuthenticator {
    /// Lets a fuzzer's bytes past the MACs. Gives nothing if they are too long for a packet.
    pub fn add_macs(&self, message: &[u8]) -> Option<ControlPacket> {
        let packet = ControlPacket::try_from(message).ok()?;
        let lock = self.mac_keys.first().filter(|_| packet.remaining_capacity() >= MACS_LEN)?;
        Some(lock.add_macs(packet))
    }
}
