//! What each side says about itself, encrypted, inside the handshake.

use crate::codec::{Reader, Writer};
use crate::{DropReason, Name};

/// Random, and new whenever its node has forgotten its channels with the peer: at a start, and
/// after giving the peer up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BootId(pub [u8; 16]);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Bit n offers protocol version n + 1.
    pub versions: u16,
    /// Bit 0 offers AES-256-GCM.
    pub ciphers: u16,
    pub boot: BootId,
    pub from: Name,
    pub to: Name,
}

impl Hello {
    /// Offers everything that this release speaks.
    pub fn new(boot: BootId, from: Name, to: Name) -> Self {
        Self { versions: 1, ciphers: 1, boot, from, to }
    }

    /// Checks that `theirs` comes from the peer that `self` greets, and that the two can talk.
    pub fn check(&self, theirs: &Self) -> Result<(), DropReason> {
        if (&theirs.from, &theirs.to) != (&self.to, &self.from) {
            return Err(DropReason::WrongName);
        }
        if self.versions & theirs.versions == 0 || self.ciphers & theirs.ciphers == 0 {
            return Err(DropReason::Incompatible);
        }
        Ok(())
    }

    /// Ignores bytes after the last known field.
    pub fn parse(bytes: &[u8]) -> Result<Self, DropReason> {
        let reader = &mut Reader(bytes);
        Ok(Self {
            versions: reader.u16()?,
            ciphers: reader.u16()?,
            boot: BootId(reader.array()?),
            from: reader.name()?.ok_or(DropReason::Malformed)?,
            to: reader.name()?.ok_or(DropReason::Malformed)?,
        })
    }

    pub fn write(&self, writer: &mut Writer) {
        writer.u16(self.versions).u16(self.ciphers).bytes(&self.boot.0);
        writer.name(Some(self.from)).name(Some(self.to));
    }
}
