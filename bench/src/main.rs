//! `senic-bench`: compares senic with kernel sockets, on a test network that it builds itself.
//! `docs/performance.md` gives the method.

mod chart;
mod copy;
mod cosched;
mod cpu;
mod filter;
mod mpi;
mod opens;
mod peers;
mod ping;
mod plan;
mod python;
mod remote;
mod report;
mod schemes;
mod shaped;
mod steal;
mod systems;
mod testbed;
mod trial;
mod tunnel;
mod upgrade;
mod workload;

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};

use self::plan::{Effort, Scenario, Selection};
use self::remote::Remote;
use self::report::{Measurement, Report};
use self::testbed::Testbed;

/// Compares senic with kernel sockets between two network namespaces, one core for each, or
/// between two real hosts. Needs root.
#[derive(Parser)]
#[command(name = "senic-bench", version)]
struct Arguments {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,
    /// Fewer and shorter rounds: under 45 s for each scenario
    #[arg(long)]
    quick: bool,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
    /// Also draw the results as bars, in SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Also draw the percentiles of the first `latency` case, in SVG
    #[arg(long, value_name = "FILE")]
    percentiles: Option<PathBuf>,
    // The options `--system` and `--case`.
    #[command(flatten)]
    selection: Selection,
    /// Wait for one client on another host, which chooses what to measure
    #[arg(long, group = "role", requires = "rail", conflicts_with_all = ["scenarios", "json", "chart", "percentiles"])]
    server: bool,
    /// Measure against that server: latency, bulk and rate
    #[arg(long, value_name = "IP", group = "role", requires = "rail")]
    client: Option<IpAddr>,
    /// This host's interfaces, which no senicd may be using
    #[arg(long, value_name = "INTERFACE", value_delimiter = ',', requires = "role")]
    rail: Vec<String>,
    /// Be the process of a `cosched` job that this JSON describes
    #[arg(long, hide = true)]
    rank: Option<String>,
}

fn main() -> ExitCode {
    let Err(error) = run(&senic_cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("senic-bench: {error:#}");
    ExitCode::FAILURE
}

fn run(arguments: &Arguments) -> Result<()> {
    ensure!(
        senic_lab::is_root(),
        "it builds network namespaces and uses AF_XDP, so run it as root"
    );
    if let Some(rank) = &arguments.rank {
        return cosched::job::run(rank);
    }
    if arguments.server {
        return remote::serve(&arguments.rail);
    }
    if cfg!(debug_assertions) {
        eprintln!("senic-bench: this is a debug build, so its figures mean little");
    }
    let effort = if arguments.quick { Effort::QUICK } else { Effort::FULL };
    let chosen = |scenario: &&Scenario| {
        arguments.scenarios.is_empty() || arguments.scenarios.contains(scenario)
    };
    let mut scenarios = Scenario::value_variants().iter().filter(chosen).copied();
    let (selection, mut results) = (&arguments.selection, Vec::new());
    let (cores, network, outcome) = if let Some(server) = arguments.client {
        let all_run_between_hosts =
            arguments.scenarios.iter().all(|scenario| scenario.runs_between_hosts());
        ensure!(all_run_between_hosts, "only latency, bulk and rate run between hosts");
        let mut remote = Remote::connect(server, &arguments.rail)?;
        let outcome =
            scenarios.filter(|scenario| scenario.runs_between_hosts()).try_for_each(|scenario| {
                plan::measure(&mut remote, scenario, selection, effort)
                    .map(|measurements| results.extend(measurements))
            });
        (senic_host::allowed_cores()?, format!("{} to {server}", arguments.rail.join("+")), outcome)
    } else {
        let mut testbed = Testbed::new()?;
        let outcome = scenarios.try_for_each(|scenario| {
            measure(&mut testbed, scenario, selection, effort)
                .map(|measurements| results.extend(measurements))
        });
        (testbed.cores.into(), "veth".into(), outcome)
    };
    // Results from before a failure are still printed.
    if !results.is_empty() {
        return present(arguments, &Report::new(cores, network, results)).and(outcome);
    }
    outcome?;
    bail!("nothing was measured: no such system and case could run")
}

/// Prints the report, and writes the charts that the arguments ask for.
fn present(arguments: &Arguments, report: &Report) -> Result<()> {
    if arguments.json { report.print_json() } else { report.print_tables() }?;
    for (file, draw) in [
        (&arguments.chart, chart::bars as fn(&Report) -> _),
        (&arguments.percentiles, chart::percentiles),
    ] {
        if let Some(file) = file {
            std::fs::write(file, draw(report)?)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
    }
    Ok(())
}

/// Runs one scenario on the local test network.
fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let measure = match scenario {
        Scenario::Latency | Scenario::Bulk | Scenario::Rate | Scenario::Bridge => plan::measure,
        Scenario::Engine => {
            if !senic_nic::HAS_DPDK {
                eprintln!(
                    "left out: senic-engine and senic-dpdk, which need a build with `--features dpdk`"
                );
            }
            let streams = plan::measure(testbed, scenario, selection, effort)?;
            let owner = peers::measure_owner(testbed, scenario, selection, effort)?;
            return Ok(streams.into_iter().chain(owner).collect());
        }
        Scenario::Opens => opens::measure,
        Scenario::Upgrade => upgrade::measure,
        Scenario::Copy => copy::measure,
        Scenario::Python => python::measure,
        Scenario::Schemes => schemes::measure,
        Scenario::Cosched => cosched::measure,
        Scenario::Mpi => mpi::traffic::measure,
        Scenario::MpiCosched => mpi::cosched::measure,
        Scenario::Tunnel => tunnel::measure,
        Scenario::Filter => filter::measure,
        Scenario::Peers => peers::measure,
        Scenario::Rails
        | Scenario::Loss
        | Scenario::Failover
        | Scenario::Sharing
        | Scenario::Crowded => shaped::measure,
    };
    measure(testbed, scenario, selection, effort)
}
