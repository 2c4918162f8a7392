//! Hard limits. `docs/configuration.md` lists those that users can reach.

/// The most rails on one node, and the most addresses of one peer.
pub const MAX_RAILS: usize = 16;

/// The most workers on one node. A set of workers must fit in a `u64`.
pub const MAX_WORKERS: usize = 64;

/// The most workers that share one rail. Each has a port of its own.
pub const MAX_SHARDS: usize = 16;

/// The most peers of one node.
pub const MAX_PEERS: usize = 8192;

/// The most paths on one worker. A key index has 16 bits for the path's slot.
pub const MAX_PATHS: usize = 1 << 16;

/// The most channels that one worker owns. A channel id has 18 bits for the channel's slot.
pub const MAX_CHANNELS: usize = 1 << 18;

/// The most requests to open a channel that may await one peer's answer.
pub const MAX_PENDING_OPENS: u64 = 4096;

/// Bytes of UDP payload that every path must carry. Fits IPv6's smallest MTU, 1280.
pub const MIN_PACKET: usize = 1200;

/// Bytes of UDP payload in the largest packet. Fits the largest common jumbo MTU, 9216.
pub const MAX_PACKET: usize = 9188;

/// The most bytes in a handshake or control packet.
pub const MAX_CONTROL_PACKET: usize = 384;

/// The most ranges of packet numbers in one acknowledgement.
pub const MAX_ACK_RANGES: usize = 64;

/// The most bytes in a message on a reliable channel.
pub const MAX_MESSAGE: usize = 1 << 30;

/// The most bytes in a message on an unreliable channel.
pub const MAX_DATAGRAM: usize = 1 << 20;

/// The most filter rules in the configuration. As many again may be added at run time.
pub const MAX_RULES: usize = 1 << 18;

/// The most public keys of one peer, and the most secrets of one cluster, that are valid at once:
/// an old one and its replacement.
pub const MAX_KEYS_IN_ROTATION: usize = 2;
