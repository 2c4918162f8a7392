//! Finds the mistakes in a valid configuration that show only beside this host's key and addresses.

use std::net::IpAddr;

use senic_wire::PublicKey;

use crate::{Config, Peer, name_some};

pub struct Mistake {
    pub kind: MistakeKind,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MistakeKind {
    /// The node's key is listed for a peer, and not for the node.
    Key,
    /// The host has an address that is listed for a peer, and lacks one that is listed for the node.
    Address,
    /// The signed list lacks the node.
    NotListed,
    /// The node has a tunnel, and a peer has no address in it.
    Tunnel,
}

impl Config {
    /// `own_key` is `None` if the node has no key file, or that cannot be read. `host` has the addresses
    /// of all of the host's interfaces.
    pub fn mistakes(&self, own_key: Option<PublicKey>, host: &[IpAddr]) -> Vec<Mistake> {
        let key = own_key.and_then(|key| self.key_mistake(key));
        let address = key.is_none().then(|| self.address_mistake(host)).flatten();
        let list = self.membership.list.as_ref().filter(|_| self.own_entry.is_none());
        let not_listed = list.map(|list| {
            format!("membership list {} lacks this node, {}", list.id().serial, self.name)
        });
        let found = [
            (MistakeKind::Key, key),
            (MistakeKind::Address, address),
            (MistakeKind::NotListed, not_listed),
            (MistakeKind::Tunnel, self.tunnel_mistake(&self.peers)),
        ];
        found.into_iter().filter_map(|(kind, text)| Some(Mistake { kind, text: text? })).collect()
    }

    /// Explains it if the node has a tunnel, and one of these peers has no address in it.
    pub fn tunnel_mistake<'a>(&self, peers: impl IntoIterator<Item = &'a Peer>) -> Option<String> {
        self.tunnel.as_ref()?;
        let without = peers.into_iter().filter(|peer| peer.tunnel_ips.is_empty());
        let names =
            Some(name_some(without.map(|peer| peer.name))).filter(|names| !names.is_empty())?;
        Some(format!(
            "the tunnel cannot reach {names}: a peer needs a tunnel address in `tunnel_ips`"
        ))
    }

    fn key_mistake(&self, own_key: PublicKey) -> Option<String> {
        let has_own_key = |peer: &&Peer| peer.public_keys.contains(&own_key);
        self.own_entry.as_ref().filter(|entry| !has_own_key(entry))?;
        let (name, Peer { name: owner, .. }) = (self.name, self.peers.iter().find(has_own_key)?);
        Some(format!(
            "`name` is {name}, but the key is {owner}'s; if this file was copied from {name}, set \
            name = \"{owner}\""
        ))
    }

    fn address_mistake(&self, host: &[IpAddr]) -> Option<String> {
        let own_entry = self.own_entry.as_ref()?;
        let missing = own_entry.ips().find(|ip| !host.contains(ip) && !ip.is_loopback())?;
        let has = |peer: &Peer| peer.ips().find(|ip| host.contains(ip) && !ip.is_loopback());
        let (owner, ip) = self.peers.iter().find_map(|peer| Some((peer.name, has(peer)?)))?;
        let name = self.name;
        let copied = match has(own_entry) {
            Some(_) => String::new(),
            None => format!(", or this file was copied from {name} with its `name`"),
        };
        Some(format!(
            "this host has {owner}'s address {ip}, and lacks {name}'s {missing}: the addresses of {name} \
            and {owner} are swapped in the list{copied}"
        ))
    }
}

impl Peer {
    /// The peer's addresses without their ports.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(|address| address.ip())
    }
}
