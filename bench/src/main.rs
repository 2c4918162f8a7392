//! `senic-bench`: senic beside kernel sockets, on a test network of its own.
//! `docs/performance.md` gives the method.

mod filter;
mod peers;
mod plan;
mod report;
mod shaped;
mod systems;
mod testbed;
mod trial;
mod tunnel;
mod workload;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use self::plan::{Effort, Scenario, Selection};
use self::report::Report;
use self::testbed::Testbed;

/// Compares senic with kernel sockets between two network namespaces, one core for each.
/// Needs root.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,
    /// Fewer and shorter rounds: under 45 s for each scenario
    #[arg(long)]
    quick: bool,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

fn main() -> ExitCode {
    let Err(error) = run(&Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("senic-bench: {error:#}");
    ExitCode::FAILURE
}

fn run(arguments: &Arguments) -> Result<()> {
    ensure!(
        senic_lab::is_root(),
        "it builds network namespaces and uses AF_XDP, so run it as root"
    );
    if cfg!(debug_assertions) {
        eprintln!("senic-bench: this is a debug build, so its figures mean little");
    }
    let effort = if arguments.quick { Effort::QUICK } else { Effort::FULL };
    let chosen = |scenario: &&Scenario| {
        arguments.scenarios.is_empty() || arguments.scenarios.contains(scenario)
    };
    let mut testbed = Testbed::new()?;
    let mut report = Report::new(testbed.cores);
    for &scenario in Scenario::value_variants().iter().filter(chosen) {
        let measure = match scenario {
            Scenario::Latency | Scenario::Bulk | Scenario::Rate => plan::measure,
            Scenario::Tunnel => tunnel::measure,
            Scenario::Filter => filter::measure,
            Scenario::Peers => peers::measure,
            _ => shaped::measure,
        };
        report.results.extend(measure(&mut testbed, scenario, &arguments.selection, effort)?);
    }
    ensure!(!report.results.is_empty(), "no scenario has such a system and case");
    Ok(if arguments.json { report.print_json() } else { report.print_tables() }?)
}
