//! The parts that the control thread holds. Requests and events borrow them from here.

use std::collections::HashMap;
use std::sync::Arc;

use senic_config::Config;
use senic_keymgr::{CipherLibrary, Credentials};
use senic_transport::{Control, Instant, PeerId};
use senic_wire::DropReason;

use super::channels::Channels;
use super::diagnosis::Diagnosis;
use super::history::History;
use super::local_channels::LocalChannels;
use super::membership::ListKeeper;
use super::peer_names::PeerNames;
use super::sampler::Sampler;
use super::settings::transport_settings;
use crate::network::Network;
use crate::rings::SharedRings;
use crate::runtime::Runtime;
use crate::tunnel::Interface;

pub(super) struct Node {
    /// The configuration that is in force.
    pub(super) config: Config,
    pub(super) credentials: Credentials,
    pub(super) cipher_library: CipherLibrary,
    /// The transport's control side.
    pub(super) control: Control<SharedRings>,
    pub(super) peers: PeerNames,
    pub(super) channels: Channels,
    pub(super) local_channels: LocalChannels,
    pub(super) network: Network,
    pub(super) tunnel: Option<Interface>,
    pub(super) sampler: Sampler,
    pub(super) lists: ListKeeper,
    pub(super) diagnosis: Diagnosis,
    pub(super) history: History,
    pub(super) runtime: Arc<Runtime>,
    /// The peers that have been removed although their entries could not be. A reload leaves them out
    /// for as long as the files list them.
    pub(super) unsaved_removals: Vec<senic_wire::Name>,
    /// Set by a change of the configuration, with the peers that it removed, until the waiting clients
    /// have been checked against it.
    pub(super) unreviewed: Option<Vec<PeerId>>,
    /// The rails or the peers have changed, so the routes have to be looked up again.
    pub(super) needs_routes: bool,
    /// Rises with each change to the configuration, the rails, the live rules or the tunnel's queues.
    pub(super) revision: u64,
    /// The packets that earlier daemons have dropped, by the name of the reason.
    pub(super) earlier_drops: HashMap<String, u64>,
}

impl Node {
    /// Tells the transport of a change to the rails or the configuration.
    pub(super) fn apply_settings(&mut self, now: Instant) {
        let settings = transport_settings(
            &self.config,
            &self.network,
            self.runtime.workers.len(),
            self.cipher_library,
        );
        self.control.reconfigure(now, settings, self.credentials.identity.clone());
        self.needs_routes = true;
        self.revision += 1;
    }

    /// The name of each reason, with how many packets have been dropped for it.
    pub(super) fn drops(&self) -> [(String, u64); DropReason::ALL.len()] {
        DropReason::ALL.map(|reason| {
            let earlier = self.earlier_drops.get(reason.name()).unwrap_or(&0);
            let own = self.control.drops(reason) + self.network.filter.drops(reason);
            (reason.name().into(), earlier + own)
        })
    }
}
