//! `senicctl perf`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, bail};
use senic::Client;
use senic_ipc::admin::{Admin, LONGEST_LOAD};
use senic_ipc::control::{Reply, Request};
use senic_ipc::status::{Path, State, Status};

use crate::daemon::{self, Format};
use crate::units::{known, percent, rate, time};
use crate::{status, table};

const SHORTEST_LOAD: Duration = Duration::from_millis(100);
const SETTLE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    peer: String,
    /// How long to fill each path, from 100ms to 10s; half as long at half that rate follows
    #[arg(short, long, default_value = "2s", value_parser = load_time)]
    time: Duration,
    #[command(flatten)]
    format: Format,
}

fn load_time(text: &str) -> anyhow::Result<Duration> {
    let time = Some(humantime::parse_duration(text)?);
    time.filter(|time| (SHORTEST_LOAD..=LONGEST_LOAD).contains(time)).context("it is 100ms to 10s")
}

/// A path's figures under full load.
#[derive(serde::Serialize)]
struct Trial {
    #[serde(flatten)]
    path: Path,
    /// A full queue on the way drops packets too, but not at half the rate.
    loss_at_half_rate: f64,
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    let peer = &arguments.peer;
    // It waits for a peer that is connecting, and says why one does not.
    client.ask(&Request::Ping { peer: peer.clone() })?.reply()?;
    let Status { peers, .. } = daemon::fetch(client, &Request::Status)?;
    let known = peers.into_iter().filter(|one| one.name == *peer).flat_map(|one| one.paths);
    let trials =
        known.map(|path| try_path(client, arguments, path)).collect::<Result<Vec<_>, _>>()?;

    let out = &mut io::stdout().lock();
    if arguments.format.json {
        return Ok(writeln!(
            out,
            "{}",
            serde_json::json!({"version": 1, "peer": peer, "paths": trials})
        )?);
    }
    let titles =
        ["rail", "address", "limit", "bit/s", "loss", "at half", "rtt", "window", "packet"];
    table::write(out, titles, 3, trials.iter().map(row))?;
    for Trial { mut path, loss_at_half_rate } in trials {
        path.traffic.recent.loss = loss_at_half_rate;
        status::faults(&path).try_for_each(|fault| writeln!(out, "{fault}"))?;
    }
    Ok(())
}

fn try_path(
    client: &Client,
    Arguments { peer, time, .. }: &Arguments,
    path: Path,
) -> anyhow::Result<Trial> {
    let load = |lasts: Duration, gap_ns| {
        let (peer, rail, to) = (peer.clone(), path.rail.clone(), (path.address, path.port).into());
        let lasts_ms = lasts.as_millis() as u64;
        let load = Admin::Load { peer, rail, worker: path.worker, to, lasts_ms, gap_ns };
        match client.ask(&Request::Admin(load))?.reply()? {
            (Reply::Loaded { path }, _) => Ok(*path),
            _ => bail!("senicd gave an unexpected reply"),
        }
    };
    if path.state == State::Down {
        return Ok(Trial { path, loss_at_half_rate: 0.0 });
    }
    let full = load(*time, 0)?;
    // Its last losses must not count for what follows.
    std::thread::sleep(SETTLE + 4 * Duration::from_micros(full.rtt_us.p99 as u64));
    let gap_ns = 2.0 * 8e3 * full.packet_size as f64 / full.traffic.recent.tx_mbit_s;
    Ok(Trial { loss_at_half_rate: load(*time / 2, gap_ns as u64)?.traffic.recent.loss, path: full })
}

fn row(Trial { path, loss_at_half_rate }: &Trial) -> [String; 9] {
    let recent = path.traffic.recent;
    [
        path.rail.clone(),
        path.address.to_string(),
        if path.state == State::Up { path.limit.clone() } else { "down".into() },
        rate(recent.tx_mbit_s),
        percent(recent.loss),
        percent(*loss_at_half_rate),
        known(recent.rtt_us, time),
        status::window(path),
        path.packet_size.to_string(),
    ]
}
