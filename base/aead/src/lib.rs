//! AES-GCM from the fastest library that the machine has.
//!
//! The `ring` crate is always there. Intel's ipsec-mb is used if it is installed, gives the right
//! answers and is faster. Which of the two is faster depends on the CPU, so [`Library::available`]
//! times them.

mod ipsec_mb;
mod selection;

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, UnboundKey};
use senic_wire::{Cipher, TAG_LEN};

/// An AES-GCM nonce. The caller must never seal twice with one key and nonce.
pub type Nonce = [u8; 12];

/// An AES-GCM authentication tag.
pub type Tag = [u8; TAG_LEN];

/// An implementation of AES-GCM. The default is the `ring` crate.
#[derive(Clone, Copy, Default)]
pub struct Library(Option<&'static ipsec_mb::Variant>);

impl Library {
    /// The library's name in the configuration.
    pub fn name(self) -> &'static str {
        if self.0.is_some() { "ipsec-mb" } else { "ring" }
    }
}

impl std::fmt::Debug for Library {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// An expanded AES-GCM key.
pub struct Key(Expanded);

#[expect(clippy::large_enum_variant, reason = "a pointer would cost each packet a cache miss")]
enum Expanded {
    Ring(LessSafeKey),
    IpsecMb(ipsec_mb::Key),
}

impl Key {
    /// AES-128 uses the first half of `bytes`.
    pub fn new(library: Library, cipher: Cipher, bytes: &[u8; 32]) -> Self {
        if let Some(variant) = library.0 {
            return Self(Expanded::IpsecMb(ipsec_mb::Key::new(variant, cipher, bytes)));
        }
        let algorithm = match cipher {
            Cipher::Aes256 => &AES_256_GCM,
            Cipher::Aes128 => &AES_128_GCM,
        };
        #[expect(clippy::expect_used, reason = "fails only for a key of another length")]
        let key = UnboundKey::new(algorithm, &bytes[..algorithm.key_len()]).expect("its length");
        Self(Expanded::Ring(LessSafeKey::new(key)))
    }

    /// Whether [`seal`](Self::seal) encrypts a `tail` where it lies. If not, a caller that has a
    /// fast way to copy the tail into the body should use that.
    #[inline]
    pub fn seals_out_of_place(&self) -> bool {
        matches!(self.0, Expanded::IpsecMb(_))
    }

    /// Encrypts `body` in place, and returns the tag over it and `aad`. The plaintext's last bytes are
    /// read from `tail`, in place of as many at the end of `body`. Another thread may be changing
    /// them, and the tag still matches the ciphertext. Returns `None` if `tail` is the longer.
    #[inline]
    #[must_use]
    pub fn seal(
        &self,
        nonce: Nonce,
        aad: &[u8],
        body: &mut [u8],
        tail: &[AtomicU8],
    ) -> Option<Tag> {
        let head_len = body.len().checked_sub(tail.len())?;
        match &self.0 {
            Expanded::IpsecMb(key) => key.seal(&nonce, aad, body, tail),
            Expanded::Ring(key) => {
                copy_shared(tail, &mut body[head_len..]);
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce);
                let tag = key.seal_in_place_separate_tag(nonce, Aad::from(aad), body).ok()?;
                tag.as_ref().try_into().ok()
            }
        }
    }

    /// Decrypts `sealed`, which is a body and then its tag, in place. Returns whether the tag is
    /// right. If it is not, the body holds bytes that nobody may use.
    #[inline]
    #[must_use]
    pub fn open(&self, nonce: Nonce, aad: &[u8], sealed: &mut [u8]) -> bool {
        match &self.0 {
            Expanded::IpsecMb(key) => sealed
                .split_last_chunk_mut()
                .is_some_and(|(body, tag)| key.open(&nonce, aad, body, tag)),
            Expanded::Ring(key) => {
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce);
                key.open_in_place(nonce, Aad::from(aad), sealed).is_ok()
            }
        }
    }
}

/// Copies as many bytes as both slices have.
#[inline]
fn copy_shared(from: &[AtomicU8], to: &mut [u8]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from.load(Relaxed));
}

#[cfg(test)]
mod tests;
