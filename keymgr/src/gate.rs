//! The cheap check that a handshake packet passes before any Diffie-Hellman is spent on it.
//!
//! Two MACs end the packet. The first is keyed with the recipient's public key, and serves only
//! to tell the operator which of two configurations holds the wrong key. The second is keyed
//! with a secret that only this pair of nodes can compute, so a forger cannot pass. Neither takes
//! part in the security of the session, which rests on Noise alone.

use ring::{hkdf, hmac};
use senic_wire::{DropReason, PublicKey};
use subtle::ConstantTimeEq;

use crate::{ControlPacket, Identity};

const MAC_LEN: usize = 16;

/// Bytes that [`Gate::stamp`] appends.
pub(crate) const STAMP_LEN: usize = 2 * MAC_LEN;

/// What this node precomputes about one peer.
pub struct Gate {
    pub(crate) peer: PublicKey,
    outgoing: [hmac::Key; 2],
    incoming: [hmac::Key; 2],
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("no node can have this public key; use the one that `senicctl key generate` printed")]
pub struct WeakKey;

impl Gate {
    pub fn new(identity: &Identity, peer: PublicKey) -> Result<Self, WeakKey> {
        let shared = identity.secret.diffie_hellman(&peer.0.into());
        if !shared.was_contributory() {
            return Err(WeakKey);
        }
        let keys = |recipient: PublicKey| {
            [&[][..], shared.as_bytes()].map(|secret| {
                let key = hkdf::Salt::new(hkdf::HKDF_SHA256, b"senic gate").extract(secret);
                let info = [&recipient.0[..]];
                #[expect(clippy::expect_used, reason = "fails only for outputs of over 8 KB")]
                key.expand(&info, hmac::HMAC_SHA256).expect("short output").into()
            })
        };
        Ok(Self { peer, outgoing: keys(peer), incoming: keys(identity.public_key()) })
    }

    pub(crate) fn stamp(&self, packet: &mut ControlPacket) {
        for mac in self.outgoing.each_ref().map(|key| hmac::sign(key, packet)) {
            packet.extend(mac.as_ref()[..MAC_LEN].iter().copied());
        }
    }

    /// Returns the packet without its MACs.
    pub fn check<'a>(&self, packet: &'a [u8]) -> Result<&'a [u8], DropReason> {
        let (message, macs) =
            packet.split_last_chunk::<STAMP_LEN>().ok_or(DropReason::Malformed)?;
        let reasons = [DropReason::WrongRecipient, DropReason::WrongKey];
        for ((key, mac), reason) in self.incoming.iter().zip(macs.chunks(MAC_LEN)).zip(reasons) {
            if hmac::sign(key, message).as_ref()[..MAC_LEN].ct_ne(mac).into() {
                return Err(reason);
            }
        }
        Ok(message)
    }
}
