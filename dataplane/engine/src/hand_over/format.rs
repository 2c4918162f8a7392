//! The two documents of a hand-over, in version 1 of its format. Neither has a key or a packet number.
//!
//! Releases must read each other's documents. A new field needs a default, and any other change to these
//! types, or to those that they hold, needs a new version in [`senic_ipc::hand_over::FORMATS`].

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use senic_host::Process;
use senic_ipc::events::Event;
use senic_ipc::hand_over::FileRef;
use senic_transport::Counts;
use senic_wire::{Cause, ChannelId, Name, NodeId, OpenRequest, Prefix, Rule};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::control::EndState;
use crate::network::{ModeHistory, RailKey};

/// What the new daemon needs to get ready while the old one still runs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inventory {
    /// The version of the format, which the old daemon has chosen from those on offer.
    pub(crate) format: u32,
    pub(crate) release: String,
    pub(crate) name: Name,
    /// `None` if the node has no key file, and so makes up a key at each start.
    pub(crate) public_key: Option<String>,
    /// A pidfd of the old daemon.
    pub(crate) process: FileRef,
    /// About how many descriptors the snapshot will have.
    pub(crate) descriptors: usize,
    pub(crate) control_socket: (OsString, FileRef),
    pub(crate) metrics: Option<(SocketAddr, FileRef)>,
    pub(crate) network: NetworkInventory,
    /// The TUN interface's name, and the reader and the writer of each queue.
    pub(crate) tunnel: Option<(String, Vec<[FileRef; 2]>)>,
    /// The live filter rules, each with the time until it expires.
    pub(crate) live_rules: Vec<(Rule, Option<Duration>)>,
    /// The file in which the old daemon saves those.
    pub(crate) filter_file: OsString,
    /// The peers that have been removed although the files still list them.
    pub(crate) unsaved_removals: Vec<Name>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NetworkInventory {
    pub(crate) rails: Vec<RailRecord>,
    pub(crate) xdp: Vec<XdpRecord>,
    pub(crate) tc: Vec<TcRecord>,
    /// The XDP modes that have failed, by interface index and MTU.
    pub(crate) modes: Vec<((u32, usize), ModeHistory)>,
    pub(crate) disabled: Vec<RailKey>,
    /// The old daemon has started DPDK, and holds its devices until it exits.
    pub(crate) has_dpdk: bool,
}

/// An open rail, with the kernel sockets that hold its ports.
#[derive(Serialize, Deserialize)]
pub(crate) struct RailRecord {
    pub(crate) interface_index: u32,
    /// The sockets leave the choice of interface to the kernel's routes.
    pub(crate) lets_kernel_choose: bool,
    pub(crate) sockets: Vec<FileRef>,
}

/// An interface that has the XDP program.
#[derive(Serialize, Deserialize)]
pub(crate) struct XdpRecord {
    pub(crate) rail: RailKey,
    pub(crate) interface_index: u32,
    pub(crate) link: FileRef,
    pub(crate) added_queues: u32,
    pub(crate) require_native: bool,
}

/// An interface that has the tc program.
#[derive(Serialize, Deserialize)]
pub(crate) struct TcRecord {
    pub(crate) interface: String,
    pub(crate) interface_index: u32,
    pub(crate) hook: TcHookRecord,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum TcHookRecord {
    Link(FileRef),
    /// The filter's handle.
    Filter(u32),
}

/// The state of the old daemon when it has stopped its workers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) transport: senic_transport::Snapshot<MemoryRecord>,
    pub(crate) mux: senic_mux::Snapshot<MemoryRecord>,
    /// A memfd with the records that wait on the multiplexer's heap.
    pub(crate) mux_records: FileRef,
    pub(crate) trunks: Vec<TrunkRecord>,
    /// The indexes in `trunks` of those whose peers are not connected yet.
    pub(crate) waiting_trunks: Vec<usize>,
    pub(crate) clients: Vec<ClientRecord>,
    pub(crate) counters: Counters,
    /// The peers to which a path is up.
    pub(crate) reachable_peers: Vec<Name>,
    #[serde(default)]
    pub(crate) events: Vec<Event>,
    /// The ends of the channels within this node, each with its number.
    #[serde(default)]
    pub(crate) local_ends: Vec<(u64, ApplicationRecord, EndState)>,
}

/// The rings of a channel or an endpoint.
#[derive(Serialize, Deserialize)]
pub(crate) enum MemoryRecord {
    Channel(ApplicationRecord),
    Endpoint {
        number: u64,
        application: ApplicationRecord,
        pidfd: Option<FileRef>,
    },
    /// `is_closed` is set for the channels that this node sends on: they drain, and new ones open.
    Tunnel {
        peer: Name,
        memory: FileRef,
        is_closed: bool,
    },
    /// The index in [`Snapshot::trunks`].
    Trunk(usize),
}

/// What the daemon shares with an application for one channel or endpoint.
#[derive(Serialize, Deserialize)]
pub(crate) struct ApplicationRecord {
    pub(crate) memory: FileRef,
    pub(crate) doorbell: FileRef,
    pub(crate) uid: u32,
    /// `None` if the process is not coscheduled.
    pub(crate) process: Option<Process>,
    pub(crate) is_gone: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TrunkRecord {
    pub(crate) node: NodeId,
    pub(crate) memory: FileRef,
    pub(crate) id: Option<ChannelId>,
    pub(crate) refusal: Option<Cause>,
    pub(crate) is_closed: bool,
}

/// A connection to the control socket.
#[derive(Serialize, Deserialize)]
pub(crate) struct ClientRecord {
    pub(crate) connection: FileRef,
    pub(crate) caller: Caller,
    /// The time until the task's deadline; `None` if it has none.
    pub(crate) time_left: Option<Duration>,
    pub(crate) task: TaskRecord,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum TaskRecord {
    AwaitingRequest,
    Listen {
        port: u16,
        from: Option<BTreeSet<Name>>,
    },
    /// `opening` has the channel and the application's end of its doorbell, if the peer has been asked.
    Connect {
        peer: Name,
        request: OpenRequest,
        opening: Option<(ChannelId, FileRef)>,
    },
    Ping {
        peer: Name,
    },
    Sources(Vec<Prefix>),
    Rotate(Vec<Name>),
    Drain,
    Upgrade,
}

/// The totals that the reports go on from.
#[derive(Serialize, Deserialize)]
pub(crate) struct Counters {
    /// By the name of the reason.
    pub(crate) drops: Vec<(String, u64)>,
    /// The packets that each rule has decided.
    pub(crate) rules: Vec<(Rule, u64)>,
    pub(crate) rails: Vec<RailCounters>,
    pub(crate) paths: Vec<(PathKey, Counts)>,
    pub(crate) jobs: Vec<JobCounters>,
}

/// A path's rail, the rail's shard, and the address that the path sends to.
pub(crate) type PathKey = (RailKey, u8, SocketAddr);

#[derive(Serialize, Deserialize)]
pub(crate) struct RailCounters {
    pub(crate) rail: RailKey,
    pub(crate) counts: Counts,
    /// Pairs of a round-trip time in nanoseconds and how often it was measured.
    pub(crate) rtts: Vec<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct JobCounters {
    pub(crate) process: Process,
    pub(crate) boosts: u64,
    /// The time spent spinning, and asleep, on channels that have closed.
    pub(crate) closed_waits: [Duration; 2],
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::Value;

    use super::*;

    /// The sample has every field of version 1. A field with a default may be added to it, and no other edit
    /// is compatible.
    fn assert_reads_and_writes<T: Serialize + DeserializeOwned>(document: &str) {
        let samples: Value = serde_json::from_str(include_str!("version-1.json")).unwrap();
        let read: T = serde_json::from_value(samples[document].clone()).unwrap();
        assert_eq!(serde_json::to_value(read).unwrap(), samples[document]);
    }

    #[test]
    fn the_documents_keep_version_1_of_the_format() {
        assert_reads_and_writes::<Inventory>("inventory");
        assert_reads_and_writes::<Snapshot>("snapshot");
    }
}
