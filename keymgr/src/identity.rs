//! A node's long-term credentials, and the text format of the key files that hold them.
//!
//! No type that holds a private key or a secret implements `Debug` or `Display`, so none can be
//! printed by accident.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::CryptoRng;
use senic_wire::{PublicKey, RELEASE};
use x25519_dalek::StaticSecret;
use zeroize::Zeroizing;

/// The start of a private key's file. The format's version, a colon and the key in base64 follow.
/// The label keeps one kind of key from being mistaken for another.
const KEY_LABEL: &str = "senic-private-key-v";
/// The start of a cluster secret's file, which otherwise has the format of a private key's.
const SECRET_LABEL: &str = "senic-cluster-secret-v";
/// The version of the key files' format.
const VERSION: u16 = 1;

/// Bytes in the largest key file.
pub const MAX_KEY_FILE: u64 = 4000;

/// The 32 bytes of a key. They are boxed so that a move leaves no copy behind, and wiped on drop.
pub(crate) type KeyBytes = Box<Zeroizing<[u8; 32]>>;

/// Everything that a node authenticates itself with.
pub struct Credentials {
    pub identity: Arc<Identity>,
    /// The cluster secrets. A peer must hold one of them, unless the list is empty.
    pub secrets: Vec<Secret>,
}

/// A node's static X25519 key pair.
pub struct Identity {
    pub(crate) secret: Box<StaticSecret>,
    public: PublicKey,
}

/// A cluster secret: a pre-shared key that all nodes of a cluster hold.
#[derive(Clone)]
pub struct Secret(pub(crate) KeyBytes);

/// Why the text of a key file was rejected.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyFileError {
    #[error(
        "this is a bare base64 key, perhaps a public one; name the file that `senicctl key generate` wrote"
    )]
    Public,
    #[error("this is not a private key; make one with `senicctl key generate`")]
    NotAKey,
    #[error("this is not a cluster secret; make one with `senicctl key generate --secret`")]
    NotASecret,
    #[error("this is not an administrator's key; make one with `senicctl key generate --admin`")]
    NotAnAdminKey,
    #[error(
        "its format is version {0}, and senic {RELEASE} reads version {VERSION}; upgrade senic"
    )]
    Version(u16),
}

impl Credentials {
    /// The public key and a digest of each secret. This tells whether credentials have changed,
    /// without revealing a private key or a secret.
    pub fn fingerprint(&self) -> (PublicKey, Vec<u64>) {
        (self.identity.public, self.secrets.iter().map(Secret::fingerprint).collect())
    }
}

impl Identity {
    pub fn generate(rng: &mut dyn CryptoRng) -> Self {
        Self::from_bytes(&random(rng))
    }

    /// Parses a key file's text. White space and a byte-order mark are ignored.
    pub fn from_text(text: &str) -> Result<Self, KeyFileError> {
        decode(KEY_LABEL, text, KeyFileError::NotAKey).map(|bytes| Self::from_bytes(&bytes))
    }

    pub fn to_text(&self) -> Zeroizing<String> {
        encode(KEY_LABEL, self.secret.as_bytes())
    }

    pub fn public_key(&self) -> PublicKey {
        self.public
    }

    fn from_bytes(bytes: &[u8; 32]) -> Self {
        let secret = Box::new(StaticSecret::from(*bytes));
        let public = PublicKey(x25519_dalek::PublicKey::from(&*secret).to_bytes());
        Self { secret, public }
    }
}

impl Secret {
    pub fn generate(rng: &mut dyn CryptoRng) -> Self {
        Self(random(rng))
    }

    pub fn from_text(text: &str) -> Result<Self, KeyFileError> {
        decode(SECRET_LABEL, text, KeyFileError::NotASecret).map(Self)
    }

    pub fn to_text(&self) -> Zeroizing<String> {
        encode(SECRET_LABEL, &self.0)
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        crate::digest(&**self.0)
    }
}

pub(crate) fn random(rng: &mut dyn CryptoRng) -> KeyBytes {
    let mut bytes = KeyBytes::default();
    rng.fill_bytes(&mut **bytes);
    bytes
}

/// Parses a key file that must start with `label`. `invalid` is the error to return when no more
/// specific one applies.
pub(crate) fn decode(
    label: &str,
    text: &str,
    invalid: KeyFileError,
) -> Result<KeyBytes, KeyFileError> {
    let mut compact = Zeroizing::new(String::with_capacity(text.len()));
    compact.extend(text.trim_start_matches('\u{feff}').split_whitespace());
    let Some((version, encoded)) =
        compact.strip_prefix(label).and_then(|rest| rest.split_once(':'))
    else {
        return Err(if compact.parse::<PublicKey>().is_ok() {
            KeyFileError::Public
        } else {
            invalid
        });
    };
    match version.parse() {
        Ok(VERSION) => {}
        version => return Err(version.map_or(invalid, KeyFileError::Version)),
    }
    let mut bytes = KeyBytes::default();
    match BASE64_STANDARD.decode_slice(encoded, &mut **bytes) {
        Ok(32) => Ok(bytes),
        _ => Err(invalid),
    }
}

pub(crate) fn encode(label: &str, bytes: &[u8; 32]) -> Zeroizing<String> {
    // The string is allocated at its full size, because growing it would leave a copy of the key.
    let label = format!("{label}{VERSION}:");
    let mut text = Zeroizing::new(String::with_capacity(label.len() + 45));
    text.push_str(&label);
    BASE64_STANDARD.encode_string(bytes, &mut text);
    text.push('\n');
    text
}
