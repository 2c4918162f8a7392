//! One line for each change of a peer's or a path's state, and a few for what is dropped.

use std::collections::HashMap;
use std::time::Duration;

use senic_transport::{Instant, Notice, PathState, PeerId};
use senic_wire::{DropReason, Fault};
use tracing::{info, warn};

use super::node::Node;

/// How long the same complaint is not repeated.
const QUIET: Duration = Duration::from_secs(30);

/// How often the count of packets from strangers is read.
const STRANGER_WATCH: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Log {
    quiet_until: HashMap<(Option<PeerId>, DropReason), Instant>,
    strangers: u64,
    watch_at: Instant,
}

impl Log {
    pub(super) fn notice(&mut self, now: Instant, node: &Node, notice: &Notice) {
        match *notice {
            Notice::PeerUp(peer) => info!("peer {}: connected", node.name(peer)),
            Notice::PeerDown(peer, fault @ Fault::PeerSilent) => {
                warn!("peer {}: {fault}", node.name(peer))
            }
            Notice::PeerDown(peer, fault) => info!("peer {}: {fault}", node.name(peer)),
            Notice::Path { peer, route, state } => {
                let (name, rail, ip) =
                    (node.name(peer), node.network.interface(route.rail), route.address.ip());
                match state {
                    PathState::Up => info!("peer {name}: path {rail} to {ip} is up"),
                    PathState::Down => {
                        warn!("peer {name}: path {rail} to {ip} is down: nothing is acknowledged")
                    }
                }
            }
            // These follow from delay and restarts, and need nobody's attention.
            Notice::Dropped {
                reason: DropReason::Superseded | DropReason::UnknownKey | DropReason::Replay,
                ..
            } => {}
            Notice::Dropped { peer, route, reason } if self.may_complain(now, peer, reason) => {
                let who =
                    peer.map(|peer| format!("peer {}: ", node.name(peer))).unwrap_or_default();
                warn!("{who}dropped a packet from {} ({}): {reason}", route.address, reason.name());
            }
            _ => {}
        }
    }

    /// Returns when to call it next.
    pub(super) fn watch_strangers(&mut self, now: Instant, node: &Node) -> Instant {
        if self.watch_at <= now {
            self.watch_at = now + STRANGER_WATCH;
            let (total, reason) =
                (node.network.filter.drops(DropReason::UnknownSource), DropReason::UnknownSource);
            if total > self.strangers && self.may_complain(now, None, reason) {
                let count = total - std::mem::replace(&mut self.strangers, total);
                warn!(
                    "dropped {count} packets ({}): their source is no configured peer's address",
                    reason.name()
                );
            }
        }
        self.watch_at
    }

    fn may_complain(&mut self, now: Instant, peer: Option<PeerId>, reason: DropReason) -> bool {
        let until = self.quiet_until.entry((peer, reason)).or_default();
        let may = *until <= now;
        if may {
            *until = now + QUIET;
        }
        may
    }
}
