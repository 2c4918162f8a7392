//! `senicctl doctor`. It only reads, and needs no daemon.

mod host;
mod nic;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use senic_config::{Backend, Config, quote};
use senic_host::Netlink;

use self::nic::{Nic, Wanted};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Check these, and no configuration's rails
    #[arg(conflicts_with = "config")]
    interfaces: Vec<String>,
    /// The daemon's configuration
    #[arg(long, value_name = "FILE", default_value = "/etc/senic/senic.toml")]
    config: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Fine,
    /// senic works, but not as well as it could.
    Warning,
    Failure,
}

#[derive(Debug)]
struct Finding {
    verdict: Verdict,
    text: String,
    fix: Option<String>,
}

impl Finding {
    fn fine(text: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fine, text: text.into(), fix: None }
    }
}

impl Verdict {
    fn because(self, text: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { verdict: self, text: text.into(), fix: Some(fix.into()) }
    }
}

pub(crate) fn run(Arguments { interfaces, config }: &Arguments) -> anyhow::Result<()> {
    let config = interfaces.is_empty().then(|| Config::load(config)).transpose();
    let config =
        config.map_err(|error| anyhow::anyhow!("{error}; name interfaces, or another --config"))?;
    let netlink = Netlink::new()?;
    let named = interfaces.iter().map(|name| Wanted {
        name: name.clone(),
        backend: Backend::Auto,
        workers: 1,
        cores: Vec::new(),
    });
    let configured = config.iter().flat_map(|config| {
        config.rails.iter().filter(|rail| rail.dpdk.is_none()).map(|rail| Wanted {
            name: rail
                .interface
                .clone()
                .or_else(|| netlink.owner(rail.address?).ok())
                .unwrap_or(rail.to_string()),
            backend: rail.backend,
            workers: rail.workers,
            cores: config.cores.clone().unwrap_or_default(),
        })
    });
    let rails = Vec::from_iter(
        named.chain(configured).map(|wanted| (Nic::read(&netlink, &wanted.name), wanted)),
    );

    let neighbours =
        config.iter().flat_map(|config| &config.peers).map(|peer| peer.addresses.len()).sum();
    let mut sections = vec![("this host".to_owned(), host::examine(&rails, neighbours))];
    for (nic, wanted) in &rails {
        let name = if nic.is_some() {
            wanted.name.escape_debug().to_string()
        } else {
            quote(&wanted.name)
        };
        let missing =
            || vec![Verdict::Failure.because("there is no such interface", "ip -brief link")];
        sections.push((
            format!("rail {name}"),
            nic.as_ref().map_or_else(missing, |nic| nic.examine(wanted)),
        ));
    }
    print(&sections)?;
    let findings = sections.iter().flat_map(|(_, findings)| findings);
    let failures = findings.filter(|finding| finding.verdict == Verdict::Failure).count();
    ensure!(failures == 0, "{failures} of these would keep a rail from working");
    Ok(())
}

fn print(sections: &[(String, Vec<Finding>)]) -> io::Result<()> {
    let out = &mut io::stdout().lock();
    for (title, findings) in sections {
        writeln!(out, "{title}")?;
        for Finding { verdict, text, fix } in findings {
            writeln!(out, "  {:6}{text}", ["ok", "warn", "FAIL"][*verdict as usize])?;
            fix.iter().try_for_each(|fix| writeln!(out, "          $ {fix}"))?;
        }
    }
    Ok(())
}
