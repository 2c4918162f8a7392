//! `senicctl hosts`: prints lines for `/etc/hosts` that name each node's tunnel addresses.

use std::io::{self, BufWriter, Write};

use anyhow::ensure;
use ipnet::IpNet;
use senic::Client;
use senic_config::name_some;
use senic_ipc::control::Request;
use senic_ipc::status::{Peer, Status};

use crate::daemon::{self, print_notice};

pub(crate) fn run(client: &Client) -> anyhow::Result<()> {
    let Status { name, tunnel_addresses, peers, .. } = daemon::fetch(client, &Request::Status)?;
    // Without a tunnel, packets to these addresses would take the default route, in plain text.
    ensure!(!tunnel_addresses.is_empty(), "this node has no tunnel; give it a [tunnel] section");
    let own_addresses = |Peer { name, tunnel_ips, .. }| {
        let prefixes = tunnel_ips.iter().filter_map(|prefix| prefix.parse::<IpNet>().ok());
        let single = prefixes.filter(|prefix| prefix.prefix_len() == prefix.max_prefix_len());
        (name, Vec::from_iter(single.map(|prefix| prefix.addr())))
    };
    let mut nodes = Vec::from_iter(peers.into_iter().map(own_addresses));
    nodes.push((name, tunnel_addresses));
    nodes.sort();
    let mut out = BufWriter::new(io::stdout().lock());
    for (name, addresses) in &nodes {
        addresses.iter().try_for_each(|address| writeln!(out, "{address} {name}.senic"))?;
    }
    let without = nodes.iter().filter(|(_, addresses)| addresses.is_empty());
    let without = name_some(without.map(|(name, _)| name));
    if !without.is_empty() {
        print_notice(format_args!(
            "warning: no single address is in the `tunnel_ips` of {without}"
        ));
    }
    Ok(out.flush()?)
}
