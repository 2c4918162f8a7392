//! The unencrypted header that starts every packet. It is authenticated together with the body.

use crate::codec::Reader;
use crate::{DropReason, KeyIndex, PacketNumber};

/// Bytes in a header.
pub const HEADER_LEN: usize = 16;

/// Bytes in the AES-GCM tag that ends a sealed packet.
pub const TAG_LEN: usize = 16;

/// The header format's version, which is the first byte of every packet.
const VERSION: u8 = 1;

/// How a packet's body is protected. Both choices detect tampering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    /// The body is encrypted and authenticated.
    #[default]
    Encrypt = 0,
    /// The body is authenticated but stays readable. Only data packets may use this.
    Authenticate = 1,
}

impl Protection {
    /// Whether this protection is at least as strong as `minimum`.
    #[inline]
    pub fn meets(self, minimum: Self) -> bool {
        self == Self::Encrypt || minimum == Self::Authenticate
    }
}

/// The packet type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The first handshake message.
    Initiation = 1,
    /// The second handshake message.
    Response = 2,
    /// The third and last handshake message.
    Completion = 3,
    /// A [`Message`](crate::Message) between control threads, sealed with the session's control
    /// key.
    Control = 4,
    /// [`Frames`](crate::Frames) between workers, sealed with a path's key.
    Data = 5,
}

/// A packet's header, parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub protection: Protection,
    /// The receiver's key index, which tells it the key or handshake that the packet belongs to. An
    /// initiation has none yet, and carries the random series number of the sender's attempts.
    pub index: KeyIndex,
    /// The packet number, which is also the nonce. A handshake packet carries the sender's key
    /// index here instead.
    pub number: PacketNumber,
}

impl Header {
    #[inline]
    pub fn parse(packet: &[u8]) -> Result<Self, DropReason> {
        let mut reader = Reader(packet);
        let [version, kind, protection, reserved] = reader.array()?;
        if (version, reserved) != (VERSION, 0) {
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
        let protection = match (protection, kind) {
            (0, _) => Protection::Encrypt,
            (1, Kind::Data) => Protection::Authenticate,
            _ => return Err(DropReason::Malformed),
        };
        let (index, number) = (KeyIndex(reader.u32()?), PacketNumber(reader.counter()?));
        Ok(Self { kind, protection, index, number })
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        // Built in registers: reading back a buffer that was written in pieces stalls the CPU.
        let flags = u32::from_be_bytes([VERSION, self.kind as u8, self.protection as u8, 0]);
        let [flags, index, number] =
            [flags.into(), self.index.0.into(), self.number.0].map(u128::from);
        (flags << 96 | index << 64 | number).to_be_bytes()
    }
}
