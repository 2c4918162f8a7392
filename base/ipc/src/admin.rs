//! The requests that only an administrator may make.

use std::net::SocketAddr;
use std::time::Duration;

use senic_wire::{Action, Prefix, Protocol, Rule};
use serde::{Deserialize, Serialize};

/// Prefixes in one message.
pub const SOURCES_PER_MESSAGE: usize = 300;

/// A load goes on when its client has gone, so it must be short.
pub const LONGEST_LOAD: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Admin {
    Reload,
    Rotate,
    AddPeer {
        entry: PeerEntry,
    },
    RemovePeer {
        name: String,
    },
    AddRail {
        entry: RailEntry,
    },
    /// A rail is named by its interface or its address.
    RemoveRail {
        rail: String,
    },
    SetRail {
        rail: String,
        enabled: bool,
    },
    /// Fills one path, as the status names it. Answered by [`Reply::Loaded`](crate::control::Reply).
    Load {
        peer: String,
        rail: String,
        worker: usize,
        to: SocketAddr,
        lasts_ms: u64,
        /// Between packets, at least.
        gap_ns: u64,
    },
    /// Prefixes for a `Filter` that follows on the same connection.
    Sources {
        sources: Vec<Prefix>,
    },
    Filter {
        /// None removes the rules.
        action: Option<Action>,
        protocol: Option<Protocol>,
        port: Option<u16>,
        lasts_ms: Option<u64>,
    },
    /// Answered by a document of [`RuleList`].
    ListRules,
}

/// A `[[peer]]`, as it is to stand in the file.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerEntry {
    pub name: String,
    pub public_key: Option<String>,
    pub addresses: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tunnel_ips: Vec<String>,
}

/// A `[[rail]]`, likewise.
#[derive(Debug, Serialize, Deserialize)]
pub struct RailEntry {
    pub interface: Option<String>,
    pub address: Option<String>,
    pub backend: Option<String>,
}

/// What `senicctl filter list --json` prints. Fields may be added; none is renamed or removed.
#[derive(Debug, Serialize, Deserialize)]
pub struct RuleList {
    pub version: u32,
    pub rules: Vec<ListedRule>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListedRule {
    #[serde(flatten)]
    pub rule: Rule,
    /// Otherwise it is the configuration's.
    pub live: bool,
    pub expires_in_s: Option<u64>,
    pub packets: u64,
}
