//! `senicctl doctor`: checks the host and its NICs, and prints a fix for each problem. The command
//! changes nothing, and needs no daemon.

mod firewall;
mod host;
mod nic;
mod node;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use senic::Client;
use senic_config::{Backend, Config, quote};
use senic_host::Netlink;
use senic_ipc::control::{Request, read_document};
use senic_ipc::status::Status;

use self::firewall::Firewall;
use self::nic::{Nic, RailConfig};

/// How long to wait for a daemon, which may be stopped.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Check these interfaces instead of the configuration's rails
    #[arg(conflicts_with = "config")]
    interfaces: Vec<String>,
    /// The daemon's configuration
    #[arg(long, value_name = "FILE", default_value = "/etc/senic/senic.toml")]
    config: PathBuf,
}

/// How serious a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Severity {
    /// The check found nothing wrong.
    Pass,
    /// senic works, but not as well as it could.
    Warning,
    /// A rail cannot work, and the command exits with an error.
    Failure,
}

/// The result of one check.
#[derive(Debug)]
struct Finding {
    severity: Severity,
    /// What the check found, in words for the user.
    text: String,
    /// A shell command that fixes the problem or helps to; `None` if the check passed.
    fix: Option<String>,
}

impl Finding {
    fn pass(text: impl Into<String>) -> Self {
        Self { severity: Severity::Pass, text: text.into(), fix: None }
    }
}

impl Severity {
    /// Makes a finding of this severity.
    fn with_fix(self, text: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { severity: self, text: text.into(), fix: Some(fix.into()) }
    }
}

pub(crate) fn run(
    client: &Client,
    Arguments { interfaces, config }: &Arguments,
) -> anyhow::Result<()> {
    let config = interfaces.is_empty().then(|| Config::load(config)).transpose();
    let config =
        config.map_err(|error| anyhow::anyhow!("{error}; name interfaces, or another --config"))?;
    let netlink = Netlink::new()?;
    let status = running_status(client, config.as_ref());
    let running = |name: &str| {
        let mut rails = status.iter().flat_map(|status| &status.rails);
        rails.find(|rail| rail.interface == name).map(|rail| rail.backend.clone())
    };
    let named = interfaces.iter().map(|name| RailConfig {
        name: name.clone(),
        address: None,
        backend: Backend::Auto,
        running: running(name),
        workers: 1,
        cores: Vec::new(),
    });
    let configured = config.iter().flat_map(|config| {
        config.rails.iter().filter(|rail| rail.dpdk.is_none()).map(|rail| {
            let name = netlink.rail_interface(rail.interface.as_deref(), rail.address);
            let name = name.unwrap_or(rail.to_string());
            RailConfig {
                running: running(&name),
                name,
                address: rail.address,
                backend: rail.backend,
                workers: rail.workers,
                cores: config.cores.clone().unwrap_or_default(),
            }
        })
    });
    let rails =
        Vec::from_iter(named.chain(configured).map(|rail| (Nic::read(&netlink, &rail.name), rail)));

    let neighbours =
        config.iter().flat_map(|config| &config.peers).map(|peer| peer.addresses.len()).sum();
    let mut sections = vec![("this host".to_owned(), host::check(&rails, neighbours))];
    sections.extend(config.as_ref().map(|config| {
        (format!("node {}", config.name), node::check(config, &netlink, status.as_ref()))
    }));
    let firewall = Firewall::read();
    let check_rail = |nic: &Nic, rail| {
        let mut findings = nic.check(rail);
        if let Some(config) = &config {
            findings.push(node::port(config, nic, rail));
            findings.extend(
                firewall.as_ref().and_then(|rules| node::firewall(config, nic, rail, rules)),
            );
        }
        findings
    };
    for (nic, rail) in &rails {
        let name =
            if nic.is_some() { rail.name.escape_debug().to_string() } else { quote(&rail.name) };
        let missing =
            || vec![Severity::Failure.with_fix("there is no such interface", "ip -brief link")];
        sections.push((
            format!("rail {name}"),
            nic.as_ref().map_or_else(missing, |nic| check_rail(nic, rail)),
        ));
    }
    print(&sections)?;
    let findings = sections.iter().flat_map(|(_, findings)| findings);
    let failures = findings.filter(|finding| finding.severity == Severity::Failure).count();
    ensure!(failures == 0, "{failures} of these would keep a rail from working");
    Ok(())
}

/// The status of the daemon that runs this configuration, or of any daemon if there is no configuration.
fn running_status(client: &Client, config: Option<&Config>) -> Option<Status> {
    let configured = config.and_then(|config| config.socket.as_ref()).map(Client::new);
    let connection = configured.as_ref().unwrap_or(client).ask(&Request::Status).ok()?;
    let status: Status =
        read_document(connection.reply_within(STATUS_TIMEOUT).ok()?.1.pop()?).ok()?;
    config.is_none_or(|config| config.name.as_str() == status.name).then_some(status)
}

fn print(sections: &[(String, Vec<Finding>)]) -> io::Result<()> {
    let out = &mut io::stdout().lock();
    for (title, findings) in sections {
        writeln!(out, "{title}")?;
        for Finding { severity, text, fix } in findings {
            writeln!(out, "  {:6}{text}", ["ok", "warn", "FAIL"][*severity as usize])?;
            fix.iter().try_for_each(|fix| writeln!(out, "          $ {fix}"))?;
        }
    }
    Ok(())
}
