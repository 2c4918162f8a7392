//! Applies a configuration to the node, at the start and at each change.
//!
//! The steps that can fail come first, so that a failure changes nothing.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_config::{Config, PendingFile, Source};
use senic_keymgr::Credentials;
use senic_transport::{Control, Instant, PeerSetup, Worker};
use senic_wire::WorkerId;
use tracing::info;

use super::budget::Budget;
use super::channels::Channels;
use super::node::Node;
use super::peer_names::PeerNames;
use super::sampler::Sampler;
use super::settings::transport_settings;
use crate::cosched::Coscheduler;
use crate::messages::ToWorker;
use crate::network::Network;
use crate::privilege::FIRST_UNPRIVILEGED_PORT;
use crate::rings::SharedRings;
use crate::runtime::Runtime;
use crate::tunnel::{Interface, Tunnel, TunnelRoutes};
use crate::{keys, with_context};

/// Reads the keys, and opens the rails and the tunnel. Returns the transport's workers too.
pub(super) fn start(
    config: &Config,
    network: Network,
    coscheduler: Option<Coscheduler>,
    runtime: Arc<Runtime>,
) -> io::Result<(Node, Vec<Worker<SharedRings>>)> {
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
        channels: Channels { budget: Budget::default(), coscheduler },
        network,
        tunnel: None,
        sampler: Sampler::default(),
        runtime,
        unreviewed: None,
        needs_routes: false,
    };
    let setups = new_setups(&node, config, &node.credentials)?;
    node.network.mark_missing_as_absent(config);
    node.network.configure(config)?;
    if let Some(tunnel) = &config.tunnel {
        let (interface, queues) = Interface::open(tunnel, workers.len())?;
        let routes = TunnelRoutes::new(config);
        for (worker, queue) in (0..).map(WorkerId).zip(queues) {
            let part = Box::new(Tunnel::new(queue, routes.clone()));
            node.runtime.send_to_worker(worker, ToWorker::AddTunnel(part));
        }
        node.tunnel = Some(interface);
    }
    let now = node.runtime.now();
    commit(&mut node, now, setups)?;
    Ok((node, workers))
}

/// The settings of each DPDK device that are fixed when DPDK starts: its name, MTU and number of
/// workers.
fn dpdk_devices(config: &Config) -> impl Iterator<Item = (&str, usize, usize)> {
    config
        .rails
        .iter()
        .filter_map(|rail| rail.dpdk.as_ref().map(|dpdk| (&*dpdk.device, dpdk.mtu, rail.workers)))
}

/// Applies a new configuration to a running node. `edited` is the new text of a configuration file,
/// if a command has changed one. That text is saved only if the new rails could be opened.
pub(super) fn reconfigure(
    node: &mut Node,
    now: Instant,
    config: Config,
    edited: Option<&Source>,
) -> io::Result<()> {
    let old = &node.config;
    for (key, is_same) in [
        ("name", config.name == old.name),
        ("socket", config.socket == old.socket),
        ("metrics", config.metrics == old.metrics),
        ("cipher_library", config.cipher_library == old.cipher_library),
        ("cores", config.cores == old.cores),
        ("tunnel", config.tunnel == old.tunnel),
        ("dpdk_arguments", config.dpdk_arguments == old.dpdk_arguments),
        (
            "device`, `mtu` or `workers",
            dpdk_devices(&config).all(|new| dpdk_devices(old).any(|known| known == new)),
        ),
        ("filter_file", config.filter_file == old.filter_file),
        ("port", config.port == old.port || config.port >= FIRST_UNPRIVILEGED_PORT),
    ] {
        if !is_same {
            return Err(io::Error::other(format!(
                "{}: a new `{key}` takes a restart",
                config.file.display()
            )));
        }
    }
    let generated_identity = old.key_file.is_none().then_some(&node.credentials.identity);
    let credentials = keys::load(&config, generated_identity)?;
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
    (node.config, node.credentials) = (config, credentials);
    commit(node, now, setups)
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
/// coscheduler, the tunnel and the filter.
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
        info!("peer {name}: removed");
        node.control.remove_peer(id);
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
    let filtered = node.network.filter.configure(&node.config);
    node.network.update_socket_filters();
    node.apply_settings(now);
    filtered
}
