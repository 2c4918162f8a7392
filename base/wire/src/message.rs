//! What control threads say to each other: one message in each control packet.
//!
//! Nothing below them resends these; whoever asks repeats the question until it is answered.
//! Bytes after a message's last known field are ignored, so that later versions can add fields.

use crate::codec::{Reader, Writer};
use crate::limits::MIN_PACKET;
use crate::{ChannelId, DropReason, KeyIndex, Refusal, Serial, Style, Window};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The responder has completed the handshake.
    Confirm,
    /// The sender is shutting down.
    Goodbye,
    /// Keys the path that this packet travels on, creating it if need be.
    OpenPath(PathOffer),
    /// Answers the offer whose serial is `to`.
    AcceptPath {
        to: Serial,
        offer: PathOffer,
    },
    /// The opener has dropped its path of this id.
    ClosePath {
        path: u64,
    },
    OpenChannel(OpenChannel),
    /// Answers the open with that sequence number.
    AnswerChannel {
        sequence: u64,
        answer: Result<ChannelId, Refusal>,
    },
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenChannel {
    /// Counts the sender's opens, so that a repeated one makes no second channel.
    pub sequence: u64,
    /// The sender has the answers to all opens below this.
    pub answered: u64,
    pub channel: ChannelId,
    pub port: u16,
    pub window: Window,
    pub style: Style,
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
                port: reader.u16()?,
                window: Window::new(reader.u32()?.into()).or(Err(DropReason::Malformed))?,
                style: parse_style(reader)?,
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
            _ => return Err(DropReason::Malformed),
        })
    }

    pub fn write(&self, writer: &mut Writer) {
        match *self {
            Self::Confirm => writer.u8(1),
            Self::Goodbye => writer.u8(2),
            Self::OpenPath(offer) => offer.write(writer.u8(3)),
            Self::AcceptPath { to, offer } => offer.write(writer.u8(4).u64(to.0)),
            Self::OpenChannel(open) => writer
                .u8(5)
                .u64(open.sequence)
                .u64(open.answered)
                .u64(open.channel.0)
                .u16(open.port)
                .u32(open.window.bytes() as u32)
                .u8(style_flags(open.style))
                .name(open.style.group),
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
        };
        if offer.max_packet < MIN_PACKET { Err(DropReason::Malformed) } else { Ok(offer) }
    }

    fn write<'w, 'b>(self, writer: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        writer
            .u64(self.path)
            .u64(self.serial.0)
            .u32(self.index.0)
            .u16(self.max_packet as u16)
            .u8(self.rail)
            .bytes(&self.mac)
    }
}

fn style_flags(style: Style) -> u8 {
    u8::from(style.latency) | u8::from(style.redundant) << 1 | u8::from(style.unreliable) << 2
}

fn parse_style(reader: &mut Reader) -> Result<Style, DropReason> {
    let flags = reader.u8()?;
    let [latency, redundant, unreliable] = [1, 2, 4].map(|flag| flags & flag != 0);
    Ok(Style { latency, redundant, unreliable, group: reader.name()? })
}
