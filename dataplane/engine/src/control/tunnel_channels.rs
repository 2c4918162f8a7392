//! Opens and accepts the tunnel's channels.

use std::sync::Arc;

use senic_transport::{Incoming, Instant};
use senic_wire::tunnel::MIN_WINDOW;
use senic_wire::{ChannelParams, OpenRequest, Protection, Refusal, User, WorkerId};

use super::node::Node;
use crate::rings::{SharedRings, TunnelChannel};

/// Opens a tunnel channel that the worker `owner` has asked for. A failure is not reported:
/// `channel` is dropped, and the worker notices that it holds the only reference.
pub(super) fn open(node: &mut Node, now: Instant, owner: WorkerId, channel: Arc<TunnelChannel>) {
    let params = ChannelParams { tunnel: true, ..ChannelParams::default() };
    let request =
        OpenRequest { port: 0, window: channel.region.window(), params, user: User::default() };
    if let Some(peer) = node.peers.id(channel.peer)
        && let Ok(charge) =
            node.channels.budget.quote(&node.config, None, Some(peer), request.window, params)
        && let Ok(id) = node.control.connect(
            now,
            peer,
            request,
            Some(owner),
            SharedRings::Tunnel(channel.clone()),
        )
    {
        channel.id.get_or_init(|| id);
        node.channels.budget.book(id.into(), charge);
    }
}

/// Answers a peer's request for a tunnel channel. The channel is accepted if this node has a
/// tunnel, the channel is encrypted and reliable with a large enough window, and the budget allows
/// it.
pub(super) fn accept(node: &mut Node, now: Instant, incoming: Incoming) {
    let Incoming { peer, request: OpenRequest { window, params, .. }, .. } = incoming;
    let allocated = match (&node.tunnel, node.peers.name(peer)) {
        (None, _) | (_, None) => Err(Refusal::NoListener),
        _ if params.protection != Protection::Encrypt => Err(Refusal::Unprotected),
        _ if params.unreliable || window.bytes() < MIN_WINDOW => Err(Refusal::Other),
        (_, Some(name)) => {
            let charge =
                node.channels.budget.quote(&node.config, None, Some(peer), window, params).ok();
            TunnelChannel::new(name, window, false).ok().zip(charge).ok_or(Refusal::Exhausted)
        }
    };
    let channel = allocated.as_ref().ok().map(|(channel, _)| channel.clone());
    let allocated = allocated.map(|(channel, charge)| (SharedRings::Tunnel(channel), charge));
    if let Some((id, channel)) =
        node.channels.answer(now, &mut node.control, incoming, allocated).zip(channel)
    {
        channel.id.get_or_init(|| id);
    }
}
