//! Carries out the administrative commands that change the configuration, the rails or the filter.

use std::io;
use std::time::Duration;

use senic_config::{Config, Edited, Files};
use senic_ipc::admin::{PeerEntry, RailEntry};
use senic_transport::Instant;
use senic_wire::{Action, Prefix, Protocol, Selector};
use tracing::{info, warn};

use super::configure::reconfigure;
use super::node::Node;

/// Reads and applies the configuration's files, retries the absent rails, and logs the outcome.
pub(super) fn reload(node: &mut Node, now: Instant) -> io::Result<()> {
    node.network.retry_absent(&node.config);
    let config = Config::load(&node.config.file).map_err(io::Error::other);
    let outcome = config.and_then(|config| reconfigure(node, now, config, None));
    outcome.inspect(|()| info!("reloaded")).inspect_err(|error| warn!("cannot reload: {error}"))
}

/// Edits the configuration, applies the result and saves it. The files are read again first, so
/// that changes made to them by hand are not overwritten. Those changes are applied too.
fn edit(
    node: &mut Node,
    now: Instant,
    edit: impl FnOnce(Files, Config) -> Edited,
) -> io::Result<()> {
    let edited = Files::read(&node.config.file).and_then(|(files, saved)| edit(files, saved));
    let (source, config) = edited.map_err(io::Error::other)?;
    reconfigure(node, now, config, Some(&source))
}

pub(super) fn add_peer(node: &mut Node, now: Instant, entry: &PeerEntry) -> io::Result<()> {
    if entry.name.trim() == node.config.name.as_str() {
        return Err(io::Error::other(format!("{} is this node", node.config.name)));
    }
    edit(node, now, |files, _| files.add_peer(entry))
}

/// Removes a peer from the configuration. Returns a warning if that peer could still authenticate
/// with the cluster's secret.
pub(super) fn remove_peer(node: &mut Node, now: Instant, name: &str) -> io::Result<Option<String>> {
    node.peers.find(name)?;
    edit(node, now, |files, _| files.remove_peer(name))?;
    let Config { secret_files, peers, .. } = &node.config;
    let relies_on_secret = !secret_files.is_empty()
        && (node.config.key_file.is_none() || peers.iter().any(|peer| peer.public_keys.is_empty()));
    Ok(relies_on_secret.then(|| format!("{name} still knows the cluster's secret, and could pose as another node: the secret must be replaced on all nodes")))
}

pub(super) fn add_rail(node: &mut Node, now: Instant, entry: &RailEntry) -> io::Result<()> {
    edit(node, now, |files, _| files.add_rail(entry))
}

/// Removes the named rail, open or absent, from the configuration.
pub(super) fn remove_rail(node: &mut Node, now: Instant, name: &str) -> io::Result<()> {
    let is_absent = node.network.absent().iter().any(|rail| rail.interface == name);
    let id = if is_absent { None } else { Some(node.network.find(name)?) };
    let is_named = |entry: &&senic_config::Rail| {
        node.network.id(entry, node.config.port) == id && (!is_absent || entry.to_string() == name)
    };
    let named = node.config.rails.iter().find(is_named).cloned();
    edit(node, now, |files, saved| {
        files.remove_rail(
            saved.rails.iter().take_while(|&entry| Some(entry) != named.as_ref()).count(),
        )
    })
}

/// Enables or disables a rail, without changing the configuration.
pub(super) fn set_rail_enabled(
    node: &mut Node,
    now: Instant,
    name: &str,
    enabled: bool,
) -> io::Result<()> {
    node.network.set_enabled(node.network.find(name)?, enabled);
    info!("rail {name}: {}", if enabled { "enabled" } else { "disabled" });
    node.apply_settings(now);
    Ok(())
}

/// Sets a live filter rule for each of `sources`, or removes those rules if `action` is `None`. The
/// rules expire after `lifetime`, or never for `None`.
pub(super) fn set_rules(
    node: &mut Node,
    now: Instant,
    mut sources: Vec<Prefix>,
    (protocol, port): (Option<Protocol>, Option<u16>),
    action: Option<Action>,
    lifetime: Option<Duration>,
) -> io::Result<()> {
    sources.sort_unstable();
    sources.dedup();
    let selectors = sources.into_iter().map(|source| Selector { source, protocol, port }.check());
    let selectors: Vec<_> = selectors.collect::<Result<_, _>>().map_err(io::Error::other)?;
    let outcome = node.network.filter.set_live(now, &selectors, action, lifetime);
    node.network.update_socket_filters();
    outcome
}
