//! What `senicctl status --json` prints. Fields may be added; none is renamed or removed.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    pub name: String,
    pub release: String,
    pub public_key: String,
    pub channels: usize,
    /// The ports that have a listener.
    pub listeners: Vec<u16>,
    /// How many filter rules there are.
    pub rules: usize,
    pub rails: Vec<Rail>,
    /// Those that are configured and not open.
    pub absent_rails: Vec<AbsentRail>,
    pub peers: Vec<Peer>,
    /// Packets dropped, by reason.
    pub drops: BTreeMap<String, u64>,
    /// The seconds that percentiles cover.
    pub percentile_window_s: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rail {
    /// Its interface, or its address if it shares that with another rail.
    pub name: String,
    pub interface: String,
    pub backend: String,
    /// `copy` or `zero-copy` for `xdp`, `poll` for `dpdk`, and `kernel` for a socket.
    pub mode: String,
    /// Its first worker's, and each one's; none in an embedded engine.
    pub core: Option<usize>,
    pub cores: Vec<usize>,
    pub addresses: Vec<IpAddr>,
    pub mtu: usize,
    /// Why `auto` did not choose `xdp`.
    pub fallback: Option<String>,
    /// Which offload has been turned off because it lost packets, and the remedy.
    pub offload_fault: Option<String>,
    /// None on the other backends.
    pub xdp: Option<Xdp>,
    pub enabled: bool,
    /// Where rules apply: `xdp` and `worker` to all traffic, or `socket` to senic's own port.
    pub filter: String,
    pub link_up: bool,
    /// None where the driver does not tell, like the next three.
    pub speed_mbit_s: Option<u32>,
    /// Packets, in both directions and anyone's.
    pub nic_errors: Option<u64>,
    pub nic_drops: Option<u64>,
    /// Packets that came while its workers' rings or socket buffers were full.
    pub ring_drops: Option<u64>,
    /// The share of the time in which its busiest worker has lately had work.
    pub load: f64,
    /// Of all the paths that it has had.
    #[serde(flatten)]
    pub traffic: Traffic,
}

/// How an `xdp` rail's AF_XDP sockets are doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Xdp {
    /// Full-size frames have gone both ways in the rail's mode, since its link last came up.
    pub proven: bool,
    /// Why a driver that has zero-copy mode is in copy mode.
    pub zero_copy_fallback: Option<String>,
    /// How many of senic's packets came by the kernel's UDP socket, and not by AF_XDP.
    pub kernel_packets: u64,
    /// The kernel's `XDP_STATISTICS` under its own names, summed over the queues.
    pub statistics: BTreeMap<String, u64>,
}

/// Bytes are those of UDP payload.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub tx_bytes: u64,
    pub rx_bytes: u64,
    pub lost_bytes: u64,
    pub retransmits: u64,
    pub recent: Recent,
}

/// The last two or three seconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Recent {
    /// What the peer has acknowledged.
    pub tx_mbit_s: f64,
    pub rx_mbit_s: f64,
    /// The share of the bytes sent.
    pub loss: f64,
    /// The mean.
    pub rtt_us: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AbsentRail {
    pub interface: String,
    pub cause: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    /// Up while any path is.
    pub state: State,
    pub handshakes: u64,
    /// The session's.
    pub cipher: Option<String>,
    /// As of its last handshake, like the next.
    pub release: Option<String>,
    /// The highest version of the wire format that the two share.
    pub protocol: Option<u32>,
    pub peer_list_differs: bool,
    /// As configured, like the next two.
    pub public_keys: Vec<String>,
    pub addresses: Vec<SocketAddr>,
    pub tunnel_ips: Vec<String>,
    /// Why it is down, as far as this node can tell.
    pub trouble: Option<String>,
    pub paths: Vec<Path>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    pub rail: String,
    /// Which of the rail's workers has it, from 0.
    pub worker: usize,
    pub address: IpAddr,
    pub port: u16,
    pub state: State,
    /// Bytes of UDP payload: what probing has found, and what both rails would take.
    pub packet_size: usize,
    pub max_packet_size: usize,
    /// Bytes that may be in flight. None where the kernel decides that.
    pub window: Option<usize>,
    /// What has lately kept it from sending more: `network`, `receiver`, `application` or `cpu`.
    pub limit: String,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub rtt_us: Percentiles,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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
    /// None if it did not answer.
    pub rtt_us: Option<f64>,
}
