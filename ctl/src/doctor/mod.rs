//! `senicctl doctor`: checks the host and its NICs, and prints a fix for each problem. The command
//! changes nothing, and needs no daemon.

mod host;
mod nic;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use senic_config::{Backend, Config, quote};
use senic_host::Netlink;

use self::nic::{Nic, RailConfig};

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

pub(crate) fn run(Arguments { interfaces, config }: &Arguments) -> anyhow::Result<()> {
    let config = interfaces.is_empty().then(|| Config::load(config)).transpose();
    let config =
        config.map_err(|error| anyhow::anyhow!("{error}; name interfaces, or another --config"))?;
    let netlink = Netlink::new()?;
    let named = interfaces.iter().map(|name| RailConfig {
        name: name.clone(),
        backend: Backend::Auto,
        workers: 1,
        cores: Vec::new(),
    });
    let configured = config.iter().flat_map(|config| {
        config.rails.iter().filter(|rail| rail.dpdk.is_none()).map(|rail| RailConfig {
            name: netlink
                .rail_interface(rail.interface.as_deref(), rail.address)
                .unwrap_or(rail.to_string()),
            backend: rail.backend,
            workers: rail.workers,
            cores: config.cores.clone().unwrap_or_default(),
        })
    });
    let rails =
        Vec::from_iter(named.chain(configured).map(|rail| (Nic::read(&netlink, &rail.name), rail)));

    let neighbours =
        config.iter().flat_map(|config| &config.peers).map(|peer| peer.addresses.len()).sum();
    let mut sections = vec![("this host".to_owned(), host::check(&rails, neighbours))];
    for (nic, rail) in &rails {
        let name =
            if nic.is_some() { rail.name.escape_debug().to_string() } else { quote(&rail.name) };
        let missing =
            || vec![Severity::Failure.with_fix("there is no such interface", "ip -brief link")];
        sections.push((
            format!("rail {name}"),
            nic.as_ref().map_or_else(missing, |nic| nic.check(rail)),
        ));
    }
    print(&sections)?;
    let findings = sections.iter().flat_map(|(_, findings)| findings);
    let failures = findings.filter(|finding| finding.severity == Severity::Failure).count();
    ensure!(failures == 0, "{failures} of these would keep a rail from working");
    Ok(())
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
