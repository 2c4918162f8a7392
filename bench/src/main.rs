//! `senic-bench`: senic beside kernel sockets, on a test network of its own.
//! `docs/performance.md` gives the method.

mod plan;
mod report;
mod systems;
mod testbed;
mod trial;
mod workload;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use self::plan::{Effort, Scenario};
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
    /// Measure only these systems
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    system: Vec<String>,
    /// Measure only these cases
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    case: Vec<String>,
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
    let wanted =
        |names: &[String], name: &str| names.is_empty() || names.iter().any(|one| one == name);
    let chosen = |scenario: &&Scenario| {
        arguments.scenarios.is_empty() || arguments.scenarios.contains(scenario)
    };
    let mut testbed = Testbed::new()?;
    let mut report = Report::new(testbed.cores);
    for &scenario in Scenario::value_variants().iter().filter(chosen) {
        let (mut cases, mut systems) = (scenario.cases(), scenario.systems());
        cases.retain(|case| wanted(&arguments.case, &case.name));
        systems.retain(|system| wanted(&arguments.system, &system.name()));
        report.results.extend(plan::measure(&mut testbed, scenario, &cases, &systems, effort)?);
    }
    ensure!(!report.results.is_empty(), "no scenario has such a system and case");
    Ok(if arguments.json { report.print_json() } else { report.print_tables() }?)
}
