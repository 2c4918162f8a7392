//! The receiving end of a tunnel channel: checks each packet, and gives it to the kernel.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;

use senic_ipc::Ring;
use senic_wire::tunnel::{HEAD_LEN, MAX_MESSAGE, Packet};
use senic_wire::{DropReason, PREFIX_LEN, Progress};

use super::routes::TunnelRoutes;
use crate::rings::TunnelChannel;

/// Writes the channel's next packet to `tun`, or drops it. Gives nothing until all of it has arrived.
#[inline]
pub(super) fn deliver_next(
    channel: &TunnelChannel,
    tun: BorrowedFd,
    routes: &TunnelRoutes,
) -> Option<Result<(), DropReason>> {
    let (region, control_block) = (&channel.region, channel.region.control_block());
    let Progress { filled, peer, .. } = control_block.progress();
    let at = control_block.application().1.consumed;
    let mut bytes = [0; PREFIX_LEN + HEAD_LEN];
    let arrived = bytes.len().min(filled - at);
    region.read(Ring::Receive, at, &mut bytes[..arrived]);
    let (&prefix, head) = bytes.split_first_chunk()?;
    let len = u32::from_be_bytes(prefix) as usize;
    if arrived < PREFIX_LEN || len > MAX_MESSAGE || filled - at < PREFIX_LEN + len {
        channel.gone.fetch_or(peer.gone || len > MAX_MESSAGE, Relaxed);
        return None;
    }
    let outcome = Packet::parse(&head[..len.min(HEAD_LEN)], len).and_then(|packet| {
        if routes.allowed_ips.find(packet.source) != Some(&channel.peer) {
            return Err(DropReason::TunnelWrongSource);
        }
        region
            .write_to(tun, Ring::Receive, at + PREFIX_LEN, len)
            .or(Err(DropReason::TunnelMalformed))
    });
    control_block.set_consumed(at + PREFIX_LEN + len);
    Some(outcome)
}
