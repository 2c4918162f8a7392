//! `senicctl status`: prints the node's rails, peers, paths and drop counters.

use std::io::{self, Write};

use bytesize::ByteSize;
use senic::Client;
use senic_ipc::control::Request;
use senic_ipc::status::{Path, Peer, Rail, State, Status, Xdp};

use crate::daemon::{self, Format};
use crate::table;
use crate::units::{count, or_unknown, percent, rate, time};

pub(crate) fn run(client: &Client, format: &Format) -> anyhow::Result<()> {
    daemon::print(client, &Request::Status, format, show)
}

fn show(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let Status { name, release, public_key, channels, listeners, rules, peers, drops, .. } = status;
    writeln!(out, "node {name}, senic {release}, public key {public_key}")?;
    if !status.cipher_library.is_empty() {
        writeln!(out, "AES-GCM by {}", status.cipher_library)?;
    }
    status.list.iter().try_for_each(|list| writeln!(out, "membership list {}", list.serial))?;
    if !status.blocked.is_empty() {
        writeln!(out, "blocked on this node: {}", table::words(&status.blocked))?;
    }
    status.mistakes.iter().try_for_each(|mistake| writeln!(out, "{mistake}"))?;
    writeln!(
        out,
        "open channels: {channels}, listening ports: {listeners:?}, filter rules: {rules}\n"
    )?;
    show_rails(out, status)?;
    peers.iter().try_for_each(|peer| show_peer(out, peer))?;
    let drops = drops.iter().filter(|&(_, &count)| count > 0);
    let drops: Vec<_> = drops.map(|(reason, count)| format!("{reason} {count}")).collect();
    writeln!(out, "\npercentiles cover the last {:.0} s", status.percentile_window_s)?;
    writeln!(
        out,
        "dropped packets: {}",
        if drops.is_empty() { "none".into() } else { drops.join(", ") }
    )?;
    if !status.strangers.is_empty() {
        writeln!(out, "latest unknown sources: {}", table::words(&status.strangers))?;
    }
    Ok(())
}

fn show_rails(
    out: &mut dyn Write,
    Status { rails, absent_rails, rules, .. }: &Status,
) -> io::Result<()> {
    let titles =
        ["rail", "backend", "mode", "filter", "address", "MTU", "core", "link", "errors", "drops"];
    table::write(out, titles, 5, rails.iter().map(rail_row))?;
    for Rail { name, fallback, offload_fault, host_fault, xdp, enabled, filter, .. } in rails {
        fallback.iter().try_for_each(|why| writeln!(out, "{name} is not on xdp: {why}"))?;
        offload_fault
            .iter()
            .chain(host_fault)
            .try_for_each(|fault| writeln!(out, "{name}: {fault}"))?;
        xdp.iter().try_for_each(|xdp| show_xdp(out, name, xdp))?;
        if *rules > 0 && filter == "socket" {
            writeln!(out, "{name} has no XDP, so the rules guard only senic's own port there")?;
        }
        if !enabled {
            writeln!(out, "{name} is disabled")?;
        }
    }
    absent_rails
        .iter()
        .try_for_each(|rail| writeln!(out, "{} is absent: {}", rail.interface, rail.cause))
}

fn show_xdp(out: &mut dyn Write, name: &str, xdp: &Xdp) -> io::Result<()> {
    let Xdp { proven, zero_copy_fallback, kernel_packets, statistics } = xdp;
    zero_copy_fallback.iter().try_for_each(|why| writeln!(out, "{name} is in copy mode: {why}"))?;
    if !proven {
        writeln!(out, "{name} has not yet carried a full-size frame both ways in this mode")?;
    }
    if *kernel_packets > 0 {
        writeln!(out, "{name} got {kernel_packets} packets by the kernel's socket, not by AF_XDP")?;
    }
    // Every nonzero AF_XDP counter is a fault, except the one for an empty transmit ring.
    let faults =
        statistics.iter().filter(|&(kind, &count)| count > 0 && kind != "tx_ring_empty_descs");
    let faults = Vec::from_iter(faults.map(|(kind, count)| format!("{kind} {count}")));
    if faults.is_empty() {
        Ok(())
    } else {
        writeln!(out, "{name}'s AF_XDP sockets: {}", faults.join(", "))
    }
}

fn show_peer(out: &mut dyn Write, peer: &Peer) -> io::Result<()> {
    write!(out, "\npeer {}: {}, handshakes: {}", peer.name, state(peer.state), peer.handshakes)?;
    peer.cipher.iter().try_for_each(|cipher| write!(out, ", {cipher}"))?;
    peer.release.iter().try_for_each(|release| write!(out, ", senic {release}"))?;
    writeln!(out)?;
    if peer.peer_list_differs {
        writeln!(out, "its peer list differs from ours; compare `senicctl peer list` on both")?;
    }
    peer.trouble.iter().try_for_each(|why| writeln!(out, "{why}"))?;
    if peer.state == State::Down {
        return Ok(());
    }
    let titles = [
        "rail", "address", "state", "limit", "sent", "received", "lost", "p50", "p99", "window",
        "packet",
    ];
    table::write(out, titles, 4, peer.paths.iter().map(path_row))?;
    peer.paths.iter().flat_map(faults).try_for_each(|fault| writeln!(out, "{fault}"))
}

fn rail_row(rail: &Rail) -> [String; 10] {
    [
        rail.name.clone(),
        rail.backend.clone(),
        rail.mode.clone(),
        rail.filter.clone(),
        table::words(&rail.addresses),
        rail.mtu.to_string(),
        table::words(&rail.cores),
        link(rail),
        or_unknown(rail.nic_errors, count),
        drops(rail),
    ]
}

/// Formats a rail's link state: "down", or its speed, or "up" if the speed is unknown.
pub(crate) fn link(rail: &Rail) -> String {
    match rail.speed_mbit_s {
        _ if !rail.link_up => "down".into(),
        speed => speed.map_or("up".into(), |speed| rate(speed.into())),
    }
}

/// Formats a rail's dropped packets as the NIC's count, a `+`, and the receive rings' count.
pub(crate) fn drops(rail: &Rail) -> String {
    format!("{}+{}", or_unknown(rail.nic_drops, count), or_unknown(rail.ring_drops, count))
}

fn path_row(path: &Path) -> [String; 11] {
    [
        path.rail.clone(),
        path.address.to_string(),
        state(path.state).into(),
        path.limit.clone(),
        ByteSize(path.traffic.tx_bytes).to_string(),
        ByteSize(path.traffic.rx_bytes).to_string(),
        ByteSize(path.traffic.lost_bytes).to_string(),
        time(path.rtt_us.p50),
        time(path.rtt_us.p99),
        window(path),
        path.packet_size.to_string(),
    ]
}

/// Formats a path's congestion window, in bytes.
pub(crate) fn window(path: &Path) -> String {
    or_unknown(path.window, |bytes| count(bytes as u64))
}

/// Describes what is wrong with a path: why it is down; or else its marks, loss of 0.5% or more, and a
/// path MTU below what both rails take.
pub(crate) fn faults(path: &Path) -> impl Iterator<Item = String> {
    let Path { rail, address, packet_size, max_packet_size, traffic, .. } = path;
    let loss = (traffic.recent.loss >= 0.005)
        .then(|| format!("loses {} of its bytes", percent(traffic.recent.loss)));
    let lossy = path.lossy.then(|| "is lossy: it has lately kept losing packets".into());
    let slow =
        path.slow.then(|| "is slow: another path has lately carried four times as much".into());
    let size = (packet_size < max_packet_size).then(|| {
        format!("takes packets of {packet_size} bytes, not {max_packet_size}: an MTU on the way is smaller")
    });
    let faults =
        [loss, lossy, slow, size].into_iter().flatten().filter(|_| path.state == State::Up);
    let down = path.trouble.iter().map(|why| format!("is down: {why}"));
    faults.chain(down).map(move |fault| format!("{rail} to {address} {fault}"))
}

pub(crate) fn state(state: State) -> &'static str {
    match state {
        State::Up => "up",
        State::Down => "down",
    }
}
