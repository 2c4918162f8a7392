//! The two things that identify a node: its name and its public key.

use std::fmt;
use std::str::FromStr;

use arrayvec::ArrayString;
use base64::prelude::{BASE64_STANDARD, Engine};

/// The name of a node, a group of rails or a user: 1 to 63 ASCII letters, digits, dots, hyphens and
/// underscores. That makes it safe to print anywhere, even when a peer chose it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct Name(ArrayString<63>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a name is 1 to 63 ASCII letters, digits, dots, hyphens and underscores")]
pub struct NameError;

impl Name {
    /// This build's release number as a name, which is how a hello carries it.
    pub(crate) fn release() -> Self {
        Self(ArrayString::from(crate::RELEASE).unwrap_or_default())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if text.is_empty() || !text.bytes().all(is_allowed) {
            return Err(NameError);
        }
        ArrayString::from(text).map(Self).or(Err(NameError))
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.as_str().into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A node's X25519 public key, written in base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PublicKey(pub [u8; 32]);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a public key is 44 characters of base64, as `senicctl key generate` prints it")]
pub struct PublicKeyError;

impl FromStr for PublicKey {
    type Err = PublicKeyError;

    fn from_str(text: &str) -> Result<Self, PublicKeyError> {
        let bytes = BASE64_STANDARD.decode(text).or(Err(PublicKeyError))?;
        bytes.try_into().map(Self).or(Err(PublicKeyError))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}
