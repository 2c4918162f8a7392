//! What a node proves itself with, and the text of the files that hold it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::CryptoRng;
use senic_wire::{PublicKey, RELEASE};
use x25519_dalek::StaticSecret;
use zeroize::Zeroizing;

/// Each starts its file, and keeps one kind of key from being taken for another. The format's version
/// and a colon follow.
const KEY_LABEL: &str = "senic-private-key-v";
const SECRET_LABEL: &str = "senic-cluster-secret-v";
const VERSION: u16 = 1;

/// Bytes in the largest key file.
pub const MAX_KEY_FILE: u64 = 4000;

/// A key's bytes. Moving them leaves no copy behind, and dropping them wipes them.
pub(crate) type Bytes = Box<Zeroizing<[u8; 32]>>;

/// None of these types can be printed.
pub struct Credentials {
    pub identity: Arc<Identity>,
    /// A peer must hold one of them, unless there is none.
    pub secrets: Vec<Secret>,
}

/// An X25519 private key.
pub struct Identity {
    pub(crate) secret: Box<StaticSecret>,
    public: PublicKey,
}

/// Shared by all nodes of a cluster.
#[derive(Clone)]
pub struct Secret(pub(crate) Bytes);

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
    #[error(
        "its format is version {0}, and senic {RELEASE} reads version {VERSION}; upgrade senic"
    )]
    Version(u16),
}

impl Credentials {
    /// Equal for equal credentials, and says nothing of the private keys.
    pub fn fingerprint(&self) -> (PublicKey, Vec<u64>) {
        (self.identity.public, self.secrets.iter().map(Secret::fingerprint).collect())
    }
}

impl Identity {
    pub fn generate(rng: &mut dyn CryptoRng) -> Self {
        Self::from_bytes(&random(rng))
    }

    /// Reads a key file's text. White space and a byte-order mark do not count.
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

pub(crate) fn random(rng: &mut dyn CryptoRng) -> Bytes {
    let mut bytes = Bytes::default();
    rng.fill_bytes(&mut **bytes);
    bytes
}

fn decode(label: &str, text: &str, other: KeyFileError) -> Result<Bytes, KeyFileError> {
    let mut bare = Zeroizing::new(String::with_capacity(text.len()));
    bare.extend(text.trim_start_matches('\u{feff}').split_whitespace());
    let Some((version, encoded)) = bare.strip_prefix(label).and_then(|rest| rest.split_once(':'))
    else {
        return Err(if bare.parse::<PublicKey>().is_ok() { KeyFileError::Public } else { other });
    };
    match version.parse() {
        Ok(VERSION) => {}
        version => return Err(version.map_or(other, KeyFileError::Version)),
    }
    let mut bytes = Bytes::default();
    match BASE64_STANDARD.decode_slice(encoded, &mut **bytes) {
        Ok(32) => Ok(bytes),
        _ => Err(other),
    }
}

fn encode(label: &str, bytes: &[u8; 32]) -> Zeroizing<String> {
    // Room for all of it: growing would leave a copy behind.
    let label = format!("{label}{VERSION}:");
    let mut text = Zeroizing::new(String::with_capacity(label.len() + 45));
    text.push_str(&label);
    BASE64_STANDARD.encode_string(bytes, &mut text);
    text.push('\n');
    text
}
