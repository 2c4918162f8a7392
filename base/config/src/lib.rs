//! The configuration file. `docs/configuration.md` describes it for users.
//!
//! `schema` is the file as written, `validate` turns that into a [`Config`], and every refusal
//! names the file, the line and the cause.

mod edit;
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

pub use edit::{Draft, Edited, Files};
use ipnet::IpNet;
pub use rails::{DpdkRail, Rail, XdpOptions};
pub use schema::{Backend, Policy};
use senic_wire::{Cipher, Name, Prefix, Protection, PublicKey, RailId, Rule, Window};
pub use source::{Error, Source, read_text};

use self::peers::PeerList;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub name: Name,
    /// Where it was read from.
    pub file: PathBuf,
    /// Without one there is a secret, and the node makes up a key at each start.
    pub key_file: Option<PathBuf>,
    pub secret_files: Vec<PathBuf>,
    pub peer_file: Option<PathBuf>,
    /// Where live rules are kept.
    pub filter_file: PathBuf,
    pub ciphers: Vec<Cipher>,
    pub admin_group: Option<u32>,
    /// None is the default socket.
    pub socket: Option<PathBuf>,
    /// Where the daemon serves Prometheus.
    pub metrics: Option<SocketAddr>,
    /// One for each worker. None leaves the choice to senic.
    pub cores: Option<Vec<usize>>,
    pub port: u16,
    pub peer_timeout: Duration,
    pub rekey_interval: Duration,
    /// How long an idle worker polls before it sleeps.
    pub spin: Duration,
    pub policy: Policy,
    /// How long an application spins before it sleeps. None leaves that to measurement.
    pub application_spin: Option<Duration>,
    pub window: Window,
    /// For DPDK's start-up, after senic's own.
    pub dpdk_arguments: Vec<String>,
    pub memory_per_user: u64,
    pub memory_per_peer: u64,
    pub channels_per_user: usize,
    pub rails: Vec<Rail>,
    pub groups: Vec<Group>,
    /// Without this node itself.
    pub peers: Vec<Peer>,
    /// Only for comparing lists with peers.
    pub own_entry: Option<Peer>,
    pub rules: Vec<Rule>,
    pub access: Vec<Access>,
    pub tunnel: Option<Tunnel>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: Name,
    /// By their places in [`Config::rails`].
    pub rails: Vec<RailId>,
    /// One for each rail.
    pub weights: Option<Vec<u16>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: Name,
    /// With none, the cluster's secret is proof enough.
    pub public_keys: Vec<PublicKey>,
    pub addresses: Vec<SocketAddr>,
    pub tunnel_ips: Vec<Prefix>,
}

/// Who may use some ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub ports: Vec<RangeInclusive<u16>>,
    /// Otherwise it is for these users and groups.
    pub is_for_everyone: bool,
    pub users: Vec<u32>,
    pub groups: Vec<u32>,
    /// None is all.
    pub peers: Option<Vec<Name>>,
    /// The least.
    pub protection: Protection,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub interface: String,
    pub addresses: Vec<IpNet>,
    pub mtu: u32,
}

impl Config {
    pub fn load(file: &Path) -> Result<Self, Error> {
        Self::assemble(&Source::read(file)?, Source::read)
    }

    /// Relative paths start at the folder of `file`, which is not read.
    pub fn parse(text: &str, file: &Path) -> Result<Self, Error> {
        Self::assemble(&Source { file: file.into(), text: text.into() }, Source::read)
    }

    fn assemble(
        main: &Source,
        read: impl FnOnce(&Path) -> Result<Source, Error>,
    ) -> Result<Self, Error> {
        let mut file: schema::File = main.parse()?;
        let entries = std::mem::take(&mut file.peer);
        let config = validate::validate(file, &main.file).map_err(|refusal| main.blame(refusal))?;
        let mut list =
            PeerList::new(Some(config.name), config.port, !config.secret_files.is_empty());
        list.extend(&entries).map_err(|refusal| main.blame(refusal))?;
        if let Some(file) = &config.peer_file {
            read(file)?.add_peers_to(&mut list)?;
        }
        Ok(Self { peers: list.peers, own_entry: list.own_entry, ..config })
    }

    /// The first entry that names the port.
    pub fn access(&self, port: u16) -> Option<&Access> {
        self.access.iter().find(|access| access.ports.iter().any(|ports| ports.contains(&port)))
    }
}

impl Source {
    /// All entries of a peer file, taken by itself.
    pub fn peers(&self) -> Result<Vec<Peer>, Error> {
        let mut list = PeerList::new(None, validate::PORT, true);
        self.add_peers_to(&mut list).map(|()| list.peers)
    }

    fn add_peers_to(&self, list: &mut PeerList) -> Result<(), Error> {
        list.extend(&self.parse::<schema::PeerFile>()?.peer).map_err(|refusal| self.blame(refusal))
    }
}

/// A word of the user's, escaped and cut short for a message.
pub fn quote(word: &str) -> String {
    format!("{:.80}", format!("{word:?}"))
}

/// A word as a shell takes it: an interface's name may hold almost anything.
pub fn shell_word(word: &str) -> String {
    let is_plain = word.chars().all(|one| one.is_ascii_alphanumeric() || "-_./=".contains(one));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace(char::is_control, "?").replace('\'', r"'\''"))
    }
}

/// A message as one line that cannot steer a terminal, whatever names are in it.
pub fn plain(message: impl std::fmt::Display) -> String {
    message.to_string().replace(char::is_control, " ")
}

/// Parses an address that a rail or a peer could have.
pub fn host_address(text: &str) -> Result<IpAddr, String> {
    values::Value::parse(text)
}
