//! `senicctl cluster init`: generates the configurations, keys and peer file of a whole cluster. The
//! command only adds: no existing key, file or peer entry is changed.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use senic_config::{Peer, SignedList, UNSTATED_PORT, peer_file_text};

use super::folder::{self, Auth, Folder, PEER_FILE, by_name};
use super::hosts::Host;
use crate::daemon::print_notice;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    #[command(flatten)]
    folder: folder::Arguments,
    /// How nodes authenticate each other [default: as the folder has it, or else keys]
    #[arg(long, value_enum)]
    auth: Option<Auth>,
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let (mut folder, hosts) = Folder::read(&arguments.folder, arguments.auth)?;
    let existing = folder.peers.clone();
    warn_of_differences(&hosts, &existing);
    let known = by_name(&existing);
    let new =
        folder.entries(hosts.iter().filter(|host| !known.contains_key(&host.name)), &existing)?;
    // Only `apply` asks the cluster whether it has a newer list than the folder.
    ensure!(
        new.is_empty() || SignedList::stated_serial(&folder.list.text) == 0,
        "{PEER_FILE} is signed; add hosts with `senicctl cluster apply`"
    );
    let text = folder.list.with_text(&peer_file_text(&new, UNSTATED_PORT)).text;
    let peers = folder.check_list(&text)?;

    folder.save_keys()?;
    if !new.is_empty() {
        folder.save_list(&text)?;
    }
    let listed: HashSet<_> = hosts.iter().map(|host| host.name).collect();
    folder.print_needs(peers.iter().filter(|peer| listed.contains(&peer.name)))
}

/// Warns of existing entries that differ from the host list or are missing from it.
fn warn_of_differences(hosts: &[Host], existing: &[Peer]) {
    let mut entries = by_name(existing);
    let warn =
        |what| print_notice(format_args!("warning: {what}; `senicctl cluster apply` changes that"));
    for Host { name, addresses, public_keys } in hosts {
        let differs = |entry: &Peer| {
            !entry.ips().eq(addresses.iter().copied())
                || public_keys.iter().any(|key| !entry.public_keys.contains(key))
        };
        if entries.remove(name).is_some_and(differs) {
            warn(format!("{name} keeps its entry in {PEER_FILE}, which differs from the list"));
        }
    }
    for Peer { name, .. } in existing.iter().filter(|peer| entries.contains_key(&peer.name)) {
        warn(format!("{name} is not in the list, and keeps its entry in {PEER_FILE}"));
    }
}
