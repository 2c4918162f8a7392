//! `senicctl perf`: has a daemon load each path between this node and a peer in turn, first at full rate
//! and then at half that rate, and shows what the path carried.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use senic::Client;
use senic_config::plain;
use senic_ipc::admin::{Admin, MAX_LOAD_TIME};
use senic_ipc::cluster::{LoadResult, LoadTest};
use senic_ipc::control::{Reply, Request};
use senic_ipc::status::{Path, State, Status};

use crate::daemon::{self, Format, print_notice};
use crate::units::{or_unknown, percent, rate, time};
use crate::{status, table};

const SHORTEST_LOAD: Duration = Duration::from_millis(100);
/// The pause between a path's two loads, to which four round trips are added.
const DRAIN_PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(required_unless_present = "all")]
    peer: Option<String>,
    /// Test all peers, one after another
    #[arg(long, conflicts_with = "peer")]
    all: bool,
    /// Test the direction from the peer to this node instead
    #[arg(long)]
    reverse: bool,
    /// Test both directions, one after the other
    #[arg(long, conflicts_with = "reverse")]
    both: bool,
    /// How long to load each path, from 100ms to 10s; a load at half the rate follows, for half as
    /// long
    #[arg(short, long, default_value = "2s", value_parser = parse_load_time)]
    time: Duration,
    #[command(flatten)]
    format: Format,
}

fn parse_load_time(text: &str) -> Result<Duration> {
    let time = Some(humantime::parse_duration(text)?);
    time.filter(|time| (SHORTEST_LOAD..=MAX_LOAD_TIME).contains(time)).context("it is 100ms to 10s")
}

/// The measurements of one path.
#[derive(serde::Serialize)]
struct PathResult {
    /// The path's statistics under full load.
    #[serde(flatten)]
    path: Path,
    /// The share of bytes lost at half the full rate. This tells a faulty link from congestion: a
    /// full queue on the way also drops packets, but not at half the rate.
    loss_at_half_rate: f64,
}

/// The measurements of the paths to one peer. A direction that has not been tested has none.
#[derive(serde::Serialize)]
struct PeerResult<'a> {
    version: u32,
    peer: &'a str,
    paths: Vec<PathResult>,
    /// The paths from the peer, with its names for the rails.
    reverse_paths: Vec<PathResult>,
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> Result<()> {
    let (results, failures) = match &arguments.peer {
        Some(peer) => {
            // A ping waits for a peer that is still connecting, and its error says why a peer does not
            // connect.
            client.ask(&Request::Ping { peer: peer.clone() })?.reply()?;
            let result = test_peer(client, arguments, peer)?;
            (serde_json::to_string(&result)?, 0)
        }
        None => {
            let Status { peers, .. } = daemon::fetch(client, &Request::Status)?;
            let mut results = Vec::new();
            for peer in &peers {
                let is_down = peer.trouble.clone().map(anyhow::Error::msg);
                match is_down.map_or_else(|| test_peer(client, arguments, &peer.name), Err) {
                    Ok(result) => results.push(result),
                    Err(error) if daemon::is_about_closed_stdout(&error) => return Err(error),
                    Err(error) => print_notice(format_args!("peer {}: {error:#}", peer.name)),
                }
            }
            let document = serde_json::json!({"version": 1, "peers": results});
            (document.to_string(), peers.len() - results.len())
        }
    };
    if arguments.format.json {
        writeln!(io::stdout(), "{results}")?;
    }
    ensure!(failures == 0, "{failures} of the peers could not be tested");
    Ok(())
}

/// Tests the wanted directions, and prints each as a table unless JSON is wanted.
fn test_peer<'a>(client: &Client, arguments: &Arguments, peer: &'a str) -> Result<PeerResult<'a>> {
    let &Arguments { all, reverse, both, time, .. } = arguments;
    let Status { name: own, peers, .. } = daemon::fetch(client, &Request::Status)?;
    let test = |from: &str, to: &str, paths: Vec<Path>| {
        let load = |test: LoadTest| match from == own {
            true => load_own_path(client, test),
            false => load_from(client, from, test)?.pop().context("the path has closed"),
        };
        let measure = |path| measure_path(load, to, time, path);
        let results = paths.into_iter().map(measure).collect::<Result<Vec<_>>>()?;
        if !arguments.format.json {
            print((all || reverse || both).then_some([from, to]), &results)?;
        }
        anyhow::Ok(results)
    };
    let (mut paths, mut reverse_paths) = (Vec::new(), Vec::new());
    if !reverse {
        let own_paths = peers.into_iter().filter(|one| one.name == peer).flat_map(|one| one.paths);
        paths = test(&own, peer, own_paths.collect())?;
    }
    if reverse || both {
        let listing = LoadTest { peer: own.clone(), path: None, lasts_ms: 0, gap_ns: 0 };
        let peers_paths =
            load_from(client, peer, listing).context("cannot ask the peer to send")?;
        reverse_paths = test(peer, &own, peers_paths)?;
    }
    Ok(PeerResult { version: 1, peer, paths, reverse_paths })
}

/// Loads one path twice. A path that is down is returned unmeasured.
fn measure_path(
    load: impl Fn(LoadTest) -> Result<Path>,
    to: &str,
    time: Duration,
    path: Path,
) -> Result<PathResult> {
    let load = |lasts: Duration, gap: Duration| {
        let path = Some((path.rail.clone(), path.worker, (path.address, path.port).into()));
        let (lasts_ms, gap_ns) = (lasts.as_millis() as u64, gap.as_nanos() as u64);
        load(LoadTest { peer: to.into(), path, lasts_ms, gap_ns })
    };
    if path.state == State::Down {
        return Ok(PathResult { path, loss_at_half_rate: 0.0 });
    }
    let full = load(time, Duration::ZERO)?;
    std::thread::sleep(drain_time(&full));
    let loss_at_half_rate = load(time / 2, gap_at_half_rate(&full))?.traffic.recent.loss;
    Ok(PathResult { loss_at_half_rate, path: full })
}

/// How long after a full load its last losses are counted.
pub(crate) fn drain_time(full: &Path) -> Duration {
    DRAIN_PAUSE + (4 * Duration::from_micros(full.rtt_us.p99 as u32 as u64)).min(MAX_LOAD_TIME)
}

/// Twice the time that one packet took under full load.
pub(crate) fn gap_at_half_rate(full: &Path) -> Duration {
    Duration::from_nanos(
        (2.0 * 8e3 * full.packet_size as f64 / full.traffic.recent.tx_mbit_s) as u64,
    )
}

/// Has this node or a peer run a load test.
pub(crate) fn load_from(client: &Client, node: &str, test: LoadTest) -> Result<Vec<Path>> {
    let request = Request::Admin(Admin::LoadFrom { node: node.into(), test });
    daemon::fetch::<LoadResult>(client, &request)?.map_err(anyhow::Error::msg)
}

/// Loads one of this node's paths, with the request that every release knows.
fn load_own_path(
    client: &Client,
    LoadTest { peer, path, lasts_ms, gap_ns }: LoadTest,
) -> Result<Path> {
    let (rail, worker, to) = path.context("no path is named")?;
    let load = Admin::Load { peer, rail, worker, to, lasts_ms, gap_ns };
    match client.ask(&Request::Admin(load))?.reply()? {
        (Reply::Loaded { path }, _) => Ok(*path),
        _ => bail!("senicd gave an unexpected reply"),
    }
}

fn print(direction: Option<[&str; 2]>, results: &[PathResult]) -> io::Result<()> {
    let out = &mut io::stdout().lock();
    direction.iter().try_for_each(|[from, to]| writeln!(out, "\nfrom {from} to {to}"))?;
    let titles =
        ["rail", "address", "limit", "bit/s", "loss", "at half", "rtt", "window", "packet"];
    table::write(out, titles, 3, results.iter().map(row))?;
    for PathResult { path, loss_at_half_rate } in results {
        let mut path = path.clone();
        path.traffic.recent.loss = *loss_at_half_rate;
        status::faults(&path).try_for_each(|fault| writeln!(out, "{}", plain(fault)))?;
    }
    Ok(())
}

fn row(PathResult { path, loss_at_half_rate }: &PathResult) -> [String; 9] {
    let recent = path.traffic.recent;
    [
        plain(&path.rail),
        path.address.to_string(),
        if path.state == State::Up { plain(&path.limit) } else { "down".into() },
        rate(recent.tx_mbit_s),
        percent(recent.loss),
        percent(*loss_at_half_rate),
        or_unknown(recent.rtt_us, time),
        status::window(path),
        path.packet_size.to_string(),
    ]
}
