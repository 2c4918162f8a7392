//! Key management, from a node's identity down to a sealed (encrypted and authenticated) packet.
//!
//! With a node's [`Credentials`] and its [`PeerAuthenticator`] for a peer, an [`Initiator`] or a
//! [`Responder`] runs a handshake that yields a [`Session`]. The session derives a [`KeyPair`] for
//! each path, and the path's [`Keyring`] seals and opens its packets.
//!
//! No key and nonce pair is used twice, because of three rules that the types enforce. A session
//! comes from a fresh ephemeral key and cannot be cloned. It hands out each serial once, as a
//! [`PendingKey`] that making a key pair consumes. And the key pair moves into one keyring, whose
//! packet number only grows.
//!
//! This crate does no I/O: randomness is an argument, and the caller keeps the timers.

mod admin_key;
#[cfg(feature = "audit")]
pub mod audit;
mod authenticator;
mod handshake;
mod identity;
mod keyring;
mod noise;
mod replay;
mod session;

pub use admin_key::{AdminKey, Signature};
pub use authenticator::{MACS_LEN, PeerAuthenticator, PeerCredential, WeakKey};
pub use handshake::{Attempt, Completed, Initiator, Responder};
pub use identity::{Credentials, Identity, KeyFileError, MAX_KEY_FILE, Secret};
pub use keyring::{KeyPair, Keyring, Opened, USAGE_LIMIT};
pub use senic_aead::Library as CipherLibrary;
pub use session::{PendingKey, Session};

/// A whole handshake or control packet.
pub type ControlPacket = arrayvec::ArrayVec<u8, { senic_wire::limits::MAX_CONTROL_PACKET }>;

/// The first eight bytes of the SHA-256 of `bytes`, as a big-endian integer.
pub fn digest(bytes: &[u8]) -> u64 {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    u64::from_be_bytes(std::array::from_fn(|index| hash.as_ref()[index]))
}

#[cfg(test)]
mod tests;
