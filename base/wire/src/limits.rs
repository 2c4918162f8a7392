//! Hard limits. `docs/configuration.md` lists those that users can reach.

/// Rails on one node, and addresses of one peer.
pub const MAX_RAILS: usize = 16;

/// Workers on one node: a set of them fits in a `u64`.
pub const MAX_WORKERS: usize = 64;

/// Workers on one rail, each with a port of its own.
pub const MAX_SHARDS: usize = 16;

/// Peers of one node.
pub const MAX_PEERS: usize = 8192;

/// Paths on one worker: 16 bits of a key index name the path.
pub const MAX_PATHS: usize = 1 << 16;

/// Channels homed on one worker: 18 bits of a channel id name the slot.
pub const MAX_CHANNELS: usize = 1 << 18;

/// Channel opens to one peer that await their answer.
pub const MAX_PENDING_OPENS: u64 = 4096;

/// Bytes of UDP payload that every path must carry. Fits IPv6's smallest MTU, 1280.
pub const MIN_PACKET: usize = 1200;

/// Bytes of UDP payload in the largest packet. Fits the largest common jumbo MTU, 9216.
pub const MAX_PACKET: usize = 9188;

/// Bytes in a handshake or control packet.
pub const MAX_CONTROL_PACKET: usize = 384;

/// Ranges of packet numbers in one acknowledgement.
pub const MAX_ACK_RANGES: usize = 64;

/// Bytes in a message on a reliable channel.
pub const MAX_MESSAGE: usize = 1 << 30;

/// Bytes in a message on an unreliable channel.
pub const MAX_DATAGRAM: usize = 1 << 20;

/// Filter rules, in the configuration. As many again may be live.
pub const MAX_RULES: usize = 1 << 18;

/// Public keys of one peer, and secrets of one cluster: an old one and its successor.
pub const MAX_OVERLAP: usize = 2;
