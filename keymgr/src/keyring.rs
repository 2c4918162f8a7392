//! Seals and opens one path's packets with AES-GCM, across key changes. A session's control packets
//! have a keyring too.
//!
//! The packet number and the replay window belong to the path and outlast its keys. A new key is
//! used for sending only when the peer is known to hold it.

use std::sync::atomic::AtomicU8;

use senic_aead::{Library, Nonce};
use senic_wire::{
    Cipher, DropReason, HEADER_LEN, Header, KeyIndex, Kind, PacketNumber, Protection, TAG_LEN,
};

use crate::replay::ReplayWindow;

/// Bytes that one key may seal: 2³⁴ AES blocks, within the 2³⁴·⁵ that TLS 1.3 allows
/// (RFC 8446, section 5.5). A new key is due at a quarter of this, which leaves 16 s for the
/// handshake at 100 Gb/s.
pub const USAGE_LIMIT: u64 = 1 << 38;

/// A path's keys for both directions, from one session.
pub struct KeyPair {
    /// The key for the packets that this node sends.
    pub(crate) sealing: Key,
    /// The key index, chosen by the peer, in the header of the packets that this node sends.
    pub(crate) remote: KeyIndex,
    /// The key for the packets that this node receives.
    pub(crate) opening: Key,
    /// The key index, chosen by this node, in the header of the packets that it receives.
    pub(crate) local: KeyIndex,
}

/// A path's previous, current and next keys, with its packet number and its replay window.
pub struct Keyring {
    /// The type of the packets that this keyring seals: data or control.
    kind: Kind,
    /// The keys in use; `None` until the first are adopted. They are stored inline, because with
    /// many peers each further page that a packet touches costs as much as its AES.
    current: Option<KeyPair>,
    /// Keys that have been offered to the peer, which has not used them yet.
    next: Option<Box<KeyPair>>,
    /// The keys before the last change, kept to open packets that were in flight then.
    previous: Option<Box<KeyPair>>,
    /// The number of the next packet to be sealed.
    next_number: PacketNumber,
    /// Bytes sealed with the current key.
    sealed_bytes: u64,
    /// The value of `sealed_bytes` at which the current key stops sealing.
    limit: u64,
    replay_window: ReplayWindow,
}

/// A received packet that is authentic and not a replay.
pub struct Opened<'a> {
    /// The plaintext between the header and the tag.
    pub body: &'a [u8],
    /// Whether this was the peer's first packet under the offered keys, which are now current.
    pub changed_keys: bool,
}

impl Keyring {
    /// A keyring without keys, for packets of `kind` numbered from `first`. Each key seals about
    /// `limit` bytes at most, and never more than [`USAGE_LIMIT`] allows.
    pub fn new(kind: Kind, first: PacketNumber, limit: u64) -> Self {
        Self {
            kind,
            current: None,
            next: None,
            previous: None,
            next_number: first,
            sealed_bytes: 0,
            limit: limit.min(USAGE_LIMIT),
            replay_window: ReplayWindow::default(),
        }
    }

    /// Makes `keys` current at once. The peer must be known to hold them.
    pub fn adopt(&mut self, mut keys: Box<KeyPair>) {
        match &mut self.current {
            Some(current) => {
                std::mem::swap(current, &mut keys);
                self.previous = Some(keys);
            }
            None => self.current = Some(*keys),
        }
        self.next = None;
        self.sealed_bytes = 0;
    }

    /// Stores `keys`, to become current when the first packet under them arrives.
    pub fn offer(&mut self, keys: Box<KeyPair>) {
        self.next = Some(keys);
    }

    pub fn forget_previous(&mut self) {
        self.previous = None;
    }

    /// Whether there is a current key that has not reached its usage limit.
    #[inline]
    pub fn can_seal(&self) -> bool {
        self.current.is_some() && self.sealed_bytes < self.limit
    }

    /// Whether the current key has sealed a quarter of its limit, so that a new handshake is due.
    #[inline]
    pub fn needs_rekey(&self) -> bool {
        self.sealed_bytes >= self.limit / 4
    }

    /// Seals a packet in place, and returns its number. `packet` is the body, with room for the
    /// header before it and the tag after it. Returns `None` unless [`can_seal`](Self::can_seal),
    /// and the packet must not be sent then.
    #[inline]
    #[must_use]
    pub fn seal(&mut self, protection: Protection, packet: &mut [u8]) -> Option<PacketNumber> {
        self.seal_with_tail(protection, packet, &[])
    }

    /// Whether [`seal_with_tail`](Self::seal_with_tail) is faster than a copy and then `seal`.
    #[inline]
    pub fn seals_out_of_place(&self) -> bool {
        self.current.as_ref().is_some_and(|keys| keys.sealing.aead.seals_out_of_place())
    }

    /// Like [`seal`](Self::seal), but the body's last bytes are read from `tail`, which another
    /// process may be changing. Fails if there is a tail and `protection` does not encrypt it.
    #[inline]
    #[must_use]
    pub fn seal_with_tail(
        &mut self,
        protection: Protection,
        packet: &mut [u8],
        tail: &[AtomicU8],
    ) -> Option<PacketNumber> {
        let keys = self.current.as_ref().filter(|_| self.sealed_bytes < self.limit)?;
        let number = self.next_number;
        self.next_number.0 = number.0.checked_add(1)?;
        self.sealed_bytes += packet.len() as u64;

        let (rest, tag) = packet.split_last_chunk_mut::<TAG_LEN>()?;
        *rest.first_chunk_mut()? =
            Header { kind: self.kind, protection, index: keys.remote, number }.to_bytes();
        #[cfg(feature = "audit")]
        keys.sealing.fingerprint.record(number.0);
        let (clear, secret) = rest.split_at_mut(clear_len(protection, rest.len()));
        *tag = keys.sealing.aead.seal(nonce(number), clear, secret, tail)?;
        Some(number)
    }

    /// Verifies and decrypts `packet` in place. `header` must have been parsed from it. A packet
    /// that is rejected leaves the keyring unchanged.
    #[inline]
    pub fn open<'a>(
        &mut self,
        header: Header,
        packet: &'a mut [u8],
    ) -> Result<Opened<'a>, DropReason> {
        let has_index = |keys: &&KeyPair| keys.local == header.index;
        let offered = self.next.as_deref().filter(has_index);
        let changed_keys = offered.is_some();
        let keys = offered
            .or_else(|| self.current.as_ref().filter(has_index))
            .or_else(|| self.previous.as_deref().filter(has_index))
            .ok_or(DropReason::UnknownKey)?;

        let end = packet.len().checked_sub(TAG_LEN).filter(|&end| end >= HEADER_LEN);
        let end = end.ok_or(DropReason::Malformed)?;
        let (clear, sealed) = packet.split_at_mut(clear_len(header.protection, end));
        if !keys.opening.aead.open(nonce(header.number), clear, sealed) {
            return Err(DropReason::BadTag);
        }
        // The replay check follows the tag check, so that a forgery is never counted as a replay.
        self.replay_window.admit(header.number)?;
        if changed_keys && let Some(keys) = self.next.take() {
            self.adopt(keys);
        }
        Ok(Opened { body: &packet[HEADER_LEN..end], changed_keys })
    }
}

/// An AES-GCM key. It is not `Clone`, because two copies could seal with the same packet number.
pub(crate) struct Key {
    aead: senic_aead::Key,
    #[cfg(feature = "audit")]
    fingerprint: crate::audit::Fingerprint,
}

impl Key {
    pub(crate) fn new(library: Library, cipher: Cipher, bytes: &[u8; 32]) -> Self {
        Self {
            aead: senic_aead::Key::new(library, cipher, bytes),
            #[cfg(feature = "audit")]
            fingerprint: crate::audit::Fingerprint::of(&bytes[..16]),
        }
    }
}

/// How many of the `len` bytes before a packet's tag stay unencrypted.
#[inline]
fn clear_len(protection: Protection, len: usize) -> usize {
    match protection {
        Protection::Encrypt => HEADER_LEN,
        Protection::Authenticate => len,
    }
}

#[inline]
fn nonce(number: PacketNumber) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&number.0.to_be_bytes());
    bytes
}
