//! What `senicctl events --json` prints. Fields may be added; none is renamed or removed.

use serde::{Deserialize, Serialize};

/// A node's recent history, oldest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Events {
    /// The version of this JSON format.
    pub version: u32,
    pub events: Vec<Event>,
}

/// Something that has happened to a rail, a peer, a path or the membership list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// Milliseconds since 1970, by the node's wall clock.
    pub time_ms: u64,
    /// Whether something has gone wrong.
    pub warning: bool,
    /// The peer that the event concerns, if it concerns one.
    pub peer: Option<String>,
    /// This node's rail that the event concerns, if it concerns one.
    pub rail: Option<String>,
    pub text: String,
}
