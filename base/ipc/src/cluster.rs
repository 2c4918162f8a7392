//! What one node tells another about itself, for `senicctl cluster status` and `senicctl perf`.
//! Releases must read each other's documents, so a new field needs a default.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::status::{List, Path};

/// The most peers, and the most paths, that one report names.
pub const MAX_REPORTED: usize = 256;

/// What is wrong, as one node sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeReport {
    pub list: Option<List>,
    pub rails: Vec<RailReport>,
    /// Faults of the node's configuration or list.
    pub mistakes: Vec<String>,
    pub blocked: Vec<String>,
    /// The peers to which no path is up, each with why.
    pub down_peers: Vec<(String, String)>,
    /// The peers whose lists of peers differ from the node's.
    pub differing_peers: Vec<String>,
    /// The faulty paths to peers that are up.
    pub bad_paths: Vec<BadPath>,
}

/// One of a node's configured rails.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RailReport {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub mtu: usize,
    pub speed_mbit_s: Option<u32>,
    /// Whether an administrator has disabled the rail.
    pub disabled: bool,
    /// Why the rail carries nothing, in words that follow its name: it is absent, or has no link.
    pub outage: Option<String>,
    /// Which of the host's settings drops the rail's packets.
    pub host_fault: Option<String>,
}

/// A faulty path from the reporting node's `rail` to the `address` of `peer`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BadPath {
    pub peer: String,
    pub rail: String,
    pub address: IpAddr,
    pub symptom: Symptom,
    /// The peer has said that it has no such address.
    #[serde(default)]
    pub is_missing: bool,
}

/// What is wrong with a path, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    Down,
    Lossy,
    /// The path takes smaller packets than the reporting node's rail does.
    SmallPackets,
    Slow,
    /// A symptom that only a later release knows.
    #[serde(other)]
    Other,
}

/// A load test: the node fills its paths to `peer` with padding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadTest {
    pub peer: String,
    /// The one path to load, by its rail, worker and destination; `None` loads all at once.
    pub path: Option<(String, usize, SocketAddr)>,
    pub lasts_ms: u64,
    /// The minimum time between two packets on a path.
    pub gap_ns: u64,
}

/// The paths, with their statistics for the time under load; or why the test could not run.
pub type LoadResult = Result<Vec<Path>, String>;
