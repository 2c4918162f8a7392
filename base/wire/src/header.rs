//! The clear header that starts every packet. It is authenticated with the rest.

use crate::codec::{Reader, Writer};
use crate::{DropReason, KeyIndex, PacketNumber};

/// Bytes in a header.
pub const HEADER_LEN: usize = 16;

/// Bytes in the AES-GCM tag that ends a sealed packet.
pub const TAG_LEN: usize = 16;

const VERSION: u8 = 1;

/// What is done to a packet's body. Either way it is tamper-proof.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    #[default]
    Encrypt = 0,
    /// The body stays readable. Only for data packets.
    Authenticate = 1,
}

impl Protection {
    #[inline]
    pub fn meets(self, minimum: Self) -> bool {
        self == Self::Encrypt || minimum == Self::Authenticate
    }
}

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
    pub protection: Protection,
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
        let mut bytes = [0; HEADER_LEN];
        Writer::new(&mut bytes)
            .bytes(&[VERSION, self.kind as u8, self.protection as u8, 0])
            .u32(self.index.0)
            .u64(self.number.0);
        bytes
    }
}
