//! What `senicctl jobs --json` prints. Fields may be added; none is renamed or removed.

use serde::{Deserialize, Serialize};

/// The coscheduler's report on the processes that have channels or endpoints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Jobs {
    /// The version of this JSON format.
    pub version: u32,
    /// The coscheduling policy in force.
    pub policy: String,
    /// Why the policy in force is not the configured one; `None` if it is.
    pub fallback: Option<String>,
    /// The measured cost of waking a sleeping thread on this node.
    pub wake_up_us: f64,
    pub jobs: Vec<Job>,
}

/// One process that has channels or endpoints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub pid: u32,
    pub uid: u32,
    pub command: String,
    /// How many channels the process has.
    pub channels: usize,
    /// How many endpoints the process has. An MPI rank has one or more.
    #[serde(default)]
    pub endpoints: usize,
    /// How many messages wait for the process to read them, counted up to a thousand.
    pub unread: usize,
    /// Whether the reader of any of the process's channels is asleep.
    pub asleep: bool,
    /// Seconds since a message last arrived for the process; `None` if none has.
    pub last_arrival_s_ago: Option<f64>,
    /// How long a receive busy-polls before it sleeps. `None` means that it never sleeps.
    pub spin_us: Option<f64>,
    /// The total time that the process has busy-polled while waiting on its channels.
    pub spun_s: f64,
    /// The total time that the process has slept while waiting on its channels.
    pub slept_s: f64,
    /// How often the coscheduler has raised the process's priority.
    pub boosts: u64,
}
