//! What `senicctl jobs --json` prints. Fields may be added; none is renamed or removed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Jobs {
    pub version: u32,
    /// The one in force.
    pub policy: String,
    /// Why that is not the configured one.
    pub fallback: Option<String>,
    pub wake_up_us: f64,
    pub jobs: Vec<Job>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub pid: u32,
    pub uid: u32,
    pub command: String,
    pub channels: usize,
    /// Counted up to a thousand.
    pub unread: usize,
    pub asleep: bool,
    pub last_arrival_s_ago: Option<f64>,
    /// How long a receive spins before it sleeps. None is for ever.
    pub spin_us: Option<f64>,
    pub spun_s: f64,
    pub slept_s: f64,
    pub boosts: u64,
}
