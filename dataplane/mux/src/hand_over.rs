//! Passes the multiplexer's endpoints, partners and trunks from one instance of a node to the next.
//!
//! These types, as serde writes them, are part of the hand-over's versioned format. `H` is whatever the
//! caller needs to find a pair of rings again.

use std::io;

use senic_wire::{EndpointAddress, NodeId, Offset};
use serde::{Deserialize, Serialize};

use crate::link::{BLOCK, Link};
use crate::mux::{Endpoint, Partnership};
use crate::{Mux, Rings, Settings};

#[derive(Serialize, Deserialize)]
pub struct Snapshot<H> {
    /// The sets of uids that the partners have been checked against.
    user_sets: Vec<Vec<u32>>,
    endpoints: Vec<EndpointSnapshot<H>>,
    trunks: Vec<TrunksSnapshot<H>>,
}

#[derive(Serialize, Deserialize)]
struct EndpointSnapshot<H> {
    number: u64,
    uid: u32,
    partners: Vec<(EndpointAddress, Partnership)>,
    link: LinkSnapshot<H>,
}

#[derive(Serialize, Deserialize)]
struct TrunksSnapshot<H> {
    node: NodeId,
    outbound: Option<LinkSnapshot<H>>,
    inbound: Option<LinkSnapshot<H>>,
    /// How many `Open` records on the outbound trunk have no answer yet.
    unanswered: usize,
}

#[derive(Serialize, Deserialize)]
struct LinkSnapshot<H> {
    rings: H,
    read: Offset,
    written: Offset,
    /// The length of each block of records that wait for room in the output ring.
    overflow: Vec<usize>,
}

impl<R: Rings> Link<R> {
    fn snapshot<H>(&self, rings: H, bytes: &mut impl io::Write) -> io::Result<LinkSnapshot<H>> {
        self.overflow.iter().try_for_each(|block| bytes.write_all(block))?;
        let overflow = self.overflow.iter().map(Vec::len).collect();
        Ok(LinkSnapshot { rings, read: self.read, written: self.written, overflow })
    }
}

impl<H> LinkSnapshot<H> {
    fn restore<R: Rings>(
        self,
        import: &mut impl FnMut(H) -> io::Result<R>,
        bytes: &mut impl io::Read,
    ) -> io::Result<Link<R>> {
        let mut link = Link::new(import(self.rings)?);
        (link.read, link.written) = (self.read, self.written);
        for len in self.overflow {
            let block = link.overflow.push_back_mut(vec![0; BLOCK]);
            bytes.read_exact(block.get_mut(..len).ok_or(io::ErrorKind::InvalidData)?)?;
            block.truncate(len);
        }
        Ok(link)
    }
}

impl<R: Rings> Mux<R> {
    /// Takes a snapshot, and changes nothing. The records that wait on the heap go to `bytes`.
    pub fn snapshot<H>(
        &self,
        mut export: impl FnMut(&R) -> io::Result<H>,
        bytes: &mut impl io::Write,
    ) -> io::Result<Snapshot<H>> {
        let mut save = |link: &Link<R>| link.snapshot(export(&link.rings)?, bytes);
        let user_sets = self.settings.user_sets.clone();
        let mut snapshot = Snapshot { user_sets, endpoints: Vec::new(), trunks: Vec::new() };
        for (&number, endpoint) in &self.endpoints {
            let partners = Vec::from_iter(endpoint.partners.clone());
            let (uid, link) = (endpoint.uid, save(&endpoint.link)?);
            snapshot.endpoints.push(EndpointSnapshot { number, uid, partners, link });
        }
        for (&node, trunks) in &self.trunks {
            let outbound = trunks.outbound.as_ref().map(&mut save).transpose()?;
            let inbound = trunks.inbound.as_ref().map(&mut save).transpose()?;
            let unanswered = trunks.unanswered;
            snapshot.trunks.push(TrunksSnapshot { node, outbound, inbound, unanswered });
        }
        Ok(snapshot)
    }

    /// Makes a multiplexer that has no endpoints go on from a snapshot, and from the bytes that came with
    /// it. Nothing is written to any ring. Then call [`configure`](Self::configure), which checks the
    /// partners against the settings.
    pub fn restore<H>(
        &mut self,
        snapshot: Snapshot<H>,
        mut import: impl FnMut(H) -> io::Result<R>,
        bytes: &mut impl io::Read,
    ) -> io::Result<()> {
        let peers = self.settings.peers.clone();
        self.settings = Settings { peers, user_sets: snapshot.user_sets }.into();
        let mut load = |link: LinkSnapshot<H>| link.restore(&mut import, bytes);
        for EndpointSnapshot { number, uid, partners, link } in snapshot.endpoints {
            let endpoint = Endpoint::new(uid, load(link)?, partners.into_iter().collect());
            self.endpoints.insert(number, endpoint);
        }
        for TrunksSnapshot { node, outbound, inbound, unanswered } in snapshot.trunks {
            let trunks = self.activate_trunks(node);
            trunks.outbound = outbound.map(&mut load).transpose()?;
            trunks.inbound = inbound.map(&mut load).transpose()?;
            trunks.unanswered = unanswered;
        }
        Ok(())
    }

    /// Has the next poll look at every endpoint. This writes to their control blocks, so call it after a
    /// restore only when the earlier instance cannot go on any more.
    pub fn mark_all_active(&mut self) {
        for (&number, endpoint) in &mut self.endpoints {
            endpoint.activate(number, &mut self.polled);
        }
    }
}
