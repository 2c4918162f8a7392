//! The hello: the encrypted payload of a handshake, in which each side describes itself.

use crate::codec::{Reader, Writer};
use crate::{DropReason, Name, Versions};

/// A random id that tells a peer whether this node still knows their channels. A node picks a new
/// one whenever it has forgotten them: when it starts, and after it has given up on the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct BootId(pub [u8; 16]);

/// A cipher for control and data packets. Each value is the cipher's bit in [`Hello::ciphers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
pub enum Cipher {
    #[serde(rename = "aes-256-gcm")]
    Aes256 = 1,
    #[serde(rename = "aes-128-gcm")]
    Aes128 = 2,
}

impl Cipher {
    /// Every cipher, in order of preference. A session uses the first that both sides offer.
    pub const ALL: [Self; 2] = [Self::Aes256, Self::Aes128];

    pub fn name(self) -> &'static str {
        match self {
            Self::Aes256 => "aes-256-gcm",
            Self::Aes128 => "aes-128-gcm",
        }
    }
}

/// What the sender of a handshake's response or completion says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The protocol versions that the sender supports.
    pub versions: Versions,
    /// A bit for each [`Cipher`] that the sender offers.
    pub ciphers: u16,
    pub boot: BootId,
    /// The sender's node name.
    pub from: Name,
    /// The name that the sender expects the receiver to have.
    pub to: Name,
    /// The sender's software release, such as `0.2.0`. It is only displayed.
    pub release: Name,
}

impl Hello {
    /// The protocol versions that this release supports. Version 2 is version 1 with trunks and
    /// queries.
    pub const VERSIONS: Versions = Versions(0b11);

    pub fn new(boot: BootId, from: Name, to: Name, ciphers: &[Cipher]) -> Self {
        let ciphers = ciphers.iter().fold(0, |set, &cipher| set | cipher as u16);
        Self { versions: Self::VERSIONS, ciphers, boot, from, to, release: Name::release() }
    }

    /// Whether the sender accepts queries, and trunks, which carry the records of endpoints.
    pub fn has_version_2(&self) -> bool {
        Self::VERSIONS.highest_shared(self.versions) >= Some(2)
    }

    pub fn offers(&self, cipher: Cipher) -> bool {
        self.ciphers & cipher as u16 != 0
    }

    /// Returns the cipher to use. Fails unless the peer's hello, `theirs`, has this hello's two
    /// names in reverse, and shares a protocol version and a cipher with it.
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
