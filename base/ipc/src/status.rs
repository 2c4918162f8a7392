//! What `senicctl status --json` prints. Fields may be added; none is renamed or removed.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use senic_wire::ListId;
use serde::{Deserialize, Serialize};

/// The state of one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The version of this JSON format.
    pub version: u32,
    pub name: String,
    pub release: String,
    pub public_key: String,
    /// The implementation of AES-GCM that seals and opens data packets. Empty from senic 0.1.
    #[serde(default)]
    pub cipher_library: String,
    /// How many channels are open.
    pub channels: usize,
    /// The ports that have a listener.
    pub listeners: Vec<u16>,
    /// How many filter rules there are.
    pub rules: usize,
    pub rails: Vec<Rail>,
    /// The rails that are configured but not open.
    pub absent_rails: Vec<AbsentRail>,
    pub peers: Vec<Peer>,
    /// Packets dropped, by reason.
    pub drops: BTreeMap<String, u64>,
    /// How many seconds the paths' round-trip percentiles cover.
    pub percentile_window_s: f64,
    /// This node's own addresses in the tunnel.
    #[serde(default)]
    pub tunnel_addresses: Vec<IpAddr>,
    /// The signed membership list in force; `None` if the node's own files list its peers.
    pub list: Option<List>,
    /// The peers that are blocked on this node, whatever a list says.
    #[serde(default)]
    pub blocked: Vec<String>,
    /// The latest few addresses that have sent to senic's port and are no peer's, newest first.
    #[serde(default)]
    pub strangers: Vec<IpAddr>,
    /// What is wrong with the node's configuration, or with its list.
    #[serde(default)]
    pub mistakes: Vec<String>,
}

/// Identifies a signed membership list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct List {
    pub serial: u64,
    /// Tells two lists with one serial apart. The greater digest wins.
    pub digest: String,
}

impl List {
    /// Returns `None` for the id that stands for no list.
    pub fn of(id @ ListId { serial, digest }: ListId) -> Option<Self> {
        (id != ListId::default()).then(|| Self { serial, digest: format!("{digest:016x}") })
    }
}

/// The state of one open rail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rail {
    /// The rail's interface, or its address if another rail has the same interface.
    pub name: String,
    pub interface: String,
    pub backend: String,
    /// `copy` or `zero-copy` for `xdp`, `poll` for `dpdk`, and `kernel` for a socket.
    pub mode: String,
    /// The core of the rail's first worker; `None` in an embedded engine.
    pub core: Option<usize>,
    /// The core of each of the rail's workers; empty in an embedded engine.
    pub cores: Vec<usize>,
    pub addresses: Vec<IpAddr>,
    pub mtu: usize,
    /// What has kept the backend `auto` from XDP or from the tc hook. `None` if nothing has, or if
    /// the NIC only lacks zero-copy mode.
    pub fallback: Option<String>,
    /// Which offload has been turned off because it lost packets, and the remedy.
    pub offload_fault: Option<String>,
    /// Which of the host's settings drops the rail's packets, and the remedy.
    pub host_fault: Option<String>,
    /// The state of the rail's AF_XDP sockets; `None` unless the backend is `xdp`.
    pub xdp: Option<Xdp>,
    /// False while an administrator has disabled the rail.
    pub enabled: bool,
    /// Where filter rules are applied: `xdp`, `tc` and `worker` filter all of the rail's traffic, and
    /// `socket` only that to senic's own port.
    pub filter: String,
    pub link_up: bool,
    /// The link's speed; `None` if the driver does not report it.
    pub speed_mbit_s: Option<u32>,
    /// The NIC's count of packets with errors, in both directions and not only senic's; `None` if
    /// the driver does not report it.
    pub nic_errors: Option<u64>,
    /// The NIC's count of dropped packets, in both directions and not only senic's; `None` if the
    /// driver does not report it.
    pub nic_drops: Option<u64>,
    /// Packets that arrived while the workers' rings or socket buffers were full; `None` if the
    /// driver does not report it.
    pub ring_drops: Option<u64>,
    /// The share of recent time, from 0 to 1, in which the rail's busiest worker had work.
    pub load: f64,
    /// The sum over all paths that the rail has had, including closed ones.
    #[serde(flatten)]
    pub traffic: Traffic,
}

/// How an `xdp` rail's AF_XDP sockets are doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Xdp {
    /// Whether full-size frames have been both sent and received in the rail's mode since its link
    /// last came up.
    pub proven: bool,
    /// Why a driver that has zero-copy mode is in copy mode.
    pub zero_copy_fallback: Option<String>,
    /// How many of senic's packets arrived through the kernel's UDP socket instead of AF_XDP.
    pub kernel_packets: u64,
    /// The kernel's `XDP_STATISTICS` under its own names, summed over the queues.
    pub statistics: BTreeMap<String, u64>,
}

/// The traffic counters of a path or a rail. Byte counts are of UDP payload.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub tx_bytes: u64,
    pub rx_bytes: u64,
    pub lost_bytes: u64,
    /// How many of the packets sent carried data that had been sent before.
    pub retransmits: u64,
    pub recent: Recent,
}

/// Averages over the last two or three seconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Recent {
    /// The rate of sent data that the peer has acknowledged.
    pub tx_mbit_s: f64,
    pub rx_mbit_s: f64,
    /// The share of the sent bytes that were lost, from 0 to 1.
    pub loss: f64,
    /// The mean round-trip time; `None` without a sample.
    pub rtt_us: Option<f64>,
}

/// A configured rail that is not open, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AbsentRail {
    pub interface: String,
    pub cause: String,
}

/// The state of one configured peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    /// Up while any path to the peer is up.
    pub state: State,
    /// How many handshakes with the peer have completed.
    pub handshakes: u64,
    /// The current session's cipher; `None` without a session.
    pub cipher: Option<String>,
    /// The peer's senic release, as of its last handshake; `None` before the first.
    pub release: Option<String>,
    /// The highest version of the wire format that both nodes support, as of the last handshake.
    pub protocol: Option<u32>,
    /// Whether the peer's configured list of peers disagrees with this node's.
    pub peer_list_differs: bool,
    /// The signed membership list that the peer says it has, while it is connected.
    pub list: Option<List>,
    /// The public keys that this node's configuration lists for the peer.
    pub public_keys: Vec<String>,
    /// The addresses that this node's configuration lists for the peer.
    pub addresses: Vec<SocketAddr>,
    /// The prefixes that this node's configuration routes to the peer through the tunnel.
    pub tunnel_ips: Vec<String>,
    /// Why the peer is down, as far as this node can tell.
    pub trouble: Option<String>,
    pub paths: Vec<Path>,
}

/// The state of one path, from a local rail to the peer's `address` and `port`. A NIC that should be in
/// a working path and is in none has an entry too, which is down.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    pub rail: String,
    /// Which of the rail's workers has the path, counted from 0.
    pub worker: usize,
    pub address: IpAddr,
    pub port: u16,
    pub state: State,
    /// The largest UDP payload, in bytes, that MTU probing has found to get through.
    pub packet_size: usize,
    /// The largest UDP payload, in bytes, that the rails at both ends accept.
    pub max_packet_size: usize,
    /// The congestion window: bytes that may be in flight. `None` where the kernel controls
    /// congestion.
    pub window: Option<usize>,
    /// What has lately kept the path from sending more: `network`, `receiver`, `application` or
    /// `cpu`.
    pub limit: String,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub rtt_us: Percentiles,
    /// Why the path is down, as far as this node can tell.
    pub trouble: Option<String>,
    /// Whether one of the two nodes has lately found the path far slower than another between them.
    #[serde(default)]
    pub slow: bool,
    /// Whether one of the two nodes has lately found that the path keeps losing packets.
    #[serde(default)]
    pub lossy: bool,
}

/// The 50th, 99th and 99.9th percentiles.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Up,
    Down,
}

/// One path's answer to a ping.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pong {
    pub rail: String,
    pub address: IpAddr,
    /// The round-trip time; `None` if no answer came on this path.
    pub rtt_us: Option<f64>,
}
