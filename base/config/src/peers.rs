//! The list of peers, which may come from two files.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use senic_wire::limits::{MAX_KEYS_IN_ROTATION, MAX_PEERS, MAX_RAILS};
use senic_wire::{Name, Prefix, PublicKey};
use toml::Spanned;

use crate::source::{Invalid, invalid};
use crate::values::Address;
use crate::{Config, Peer, schema};

/// Collects `[[peer]]` entries, and checks each against those before it.
pub(crate) struct PeerList {
    /// The entries so far, without this node's own.
    pub(crate) peers: Vec<Peer>,
    /// The entry whose name is `own_name`, if there has been one.
    pub(crate) own_entry: Option<Peer>,
    /// This node's name; `None` when a peer file is read on its own.
    own_name: Option<Name>,
    /// The port for addresses that give none.
    port: u16,
    /// Whether there is a cluster secret, which makes public keys optional.
    has_secret: bool,
    /// The names so far, to detect duplicates.
    names: HashSet<Name>,
    /// The peer that has each key, address and tunnel prefix, to detect duplicates.
    owners: HashMap<UniqueValue, Name>,
}

/// A value that no two peers may share.
#[derive(PartialEq, Eq, Hash)]
enum UniqueValue {
    Key(PublicKey),
    Address(SocketAddr),
    Tunnel(Prefix),
}

impl PeerList {
    pub(crate) fn new(own_name: Option<Name>, port: u16, has_secret: bool) -> Self {
        let (peers, own_entry, names, owners) = Default::default();
        Self { peers, own_entry, own_name, port, has_secret, names, owners }
    }

    pub(crate) fn for_node(config: &Config) -> Self {
        Self::new(Some(config.name), config.port, !config.secret_files.is_empty())
    }

    pub(crate) fn extend(&mut self, entries: &[schema::Peer]) -> Result<(), Invalid> {
        for entry in entries {
            let peer = self.to_peer(entry);
            if !self.names.insert(peer.name) {
                return invalid(
                    &entry.name,
                    format!("there is a peer named {} already", peer.name),
                );
            }
            if Some(peer.name) == self.own_name {
                self.own_entry = Some(peer);
            } else {
                self.check(entry, &peer)?;
                self.peers.push(peer);
            }
        }
        Ok(())
    }

    /// Converts an entry to a [`Peer`], without checking it.
    fn to_peer(
        &self,
        schema::Peer { name, public_key, addresses, tunnel_ips }: &schema::Peer,
    ) -> Peer {
        let address = |&Address(ip, port)| SocketAddr::new(ip, port.unwrap_or(self.port));
        Peer {
            name: name.get_ref().0,
            public_keys: public_key.iter().flat_map(|keys| &keys.get_ref().0).copied().collect(),
            addresses: addresses
                .get_ref()
                .iter()
                .map(|written| address(&written.get_ref().0))
                .collect(),
            tunnel_ips: tunnel_ips.iter().flat_map(|ips| &ips.get_ref().0).copied().collect(),
        }
    }

    /// Checks a peer against the limits, and records its unique values.
    fn check(&mut self, entry: &schema::Peer, peer: &Peer) -> Result<(), Invalid> {
        let name = peer.name;
        // A peer file that is read on its own may list every node including this one, so it may
        // have one more entry.
        if self.peers.len() == MAX_PEERS + usize::from(self.own_name.is_none()) {
            return invalid(&entry.name, format!("a node is limited to {MAX_PEERS} peers"));
        }
        match &entry.public_key {
            Some(written) if !(1..=MAX_KEYS_IN_ROTATION).contains(&peer.public_keys.len()) => {
                return invalid(
                    written,
                    "give one key, or two while one replaces the other".into(),
                );
            }
            Some(written) => peer
                .public_keys
                .iter()
                .try_for_each(|&key| self.insert_unique(UniqueValue::Key(key), name, written))?,
            None if self.has_secret => {}
            None => {
                return invalid(
                    &entry.name,
                    format!("peer {name} needs a `public_key`, as there is no `secret_file`"),
                );
            }
        }
        if !(1..=MAX_RAILS).contains(&peer.addresses.len()) {
            return invalid(&entry.addresses, format!("a peer has 1 to {MAX_RAILS} addresses"));
        }
        for (&address, written) in peer.addresses.iter().zip(entry.addresses.get_ref()) {
            self.insert_unique(UniqueValue::Address(address), name, written)?;
        }
        let Some(written) = &entry.tunnel_ips else { return Ok(()) };
        peer.tunnel_ips
            .iter()
            .try_for_each(|&prefix| self.insert_unique(UniqueValue::Tunnel(prefix), name, written))
    }

    /// Records that peer `name` has `value`. Fails at the position of `written` if the value is
    /// taken.
    fn insert_unique<T>(
        &mut self,
        value: UniqueValue,
        name: Name,
        written: &Spanned<T>,
    ) -> Result<(), Invalid> {
        let what = match value {
            UniqueValue::Key(_) => "key",
            UniqueValue::Address(_) => "address",
            UniqueValue::Tunnel(_) => "tunnel address",
        };
        match self.owners.insert(value, name) {
            Some(owner) => invalid(written, format!("peer {owner} has this {what} already")),
            None => Ok(()),
        }
    }
}

/// Writes the text of a peer file. An address whose port is `default_port` is written without it.
pub fn peer_file_text<'a>(peers: impl IntoIterator<Item = &'a Peer>, default_port: u16) -> String {
    fn strings(values: &[impl ToString]) -> Vec<String> {
        values.iter().map(ToString::to_string).collect()
    }
    let address = |address: &SocketAddr| match address.port() {
        port if port == default_port => address.ip().to_string(),
        _ => address.to_string(),
    };
    let entry = |Peer { name, public_keys, addresses, tunnel_ips }: &Peer| {
        let keys = match &public_keys[..] {
            [] => String::new(),
            [key] => format!("public_key = \"{key}\"\n"),
            keys => format!("public_key = {:?}\n", strings(keys)),
        };
        let tunnel = match &tunnel_ips[..] {
            [] => String::new(),
            prefixes => format!("tunnel_ips = {:?}\n", strings(prefixes)),
        };
        let addresses = Vec::from_iter(addresses.iter().map(address));
        format!("\n[[peer]]\nname = \"{name}\"\n{keys}addresses = {addresses:?}\n{tunnel}")
    };
    peers.into_iter().map(entry).collect()
}
