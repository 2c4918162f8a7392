//! The list of peers, which may come from two files.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use senic_wire::limits::{MAX_OVERLAP, MAX_PEERS, MAX_RAILS};
use senic_wire::{Name, Prefix, PublicKey};
use toml::Spanned;

use crate::source::{Refusal, refuse};
use crate::values::Address;
use crate::{Peer, schema};

pub(crate) struct PeerList {
    pub(crate) peers: Vec<Peer>,
    pub(crate) own_entry: Option<Peer>,
    own_name: Option<Name>,
    port: u16,
    has_secret: bool,
    names: HashSet<Name>,
    owners: HashMap<Claim, Name>,
}

/// What no two peers may share.
#[derive(PartialEq, Eq, Hash)]
enum Claim {
    Key(PublicKey),
    Address(SocketAddr),
    Tunnel(Prefix),
}

impl PeerList {
    pub(crate) fn new(own_name: Option<Name>, port: u16, has_secret: bool) -> Self {
        let (peers, own_entry, names, owners) = Default::default();
        Self { peers, own_entry, own_name, port, has_secret, names, owners }
    }

    pub(crate) fn extend(&mut self, entries: &[schema::Peer]) -> Result<(), Refusal> {
        for entry in entries {
            let peer = self.read(entry);
            if !self.names.insert(peer.name) {
                return refuse(&entry.name, format!("there is a peer named {} already", peer.name));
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

    fn read(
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

    fn check(&mut self, entry: &schema::Peer, peer: &Peer) -> Result<(), Refusal> {
        let name = peer.name;
        // The one more is for a file that lists every node, and is read without naming one.
        if self.peers.len() == MAX_PEERS + usize::from(self.own_name.is_none()) {
            return refuse(&entry.name, format!("a node is limited to {MAX_PEERS} peers"));
        }
        match &entry.public_key {
            Some(written) if !(1..=MAX_OVERLAP).contains(&peer.public_keys.len()) => {
                return refuse(written, "give one key, or two while one replaces the other".into());
            }
            Some(written) => peer
                .public_keys
                .iter()
                .try_for_each(|&key| self.claim(Claim::Key(key), name, written))?,
            None if self.has_secret => {}
            None => {
                return refuse(
                    &entry.name,
                    format!("peer {name} needs a `public_key`, as there is no `secret_file`"),
                );
            }
        }
        if !(1..=MAX_RAILS).contains(&peer.addresses.len()) {
            return refuse(&entry.addresses, format!("a peer has 1 to {MAX_RAILS} addresses"));
        }
        for (&address, written) in peer.addresses.iter().zip(entry.addresses.get_ref()) {
            self.claim(Claim::Address(address), name, written)?;
        }
        let Some(written) = &entry.tunnel_ips else { return Ok(()) };
        peer.tunnel_ips
            .iter()
            .try_for_each(|&prefix| self.claim(Claim::Tunnel(prefix), name, written))
    }

    fn claim<T>(&mut self, claim: Claim, name: Name, written: &Spanned<T>) -> Result<(), Refusal> {
        let what = match claim {
            Claim::Key(_) => "key",
            Claim::Address(_) => "address",
            Claim::Tunnel(_) => "tunnel address",
        };
        match self.owners.insert(claim, name) {
            Some(owner) => refuse(written, format!("peer {owner} has this {what} already")),
            None => Ok(()),
        }
    }
}
