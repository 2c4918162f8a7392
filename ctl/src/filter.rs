//! `senicctl filter`: adds, removes and lists packet filter rules. A live rule is one that was
//! added with this command, and not in the configuration.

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

/// The longest time that `--for` accepts: ten years.
const MAX_LIFETIME: Duration = Duration::from_secs(3653 * 24 * 3600);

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
    #[arg(long = "for", value_name = "TIME", value_parser = parse_lifetime)]
    lifetime: Option<Duration>,
}

// The packets that rules match: there is one rule for each source.
#[derive(clap::Args)]
pub(crate) struct Selection {
    /// Source addresses or prefixes
    #[arg(value_name = "CIDR", required_unless_present = "from_file")]
    sources: Vec<Prefix>,
    /// A file of more sources, one on each line; - is stdin
    #[arg(long, value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// Match only tcp, udp, sctp, icmp, icmpv6 or the protocol of this number
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Match only packets to this port
    #[arg(long)]
    port: Option<u16>,
}

fn parse_lifetime(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(
        !time.is_zero() && time <= MAX_LIFETIME,
        "it must be above zero, and ten years at most"
    );
    Ok(time)
}

pub(crate) fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let (action, selection, lifetime) = match command {
        Command::Deny(NewRules { selection, lifetime }) => {
            (Some(Action::Deny), selection, lifetime)
        }
        Command::Allow(NewRules { selection, lifetime }) => {
            (Some(Action::Allow), selection, lifetime)
        }
        Command::Remove(selection) => (None, selection, None),
        Command::List(format) => {
            return daemon::print(client, &Request::Admin(Admin::ListRules), &format, show);
        }
    };
    let Selection { mut sources, from_file, protocol, port } = selection;
    sources.extend(from_file.as_deref().map(read_prefixes).transpose()?.unwrap_or_default());
    let lasts_ms = lifetime.map(|lifetime| lifetime.as_millis() as u64);

    // The sources may not fit one message, so they go ahead of the command in chunks.
    let chunks =
        sources.chunks(SOURCES_PER_MESSAGE).map(|chunk| Admin::Sources { sources: chunk.into() });
    daemon::administer_in_parts(
        client,
        chunks.chain([Admin::Filter { action, protocol, port, lasts_ms }]),
    )
}

fn read_prefixes(file: &Path) -> anyhow::Result<Vec<Prefix>> {
    let mut prefixes = Vec::new();
    for (line, words) in lines::words(&lines::read(file)?) {
        for word in words {
            let location = || format!("{}:{line}: {}", file.display(), senic_config::quote(word));
            ensure!(
                prefixes.len() < MAX_RULES,
                "{}: a node is limited to {MAX_RULES} live rules",
                location()
            );
            prefixes.push(word.parse().with_context(location)?);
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
