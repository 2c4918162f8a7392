//! Which peer an address belongs to.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use super::PeerId;

#[derive(Default)]
pub(super) struct Directory(HashMap<IpAddr, Vec<(u16, PeerId)>>);

impl Directory {
    pub(super) fn add(&mut self, peer: PeerId, addresses: &[SocketAddr]) {
        for address in addresses {
            self.0.entry(address.ip()).or_default().push((address.port(), peer));
        }
    }

    /// The port matters only between peers that share a host.
    pub(super) fn find(&self, source: SocketAddr) -> Option<PeerId> {
        let (&(_, first), others) = self.0.get(&source.ip())?.split_first()?;
        let exact = others.iter().find(|&&(port, _)| port == source.port());
        Some(exact.map_or(first, |&(_, peer)| peer))
    }
}
