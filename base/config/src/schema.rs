//! The configuration files as they are written, before validation. Each field is a TOML key, which
//! `docs/configuration.md` describes, and `None` means that the key is absent. `Spanned` keeps a
//! value's position, so that an error can name its line.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use senic_wire::{Action, Cipher, Name, Prefix, Protection, Protocol, PublicKey, Window};
use serde::Deserialize;
use toml::Spanned;

use crate::values::{
    Address, Bytes, Device, GroupId, Interface, List, LocalAddress, Spin, Text, UserId,
};

/// The main configuration file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct File {
    pub(crate) name: Text<Name>,
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) secret_file: Option<Spanned<List<PathBuf>>>,
    pub(crate) peer_file: Option<PathBuf>,
    pub(crate) cluster_file: Option<PathBuf>,
    pub(crate) member_file: Option<PathBuf>,
    pub(crate) filter_file: Option<PathBuf>,
    pub(crate) ciphers: Option<Spanned<Vec<Cipher>>>,
    pub(crate) cipher_library: Option<CipherLibrary>,
    pub(crate) admin_group: Option<Text<GroupId>>,
    pub(crate) socket: Option<PathBuf>,
    pub(crate) metrics: Option<Text<SocketAddr>>,
    pub(crate) cores: Option<Spanned<Vec<usize>>>,
    pub(crate) port: Option<Spanned<u16>>,
    pub(crate) peer_timeout: Option<Spanned<Text<Duration>>>,
    pub(crate) rekey_interval: Option<Spanned<Text<Duration>>>,
    pub(crate) spin: Option<Text<Spin>>,
    pub(crate) window: Option<Text<Window>>,
    #[serde(default)]
    pub(crate) dpdk_arguments: Vec<String>,
    #[serde(default)]
    pub(crate) limits: Limits,
    #[serde(default)]
    pub(crate) coscheduling: Coscheduling,
    #[serde(default)]
    pub(crate) rail: Vec<Spanned<Rail>>,
    #[serde(default)]
    pub(crate) group: Vec<Group>,
    #[serde(default)]
    pub(crate) peer: Vec<Peer>,
    #[serde(default)]
    pub(crate) filter: Vec<Filter>,
    #[serde(default)]
    pub(crate) access: Vec<Access>,
    #[serde(default)]
    pub(crate) endpoint_access: Vec<EndpointAccess>,
    pub(crate) tunnel: Option<Tunnel>,
}

/// The `[limits]` section.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Limits {
    pub(crate) memory_per_user: Option<Text<Bytes>>,
    pub(crate) memory_per_peer: Option<Text<Bytes>>,
    pub(crate) channels_per_user: Option<usize>,
}

/// The `[coscheduling]` section.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Coscheduling {
    #[serde(default)]
    pub(crate) policy: Policy,
    pub(crate) spin: Option<Spanned<Text<Duration>>>,
}

/// The coscheduling policy: how a process waits for a message, and when the daemon boosts it
/// (briefly raises its priority). `docs/coscheduling.md` has the details.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Processes spin, and the daemon does nothing.
    Spin,
    /// Dynamic coscheduling: processes spin, and the daemon boosts one whose message has just
    /// arrived.
    Dcs,
    /// Periodic boost: processes spin, and every 10 ms the daemon boosts one that has unread
    /// messages.
    Pb,
    /// Spin-block: processes spin for a while and then sleep, and the daemon wakes them.
    #[default]
    Sb,
    /// Coordinated coscheduling: like `Sb`, but senders sleep as soon as receivers do, and the
    /// daemon also boosts.
    Cc,
}

/// A `[[rail]]` entry.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rail {
    pub(crate) interface: Option<Spanned<Text<Interface>>>,
    #[serde(default)]
    pub(crate) backend: Backend,
    pub(crate) address: Option<Spanned<Text<LocalAddress>>>,
    pub(crate) workers: Option<Spanned<usize>>,
    pub(crate) busy_poll: Option<Spanned<bool>>,
    pub(crate) threaded_napi: Option<Spanned<bool>>,
    pub(crate) huge_pages: Option<Spanned<bool>>,
    pub(crate) copy_mode: Option<Spanned<bool>>,
    pub(crate) device: Option<Spanned<Text<Device>>>,
    pub(crate) gateway: Option<Spanned<Text<IpAddr>>>,
    pub(crate) mtu: Option<Spanned<usize>>,
}

/// How a rail moves packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// `xdp` if it works, and otherwise `udp`.
    #[default]
    Auto,
    /// AF_XDP sockets.
    Xdp,
    /// Kernel UDP sockets.
    Udp,
    /// Kernel TCP connections, for networks that block UDP.
    Tcp,
    /// A polled DPDK device.
    Dpdk,
}

/// A `[[peer]]` entry.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Peer {
    pub(crate) name: Spanned<Text<Name>>,
    pub(crate) public_key: Option<Spanned<List<PublicKey>>>,
    pub(crate) tunnel_ips: Option<Spanned<List<Prefix>>>,
    pub(crate) addresses: Spanned<Vec<Spanned<Text<Address>>>>,
}

/// A `[[group]]` entry: a named set of rails.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Group {
    pub(crate) name: Spanned<Text<Name>>,
    pub(crate) rails: Spanned<Vec<Spanned<Text<Interface>>>>,
    pub(crate) weights: Option<Spanned<Vec<u16>>>,
}

/// The file that `peer_file` names, which holds only `[[peer]]` entries.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PeerFile {
    #[serde(default)]
    pub(crate) peer: Vec<Peer>,
}

/// A `[[filter]]` entry: a packet filter rule.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Filter {
    pub(crate) action: Spanned<Action>,
    pub(crate) source: List<Prefix>,
    pub(crate) protocol: Option<Text<Protocol>>,
    pub(crate) port: Option<u16>,
}

/// An `[[access]]` entry: who may use some channel ports.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Access {
    pub(crate) ports: List<RangeInclusive<u16>>,
    pub(crate) users: Option<List<UserId>>,
    pub(crate) groups: Option<List<GroupId>>,
    pub(crate) peers: Option<List<Name>>,
    #[serde(default)]
    pub(crate) protection: Protection,
}

/// An `[[endpoint_access]]` entry: users whose endpoints may talk to each other.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct EndpointAccess {
    pub(crate) users: Spanned<List<UserId>>,
}

/// The `[tunnel]` section.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tunnel {
    pub(crate) address: Spanned<List<IpNet>>,
    pub(crate) interface: Option<Text<Interface>>,
    pub(crate) mtu: Option<Spanned<u32>>,
}

/// An implementation of AES-GCM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CipherLibrary {
    /// The `ring` crate, which is built in.
    Ring,
    /// Intel's ipsec-mb, which must be installed.
    IpsecMb,
}
