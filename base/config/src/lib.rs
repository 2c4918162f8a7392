//! The configuration file. `docs/configuration.md` describes it for users.
//!
//! The `schema` module mirrors the file as written, and `validate` turns that into a [`Config`].
//! Every error names the file, the line and the cause.

mod changes;
mod edit;
mod membership;
mod mistakes;
mod peers;
mod rails;
mod schema;
mod source;
mod validate;
mod values;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use changes::FIRST_UNPRIVILEGED_PORT;
pub use edit::{Edited, Files, PendingFile};
use ipnet::IpNet;
pub use membership::{ListError, Membership, SignedList, Trust};
pub use mistakes::{Mistake, MistakeKind};
pub use peers::peer_file_text;
pub use rails::{DpdkRail, Rail, XdpOptions};
pub use schema::{Backend, CipherLibrary, Policy};
use senic_wire::{Cipher, Name, Prefix, Protection, PublicKey, RailId, Rule, Window};
pub use source::{Error, Source, read_text};
pub use validate::DEFAULT_PORT;

use self::peers::PeerList;

/// A node's validated configuration, with defaults filled in and relative paths resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// This node's name, as its peers know it.
    pub name: Name,
    /// The path of the main configuration file.
    pub file: PathBuf,
    /// The file with the node's private key. If `None`, there is a cluster secret, and the node
    /// generates a new key at each start.
    pub key_file: Option<PathBuf>,
    /// The files with the cluster's shared secret: none, one, or two while one replaces the other.
    pub secret_files: Vec<PathBuf>,
    /// A second file with more `[[peer]]` entries.
    pub peer_file: Option<PathBuf>,
    pub membership: Membership,
    /// The file in which the daemon saves the filter rules that are added at run time.
    pub filter_file: PathBuf,
    /// The ciphers that this node allows.
    pub ciphers: Vec<Cipher>,
    /// The implementation of AES-GCM; `None` to use the fastest.
    pub cipher_library: Option<CipherLibrary>,
    /// The gid whose members may administer the daemon, as root may.
    pub admin_group: Option<u32>,
    /// The path of the control socket; `None` for the default path.
    pub socket: Option<PathBuf>,
    /// The address on which the daemon serves Prometheus metrics; `None` to serve none.
    pub metrics: Option<SocketAddr>,
    /// The core of each worker; `None` leaves the choice to senic.
    pub cores: Option<Vec<usize>>,
    /// The UDP or TCP port of each rail's first worker, and the default port of peer addresses.
    pub port: u16,
    /// How long a peer may be silent on all paths before its channels fail.
    pub peer_timeout: Duration,
    /// The time between handshakes with a peer.
    pub rekey_interval: Duration,
    /// How long an idle worker polls before it sleeps; `Duration::MAX` never to sleep, and `None` to
    /// adapt that to the machine.
    pub spin: Option<Duration>,
    /// The coscheduling policy.
    pub policy: Policy,
    /// How long a waiting application spins before it sleeps; `None` to derive that from
    /// measurements.
    pub application_spin: Option<Duration>,
    /// The default for how many bytes may be in flight or unread in each direction of a channel.
    pub window: Window,
    /// Extra arguments for DPDK's EAL, which follow senic's own.
    pub dpdk_arguments: Vec<String>,
    /// The limit on the memory of all of one local user's channels, in bytes.
    pub memory_per_user: u64,
    /// The limit on the memory of all channels with one peer, in bytes.
    pub memory_per_peer: u64,
    /// The limit on the number of one local user's channels.
    pub channels_per_user: usize,
    pub rails: Vec<Rail>,
    pub groups: Vec<Group>,
    /// The peers from the signed list, or else from both files, without this node's own entry and
    /// without those that are blocked.
    pub peers: Vec<Peer>,
    /// The `[[peer]]` entry that has this node's name, if any. It tells which addresses the peers
    /// send to, and is compared with their lists.
    pub own_entry: Option<Peer>,
    /// The `[[filter]]` rules, one for each source prefix.
    pub rules: Vec<Rule>,
    /// The `[[access]]` entries in file order.
    pub access: Vec<Access>,
    /// The uids of each `[[endpoint_access]]` entry, whose endpoints may talk to each other.
    pub endpoint_access: Vec<Vec<u32>>,
    /// The IP tunnel; `None` if there is no `[tunnel]` section.
    pub tunnel: Option<Tunnel>,
}

/// A named set of rails that a channel can ask to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: Name,
    /// The group's rails, as indexes into [`Config::rails`].
    pub rails: Vec<RailId>,
    /// The ratio in which bulk bytes are split, with one weight for each of `rails`. If `None`,
    /// each rail carries what it can.
    pub weights: Option<Vec<u16>>,
}

/// Another node that this node may talk to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: Name,
    /// The peer's public key, or two while one replaces the other. If the list is empty, the
    /// cluster secret alone authenticates the peer.
    pub public_keys: Vec<PublicKey>,
    /// The address of each of the peer's rails.
    pub addresses: Vec<SocketAddr>,
    /// The prefixes that the tunnel routes to this peer.
    pub tunnel_ips: Vec<Prefix>,
}

/// An access rule: who may use some channel ports, and with what protection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// The channel ports that the rule covers. These are senic's own port numbers, not UDP or TCP
    /// ports.
    pub ports: Vec<RangeInclusive<u16>>,
    /// Whether every local user may use the ports. If not, only root, `users` and `groups` may.
    pub is_for_everyone: bool,
    /// The uids that may listen on or connect to the ports.
    pub users: Vec<u32>,
    /// The gids whose members may listen on or connect to the ports.
    pub groups: Vec<u32>,
    /// The peers that may connect to the ports; `None` for all peers.
    pub peers: Option<Vec<Name>>,
    /// The weakest protection that a channel on these ports may have.
    pub protection: Protection,
}

/// The settings of the IP tunnel's TUN interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnel {
    /// The name of the interface to create.
    pub interface: String,
    /// The interface's addresses, each with its prefix length.
    pub addresses: Vec<IpNet>,
    pub mtu: u32,
}

impl Config {
    /// Reads and validates a configuration file and its peer file.
    pub fn load(file: &Path) -> Result<Self, Error> {
        Self::assemble(&Source::read(file)?, Source::read)
    }

    /// Validates `text` as if it were the contents of `file`, which is not read. Relative paths
    /// start at the folder of `file`.
    pub fn parse(text: &str, file: &Path) -> Result<Self, Error> {
        Self::assemble(&Source { file: file.into(), text: text.into() }, Source::read)
    }

    /// Builds the configuration from the main file. Calls `read` for the peer file, if there is
    /// one.
    fn assemble(
        main: &Source,
        read: impl FnOnce(&Path) -> Result<Source, Error>,
    ) -> Result<Self, Error> {
        let mut file: schema::File = main.parse()?;
        let entries = std::mem::take(&mut file.peer);
        let mut config =
            validate::validate(file, &main.file).map_err(|invalid| main.error_at(invalid))?;
        config.membership.read_files(&main.file)?;
        let peer_file = match &config.peer_file {
            Some(file) => config.membership.on_peer_file(read(file))?,
            None => None,
        };
        if let Some(list) = config.membership.list.clone() {
            return config.set_list(list).map(|()| config);
        }
        let mut list = PeerList::for_node(&config);
        list.extend(&entries).map_err(|invalid| main.error_at(invalid))?;
        peer_file.iter().try_for_each(|source| source.add_peers_to(&mut list))?;
        config.set_peers(list);
        Ok(config)
    }

    fn set_peers(&mut self, PeerList { mut peers, own_entry, .. }: PeerList) {
        peers.retain(|peer| !self.membership.blocked.contains(&peer.name));
        (self.peers, self.own_entry) = (peers, own_entry);
    }

    /// The first access rule that covers the port, if any.
    pub fn access(&self, port: u16) -> Option<&Access> {
        self.access.iter().find(|access| access.ports.iter().any(|ports| ports.contains(&port)))
    }
}

/// Stands for the port of an address that is written without one, which each node takes to be its own.
pub const UNSTATED_PORT: u16 = 0;

impl Source {
    /// Parses this text as a peer file on its own, without a main file, and returns all its
    /// entries. An address without a port gets [`UNSTATED_PORT`].
    pub fn peers(&self) -> Result<Vec<Peer>, Error> {
        let mut list = PeerList::new(None, UNSTATED_PORT, true);
        self.add_peers_to(&mut list).map(|()| list.peers)
    }

    fn add_peers_to(&self, list: &mut PeerList) -> Result<(), Error> {
        list.extend(&self.parse::<schema::PeerFile>()?.peer)
            .map_err(|invalid| self.error_at(invalid))
    }
}

/// Quotes and escapes user input for an error message, and truncates it to 80 characters.
pub fn quote(word: &str) -> String {
    format!("{:.80}", format!("{word:?}"))
}

/// Joins names with commas for a message, and only counts those beyond the first eight.
pub fn name_some(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names = names.into_iter();
    let first = Vec::from_iter(names.by_ref().take(8).map(|name| name.to_string())).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// Quotes a word for a shell command if it needs that. An interface's name may hold almost any
/// character.
pub fn shell_word(word: &str) -> String {
    let is_plain = word
        .chars()
        .all(|character| character.is_ascii_alphanumeric() || "-_./=".contains(character));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace(char::is_control, "?").replace('\'', r"'\''"))
    }
}

/// Replaces a message's control characters with spaces, so that it is one line and cannot send
/// escape sequences to a terminal.
pub fn plain(message: impl std::fmt::Display) -> String {
    message.to_string().replace(char::is_control, " ")
}

/// Parses an address that a rail or a peer could have.
pub fn host_address(text: &str) -> Result<IpAddr, String> {
    values::Value::parse(text)
}
