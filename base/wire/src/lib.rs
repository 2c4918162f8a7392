//! senic's packet formats, and the identifiers and limits that its other crates share.
//!
//! Every parser here accepts untrusted bytes, and returns a [`DropReason`] instead of panicking.
//! `docs/protocol.md` describes the same formats in prose.

mod channel;
mod codec;
mod drops;
mod endpoint;
mod frame;
mod header;
mod hello;
mod ids;
pub mod limits;
mod message;
mod names;
mod prefixes;
mod query;
mod rule;
pub mod tunnel;
mod versions;

pub use channel::{
    ChannelParams, ChannelState, End, Fault, Progress, Refusal, Window, WindowError,
};
pub use codec::Writer;
pub use drops::DropReason;
pub use endpoint::{
    Atomic, Cause, Datatype, EndpointAddress, Envelope, NodeId, Operation, Record, RecordKind,
    RemoteMemory, Segment, SegmentFrame, Throttle,
};
pub use frame::{
    Ack, DATAGRAM_HEADER_LEN, Frame, Frames, PREFIX_LEN, STATE_LEN, STREAM_HEADER_LEN,
};
pub use header::{HEADER_LEN, Header, Kind, Protection, TAG_LEN};
pub use hello::{BootId, Cipher, Hello};
pub use ids::{ChannelId, KeyIndex, Offset, PacketNumber, RailId, Serial, Span, WorkerId};
pub use message::{ListId, Message, OpenChannel, OpenRequest, PathOffer, PeerListDigest, User};
pub use names::{Name, NameError, PublicKey, PublicKeyError};
pub use prefixes::PrefixMap;
pub use query::{AnswerChunk, Chunk, Query};
pub use rule::{Action, Prefix, Protocol, Rule, RuleError, Selector};
pub use versions::{RELEASE, Versions};
