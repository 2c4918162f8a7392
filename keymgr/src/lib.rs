//! Keys, from a node's identity down to a sealed packet.
//!
//! A node's [`Credentials`] and a peer's [`PeerAuthenticator`] run a handshake ([`Initiator`], [`Responder`])
//! that yields a [`Session`]. The session derives a [`KeyPair`] for each path, and the path's
//! [`Keyring`] seals and opens its packets.
//!
//! No key and nonce pair is used twice, because of three rules that the types enforce:
//! a session comes from a fresh ephemeral key and cannot be cloned; it hands out each serial
//! once, as a [`PendingKey`] that deriving a key uses up; and the derived key moves into one keyring,
//! whose counter only grows.
//!
//! There is no I/O here: randomness is an argument, and time is the caller's business.

#[cfg(feature = "audit")]
pub mod audit;
mod authenticator;
mod handshake;
mod identity;
mod keyring;
mod noise;
mod replay;
mod session;

pub use authenticator::{MACS_LEN, PeerAuthenticator, PeerCredential, WeakKey};
pub use handshake::{Attempt, Completed, Initiator, Responder};
pub use identity::{Credentials, Identity, KeyFileError, MAX_KEY_FILE, Secret};
pub use keyring::{KeyPair, Keyring, Opened, USAGE_LIMIT};
pub use session::{PendingKey, Session};

/// A whole handshake or control packet.
pub type ControlPacket = arrayvec::ArrayVec<u8, { senic_wire::limits::MAX_CONTROL_PACKET }>;

/// The first eight bytes of SHA-256.
pub fn digest(bytes: &[u8]) -> u64 {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    u64::from_be_bytes(std::array::from_fn(|place| hash.as_ref()[place]))
}

#[cfg(test)]
mod tests;
