//! `senicctl ping`: measures the round-trip time of each path to a peer.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use senic::Client;
use senic_ipc::control::{Reply, Request};
use senic_ipc::status::Pong;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    peer: String,
    /// How many times to probe each path
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The pause between rounds
    #[arg(short, long, default_value = "200ms", value_parser = humantime::parse_duration)]
    interval: Duration,
}

/// Fails if no path ever answers.
pub(crate) fn run(
    client: &Client,
    Arguments { peer, count, interval }: &Arguments,
) -> anyhow::Result<()> {
    let mut answered = false;
    for round in 0..*count {
        if round > 0 {
            std::thread::sleep(*interval);
        }
        let (Reply::Pongs { paths }, _) =
            client.ask(&Request::Ping { peer: peer.clone() })?.reply()?
        else {
            bail!("senicd gave an unexpected reply");
        };
        for Pong { rail, address, rtt_us } in paths {
            answered |= rtt_us.is_some();
            let answer = rtt_us.map_or("no answer".into(), |rtt| format!("{rtt:.1} µs"));
            writeln!(io::stdout(), "{peer} by {rail} to {address}: {answer}")?;
        }
    }
    ensure!(answered, "peer {peer} does not answer on any path: it has died, or the network has");
    Ok(())
}
