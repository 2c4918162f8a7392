//! The requests that only an administrator may make.

use std::net::SocketAddr;
use std::time::Duration;

use senic_wire::{Action, Prefix, Protocol, Rule};
use serde::{Deserialize, Serialize};

use crate::cluster::LoadTest;

/// The most prefixes to put in one [`Admin::Sources`], so that it fits in a control message.
pub const SOURCES_PER_MESSAGE: usize = 300;

/// The most bytes to put in one [`Admin::ListPart`], so that it fits in a control message.
pub const LIST_BYTES_PER_MESSAGE: usize = 2000;

/// The longest load test. A test continues after its client has gone, so it must be short.
pub const MAX_LOAD_TIME: Duration = Duration::from_secs(10);

/// An administrator's command. A `rail` is named by its interface or its address.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Admin {
    /// Reads the configuration again, and applies it.
    Reload,
    /// Starts a handshake with every connected peer, to replace the session keys.
    Rotate,
    /// Hands the node over to a new daemon, which answers.
    Upgrade,
    AddPeer {
        entry: PeerEntry,
    },
    RemovePeer {
        name: String,
    },
    AddRail {
        entry: RailEntry,
    },
    /// Removes a rail from the configuration.
    RemoveRail {
        rail: String,
    },
    /// Enables or disables a rail.
    SetRail {
        rail: String,
        enabled: bool,
    },
    /// Runs a load test, which saturates one path. `peer`, `rail`, `worker` and `to` identify the
    /// path as the status shows it. Answered by [`Reply::Loaded`](crate::control::Reply).
    Load {
        peer: String,
        rail: String,
        worker: usize,
        to: SocketAddr,
        lasts_ms: u64,
        /// The minimum time between two packets.
        gap_ns: u64,
    },
    /// Adds source prefixes for a `Filter` that follows on the same connection.
    Sources {
        sources: Vec<Prefix>,
    },
    /// Sets or removes one run-time filter rule for each prefix from the preceding `Sources`.
    Filter {
        /// What the rules do; `None` removes them.
        action: Option<Action>,
        protocol: Option<Protocol>,
        port: Option<u16>,
        /// How long until the rules expire; `None` if they do not.
        lasts_ms: Option<u64>,
    },
    /// Answered by a document that holds a [`RuleList`].
    ListRules,
    /// Answered by a document that holds a string: the signed list in force, or else the node's peers
    /// as the text of a peer file.
    GetList,
    /// Adds text for a `SetList` that follows on the same connection.
    ListPart {
        text: String,
    },
    /// Puts the signed list from the preceding `ListPart`s in force.
    SetList,
    /// Asks this node or a peer what is wrong with it. Answered by a document that holds a
    /// [`NodeReport`](crate::cluster::NodeReport).
    ReportOf {
        node: String,
    },
    /// Has this node or a peer run a load test. Answered by a document that holds a
    /// [`LoadResult`](crate::cluster::LoadResult).
    LoadFrom {
        node: String,
        test: LoadTest,
    },
}

/// A `[[peer]]` table to add to the configuration, with its values as they are to be written.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerEntry {
    pub name: String,
    pub public_key: Option<String>,
    pub addresses: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tunnel_ips: Vec<String>,
}

/// A `[[rail]]` table to add to the configuration, with its values as they are to be written.
#[derive(Debug, Serialize, Deserialize)]
pub struct RailEntry {
    pub interface: Option<String>,
    pub address: Option<String>,
    pub backend: Option<String>,
}

/// What `senicctl filter list --json` prints. Fields may be added; none is renamed or removed.
#[derive(Debug, Serialize, Deserialize)]
pub struct RuleList {
    /// The version of this JSON format.
    pub version: u32,
    pub rules: Vec<ListedRule>,
}

/// A filter rule in force, with its origin and its counter.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListedRule {
    #[serde(flatten)]
    pub rule: Rule,
    /// True for a rule that was added at run time; false for one from the configuration.
    pub live: bool,
    /// Seconds until the rule expires; `None` if it does not.
    pub expires_in_s: Option<u64>,
    /// How many packets the rule has decided.
    pub packets: u64,
}
