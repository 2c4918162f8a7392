//! The options that an application may set when it opens a channel.

use std::time::Duration;

use senic_ipc::control::ChannelOptions;

/// Options for one channel, which apply in both directions. Those that are not set come from the
/// daemon's configuration.
#[derive(Clone, Debug, Default)]
pub struct Options(pub(crate) ChannelOptions);

/// What a channel is tuned for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// Throughput. The channel fills all rails, and shares them evenly with other bulk channels.
    #[default]
    Bulk,
    /// Low delay. The channel is sent before bulk channels, and on the fastest path. Up to 16 KiB
    /// are sent whole on that path, without striping.
    Latency,
}

/// How a channel's bytes are protected on the wire. Both choices detect tampering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    /// The bytes are encrypted, so only the two nodes can read them.
    #[default]
    Encrypt,
    /// The bytes are only authenticated, so anyone on the network path can read them.
    Authenticate,
}

impl Options {
    /// Sets how many bytes can be in flight or unread in each direction: 4 KiB to 512 MiB, rounded
    /// up to a power of two. To fill the rails, the window should be twice their summed rate times
    /// their longest round trip.
    #[must_use]
    pub fn window(self, bytes: u64) -> Self {
        Self(ChannelOptions { window: Some(bytes), ..self.0 })
    }

    /// Sets what the channel is tuned for. The default is [`Class::Bulk`].
    #[must_use]
    pub fn class(self, class: Class) -> Self {
        Self(ChannelOptions { latency: class == Class::Latency, ..self.0 })
    }

    /// Sends everything on two paths, and takes the first to arrive. A rail's failure then causes
    /// no delay at all, for twice the traffic.
    #[must_use]
    pub fn redundant(self, redundant: bool) -> Self {
        Self(ChannelOptions { redundant, ..self.0 })
    }

    /// Turns retransmission off. Each message arrives whole or not at all, at most once, and in any
    /// order. A message is limited to a quarter of the window and to 1 MiB. A reader that is a
    /// window behind loses messages, and does not slow the writer.
    #[must_use]
    pub fn unreliable(self, unreliable: bool) -> Self {
        Self(ChannelOptions { unreliable, ..self.0 })
    }

    /// Sets the channel's protection. A peer refuses [`Protection::Authenticate`] unless its
    /// configuration allows that for the port.
    #[must_use]
    pub fn protection(self, protection: Protection) -> Self {
        let protection = match protection {
            Protection::Encrypt => senic_wire::Protection::Encrypt,
            Protection::Authenticate => senic_wire::Protection::Authenticate,
        };
        Self(ChannelOptions { protection, ..self.0 })
    }

    /// Sets how long opening waits for a peer that does not answer. The default is 8 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(ChannelOptions {
            wait_ms: Some(timeout.as_millis().try_into().unwrap_or(u64::MAX)),
            ..self.0
        })
    }

    /// Makes the opening, and every later wait on the channel, fail with `Interrupted` when a signal's
    /// handler runs on the waiting thread. That counts as a timeout does for what the call has done. Such
    /// waits sleep without spinning first, which makes a round trip slower.
    #[must_use]
    pub fn interruptible(self, interruptible: bool) -> Self {
        Self(ChannelOptions { interruptible, ..self.0 })
    }

    /// Restricts the channel to the rails of a `[[group]]` in the configuration, for as long as one
    /// of them works.
    #[must_use]
    pub fn group(self, name: &str) -> Self {
        Self(ChannelOptions { group: Some(name.into()), ..self.0 })
    }
}
