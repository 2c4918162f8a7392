//! The messages between two nodes' control threads. Each control packet carries one.
//!
//! No lower layer retransmits them: the sender of a request repeats it until it is answered. Bytes
//! after a message's last known field are ignored, so that later versions can add fields.

use crate::codec::{Reader, Writer};
use crate::limits::{MAX_SHARDS, MIN_PACKET};
use crate::{
    AnswerChunk, ChannelId, ChannelParams, DropReason, Fault, KeyIndex, Name, Protection, Query,
    Refusal, Serial, Window,
};

/// The body of a control packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The responder has completed the handshake.
    Confirm,
    /// The sender is shutting down, or has removed the receiver from its peers. The receiver's
    /// channels fail with this fault.
    Goodbye(Fault),
    /// Offers new keys for the path that this packet travels on, and creates the path if need be.
    OpenPath(PathOffer),
    /// Answers the `OpenPath` whose serial is `to`, with the sender's own `offer`.
    AcceptPath { to: Serial, offer: PathOffer },
    /// The sender has closed the path whose id, on the sender's side, is `path`.
    ClosePath { path: u64 },
    /// Asks the receiver to accept a new channel.
    OpenChannel(OpenChannel),
    /// Answers the `OpenChannel` with this `sequence`: the sender's id for the channel, or why it
    /// refuses.
    AnswerChannel { sequence: u64, answer: Result<ChannelId, Refusal> },
    /// Describes the sender's list of peers, which has changed `version` times.
    PeerListDigest { version: u64, digest: PeerListDigest },
    /// Acknowledges the `PeerListDigest` with this `version`.
    PeerListAck { version: u64 },
    /// Asks a question, or for more of its answer.
    Query(Query),
    /// Answers a `Query`.
    AnswerChunk(AnswerChunk),
}

/// Identifies a signed membership list. Of two lists, the one with the greater id is the newer. The
/// default id stands for no list.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct ListId {
    pub serial: u64,
    /// A digest of the list's text, which decides between two lists with one serial.
    pub digest: u64,
}

/// Digests of a node's configured list of peers. The node sends them to each peer, so that the two
/// can tell whether their lists differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PeerListDigest {
    /// The digest of the sender's entry for itself; zero if its list has no such entry.
    pub own: u64,
    /// The digest of the sender's entry for the receiver.
    pub yours: u64,
    /// The exclusive or of the digests of all other entries.
    pub others: u64,
    /// The signed list that the sender has.
    #[serde(default)]
    pub signed: ListId,
}

impl PeerListDigest {
    /// Whether two nodes' lists agree: they have the same other entries, and a node that lists
    /// itself does so as the other node lists it.
    pub fn matches(self, theirs: Self) -> bool {
        let own_entry_matches = |one: Self, other: Self| one.own == 0 || one.own == other.yours;
        self.others == theirs.others
            && own_entry_matches(self, theirs)
            && own_entry_matches(theirs, self)
    }
}

/// The user who opens a channel, as the opening node's kernel reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct User {
    /// The uid.
    pub id: u32,
    /// The user's name; `None` if the uid has no name, or one that is not a valid [`Name`].
    pub name: Option<Name>,
}

/// What one side contributes to a path: its ids, its key's serial, and facts about its rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathOffer {
    /// The sender's id for the path. Addresses cannot serve as the id, because the network can
    /// redirect a packet.
    pub path: u64,
    /// The serial from which both sides derive the key that the sender seals with.
    pub serial: Serial,
    /// The key index that the sender wants in the header of the packets that it receives.
    pub index: KeyIndex,
    /// The most bytes of UDP payload that the sender's rail accepts.
    pub max_packet: usize,
    /// The number of the sender's rail, which tells two addresses of one NIC from two NICs.
    pub rail: u8,
    /// The Ethernet address of the sender's rail, or all zeroes.
    pub mac: [u8; 6],
    /// How many workers share the sender's rail.
    pub workers: u8,
    /// The shard of the sender's rail that has the path, and then the shard of the receiver's rail.
    /// Shards number a rail's workers from 0.
    pub shards: [u8; 2],
}

/// The message that opens a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenChannel {
    /// Numbers the sender's opens, so that a retransmitted open does not create a second channel.
    pub sequence: u64,
    /// The sender has received the answers to all opens with a lower sequence number than this.
    pub answered: u64,
    /// The sender's id for the new channel.
    pub channel: ChannelId,
    pub request: OpenRequest,
}

/// What the opener of a channel asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct OpenRequest {
    /// The senic port of the listener to connect to, which is unrelated to UDP's ports.
    pub port: u16,
    pub window: Window,
    pub params: ChannelParams,
    pub user: User,
}

impl Message {
    pub fn parse(body: &[u8]) -> Result<Self, DropReason> {
        let reader = &mut Reader(body);
        Ok(match reader.u8()? {
            1 => Self::Confirm,
            2 => Self::Goodbye(match reader.u8() {
                Ok(1) => Fault::PeerShutDown,
                Ok(2) => Fault::RemovedByPeer,
                _ => Fault::PeerStopped,
            }),
            3 => Self::OpenPath(PathOffer::parse(reader)?),
            4 => Self::AcceptPath { to: Serial(reader.u64()?), offer: PathOffer::parse(reader)? },
            5 => Self::OpenChannel(OpenChannel {
                sequence: reader.counter()?,
                answered: reader.counter()?,
                channel: ChannelId(reader.u64()?),
                request: OpenRequest::parse(reader)?,
            }),
            6 => Self::AnswerChannel {
                sequence: reader.counter()?,
                answer: Ok(ChannelId(reader.u64()?)),
            },
            7 => Self::AnswerChannel {
                sequence: reader.counter()?,
                answer: Err(Refusal::from_code(reader.u8()?)),
            },
            8 => Self::ClosePath { path: reader.u64()? },
            9 => Self::PeerListDigest {
                version: reader.u64()?,
                digest: PeerListDigest {
                    own: reader.u64()?,
                    yours: reader.u64()?,
                    others: reader.u64()?,
                    signed: ListId::parse(reader).unwrap_or_default(),
                },
            },
            10 => Self::PeerListAck { version: reader.u64()? },
            11 => Self::Query(Query::parse(reader)?),
            12 => Self::AnswerChunk(AnswerChunk::parse(reader)?),
            _ => return Err(DropReason::Malformed),
        })
    }

    pub fn write(&self, writer: &mut Writer) {
        match *self {
            Self::Confirm => writer.u8(1),
            Self::Goodbye(Fault::PeerShutDown) => writer.u8(2).u8(1),
            Self::Goodbye(Fault::RemovedByPeer) => writer.u8(2).u8(2),
            Self::Goodbye(_) => writer.u8(2),
            Self::OpenPath(offer) => offer.write(writer.u8(3)),
            Self::AcceptPath { to, offer } => offer.write(writer.u8(4).u64(to.0)),
            Self::OpenChannel(OpenChannel { sequence, answered, channel, request }) => {
                request.write(writer.u8(5).u64(sequence).u64(answered).u64(channel.0))
            }
            Self::PeerListDigest { version, digest } => {
                writer.u8(9).u64(version).u64(digest.own).u64(digest.yours).u64(digest.others);
                match digest.signed {
                    none if none == ListId::default() => writer,
                    signed => writer.u64(signed.serial).u64(signed.digest),
                }
            }
            Self::PeerListAck { version } => writer.u8(10).u64(version),
            Self::Query(query) => query.write(writer.u8(11)),
            Self::AnswerChunk(chunk) => chunk.write(writer.u8(12)),
            Self::ClosePath { path } => writer.u8(8).u64(path),
            Self::AnswerChannel { sequence, answer } => match answer {
                Ok(channel) => writer.u8(6).u64(sequence).u64(channel.0),
                Err(refusal) => writer.u8(7).u64(sequence).u8(refusal as u8),
            },
        };
    }
}

impl ListId {
    fn parse(reader: &mut Reader) -> Result<Self, DropReason> {
        Ok(Self { serial: reader.u64()?, digest: reader.u64()? })
    }
}

impl PathOffer {
    fn parse(reader: &mut Reader) -> Result<Self, DropReason> {
        let offer = Self {
            path: reader.u64()?,
            serial: Serial(reader.u64()?),
            index: KeyIndex(reader.u32()?),
            max_packet: reader.u16()?.into(),
            rail: reader.u8()?,
            mac: reader.array()?,
            workers: reader.u8()?,
            shards: reader.array()?,
        };
        let is_valid = offer.max_packet >= MIN_PACKET
            && offer.shards[0] < offer.workers
            && usize::from(offer.workers) <= MAX_SHARDS;
        if is_valid { Ok(offer) } else { Err(DropReason::Malformed) }
    }

    fn write<'w, 'b>(self, writer: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        writer
            .u64(self.path)
            .u64(self.serial.0)
            .u32(self.index.0)
            .u16(self.max_packet as u16)
            .u8(self.rail)
            .bytes(&self.mac)
            .u8(self.workers)
            .bytes(&self.shards)
    }
}

impl OpenRequest {
    fn parse(reader: &mut Reader) -> Result<Self, DropReason> {
        let port = reader.u16()?;
        let window = Window::new(reader.u32()?.into()).or(Err(DropReason::Malformed))?;
        let flags = reader.u8()?;
        let [latency, redundant, unreliable, authenticate_only, tunnel, trunk] =
            [1, 2, 4, 8, 16, 32].map(|flag| flags & flag != 0);
        let protection =
            if authenticate_only { Protection::Authenticate } else { Protection::Encrypt };
        let params = ChannelParams {
            latency,
            redundant,
            unreliable,
            protection,
            tunnel,
            trunk,
            group: reader.name()?,
        };
        Ok(Self { port, window, params, user: User { id: reader.u32()?, name: reader.name()? } })
    }

    fn write<'w, 'b>(self, writer: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        let Self { port, window, params, user } = self;
        let flags = u8::from(params.latency)
            | u8::from(params.redundant) << 1
            | u8::from(params.unreliable) << 2
            | (params.protection as u8) << 3
            | u8::from(params.tunnel) << 4
            | u8::from(params.trunk) << 5;
        writer.u16(port).u32(window.bytes() as u32).u8(flags).name(params.group);
        writer.u32(user.id).name(user.name)
    }
}
