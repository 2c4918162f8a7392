//! Carries out `senicctl peer add` and `peer remove`. They edit the node's own `[[peer]]` entries. On a
//! node that takes signed lists, they also block the peer and lift its block.

use std::io;

use senic_config::{Config, Files, PendingFile};
use senic_ipc::admin::PeerEntry;
use senic_transport::Instant;
use senic_wire::Name;

use super::admin::edit;
use super::configure::{drop_peer, reconfigure, replace_peers};
use super::node::Node;
use crate::with_context;

/// Returns any warnings.
pub(super) fn add(node: &mut Node, now: Instant, entry: &PeerEntry) -> io::Result<Option<String>> {
    let name = entry.name.trim().parse::<Name>().ok();
    if name == Some(node.config.name) {
        return Err(io::Error::other(format!("{} is this node", node.config.name)));
    }
    let removals = node.unsaved_removals.clone();
    node.unsaved_removals.retain(|&removed| Some(removed) != name);
    let blocked = name.filter(|name| node.config.membership.blocked.contains(name));
    let added = blocked.iter().try_for_each(|&name| set_blocked(node, name, false));
    let was_removed = blocked.is_some() || removals != node.unsaved_removals;
    let warning = added.and_then(|()| add_unblocked(node, now, entry, was_removed));
    if warning.is_err() {
        node.unsaved_removals = removals;
        blocked.iter().try_for_each(|&name| set_blocked(node, name, true))?;
    }
    let added = node.config.peers.iter().filter(|peer| Some(peer.name) == name);
    Ok(join(warning?, node.config.tunnel_mistake(added)))
}

fn add_unblocked(
    node: &mut Node,
    now: Instant,
    entry: &PeerEntry,
    was_removed: bool,
) -> io::Result<Option<String>> {
    let name = entry.name.trim();
    let lists_it = |config: &Config| config.peers.iter().any(|peer| peer.name.as_str() == name);
    let is_ignored =
        (!entry.addresses.is_empty()).then(|| format!("{name} keeps its entry in the list"));
    if let Some(list) = node.config.membership.list.clone() {
        if !was_removed {
            return Err(io::Error::other(
                "this node's peers come from the signed list; change that with `senicctl cluster apply`",
            ));
        }
        let mut config = node.config.clone();
        config.set_list(list).map_err(io::Error::other)?;
        let is_absent = format!("{name} is no longer blocked, but the signed list lacks it");
        let warning = if lists_it(&config) { is_ignored } else { Some(is_absent) };
        return replace_peers(node, now, config).map(|()| warning);
    }
    // A file that has been copied here since the peer was blocked may list it again.
    match Config::load(&node.config.file) {
        Ok(config) if was_removed && lists_it(&config) => {
            Ok(join(is_ignored, reconfigure(node, now, config, None)?.restart_notice()))
        }
        _ if entry.addresses.is_empty() => Err(io::Error::other("a new peer needs an --address")),
        _ => edit(node, now, |files, _| files.add_peer(entry)),
    }
}

/// Removes a peer from the node, whatever is wrong with the configuration's files, and saves that if it
/// can be done. Returns what has been done, and any warnings.
pub(super) fn remove(
    node: &mut Node,
    now: Instant,
    name: &str,
) -> io::Result<(String, Option<String>)> {
    let peer: Option<Name> = name.parse().ok();
    if !node.unsaved_removals.iter().any(|&removed| Some(removed) == peer) {
        node.peers.find(name)?;
    }
    let peer = peer.ok_or(io::ErrorKind::NotFound)?;
    let membership = &node.config.membership;
    let (has_list, takes_lists) = (membership.list.is_some(), membership.trust.is_some());
    let blocks = has_list || takes_lists;
    if let Some(Err(cause)) = blocks.then(|| set_blocked(node, peer, true)) {
        return Err(unsaved(peer, disconnect(node, now, peer).err().unwrap_or(cause)));
    }
    let warning = match has_list {
        true => drop_peer(node, now, peer).map(|()| None)?,
        false => edit(node, now, |files, _| files.remove_peer(name)).or_else(|cause| {
            remove_alone(node, now, peer)
                .map(|()| Some(format!("the file's other changes are not applied: {cause}")))
        })?,
    };
    let summary = match blocks {
        true => format!(
            "{name} is blocked on this node only, until `senicctl peer add {name}`; later lists do not \
            lift that; `senicctl cluster apply` removes a host from all nodes"
        ),
        false => format!(
            "{name} is removed from this node only; other nodes still admit it, and so does this one if \
            it is given a file that lists it"
        ),
    };
    let Config { secret_files, peers, key_file, .. } = &node.config;
    let relies_on_secret = !secret_files.is_empty()
        && (key_file.is_none() || peers.iter().any(|peer| peer.public_keys.is_empty()));
    let about_secret = relies_on_secret.then(|| format!("{name} still knows the cluster's secret, and could pose as another node: the secret must be replaced on all nodes"));
    Ok((summary, join(about_secret, warning)))
}

/// Removes a peer from the node and its entry from the files, without applying the rest of them.
fn remove_alone(node: &mut Node, now: Instant, name: Name) -> io::Result<()> {
    let dropped = disconnect(node, now, name);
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
    saved.and(dropped).map_err(|cause| unsaved(name, cause))
}

/// Removes a peer from the node, and keeps it out until a valid configuration without it is applied.
fn disconnect(node: &mut Node, now: Instant, name: Name) -> io::Result<()> {
    if !node.unsaved_removals.contains(&name) {
        node.unsaved_removals.push(name);
    }
    drop_peer(node, now, name)
}

fn unsaved(name: Name, cause: io::Error) -> io::Error {
    io::Error::other(format!(
        "peer {name} is disconnected, but its entry could not be removed, so a restart would bring it back: {cause}"
    ))
}

fn set_blocked(node: &mut Node, name: Name, is_blocked: bool) -> io::Result<()> {
    let membership = &mut node.config.membership;
    membership.set_blocked(name, is_blocked).map_err(|error| {
        with_context(format_args!("cannot save {}", membership.block_file().display()), error)
    })
}

fn join(first: Option<String>, second: Option<String>) -> Option<String> {
    first.into_iter().chain(second).reduce(|first, second| format!("{first}; {second}"))
}
