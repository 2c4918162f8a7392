//! The memory of a channel whose application is the tunnel.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use senic_ipc::Region;
use senic_wire::{ChannelId, Name, Window};

/// Carries IP packets in one direction, from the node that opened it. Its owner worker plays the
/// application's part too, so it needs no doorbell.
pub(crate) struct TunnelChannel {
    pub(crate) peer: Name,
    /// This node has opened the channel, and sends on it.
    pub(crate) is_outgoing: bool,
    pub(crate) region: Region,
    /// Set by the control thread, before the owner worker is given the channel.
    pub(crate) id: OnceLock<ChannelId>,
    /// The tunnel has closed the channel.
    pub(crate) gone: AtomicBool,
}

impl TunnelChannel {
    pub(crate) fn new(peer: Name, window: Window, is_outgoing: bool) -> io::Result<Arc<Self>> {
        let region = Region::private(window)?;
        Ok(Arc::new(Self { peer, is_outgoing, region, id: OnceLock::new(), gone: false.into() }))
    }
}
