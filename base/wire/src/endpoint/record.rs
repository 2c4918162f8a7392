//! Records: what an endpoint's rings and a trunk carry. A trunk is the channel that carries all
//! records from one node's endpoints to another's.

use std::fmt;

use crate::codec::{Reader, Writer};
use crate::{DropReason, PREFIX_LEN};

/// A digest of a node's name. Every node can work it out, and it fits an address of fixed length.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct NodeId(pub u64);

/// An endpoint's address in the cluster.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct EndpointAddress {
    pub node: NodeId,
    /// A random number, so that an address from before a restart finds no endpoint.
    pub number: u64,
}

impl fmt::Display for EndpointAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}:{:016x}", self.node.0, self.number)
    }
}

/// Why an endpoint cannot reach a partner any more. In each message, "it" is the partner.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
pub enum Cause {
    #[error("it is gone, for a reason that only a later release of senic knows")]
    Other = 0,
    #[error("it has closed its endpoint")]
    Closed = 1,
    #[error("its process has ended without closing its endpoint")]
    Died = 2,
    #[error("its node has no endpoint with that address: it has closed, or senicd has restarted")]
    NoEndpoint = 3,
    #[error("it belongs to another user, and no [[endpoint_access]] on its node lists both users")]
    Denied = 4,
    #[error("its node is not among this node's peers; `senicctl status` lists them")]
    UnknownNode = 5,
    #[error("its node does not answer, or has stopped; `senicctl status` says why")]
    NodeLost = 6,
    #[error("its node's senic is too old to have endpoints; upgrade it to 0.2.0 or later")]
    TooOld = 7,
    #[error("senicd has reached a limit on memory, on this node or on the partner's")]
    Exhausted = 8,
    #[error("one of the two endpoints broke the protocol")]
    Misbehaved = 9,
    #[error("the local senicd has stopped, or has closed this endpoint")]
    Stopped = 10,
}

impl Cause {
    /// The inverse of `as u8`. An unknown code gives `Other`.
    pub fn from_code(code: u8) -> Self {
        use Cause::*;
        let known = [
            Closed,
            Died,
            NoEndpoint,
            Denied,
            UnknownNode,
            NodeLost,
            TooOld,
            Exhausted,
            Misbehaved,
            Stopped,
        ];
        known.into_iter().find(|&cause| cause as u8 == code).unwrap_or(Other)
    }
}

/// What a record does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    /// Carries a payload to a partner.
    Data,
    /// Makes the two endpoints partners. On a trunk it has the uid of the endpoint that opens.
    Open { uid: u32 },
    /// Answers an `Open`: the two are partners.
    Accept,
    /// Refuses an `Open`, or ends the partnership.
    Close(Cause),
}

/// A record's header. The payload follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub kind: RecordKind,
    /// In an endpoint's rings, the partner's node and number. On a trunk, the numbers of the source
    /// and of the destination.
    pub address: [u64; 2],
    /// Bytes of payload. Only a data record has any.
    pub len: usize,
}

impl Record {
    /// Bytes in a header: the length prefix, the kind, its argument and the address.
    pub const HEADER_LEN: usize = PREFIX_LEN + 1 + 4 + 16;
    /// The most bytes of payload.
    pub const MAX_PAYLOAD: usize = 64 << 10;

    /// A record in the rings of an endpoint, to or from `partner`.
    #[inline]
    pub fn with_partner(kind: RecordKind, partner: EndpointAddress, len: usize) -> Self {
        Self { kind, address: [partner.node.0, partner.number], len }
    }

    /// The partner that a record in an endpoint's rings goes to or comes from.
    #[inline]
    pub fn partner(&self) -> EndpointAddress {
        EndpointAddress { node: NodeId(self.address[0]), number: self.address[1] }
    }

    /// Bytes in the whole record.
    #[inline]
    pub fn total_len(&self) -> usize {
        Self::HEADER_LEN + self.len
    }

    #[inline]
    pub fn parse(bytes: &[u8; Self::HEADER_LEN]) -> Result<Self, DropReason> {
        let reader = &mut Reader(bytes);
        let len = (PREFIX_LEN + reader.u32()? as usize).checked_sub(Self::HEADER_LEN);
        let (kind, len) = match (reader.u8()?, reader.u32()?, len) {
            (0, _, Some(len @ ..=Self::MAX_PAYLOAD)) => (RecordKind::Data, len),
            (1, uid, Some(0)) => (RecordKind::Open { uid }, 0),
            (2, _, Some(0)) => (RecordKind::Accept, 0),
            (3, code @ ..256, Some(0)) => (RecordKind::Close(Cause::from_code(code as u8)), 0),
            _ => return Err(DropReason::Malformed),
        };
        Ok(Self { kind, address: [reader.u64()?, reader.u64()?], len })
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::HEADER_LEN] {
        let (kind, argument) = match self.kind {
            RecordKind::Data => (0, 0),
            RecordKind::Open { uid } => (1, uid),
            RecordKind::Accept => (2, 0),
            RecordKind::Close(cause) => (3, cause as u32),
        };
        let mut bytes = [0; Self::HEADER_LEN];
        let writer = &mut Writer::new(&mut bytes);
        writer.u32((self.total_len() - PREFIX_LEN) as u32).u8(kind).u32(argument);
        writer.u64(self.address[0]).u64(self.address[1]);
        bytes
    }
}
