//! Lays out what `senicctl top` shows, in lines of at most 80 columns.

use crossterm::style::Attribute;
use senic_ipc::status::{Path, Peer, Rail, Recent, State, Status};

use crate::status::{drops, faults, link, window};
use crate::units::{count, or_unknown, percent, rate, time};

/// One line of the screen.
pub(super) struct Line {
    pub(super) text: String,
    pub(super) style: Attribute,
}

impl Line {
    pub(super) fn plain(text: String) -> Self {
        Self { text, style: Attribute::Reset }
    }

    fn title(text: String) -> Self {
        Self { text, style: Attribute::Bold }
    }

    /// Makes a table row. A bad row is in reverse video, and starts with `!` for readers who see no
    /// styles.
    fn row(text: &str, is_bad: bool) -> Self {
        let (mark, style) =
            if is_bad { ('!', Attribute::Reverse) } else { (' ', Attribute::Reset) };
        Self { text: format!("{mark}{}", text.trim_end()), style }
    }
}

/// The lines that show one status snapshot.
pub(super) struct View {
    /// The lines that do not scroll: the summary, the rails, and the column titles of the paths.
    pub(super) header: Vec<Line>,
    /// The lines that scroll, worst first: one for each path, and only one for a peer that is down.
    pub(super) rows: Vec<Line>,
}

impl View {
    pub(super) fn new(status: &Status) -> Self {
        let Status { name, rails, absent_rails, peers, channels, .. } = status;
        let up = peers.iter().filter(|peer| peer.state == State::Up).count();
        let mut header = vec![
            Line::plain(format!(
                "{}: {up} of {} peers up, open channels: {channels}",
                clip(name, 30),
                peers.len()
            )),
            Line::plain(String::new()),
            Line::title(format!(
                " {}",
                rail_columns([
                    "rail", "link", "paths", "tx b/s", "rx b/s", "rtt", "loss", "load", "errors",
                    "drops"
                ])
            )),
        ];
        header.extend(rails.iter().map(|rail| rail_row(rail, peers)));
        let absent =
            absent_rails.iter().map(|rail| format!("{} is absent: {}", rail.interface, rail.cause));
        header.extend(absent.map(|text| Line::row(&clip(&text, 79), true)));
        header.push(Line::plain(String::new()));
        header.push(Line::title(format!(
            " {}",
            path_columns([
                "peer", "rail", "tx b/s", "rx b/s", "rtt", "loss", "window", "packet", "limit"
            ])
        )));

        let mut rows = Vec::new();
        for peer in peers {
            if peer.state == State::Up {
                rows.extend(peer.paths.iter().map(|path| path_row(peer, path)));
            } else {
                let why = peer.trouble.as_deref().unwrap_or_default();
                rows.push((
                    (0, 0),
                    Line::row(&clip(&format!("{:13} down: {why}", clip(&peer.name, 13)), 79), true),
                ));
            }
        }
        rows.sort_by_key(|&(rank, _)| rank);
        Self { header, rows: rows.into_iter().map(|(_, line)| line).collect() }
    }

    /// Makes a view that shows only why the status could not be fetched.
    pub(super) fn from_error(error: &anyhow::Error) -> Self {
        Self { header: vec![Line::row(&senic_config::plain(error), true)], rows: Vec::new() }
    }
}

fn rail_columns([name, link, paths, tx, rx, rtt, loss, load, errors, drops]: [&str; 10]) -> String {
    let name = clip(name, 10);
    format!(
        "{name:10} {link:5} {paths:>7} {tx:>6} {rx:>6} {rtt:>6} {loss:>6} {load:>4} {errors:>6} {drops:>11}"
    )
}

fn path_columns([peer, rail, tx, rx, rtt, loss, window, packet, limit]: [&str; 9]) -> String {
    let (peer, rail) = (clip(peer, 13), clip(rail, 10));
    format!(
        "{peer:13} {rail:10} {tx:>6} {rx:>6} {rtt:>6} {loss:>6} {window:>6} {packet:>6} {limit}"
    )
}

/// Formats the transmit rate, the receive rate, the round-trip time and the loss.
fn figures(Recent { tx_mbit_s, rx_mbit_s, loss, rtt_us }: Recent) -> [String; 4] {
    [rate(tx_mbit_s), rate(rx_mbit_s), or_unknown(rtt_us, time), percent(loss)]
}

fn is_bad(path: &Path) -> bool {
    path.state == State::Down || faults(path).next().is_some()
}

/// Makes a rail's row. An enabled rail is marked as bad if its link is down, if it has no path to
/// any of the peers that are up, or if most of its paths to those peers are bad.
fn rail_row(rail: &Rail, peers: &[Peer]) -> Line {
    let peers_up = peers.iter().filter(|peer| peer.state == State::Up);
    let paths = Vec::from_iter(
        peers_up.clone().flat_map(|peer| &peer.paths).filter(|path| path.rail == rail.name),
    );
    let up = paths.iter().filter(|path| path.state == State::Up).count();
    let is_unused = paths.is_empty() && peers_up.count() > 0;
    let is_bad = !rail.link_up
        || is_unused
        || 2 * paths.iter().filter(|path| is_bad(path)).count() > paths.len();
    let ([tx, rx, rtt, loss], link) =
        (figures(rail.traffic.recent), if rail.enabled { link(rail) } else { "off".into() });
    let (paths, load) = (format!("{up}/{}", paths.len()), format!("{:.0}%", 100.0 * rail.load));
    let errors = or_unknown(rail.nic_errors, count);
    let cells = [&*rail.name, &link, &paths, &tx, &rx, &rtt, &loss, &load, &errors, &drops(rail)];
    Line::row(&rail_columns(cells), is_bad && rail.enabled)
}

/// Returns a path's sort key and its row. Paths that are down sort first, then faulty ones, then
/// the rest. Within each group busier paths come first, but only by the rate's order of magnitude,
/// so that rows do not jump about.
fn path_row(peer: &Peer, path: &Path) -> ((u8, i32), Line) {
    let (recent, is_up) = (path.traffic.recent, path.state == State::Up);
    let ([tx, rx, rtt, loss], limit) = (figures(recent), if is_up { &path.limit } else { "down" });
    let cells = [
        &*peer.name,
        &path.rail,
        &tx,
        &rx,
        &rtt,
        &loss,
        &window(path),
        &path.packet_size.to_string(),
        limit,
    ];
    let magnitude = (recent.tx_mbit_s + recent.rx_mbit_s).max(0.1).log10().floor() as i32;
    (
        (u8::from(is_up) + u8::from(!is_bad(path)), -magnitude),
        Line::row(&path_columns(cells), is_bad(path)),
    )
}

/// Shortens `text` to `width` characters with an ellipsis. In a column narrower than 20 the end is
/// kept too, because that is where a cluster's names tend to differ.
fn clip(text: &str, width: usize) -> String {
    let (len, tail) = (text.chars().count(), if width < 20 { width / 2 } else { 0 });
    if len <= width {
        return text.into();
    }
    text.chars().take(width - tail - 1).chain(['…']).chain(text.chars().skip(len - tail)).collect()
}
