//! Translates between the peers' names and the transport's ids for them.

use std::collections::{HashMap, HashSet};

use senic_config::quote;
use senic_ipc::control::{Failure, FailureKind};
use senic_transport::PeerId;
use senic_wire::{Name, NodeId};

use crate::rings::node_id;

pub(super) struct PeerNames {
    /// This node's name.
    own: Name,
    ids: HashMap<Name, PeerId>,
    /// The same ids, by the digests of the names that endpoints' addresses have.
    by_node: HashMap<NodeId, PeerId>,
    /// A removed peer's name stays here until its id is used again, for the last messages about it.
    names: HashMap<PeerId, Name>,
}

impl PeerNames {
    pub(super) fn new(own: Name) -> Self {
        Self { own, ids: HashMap::new(), by_node: HashMap::new(), names: HashMap::new() }
    }

    pub(super) fn insert(&mut self, name: Name, id: PeerId) {
        self.ids.insert(name, id);
        self.by_node.insert(node_id(name), id);
        self.names.insert(id, name);
    }

    /// Removes the peers that are not among `kept`, and returns them.
    pub(super) fn remove_all_but(&mut self, kept: &HashSet<Name>) -> Vec<(Name, PeerId)> {
        let removed = Vec::from_iter(self.ids.extract_if(|name, _| !kept.contains(name)));
        removed.iter().for_each(|&(name, _)| _ = self.by_node.remove(&node_id(name)));
        removed
    }

    pub(super) fn node_ids(&self) -> impl Iterator<Item = NodeId> {
        self.by_node.keys().copied()
    }

    pub(super) fn by_node(&self, node: NodeId) -> Option<PeerId> {
        self.by_node.get(&node).copied()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = PeerId> {
        self.ids.values().copied()
    }

    pub(super) fn id(&self, name: Name) -> Option<PeerId> {
        self.ids.get(&name).copied()
    }

    pub(super) fn name(&self, peer: PeerId) -> Option<Name> {
        self.names.get(&peer).copied()
    }

    /// The peer's name, for a message.
    pub(super) fn display(&self, peer: PeerId) -> &str {
        self.names.get(&peer).map_or("?", Name::as_str)
    }

    /// Looks up a name as a client has given it.
    pub(super) fn find(&self, name: &str) -> Result<PeerId, Failure> {
        name.parse().ok().and_then(|name| self.id(name)).ok_or_else(|| {
            let own = if name == self.own.as_str() { ", which is this node" } else { "" };
            let name = quote(name);
            FailureKind::UnknownPeer
                .with_message(format!("no peer is named {name}{own}; `senicctl status` lists them"))
        })
    }
}
