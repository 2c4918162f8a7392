//! A node's long-term key, and its text in a key file.

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::CryptoRng;
use senic_wire::PublicKey;
use x25519_dalek::StaticSecret;
use zeroize::Zeroizing;

/// Starts a key file. It gives the format's version, and keeps a private key from being taken
/// for a public one.
const LABEL: &str = "senic-private-key-v1:";

/// An X25519 private key. Wiped on drop, and never printed.
pub struct Identity {
    pub(crate) secret: StaticSecret,
    public: PublicKey,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyFileError {
    #[error(
        "this is a bare base64 key, perhaps the public one; name the file that `senicctl key generate` wrote"
    )]
    Public,
    #[error("this is not a private key; make one with `senicctl key generate`")]
    Unrecognised,
}

impl Identity {
    pub fn generate(rng: &mut dyn CryptoRng) -> Self {
        let mut bytes = Zeroizing::new([0; 32]);
        rng.fill_bytes(&mut *bytes);
        Self::from_bytes(&bytes)
    }

    /// Reads a key file's text. White space and a byte-order mark do not count.
    pub fn from_text(text: &str) -> Result<Self, KeyFileError> {
        let mut bare = Zeroizing::new(String::with_capacity(text.len()));
        bare.extend(text.trim_start_matches('\u{feff}').split_whitespace());
        let Some(encoded) = bare.strip_prefix(LABEL) else {
            let public = bare.parse::<PublicKey>().is_ok();
            return Err(if public { KeyFileError::Public } else { KeyFileError::Unrecognised });
        };
        let mut bytes = Zeroizing::new([0; 32]);
        match BASE64_STANDARD.decode_slice(encoded, &mut *bytes) {
            Ok(32) => Ok(Self::from_bytes(&bytes)),
            _ => Err(KeyFileError::Unrecognised),
        }
    }

    pub fn to_text(&self) -> Zeroizing<String> {
        // Room for all of it: growing would leave a copy behind.
        let mut text = Zeroizing::new(String::with_capacity(LABEL.len() + 45));
        text.push_str(LABEL);
        BASE64_STANDARD.encode_string(self.secret.as_bytes(), &mut text);
        text.push('\n');
        text
    }

    pub fn public_key(&self) -> PublicKey {
        self.public
    }

    fn from_bytes(bytes: &[u8; 32]) -> Self {
        let secret = StaticSecret::from(*bytes);
        let public = PublicKey(x25519_dalek::PublicKey::from(&secret).to_bytes());
        Self { secret, public }
    }
}
