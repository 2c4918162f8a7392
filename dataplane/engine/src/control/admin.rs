//! Carries out the administrative commands that reload the configuration, or change the rails or the filter.

use std::io;
use std::time::Duration;

use senic_config::{Config, Edited, Files};
use senic_ipc::admin::RailEntry;
use senic_transport::Instant;
use senic_wire::{Action, Prefix, Protocol, Selector};
use tracing::{info, warn};

use super::configure::reconfigure;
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
    if let Some(cause) = &node.config.membership.ignored_peer_file {
        summary +=
            &format!("; the signed list stays in force, and the peer file is not used: {cause}");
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
pub(super) fn edit(
    node: &mut Node,
    now: Instant,
    edit: impl FnOnce(Files, Config) -> Edited,
) -> io::Result<Option<String>> {
    let edited = Files::read(&node.config.file).and_then(|(files, saved)| edit(files, saved));
    let (source, config) = edited.map_err(io::Error::other)?;
    Ok(reconfigure(node, now, config, Some(&source))?.restart_notice())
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
