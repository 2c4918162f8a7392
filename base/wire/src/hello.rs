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
            from: name(reader)?,
            to: name(reader)?,
        })
    }

    pub fn write(&self, writer: &mut Writer) {
        writer.u16(self.versions).u16(self.ciphers).bytes(&self.boot.0);
        for name in [&self.from, &self.to] {
            writer.u8(name.as_str().len() as u8).bytes(name.as_str().as_bytes());
        }
    }
}

fn name(reader: &mut Reader) -> Result<Name, DropReason> {
    let len = reader.u8()?;
    let text = str::from_utf8(reader.bytes(len.into())?).or(Err(DropReason::Malformed))?;
    text.parse().or(Err(DropReason::Malformed))
}
