//! Carries out the administrative commands that change the configuration, the rails or the filter.

use std::io;
use std::time::Duration;

use senic_config::{Config, Edited, Files, PendingFile};
use senic_ipc::admin::{PeerEntry, RailEntry};
use senic_transport::Instant;
use senic_wire::{Action, Name, Prefix, Protocol, Selector};
use tracing::{info, warn};

use super::configure::{drop_peer, reconfigure};
use super::node::Node;

/// Reads and applies the configuration's files, retries the absent rails, and logs the outcome.
/// Returns what has changed. Fails if the files are invalid, and then changes nothing. Also fails,
/// after applying the rest, if a change waits for a restart.
pub(super) fn reload(node: &mut Node, now: Instant) -> io::Result<String> {
    node.network.retry_absent(&node.config);
    let config = Config::load(&node.config.file).map_err(io::Error::other);
    let outcome = config.and_then(|config| reconfigure(node, now, config, None));
    let applied = outcome.inspect_err(|error| warn!("cannot reload: {error}"))?;
    let mut summary = match applied.changes.is_empty() {
        true => "reloaded, with nothing to apply".into(),
        false => format!("reloaded: {}", applied.changes.join(", ")),
    };
    for name in &node.unsaved_removals {
        summary += &format!("; peer {name} stays removed, but a restart would bring it back");
    }
    let Some(notice) = applied.restart_notice() else {
        info!("{summary}");
        return Ok(summary);
    };
    warn!("{summary}; {notice}");
    Err(io::Error::other(format!("{summary}; {}: {notice}", node.config.file.display())))
}

/// Edits the configuration, applies the result and saves it. The files are read again first, so
/// that changes made to them by hand are not overwritten. Those changes are applied too. Returns a
/// warning if any of them waits for a restart.
fn edit(
    node: &mut Node,
    now: Instant,
    edit: impl FnOnce(Files, Config) -> Edited,
) -> io::Result<Option<String>> {
    let edited = Files::read(&node.config.file).and_then(|(files, saved)| edit(files, saved));
    let (source, config) = edited.map_err(io::Error::other)?;
    Ok(reconfigure(node, now, config, Some(&source))?.restart_notice())
}

pub(super) fn add_peer(
    node: &mut Node,
    now: Instant,
    entry: &PeerEntry,
) -> io::Result<Option<String>> {
    if entry.name.trim() == node.config.name.as_str() {
        return Err(io::Error::other(format!("{} is this node", node.config.name)));
    }
    let removals = node.unsaved_removals.clone();
    node.unsaved_removals.retain(|removed| removed.as_str() != entry.name.trim());
    edit(node, now, |files, _| files.add_peer(entry))
        .inspect_err(|_| node.unsaved_removals = removals)
}

/// Removes a peer from the node, whatever is wrong with the configuration's files, and from those files
/// if that can be done. Returns any warnings.
pub(super) fn remove_peer(node: &mut Node, now: Instant, name: &str) -> io::Result<Option<String>> {
    let peer: Option<Name> = name.parse().ok();
    if !node.unsaved_removals.iter().any(|&removed| Some(removed) == peer) {
        node.peers.find(name)?;
    }
    let peer = peer.ok_or(io::ErrorKind::NotFound)?;
    let warning = edit(node, now, |files, _| files.remove_peer(name)).or_else(|cause| {
        remove_peer_alone(node, now, peer)
            .map(|()| Some(format!("the file's other changes are not applied: {cause}")))
    })?;
    let Config { secret_files, peers, .. } = &node.config;
    let relies_on_secret = !secret_files.is_empty()
        && (node.config.key_file.is_none() || peers.iter().any(|peer| peer.public_keys.is_empty()));
    let about_secret = relies_on_secret.then(|| format!("{name} still knows the cluster's secret, and could pose as another node: the secret must be replaced on all nodes"));
    Ok(about_secret.into_iter().chain(warning).reduce(|first, second| format!("{first}; {second}")))
}

/// Removes a peer from the node and its entry from the files, without applying the rest of them.
fn remove_peer_alone(node: &mut Node, now: Instant, name: Name) -> io::Result<()> {
    let dropped = drop_peer(node, now, name);
    // The name stays in this list until a valid configuration without it is applied.
    if !node.unsaved_removals.contains(&name) {
        node.unsaved_removals.push(name);
    }
    let is_listed = || {
        let config = Config::load(&node.config.file).ok()?;
        Some(config.peers.iter().any(|peer| peer.name == name))
    };
    if is_listed() == Some(false) {
        return dropped;
    }
    let source =
        Files::read_unchecked(&node.config).and_then(|files| files.without_peer(name.as_str()));
    let saved = source
        .map_err(io::Error::other)
        .and_then(|source| PendingFile::write(&source.file, source.text.as_bytes())?.publish())
        .and_then(|()| match is_listed() {
            Some(true) => Err(io::Error::other("the configuration lists it a second time")),
            _ => Ok(()),
        });
    saved.and(dropped).map_err(|cause| {
        io::Error::other(format!(
            "peer {name} is disconnected, but its entry could not be removed, so a restart would bring it back: {cause}"
        ))
    })
}

pub(super) fn add_rail(
    node: &mut Node,
    now: Instant,
    entry: &RailEntry,
) -> io::Result<Option<String>> {
    edit(node, now, |files, _| files.add_rail(entry))
}

/// Removes the named rail, open or absent, from the configuration.
pub(super) fn remove_rail(node: &mut Node, now: Instant, name: &str) -> io::Result<Option<String>> {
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
    node.revision += 1;
    outcome
}
