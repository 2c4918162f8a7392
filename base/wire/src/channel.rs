//! What the two ends of a channel, and each end's worker and application, tell each other.

use crate::limits::{MAX_DATAGRAM, MAX_MESSAGE};
use crate::{Name, Offset, Protection};

/// Bytes in each of a channel's rings, and so the most that can be unread in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window(u32);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a window must be between 4 KiB and 512 MiB")]
pub struct WindowError;

impl Window {
    /// Covers 1 Gb/s for 16 ms or 100 Gb/s for 160 µs, and still fits a processor's cache.
    pub const DEFAULT: Self = Self(2 << 20);

    /// Rounds `bytes` up to a power of two.
    pub fn new(bytes: u64) -> Result<Self, WindowError> {
        let fits = (4 << 10..=512 << 20).contains(&bytes);
        fits.then(|| Self(bytes.next_power_of_two() as u32)).ok_or(WindowError)
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.0 as usize
    }
}

/// How a channel's bytes travel, in both directions. Its opener chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChannelParams {
    /// It goes before other channels, and by the fastest path.
    pub latency: bool,
    /// Each fragment goes on two paths.
    pub redundant: bool,
    /// Nothing is resent. A message arrives whole or not at all.
    pub unreliable: bool,
    pub protection: Protection,
    /// It is for the peer's tunnel, and not for a port.
    pub tunnel: bool,
    /// A group of rails, which each side looks up in its own configuration.
    pub group: Option<Name>,
}

impl ChannelParams {
    /// Bytes in the longest message. An unreliable one is put together within the window.
    pub fn max_message(self, window: Window) -> usize {
        if self.unreliable { (window.bytes() / 4).min(MAX_DATAGRAM) } else { MAX_MESSAGE }
    }
}

/// Where and how one direction of a channel ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    pub at: Offset,
    /// The writer ended it on purpose. Otherwise the stream is cut off.
    pub complete: bool,
}

/// What one end's application has done. Each field only moves forward, so states that arrive
/// twice or out of order merge without harm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChannelState {
    /// It has read this far; the other end may send one window more.
    pub consumed: Offset,
    /// It writes no more.
    pub end: Option<End>,
    /// It has read the other end's whole stream, and seen that it is complete.
    pub read_all: bool,
    /// It has closed the channel or died.
    pub gone: bool,
}

impl ChannelState {
    pub fn merge(&mut self, other: Self) {
        self.consumed = self.consumed.max(other.consumed);
        self.end = self.end.or(other.end);
        self.read_all |= other.read_all;
        self.gone |= other.gone;
    }

    /// All but the two offsets, as one byte.
    #[inline]
    pub fn flags(self) -> u8 {
        u8::from(self.end.is_some())
            | u8::from(self.end.is_some_and(|end| end.complete)) << 1
            | u8::from(self.read_all) << 2
            | u8::from(self.gone) << 3
    }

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

/// What a channel's owner worker tells its application.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The peer holds everything before this, so the send ring may be overwritten up to here.
    pub freed: Offset,
    /// The receive ring has no gap before this.
    pub filled: Offset,
    pub peer: ChannelState,
    pub fault: Option<Fault>,
}

/// Why a channel ended without either application closing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the peer was silent on every path for longer than peer_timeout")]
    PeerSilent = 1,
    #[error("the peer has restarted, or had given this node up")]
    PeerRestarted = 2,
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
}

impl Fault {
    /// The inverse of `as u8`. Zero is no fault.
    pub fn from_code(code: u8) -> Option<Self> {
        match code {
            0 => None,
            1 => Some(Self::PeerSilent),
            2 => Some(Self::PeerRestarted),
            3 => Some(Self::PeerStopped),
            4 => Some(Self::PeerMisbehaved),
            6 => Some(Self::Stopped),
            7 => Some(Self::Revoked),
            _ => Some(Self::Corrupted),
        }
    }
}

/// Why a peer did not accept a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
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
