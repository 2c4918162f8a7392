//! `senicctl status`.

use std::io::{self, BufWriter, Write};

use anyhow::Context;
use bytesize::ByteSize;
use senic::Client;
use senic_ipc::control::{Request, read_document};
use senic_ipc::status::{Path, Peer, Rail, State, Status};

use crate::table;

#[derive(Default, clap::Args)]
pub(crate) struct Arguments {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    let (_, mut files) = client.ask(&Request::Status)?.reply()?;
    let document = files.pop().context("senicd gave an unexpected reply")?;
    let mut out = BufWriter::new(io::stdout().lock());
    if arguments.json {
        // As it came, with any fields that a newer daemon has added.
        io::copy(&mut std::fs::File::from(document), &mut out)?;
        writeln!(out)?;
    } else {
        show(&mut out, &read_document(document)?)?;
    }
    Ok(out.flush()?)
}

fn show(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Status { name, public_key, channels, listeners, rails, peers, drops, .. } = status;
    writeln!(out, "node {name}, public key {public_key}")?;
    writeln!(out, "open channels: {channels}, listening ports: {listeners:?}\n")?;
    table::write(
        out,
        ["rail", "backend", "mode", "address", "MTU", "core"],
        4,
        rails.iter().map(rail),
    )?;
    for Rail { interface, fallback, .. } in rails {
        fallback.iter().try_for_each(|why| writeln!(out, "{interface} is not on xdp: {why}"))?;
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

fn show_peer(out: &mut impl Write, peer: &Peer) -> io::Result<()> {
    writeln!(out, "\npeer {}: {}, handshakes: {}", peer.name, state(peer.state), peer.handshakes)?;
    peer.trouble.iter().try_for_each(|why| writeln!(out, "{why}"))?;
    if peer.paths.is_empty() {
        return Ok(());
    }
    let titles = ["rail", "address", "state", "sent", "received", "resent", "p50 µs", "p99 µs"];
    table::write(out, titles, 3, peer.paths.iter().map(path))
}

fn rail(rail: &Rail) -> [String; 6] {
    [
        rail.interface.clone(),
        rail.backend.clone(),
        rail.mode.clone(),
        rail.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
        rail.mtu.to_string(),
        rail.core.map(|core| core.to_string()).unwrap_or_default(),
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

fn state(state: State) -> &'static str {
    match state {
        State::Up => "up",
        State::Down => "down",
    }
}
