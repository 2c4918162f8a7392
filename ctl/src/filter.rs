//! `senicctl filter`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use senic::Client;
use senic_ipc::admin::{Admin, ListedRule, RuleList, SOURCES_PER_MESSAGE};
use senic_ipc::control::Request;
use senic_wire::limits::MAX_RULES;
use senic_wire::{Action, Prefix, Protocol, Rule};

use crate::daemon::{self, Format};
use crate::{lines, table};

/// The most that `--for` takes: ten years.
const LONGEST: Duration = Duration::from_secs(3653 * 24 * 3600);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Drop packets from these sources, on all rails
    Deny(NewRules),
    /// Exempt packets from a wider rule that denies them
    Allow(NewRules),
    /// Remove the live rules with exactly these sources, protocol and port
    Remove(Selection),
    /// Show the rules, and how many packets each has decided
    List(Format),
}

#[derive(clap::Args)]
pub(crate) struct NewRules {
    #[command(flatten)]
    selection: Selection,
    /// End the rules after this time, such as 10m [default: never]
    #[arg(long = "for", value_name = "TIME", value_parser = lifetime)]
    lasts: Option<Duration>,
}

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// Source addresses or prefixes
    #[arg(value_name = "CIDR", required_unless_present = "from_file")]
    sources: Vec<Prefix>,
    /// More of them, one on each line; - is stdin
    #[arg(long, value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// Only tcp, udp, sctp, icmp, icmpv6 or the protocol of this number
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Only to this port
    #[arg(long)]
    port: Option<u16>,
}

fn lifetime(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(!time.is_zero() && time <= LONGEST, "it must be above zero, and ten years at most");
    Ok(time)
}

pub(crate) fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let (action, selection, lasts) = match command {
        Command::Deny(NewRules { selection, lasts }) => (Some(Action::Deny), selection, lasts),
        Command::Allow(NewRules { selection, lasts }) => (Some(Action::Allow), selection, lasts),
        Command::Remove(selection) => (None, selection, None),
        Command::List(format) => {
            return daemon::print(client, &Request::Admin(Admin::ListRules), &format, show);
        }
    };
    let Selection { mut sources, from_file, protocol, port } = selection;
    sources.extend(from_file.as_deref().map(read_prefixes).transpose()?.unwrap_or_default());
    let lasts_ms = lasts.map(|lasts| lasts.as_millis() as u64);

    let connection = client.ask(&Request::Admin(Admin::Sources { sources: Vec::new() }))?;
    let chunks =
        sources.chunks(SOURCES_PER_MESSAGE).map(|chunk| Admin::Sources { sources: chunk.into() });
    for command in chunks.chain([Admin::Filter { action, protocol, port, lasts_ms }]) {
        daemon::finish(&connection)?;
        connection.ask(&Request::Admin(command))?;
    }
    daemon::finish(&connection)
}

fn read_prefixes(file: &Path) -> anyhow::Result<Vec<Prefix>> {
    let mut prefixes = Vec::new();
    for (line, words) in lines::words(&lines::read(file)?) {
        for word in words {
            let place = || format!("{}:{line}: {}", file.display(), senic_config::quote(word));
            ensure!(
                prefixes.len() < MAX_RULES,
                "{}: a node is limited to {MAX_RULES} live rules",
                place()
            );
            prefixes.push(word.parse().with_context(place)?);
        }
    }
    Ok(prefixes)
}

fn show(out: &mut dyn Write, list: &RuleList) -> io::Result<()> {
    let row = |&ListedRule { rule: Rule { action, selector }, live, expires_in_s, packets }| {
        let left = expires_in_s
            .map(|left| humantime::format_duration(Duration::from_secs(left)).to_string());
        [
            if action == Action::Deny { "deny" } else { "allow" }.into(),
            selector.source.to_string(),
            selector.protocol.map_or("any".into(), |protocol| protocol.to_string()),
            selector.port.map_or("any".into(), |port| port.to_string()),
            if live { "live" } else { "configuration" }.into(),
            left.unwrap_or("never".into()),
            packets.to_string(),
        ]
    };
    table::write(
        out,
        ["action", "source", "protocol", "port", "origin", "expires", "packets"],
        6,
        list.rules.iter().map(row),
    )
}
