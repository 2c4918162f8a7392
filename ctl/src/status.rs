//! `senicctl status`.

use std::io::{self, Write};

use bytesize::ByteSize;
use senic::Client;
use senic_ipc::control::Request;
use senic_ipc::status::{Path, Peer, Rail, State, Status};

use crate::daemon::{self, Format};
use crate::table;

pub(crate) fn run(client: &Client, format: &Format) -> anyhow::Result<()> {
    daemon::print(client, &Request::Status, format, show)
}

fn show(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let Status { name, public_key, channels, listeners, rules, rails, peers, drops, .. } = status;
    writeln!(out, "node {name}, public key {public_key}")?;
    writeln!(
        out,
        "open channels: {channels}, listening ports: {listeners:?}, filter rules: {rules}\n"
    )?;
    table::write(
        out,
        ["rail", "backend", "mode", "filter", "address", "MTU", "core"],
        5,
        rails.iter().map(rail),
    )?;
    for Rail { interface, fallback, enabled, filter, .. } in rails {
        fallback.iter().try_for_each(|why| writeln!(out, "{interface} is not on xdp: {why}"))?;
        if *rules > 0 && filter == "socket" {
            writeln!(
                out,
                "{interface} has no XDP, so the rules guard only senic's own port there"
            )?;
        }
        if !enabled {
            writeln!(out, "{interface} is disabled")?;
        }
    }
    for rail in &status.absent_rails {
        writeln!(out, "{} is absent: {}", rail.interface, rail.cause)?;
    }
    peers.iter().try_for_each(|peer| show_peer(out, peer))?;
    let drops = drops.iter().filter(|&(_, &count)| count > 0);
    let drops: Vec<_> = drops.map(|(reason, count)| format!("{reason} {count}")).collect();
    writeln!(
        out,
        "\ndropped packets: {}",
        if drops.is_empty() { "none".into() } else { drops.join(", ") }
    )
}

fn show_peer(out: &mut dyn Write, peer: &Peer) -> io::Result<()> {
    write!(out, "\npeer {}: {}, handshakes: {}", peer.name, state(peer.state), peer.handshakes)?;
    writeln!(
        out,
        "{}",
        peer.cipher.as_ref().map(|cipher| format!(", {cipher}")).unwrap_or_default()
    )?;
    if peer.peer_list_differs {
        writeln!(out, "its peer list differs from ours; compare `senicctl peer list` on both")?;
    }
    peer.trouble.iter().try_for_each(|why| writeln!(out, "{why}"))?;
    if peer.paths.is_empty() {
        return Ok(());
    }
    let titles = ["rail", "address", "state", "sent", "received", "resent", "p50 µs", "p99 µs"];
    table::write(out, titles, 3, peer.paths.iter().map(path))
}

fn rail(rail: &Rail) -> [String; 7] {
    [
        rail.interface.clone(),
        rail.backend.clone(),
        rail.mode.clone(),
        rail.filter.clone(),
        table::words(&rail.addresses),
        rail.mtu.to_string(),
        table::words(&rail.cores),
    ]
}

fn path(path: &Path) -> [String; 8] {
    [
        path.rail.clone(),
        path.address.to_string(),
        state(path.state).into(),
        ByteSize(path.tx_bytes).to_string(),
        ByteSize(path.rx_bytes).to_string(),
        path.retransmits.to_string(),
        format!("{:.1}", path.rtt_us.p50),
        format!("{:.1}", path.rtt_us.p99),
    ]
}

pub(crate) fn state(state: State) -> &'static str {
    match state {
        State::Up => "up",
        State::Down => "down",
    }
}
