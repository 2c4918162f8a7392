//! Why a packet was dropped. The same enum is a parser's error and a counter's name.

/// Why a packet was dropped. In each message, "it" is the packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum DropReason {
    #[error("it is not a well-formed senic packet")]
    Malformed,
    #[error("its source is no configured peer's address and port")]
    UnknownSource,
    #[error("it names a key that this node does not hold")]
    UnknownKey,
    #[error("it was changed on the way, or forged")]
    BadTag,
    #[error("it was received before, or is too old to tell")]
    Replay,
    #[error(
        "it was made for another key: correct this node's public_key on the peer, and give both a secret_file or neither"
    )]
    WrongRecipient,
    #[error("it was made with another key: correct the peer's public_key on this node")]
    WrongKey,
    #[error("the two nodes disagree on their names: compare their configurations")]
    WrongName,
    #[error("the two nodes share no protocol version or cipher")]
    Incompatible,
    #[error("another handshake has overtaken it")]
    Superseded,
    #[error("a queue between threads was full")]
    QueueFull,
    #[error("it was made without this node's cluster secret: compare their secret_file")]
    WrongSecret,
    #[error("a filter rule denies it, or its headers cannot be read far enough to tell")]
    Filtered,
    #[error("too many handshakes come from that address")]
    Throttled,
    #[error("it came through the tunnel with a bad header")]
    TunnelMalformed,
    #[error("it came through the tunnel from an address outside that peer's tunnel_ips")]
    TunnelWrongSource,
    #[error("no peer has its destination in tunnel_ips")]
    TunnelNoPeer,
    #[error("its peer is not connected, or has no tunnel")]
    TunnelPeerDown,
    #[error("the rails to its peer are full")]
    TunnelFull,
}

impl DropReason {
    /// Every reason, each at the index that `as usize` gives.
    pub const ALL: [Self; 19] = [
        Self::Malformed,
        Self::UnknownSource,
        Self::UnknownKey,
        Self::BadTag,
        Self::Replay,
        Self::WrongRecipient,
        Self::WrongKey,
        Self::WrongName,
        Self::Incompatible,
        Self::Superseded,
        Self::QueueFull,
        Self::WrongSecret,
        Self::Filtered,
        Self::Throttled,
        Self::TunnelMalformed,
        Self::TunnelWrongSource,
        Self::TunnelNoPeer,
        Self::TunnelPeerDown,
        Self::TunnelFull,
    ];

    /// Whether the packet is a handshake that was made with another key or name than expected.
    pub fn blames_key_or_name(self) -> bool {
        matches!(self, Self::WrongRecipient | Self::WrongKey | Self::WrongName)
    }

    /// The name of this reason's drop counter in `senicctl status`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::UnknownSource => "unknown_source",
            Self::UnknownKey => "unknown_key",
            Self::BadTag => "bad_tag",
            Self::Replay => "replay",
            Self::WrongRecipient => "wrong_recipient_key",
            Self::WrongKey => "wrong_key",
            Self::WrongName => "wrong_name",
            Self::Incompatible => "incompatible",
            Self::Superseded => "superseded",
            Self::QueueFull => "queue_full",
            Self::WrongSecret => "wrong_secret",
            Self::Filtered => "filtered",
            Self::Throttled => "throttled",
            Self::TunnelMalformed => "tunnel_malformed",
            Self::TunnelWrongSource => "tunnel_wrong_source",
            Self::TunnelNoPeer => "tunnel_no_peer",
            Self::TunnelPeerDown => "tunnel_peer_down",
            Self::TunnelFull => "tunnel_full",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasons_index_their_counters() {
        for (index, reason) in DropReason::ALL.into_iter().enumerate() {
            assert_eq!(reason as usize, index);
        }
    }
}
