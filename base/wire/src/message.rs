//! What control threads say to each other: one message in each control packet.
//!
//! Nothing below them resends these; whoever asks repeats the question until it is answered.
//! Bytes after a message's last known field are ignored, so that later versions can add fields.

use crate::codec::{Reader, Writer};
use crate::limits::{MAX_SHARDS, MIN_PACKET};
use crate::{
    ChannelId, ChannelParams, DropReason, KeyIndex, Name, Protection, Refusal, Serial, Window,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The responder has completed the handshake.
    Confirm,
    /// The sender is shutting down, or has removed the receiver from its peers.
    Goodbye,
    /// Keys the path that this packet travels on, creating it if need be.
    OpenPath(PathOffer),
    /// Answers the offer whose serial is `to`.
    AcceptPath {
        to: Serial,
        offer: PathOffer,
    },
    /// The sender has dropped its path of this id.
    ClosePath {
        path: u64,
    },
    OpenChannel(OpenChannel),
    /// Answers the open with that sequence number.
    AnswerChannel {
        sequence: u64,
        answer: Result<ChannelId, Refusal>,
    },
    /// The sender's list of peers, which has changed `version` times.
    PeerListDigest {
        version: u64,
        digest: PeerListDigest,
    },
    /// Answers that.
    PeerListAck {
        version: u64,
    },
}

/// Digests of a node's list of peers, as it tells them to one of those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerListDigest {
    /// Of its entry for itself; zero if it has none.
    pub own: u64,
    /// Of its entry for the other node.
    pub yours: u64,
    /// Of all the rest.
    pub others: u64,
}

impl PeerListDigest {
    pub fn matches(self, theirs: Self) -> bool {
        let is_known_right = |one: Self, other: Self| one.own == 0 || one.own == other.yours;
        self.others == theirs.others && is_known_right(self, theirs) && is_known_right(theirs, self)
    }
}

/// Who opens a channel, as that node's kernel knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct User {
    pub id: u32,
    /// None if it has none, or one outside the alphabet of names.
    pub name: Option<Name>,
}

/// One side's half of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathOffer {
    /// Tells this side's paths apart. The route does not: the network can redirect a packet.
    pub path: u64,
    /// Derives the key that this side seals with.
    pub serial: Serial,
    /// Names the key that this side opens with.
    pub index: KeyIndex,
    /// Bytes of UDP payload that this side's rail takes.
    pub max_packet: usize,
    /// That rail's number, which tells two addresses of one NIC from two NICs.
    pub rail: u8,
    /// Its Ethernet address, or zeroes.
    pub mac: [u8; 6],
    /// How many workers share that rail.
    pub workers: u8,
    /// Which of them has the path, and which on the other side's rail.
    pub shards: [u8; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenChannel {
    /// Counts the sender's opens, so that a repeated one makes no second channel.
    pub sequence: u64,
    /// The sender has the answers to all opens below this.
    pub answered: u64,
    pub channel: ChannelId,
    pub request: OpenRequest,
}

/// What the opener of a channel asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenRequest {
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
            2 => Self::Goodbye,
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
                },
            },
            10 => Self::PeerListAck { version: reader.u64()? },
            _ => return Err(DropReason::Malformed),
        })
    }

    pub fn write(&self, writer: &mut Writer) {
        match *self {
            Self::Confirm => writer.u8(1),
            Self::Goodbye => writer.u8(2),
            Self::OpenPath(offer) => offer.write(writer.u8(3)),
            Self::AcceptPath { to, offer } => offer.write(writer.u8(4).u64(to.0)),
            Self::OpenChannel(OpenChannel { sequence, answered, channel, request }) => {
                request.write(writer.u8(5).u64(sequence).u64(answered).u64(channel.0))
            }
            Self::PeerListDigest { version, digest } => {
                writer.u8(9).u64(version).u64(digest.own).u64(digest.yours).u64(digest.others)
            }
            Self::PeerListAck { version } => writer.u8(10).u64(version),
            Self::ClosePath { path } => writer.u8(8).u64(path),
            Self::AnswerChannel { sequence, answer } => match answer {
                Ok(channel) => writer.u8(6).u64(sequence).u64(channel.0),
                Err(refusal) => writer.u8(7).u64(sequence).u8(refusal as u8),
            },
        };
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
        let is_sound = offer.max_packet >= MIN_PACKET
            && offer.shards[0] < offer.workers
            && usize::from(offer.workers) <= MAX_SHARDS;
        if is_sound { Ok(offer) } else { Err(DropReason::Malformed) }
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
        let [latency, redundant, unreliable, readable, tunnel] =
            [1, 2, 4, 8, 16].map(|flag| flags & flag != 0);
        let protection = if readable { Protection::Authenticate } else { Protection::Encrypt };
        let params = ChannelParams {
            latency,
            redundant,
            unreliable,
            protection,
            tunnel,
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
            | u8::from(params.tunnel) << 4;
        writer.u16(port).u32(window.bytes() as u32).u8(flags).name(params.group);
        writer.u32(user.id).name(user.name)
    }
}
