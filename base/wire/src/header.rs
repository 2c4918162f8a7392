//! The clear header that starts every packet. It is authenticated with the rest.

use crate::codec::{Reader, Writer};
use crate::{DropReason, KeyIndex, PacketNumber};

/// Bytes in a header.
pub const HEADER_LEN: usize = 16;

/// Bytes in the AES-GCM tag that ends a sealed packet.
pub const TAG_LEN: usize = 16;

const VERSION: u8 = 1;

/// The protection level at which the body is both secret and tamper-proof.
const ENCRYPTED: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The first handshake message.
    Initiation = 1,
    /// The second.
    Response = 2,
    /// The third.
    Completion = 3,
    /// A [`Message`](crate::Message) between control threads, under a session's own key.
    Control = 4,
    /// [`Frames`](crate::Frames) between workers, under a path's key.
    Data = 5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    /// The receiver's index; in an initiation, the series of the sender's attempts.
    pub index: KeyIndex,
    /// In a handshake message, the sender's index.
    pub number: PacketNumber,
}

impl Header {
    #[inline]
    pub fn parse(packet: &[u8]) -> Result<Self, DropReason> {
        let mut reader = Reader(packet);
        let [version, kind, protection, reserved] = reader.array()?;
        if (version, protection, reserved) != (VERSION, ENCRYPTED, 0) {
            return Err(DropReason::Malformed);
        }
        let kind = match kind {
            1 => Kind::Initiation,
            2 => Kind::Response,
            3 => Kind::Completion,
            4 => Kind::Control,
            5 => Kind::Data,
            _ => return Err(DropReason::Malformed),
        };
        Ok(Self { kind, index: KeyIndex(reader.u32()?), number: PacketNumber(reader.counter()?) })
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        Writer::new(&mut bytes)
            .bytes(&[VERSION, self.kind as u8, ENCRYPTED, 0])
            .u32(self.index.0)
            .u64(self.number.0);
        bytes
    }
}
