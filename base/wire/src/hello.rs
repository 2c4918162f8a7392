//! What each side says about itself, encrypted, inside the handshake.

use crate::codec::{Reader, Writer};
use crate::{DropReason, Name, Versions};

/// Random, and new whenever its node has forgotten its channels with the peer: at a start, and
/// after giving the peer up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BootId(pub [u8; 16]);

/// Each is a bit in [`Hello::ciphers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
pub enum Cipher {
    #[serde(rename = "aes-256-gcm")]
    Aes256 = 1,
    #[serde(rename = "aes-128-gcm")]
    Aes128 = 2,
}

impl Cipher {
    /// The first that both sides offer is used.
    pub const ALL: [Self; 2] = [Self::Aes256, Self::Aes128];

    pub fn name(self) -> &'static str {
        match self {
            Self::Aes256 => "aes-256-gcm",
            Self::Aes128 => "aes-128-gcm",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub versions: Versions,
    /// A bit for each [`Cipher`] on offer.
    pub ciphers: u16,
    pub boot: BootId,
    pub from: Name,
    pub to: Name,
    /// Only for people to read.
    pub release: Name,
}

impl Hello {
    /// Those that this release speaks.
    pub const VERSIONS: Versions = Versions::FIRST;

    pub fn new(boot: BootId, from: Name, to: Name, ciphers: &[Cipher]) -> Self {
        let ciphers = ciphers.iter().fold(0, |set, &cipher| set | cipher as u16);
        Self { versions: Self::VERSIONS, ciphers, boot, from, to, release: Name::release() }
    }

    pub fn offers(&self, cipher: Cipher) -> bool {
        self.ciphers & cipher as u16 != 0
    }

    /// Checks that `theirs` comes from the peer that `self` greets, and that the two can talk.
    pub fn agree(&self, theirs: &Self) -> Result<Cipher, DropReason> {
        if (&theirs.from, &theirs.to) != (&self.to, &self.from) {
            return Err(DropReason::WrongName);
        }
        let cipher = Cipher::ALL.into_iter().find(|&one| self.offers(one) && theirs.offers(one));
        self.versions.highest_shared(theirs.versions).and(cipher).ok_or(DropReason::Incompatible)
    }

    /// Ignores bytes after the last known field.
    pub fn parse(bytes: &[u8]) -> Result<Self, DropReason> {
        let reader = &mut Reader(bytes);
        Ok(Self {
            versions: Versions(reader.u16()?),
            ciphers: reader.u16()?,
            boot: BootId(reader.array()?),
            from: reader.name()?.ok_or(DropReason::Malformed)?,
            to: reader.name()?.ok_or(DropReason::Malformed)?,
            release: reader.name()?.ok_or(DropReason::Malformed)?,
        })
    }

    pub fn write(&self, writer: &mut Writer) {
        writer.u16(self.versions.0).u16(self.ciphers).bytes(&self.boot.0);
        writer.name(Some(self.from)).name(Some(self.to)).name(Some(self.release));
    }
}
