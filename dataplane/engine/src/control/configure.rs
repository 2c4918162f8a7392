//! Makes the node what a configuration says, at the start and at each change.
//!
//! Whatever can fail comes first, so that a failure changes nothing.

use std::collections::HashMap;
use std::io;

use senic_config::{Config, Draft, Source};
use senic_keymgr::{Credentials, USAGE_LIMIT};
use senic_transport::{Group, Instant, PeerSetup, Settings};
use senic_wire::{RailId, WorkerId};
use tracing::info;

use super::node::Node;
use crate::crew::Delivery;
use crate::network::Network;
use crate::privilege::FIRST_FREE_PORT;
use crate::{about, keys};

/// Batches under way from one worker to another: 4 MiB, or 3 ms of a 10 Gb/s rail.
const PARCELS: usize = 64;

/// 50 ms of a flood of 20,000 handshakes a second.
const WAITING_PACKETS: usize = 1024;

pub(super) fn settings(config: &Config, network: &Network, workers: usize) -> Settings {
    let rail = |place: &RailId| network.id(&config.rails[place.0], config.port);
    let group = |group: &senic_config::Group| {
        let open = |(&weight, place)| rail(place).map(|_| weight);
        let weights = group
            .weights
            .as_ref()
            .map(|all| all.iter().zip(&group.rails).filter_map(open).collect());
        Group { name: group.name, rails: group.rails.iter().filter_map(rail).collect(), weights }
    };
    Settings {
        name: config.name,
        workers,
        rails: network.setups(),
        groups: config.groups.iter().map(group).collect(),
        peer_timeout: config.peer_timeout,
        rekey_interval: config.rekey_interval,
        key_limit: USAGE_LIMIT,
        parcels: PARCELS,
        waiting_packets: WAITING_PACKETS,
        ciphers: config.ciphers.clone(),
        own_digest: config.own_entry.as_ref().map_or(0, keys::digest),
    }
}

/// What DPDK is told once, of each of its devices.
fn devices(config: &Config) -> impl Iterator<Item = (&str, usize, usize)> {
    config
        .rails
        .iter()
        .filter_map(|rail| rail.dpdk.as_ref().map(|dpdk| (&*dpdk.device, dpdk.mtu, rail.workers)))
}

impl Node {
    /// `edited` is saved if it works.
    pub(super) fn reconfigure(
        &mut self,
        now: Instant,
        config: Config,
        edited: Option<&Source>,
    ) -> io::Result<()> {
        let old = &self.config;
        for (key, is_same) in [
            ("name", config.name == old.name),
            ("socket", config.socket == old.socket),
            ("metrics", config.metrics == old.metrics),
            ("cores", config.cores == old.cores),
            ("tunnel", config.tunnel == old.tunnel),
            ("dpdk_arguments", config.dpdk_arguments == old.dpdk_arguments),
            ("device", devices(&config).all(|new| devices(old).any(|known| known == new))),
            ("filter_file", config.filter_file == old.filter_file),
            ("port", config.port == old.port || config.port >= FIRST_FREE_PORT),
        ] {
            if !is_same {
                return Err(io::Error::other(format!(
                    "{}: a new `{key}` takes a restart",
                    config.file.display()
                )));
            }
        }
        let made_up = old.key_file.is_none().then_some(&self.credentials.identity);
        let credentials = keys::load(&config, made_up)?;
        let setups = self.new_setups(&config, &credentials)?;
        let unsaved = |error| {
            about(
                format_args!(
                    "cannot save {}",
                    edited.map_or(&config.file, |source| &source.file).display()
                ),
                error,
            )
        };
        let draft = edited
            .map(|source| Draft::write(&source.file, source.text.as_bytes()))
            .transpose()
            .map_err(unsaved)?;

        let opened = self.network.configure(&config);
        if let Err(cause) =
            opened.and_then(|()| draft.map_or(Ok(()), Draft::publish).map_err(unsaved))
        {
            self.network.restore(&self.config);
            self.network.open_absent(now, &self.config);
            self.apply_settings(now);
            return Err(cause);
        }
        (self.config, self.credentials) = (config, credentials);
        self.commit(now, setups)
    }

    /// For the peers that are new or have changed.
    pub(super) fn new_setups(
        &self,
        config: &Config,
        credentials: &Credentials,
    ) -> io::Result<Vec<PeerSetup>> {
        let has_same_keys = credentials.fingerprint() == self.credentials.fingerprint();
        let known: HashMap<_, _> = self.config.peers.iter().map(|peer| (peer.name, peer)).collect();
        let is_settled = |peer: &&senic_config::Peer| {
            has_same_keys
                && self.by_name.contains_key(&peer.name)
                && known.get(&peer.name) == Some(peer)
        };
        let changed = config.peers.iter().filter(|peer| !is_settled(peer));
        changed.map(|peer| keys::peer_setup(config, credentials, peer)).collect()
    }

    /// Brings the rest into line with the node's configuration, whose rails are open.
    pub(super) fn commit(&mut self, now: Instant, setups: Vec<PeerSetup>) -> io::Result<()> {
        // New peers first, so that none gets the id of one that notices still speak of.
        for setup in setups {
            if let Some(&id) = self.by_name.get(&setup.name) {
                self.control.update_peer(now, id, setup);
            } else {
                let (name, id) = (setup.name, self.control.add_peer(setup));
                self.by_name.insert(name, id);
                self.names.insert(id, name);
            }
        }
        let kept = self
            .config
            .peers
            .iter()
            .filter_map(|peer| self.by_name.remove_entry(&peer.name))
            .collect();
        let removed = self.unreviewed.get_or_insert_default();
        for (name, id) in std::mem::replace(&mut self.by_name, kept) {
            info!("peer {name}: removed");
            self.control.remove_peer(id);
            removed.push(id);
        }
        self.network.forget_macs(&removed.iter().copied().collect());
        for worker in (0..self.crew.workers.len()).map(WorkerId) {
            self.crew.deliver(worker, Delivery::Spin(self.config.spin));
        }
        self.coscheduler
            .iter_mut()
            .for_each(|coscheduler| coscheduler.configure(now, &self.config));
        self.tunnel.iter_mut().for_each(|tunnel| tunnel.configure(&self.config, &self.crew));
        let filtered = self.network.filter.configure(&self.config);
        self.network.deliver_guards();
        self.apply_settings(now);
        filtered
    }

    /// Call it after the rails have changed.
    pub(super) fn apply_settings(&mut self, now: Instant) {
        let settings = settings(&self.config, &self.network, self.crew.workers.len());
        self.control.reconfigure(now, settings, self.credentials.identity.clone());
        self.needs_routes = true;
    }
}
