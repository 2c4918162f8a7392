//! Which peer each tunnel address belongs to.

use std::sync::Arc;

use senic_config::Config;
use senic_wire::tunnel::MIN_WINDOW;
use senic_wire::{Name, PrefixMap, Window};

/// What the workers know of the tunnel's configuration. It never changes: on a reload the control
/// thread makes a new one.
pub(crate) struct TunnelRoutes {
    /// As WireGuard's `AllowedIPs`: a packet goes to the peer of its destination, and must come from
    /// the peer of its source.
    pub(super) allowed_ips: PrefixMap<Name>,
    /// The window of each channel that the tunnel opens.
    pub(super) window: Window,
}

impl TunnelRoutes {
    pub(crate) fn new(config: &Config) -> Arc<Self> {
        let mut allowed_ips = PrefixMap::default();
        for peer in &config.peers {
            peer.tunnel_ips.iter().for_each(|&prefix| allowed_ips.insert(prefix, peer.name));
        }
        let window = Window::new(config.window.bytes().max(MIN_WINDOW) as u64);
        Arc::new(Self { allowed_ips, window: window.unwrap_or(Window::DEFAULT) })
    }
}
