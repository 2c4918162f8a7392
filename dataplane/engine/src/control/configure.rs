//! Applies a configuration to the node, at the start and at each change.
//!
//! The steps that can fail come first, so that a failure changes nothing.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_config::{Config, PendingFile, Source};
use senic_host::TunQueue;
use senic_keymgr::Credentials;
use senic_transport::{Control, Instant, PeerSetup, TRUNK_OWNER, Worker};
use senic_wire::{Name, WorkerId};

use super::budget::Budget;
use super::channels::Channels;
use super::endpoints;
use super::history::{Severity, Subject};
use super::local_channels::LocalChannels;
use super::node::Node;
use super::peer_names::PeerNames;
use super::sampler::Sampler;
use super::settings::transport_settings;
use crate::cosched::Coscheduler;
use crate::hand_over::format::Inventory;
use crate::messages::ToWorker;
use crate::network::Network;
use crate::rings::{SharedRings, node_id};
use crate::runtime::Runtime;
use crate::tunnel::{Interface, Tunnel, TunnelRoutes};
use crate::{keys, with_context};

/// Reads the keys, and opens the rails and the tunnel. Returns the transport's workers too.
/// `inventory` is that of the daemon which is handing the node over.
pub(super) fn start(
    (config, inventory): (&Config, Option<&Inventory>),
    network: Network,
    coscheduler: Option<Coscheduler>,
    (runtime, local_channels): (Arc<Runtime>, LocalChannels),
) -> io::Result<(Node, Vec<Worker<SharedRings>>)> {
    let mut config = config.clone();
    let removed = inventory.map_or(&[][..], |inventory| &inventory.unsaved_removals);
    let unsaved_removals = leave_out(&mut config, removed);
    let config = &config;
    let credentials = keys::load(config, None)?;
    let cipher_library = keys::cipher_library(config)?;
    let settings = transport_settings(config, &network, runtime.workers.len(), cipher_library);
    let (control, workers) =
        Control::new(settings, credentials.identity.clone(), Box::new(UnwrapErr(SysRng)));
    let mut node = Node {
        config: config.clone(),
        credentials,
        cipher_library,
        control,
        peers: PeerNames::new(config.name),
        channels: Channels { budget: Budget::default(), coscheduler, trunk_peers: HashSet::new() },
        local_channels,
        network,
        tunnel: None,
        sampler: Sampler::default(),
        lists: Default::default(),
        diagnosis: Default::default(),
        history: Default::default(),
        runtime,
        unsaved_removals,
        unreviewed: None,
        needs_routes: false,
        revision: 0,
        earlier_drops: HashMap::new(),
    };
    let setups = new_setups(&node, config, &node.credentials)?;
    node.network.mark_missing_as_absent(config);
    node.network.configure(config)?;
    // The host's tunnel is left as it is until a running daemon has given the node up.
    match inventory.zip(config.tunnel.as_ref()) {
        None => open_tunnel(&mut node, None)?,
        Some((Inventory { tunnel: Some((running, _)), .. }, wanted))
            if *running == wanted.interface => {}
        Some((_, wanted)) => Interface::check_name_is_free(&wanted.interface)?,
    }
    node.runtime.send_to_worker(TRUNK_OWNER, ToWorker::AddMux(node_id(config.name)));
    let now = node.runtime.now();
    commit(&mut node, now, setups)?;
    Ok((node, workers))
}

/// Opens the configured tunnel, if there is one. `inherited` is as for [`Interface::open`].
pub(super) fn open_tunnel(
    node: &mut Node,
    inherited: Option<(String, Vec<TunQueue>)>,
) -> io::Result<()> {
    let Node { config, runtime, .. } = node;
    let Some(tunnel) = &config.tunnel else { return Ok(()) };
    let (interface, queues) = Interface::open(tunnel, config, runtime.workers.len(), inherited)?;
    let routes = TunnelRoutes::new(config);
    for (worker, queue) in (0..).map(WorkerId).zip(queues) {
        let part = Box::new(Tunnel::new(queue, routes.clone()));
        runtime.send_to_worker(worker, ToWorker::AddTunnel(part));
    }
    node.tunnel = Some(interface);
    Ok(())
}

/// Takes the `removed` peers out of the configuration, and returns those that it still listed.
fn leave_out(config: &mut Config, removed: &[Name]) -> Vec<Name> {
    config.peers.extract_if(.., |peer| removed.contains(&peer.name)).map(|peer| peer.name).collect()
}

/// What [`reconfigure`] has done, and what it has left for a restart.
pub(super) struct Applied {
    /// The changes that are in force, in a few words each.
    pub(super) changes: Vec<String>,
    /// The keys whose new values wait for a restart.
    held_back: Vec<&'static str>,
}

impl Applied {
    /// Says what waits for a restart, if anything does.
    pub(super) fn restart_notice(&self) -> Option<String> {
        let notices = self.held_back.iter().map(|key| format!("a new {key} takes a restart"));
        let notices = notices.reduce(|all, notice| format!("{all}, {notice}"))?;
        let can_upgrade = !self.held_back.contains(&"`name`");
        Some(if can_upgrade { notices + " or `senicctl upgrade`" } else { notices })
    }
}

/// Applies a new configuration to a running node, apart from what only a restart can change. `edited`
/// is the new text of a configuration file, if a command has changed one. That text is saved only if
/// the new rails could be opened.
pub(super) fn reconfigure(
    node: &mut Node,
    now: Instant,
    mut config: Config,
    edited: Option<&Source>,
) -> io::Result<Applied> {
    let old = &node.config;
    let held_back = config.hold_back(old);
    config.keep_list_of(old).map_err(io::Error::other)?;
    let unsaved_removals = leave_out(&mut config, &node.unsaved_removals);
    let mut changes = config.changes_from(old);
    let generated_identity = old.key_file.is_none().then_some(&node.credentials.identity);
    let credentials = keys::load(&config, generated_identity)?;
    changes.extend(
        (credentials.fingerprint() != node.credentials.fingerprint()).then(|| "the keys".into()),
    );
    let setups = new_setups(node, &config, &credentials)?;
    let save_error = |error| {
        with_context(
            format_args!(
                "cannot save {}",
                edited.map_or(&config.file, |source| &source.file).display()
            ),
            error,
        )
    };
    let draft = edited
        .map(|source| PendingFile::write(&source.file, source.text.as_bytes()))
        .transpose()
        .map_err(save_error)?;

    let opened = node.network.configure(&config);
    if let Err(cause) =
        opened.and_then(|()| draft.map_or(Ok(()), PendingFile::publish).map_err(save_error))
    {
        node.network.restore(&node.config);
        node.network.open_absent(now, &node.config);
        node.apply_settings(now);
        return Err(cause);
    }
    (node.config, node.credentials, node.unsaved_removals) =
        (config, credentials, unsaved_removals);
    commit(node, now, setups).map(|()| Applied { changes, held_back })
}

/// Applies a configuration that differs from the one in force only in its list of peers. No file is read,
/// so nothing that is wrong with one can keep a peer from being removed.
pub(super) fn replace_peers(node: &mut Node, now: Instant, mut config: Config) -> io::Result<()> {
    leave_out(&mut config, &node.unsaved_removals);
    let setups = new_setups(node, &config, &node.credentials)?;
    node.config = config;
    commit(node, now, setups)
}

/// Disconnects and forgets a peer, and changes nothing else.
pub(super) fn drop_peer(node: &mut Node, now: Instant, name: Name) -> io::Result<()> {
    node.config.peers.retain(|peer| peer.name != name);
    commit(node, now, Vec::new())
}

/// Builds the transport's setup for each peer that is new or has changed, or for all peers if the
/// node's own keys have changed.
fn new_setups(
    node: &Node,
    config: &Config,
    credentials: &Credentials,
) -> io::Result<Vec<PeerSetup>> {
    let has_same_keys = credentials.fingerprint() == node.credentials.fingerprint();
    let known: HashMap<_, _> = node.config.peers.iter().map(|peer| (peer.name, peer)).collect();
    let is_unchanged = |peer: &&senic_config::Peer| {
        has_same_keys && node.peers.id(peer.name).is_some() && known.get(&peer.name) == Some(peer)
    };
    let changed = config.peers.iter().filter(|peer| !is_unchanged(peer));
    changed.map(|peer| keys::peer_setup(config, credentials, peer)).collect()
}

/// Applies the node's configuration, whose rails are open already, to the peers, the workers, the
/// coscheduler, the tunnel, the multiplexer and the filter.
fn commit(node: &mut Node, now: Instant, setups: Vec<PeerSetup>) -> io::Result<()> {
    // Add peers before removing any, so that no new peer gets an id that pending events still use
    // for a removed one.
    for setup in setups {
        if let Some(id) = node.peers.id(setup.name) {
            node.control.update_peer(now, id, setup);
        } else {
            let (name, id) = (setup.name, node.control.add_peer(setup));
            node.peers.insert(name, id);
        }
    }
    let kept = node.config.peers.iter().map(|peer| peer.name).collect();
    let removed = node.unreviewed.get_or_insert_default();
    for (name, id) in node.peers.remove_all_but(&kept) {
        node.history.log(Severity::Info, Subject::peer(name.as_str()), "removed");
        node.control.remove_peer(id);
        node.channels.trunk_peers.remove(&id);
        removed.push(id);
    }
    node.network.forget_macs(&removed.iter().copied().collect());
    node.runtime.send_to_all_workers(|| ToWorker::SetSpin(node.config.spin));
    node.channels
        .coscheduler
        .iter_mut()
        .for_each(|coscheduler| coscheduler.configure(now, &node.config));
    if let Some(interface) = &mut node.tunnel {
        let routes = TunnelRoutes::new(&node.config);
        node.runtime.send_to_all_workers(|| ToWorker::SetTunnelRoutes(routes.clone()));
        interface.configure(&node.config);
    }
    endpoints::configure(node);
    let filtered = node.network.filter.configure(&node.config);
    node.network.update_socket_filters();
    node.apply_settings(now);
    filtered
}
