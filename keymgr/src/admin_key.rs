//! An administrator's Ed25519 key, which signs a cluster's membership list.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::CryptoRng;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use senic_wire::PublicKey;
use zeroize::Zeroizing;

use crate::KeyFileError;
use crate::identity::{KeyBytes, decode, encode, random};

/// The start of the key's file, which otherwise has the format of a node's private key.
const LABEL: &str = "senic-admin-key-v";

/// The seed of the key pair.
pub struct AdminKey(KeyBytes);

/// A signature with the key that has made it. As text it is those two in base64, the key first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub signer: PublicKey,
    bytes: Vec<u8>,
}

impl AdminKey {
    pub fn generate(rng: &mut dyn CryptoRng) -> Self {
        Self(random(rng))
    }

    pub fn from_text(text: &str) -> Result<Self, KeyFileError> {
        decode(LABEL, text, KeyFileError::NotAnAdminKey).map(Self)
    }

    pub fn to_text(&self) -> Zeroizing<String> {
        encode(LABEL, &self.0)
    }

    pub fn public_key(&self) -> PublicKey {
        let pair = self.key_pair();
        PublicKey(std::array::from_fn(|index| pair.public_key().as_ref()[index]))
    }

    pub fn sign(&self, message: &[u8]) -> Signature {
        let bytes = self.key_pair().sign(message).as_ref().into();
        Signature { signer: self.public_key(), bytes }
    }

    fn key_pair(&self) -> Ed25519KeyPair {
        #[expect(clippy::expect_used, reason = "fails only for a seed of another length")]
        Ed25519KeyPair::from_seed_unchecked(&**self.0).expect("32 bytes")
    }
}

impl Signature {
    pub fn parse(text: &str) -> Option<Self> {
        let (signer, bytes) = text.split_once(' ')?;
        Some(Self { signer: signer.parse().ok()?, bytes: BASE64_STANDARD.decode(bytes).ok()? })
    }

    /// Whether `signer` has signed this message.
    pub fn covers(&self, message: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.signer.0).verify(message, &self.bytes).is_ok()
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.signer, BASE64_STANDARD.encode(&self.bytes))
    }
}
