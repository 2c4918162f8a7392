//! A channel's parameters and state: what its two ends tell each other, and what each end's worker
//! tells the local application.

use crate::limits::{MAX_DATAGRAM, MAX_MESSAGE};
use crate::{Name, Offset, Protection};

/// A channel's flow-control window in bytes, always a power of two. It is the size of each of the
/// channel's two rings, and so the most that can be unread in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "u64")]
pub struct Window(u32);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a window must be between 4 KiB and 512 MiB")]
pub struct WindowError;

impl Window {
    /// 2 MiB: enough for 1 Gb/s at a round trip of 16 ms or 100 Gb/s at 160 µs, and small enough
    /// for a processor's cache.
    pub const DEFAULT: Self = Self(2 << 20);

    /// Rounds `bytes` up to a power of two.
    pub fn new(bytes: u64) -> Result<Self, WindowError> {
        let is_in_range = (4 << 10..=512 << 20).contains(&bytes);
        is_in_range.then(|| Self(bytes.next_power_of_two() as u32)).ok_or(WindowError)
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.0 as usize
    }
}

impl TryFrom<u64> for Window {
    type Error = WindowError;

    fn try_from(bytes: u64) -> Result<Self, WindowError> {
        Self::new(bytes)
    }
}

/// How a channel's bytes travel. The side that opens the channel chooses the parameters, and they
/// apply in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ChannelParams {
    /// The channel is sent before bulk channels, and on the fastest path.
    pub latency: bool,
    /// Each fragment is sent on two paths.
    pub redundant: bool,
    /// Lost fragments are not retransmitted. A message arrives whole or not at all.
    pub unreliable: bool,
    pub protection: Protection,
    /// The channel carries IP packets for the peer's tunnel, and does not go to a listener's port.
    pub tunnel: bool,
    /// The channel carries the records of endpoints, and does not go to a listener's port either.
    pub trunk: bool,
    /// The group of rails that the channel keeps to, which each side looks up in its own
    /// configuration. `None` means the group named `default`, or every rail if there is none.
    pub group: Option<Name>,
}

impl ChannelParams {
    /// Bytes in the longest message. An unreliable channel's limit depends on the window, because
    /// the receiver reassembles its messages within the window.
    pub fn max_message(self, window: Window) -> usize {
        if self.unreliable { (window.bytes() / 4).min(MAX_DATAGRAM) } else { MAX_MESSAGE }
    }
}

/// Where and how the stream in one direction of a channel ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct End {
    /// The offset just past the stream's last byte.
    pub at: Offset,
    /// True if the writer ended the stream on purpose; false if the stream was cut off.
    pub complete: bool,
}

/// What the application at one end of a channel has done so far. Each field only moves forward, so
/// states that arrive twice or out of order can be merged safely.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ChannelState {
    /// The application has read all bytes before this offset. The other end may send up to one
    /// window past it.
    pub consumed: Offset,
    /// The end of the stream that the application writes; `None` while it may still write.
    pub end: Option<End>,
    /// The application has read the other end's whole stream, and seen that it is complete.
    pub read_all: bool,
    /// The application has closed the channel or died.
    pub gone: bool,
}

impl ChannelState {
    /// Combines `other` with this state, keeping the more advanced value of each field.
    pub fn merge(&mut self, other: Self) {
        self.consumed = self.consumed.max(other.consumed);
        self.end = self.end.or(other.end);
        self.read_all |= other.read_all;
        self.gone |= other.gone;
    }

    /// Packs everything but the two offsets into one byte. From the lowest bit: the stream has an
    /// end, that end is complete, `read_all`, `gone`.
    #[inline]
    pub fn flags(self) -> u8 {
        u8::from(self.end.is_some())
            | u8::from(self.end.is_some_and(|end| end.complete)) << 1
            | u8::from(self.read_all) << 2
            | u8::from(self.gone) << 3
    }

    /// The inverse of [`flags`](Self::flags). `end_at` is ignored unless the stream has an end.
    #[inline]
    pub fn from_flags(flags: u8, consumed: Offset, end_at: Offset) -> Self {
        Self {
            consumed,
            end: (flags & 1 != 0).then_some(End { at: end_at, complete: flags & 2 != 0 }),
            read_all: flags & 4 != 0,
            gone: flags & 8 != 0,
        }
    }
}

/// What the worker that owns a channel reports to the local application.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Progress {
    /// The peer has all bytes before this offset, so the send ring may be overwritten up to here.
    pub freed: Offset,
    /// The receive ring has no gap before this offset, so the application may read up to here.
    pub filled: Offset,
    /// The latest known state of the application at the other end.
    pub peer: ChannelState,
    /// Why the channel has failed; `None` while it works.
    pub fault: Option<Fault>,
}

/// Why a channel ended without either application closing it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
pub enum Fault {
    #[error("the peer was silent on every path for longer than peer_timeout")]
    PeerSilent = 1,
    #[error("the peer has restarted, or had given this node up")]
    PeerRestarted = 2,
    /// A peer with version 1 of the protocol does not say which.
    #[error("the peer has shut down, or has removed this node")]
    PeerStopped = 3,
    #[error("the peer broke the channel protocol")]
    PeerMisbehaved = 4,
    #[error("the channel's shared memory was corrupted")]
    Corrupted = 5,
    #[error("the local senic has stopped")]
    Stopped = 6,
    #[error("the peer, or what it had proved itself with, was removed from the configuration")]
    Revoked = 7,
    #[error("the peer has shut down")]
    PeerShutDown = 8,
    #[error("the peer has removed this node, or its key, from its list")]
    RemovedByPeer = 9,
}

impl Fault {
    /// The inverse of `as u8`. Zero means no fault, and an unknown code gives `Corrupted`.
    pub fn from_code(code: u8) -> Option<Self> {
        match code {
            0 => None,
            1 => Some(Self::PeerSilent),
            2 => Some(Self::PeerRestarted),
            3 => Some(Self::PeerStopped),
            4 => Some(Self::PeerMisbehaved),
            6 => Some(Self::Stopped),
            7 => Some(Self::Revoked),
            8 => Some(Self::PeerShutDown),
            9 => Some(Self::RemovedByPeer),
            _ => Some(Self::Corrupted),
        }
    }

    /// The fault that stands for this one where only the first release's are known.
    #[inline]
    #[must_use]
    pub fn in_first_release(self) -> Self {
        match self {
            Self::PeerShutDown | Self::RemovedByPeer => Self::PeerStopped,
            other => other,
        }
    }
}

/// Why a peer did not accept a channel.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
pub enum Refusal {
    #[error("the peer refused the channel")]
    Other = 0,
    #[error("nothing listens on that port")]
    NoListener = 1,
    #[error("the listener has too many channels waiting to be accepted")]
    Backlog = 2,
    #[error("the peer has reached its limit on channels or their memory")]
    Exhausted = 3,
    #[error("that port does not admit this node")]
    Denied = 4,
    #[error("that port takes only encrypted channels")]
    Unprotected = 5,
}

impl Refusal {
    /// The inverse of `as u8`. An unknown code gives `Other`.
    pub(crate) fn from_code(code: u8) -> Self {
        match code {
            1 => Self::NoListener,
            2 => Self::Backlog,
            3 => Self::Exhausted,
            4 => Self::Denied,
            5 => Self::Unprotected,
            _ => Self::Other,
        }
    }
}
