//! Opens and accepts the trunks, which carry the records of endpoints.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_mux::MIN_RING;
use senic_transport::{ConnectError, Incoming, Instant, PeerView, TRUNK_OWNER};
use senic_wire::{Cause, ChannelParams, OpenRequest, Protection, Refusal, User};

use super::node::Node;
use crate::messages::ToMux;
use crate::rings::{SharedRings, Trunk, node_id};

/// How long a trunk waits for its peer to come up. A request for a channel waits as long.
const PEER_WAIT: Duration = Duration::from_secs(8);

/// The trunks whose peers are not connected, each with its deadline, oldest first.
#[derive(Default)]
pub(super) struct WaitingTrunks(Vec<(Instant, Arc<Trunk>)>);

impl WaitingTrunks {
    /// Opens a trunk that the multiplexer has asked for, now or when its peer comes up.
    pub(super) fn open(&mut self, now: Instant, node: &mut Node, trunk: Arc<Trunk>) {
        if !is_settled(now, node, &trunk) {
            self.0.push((now + PEER_WAIT, trunk));
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Trunk>> {
        self.0.iter().map(|(_, trunk)| trunk)
    }

    pub(super) fn on_peer_up(&mut self, now: Instant, node: &mut Node) {
        self.0.retain(|(_, trunk)| !trunk.gone.load(Relaxed) && !is_settled(now, node, trunk));
    }

    /// Refuses the trunks whose time is up, and returns the next deadline.
    pub(super) fn expire(&mut self, now: Instant, node: &Node) -> Instant {
        for (_, trunk) in self.0.extract_if(.., |&mut (deadline, _)| deadline <= now) {
            refuse(node, &trunk, Cause::NodeLost);
        }
        self.0.first().map_or(Instant::NEVER, |&(deadline, _)| deadline)
    }
}

/// Asks the peer for the trunk, or refuses it. Returns false if the trunk has to wait for the peer.
fn is_settled(now: Instant, node: &mut Node, trunk: &Arc<Trunk>) -> bool {
    try_open(now, node, trunk).inspect_err(|&cause| refuse(node, trunk, cause)).unwrap_or(true)
}

/// Returns whether the peer is connected, and has been asked for the trunk.
fn try_open(now: Instant, node: &mut Node, trunk: &Arc<Trunk>) -> Result<bool, Cause> {
    let peer = node.peers.by_node(trunk.node).ok_or(Cause::UnknownNode)?;
    let Some(PeerView { connected: true, hello: Some(hello), .. }) = node.control.peer(peer) else {
        return Ok(false);
    };
    if !hello.has_version_2() {
        return Err(Cause::TooOld);
    }
    let (window, params) =
        (trunk.region.window(), ChannelParams { trunk: true, ..ChannelParams::default() });
    let charge = node.channels.budget.quote(&node.config, None, Some(peer), window, params);
    let charge = charge.or(Err(Cause::Exhausted))?;
    let request = OpenRequest { port: 0, window, params, user: User::default() };
    let rings = SharedRings::Trunk(trunk.clone());
    let id =
        node.control.connect(now, peer, request, Some(TRUNK_OWNER), rings).map_err(cause_of)?;
    trunk.id.get_or_init(|| id);
    node.channels.budget.book(id.into(), charge);
    node.channels.trunk_peers.insert(peer);
    Ok(true)
}

/// What the endpoints are told when their trunk does not open.
pub(super) fn cause_of(error: ConnectError) -> Cause {
    match error {
        ConnectError::Exhausted | ConnectError::Refused(Refusal::Exhausted) => Cause::Exhausted,
        ConnectError::PeerDown | ConnectError::Refused(_) => Cause::NodeLost,
    }
}

pub(super) fn refuse(node: &Node, trunk: &Trunk, cause: Cause) {
    trunk.refusal.get_or_init(|| cause);
    node.runtime.send_to_mux(ToMux::TrunkRefused(trunk.node));
}

/// Answers a peer's request for a trunk. It must be encrypted and reliable, with a large enough window.
pub(super) fn accept(node: &mut Node, now: Instant, incoming: Incoming) {
    let Incoming { peer, request: OpenRequest { window, params, .. }, .. } = incoming;
    let allocated = match node.peers.name(peer) {
        None => Err(Refusal::Denied),
        _ if params.protection != Protection::Encrypt => Err(Refusal::Unprotected),
        _ if params.unreliable || window.bytes() < MIN_RING => Err(Refusal::Other),
        Some(name) => {
            let charge =
                node.channels.budget.quote(&node.config, None, Some(peer), window, params).ok();
            Trunk::new(node_id(name), window).ok().zip(charge).ok_or(Refusal::Exhausted)
        }
    };
    let trunk = allocated.as_ref().ok().map(|(trunk, _)| trunk.clone());
    let allocated = allocated.map(|(trunk, charge)| (SharedRings::Trunk(trunk), charge));
    if let Some((id, trunk)) =
        node.channels.answer(now, &mut node.control, incoming, allocated).zip(trunk)
    {
        trunk.id.get_or_init(|| id);
        node.runtime.send_to_mux(ToMux::AddTrunk(trunk));
    }
}
