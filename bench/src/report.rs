//! Prints the results, as tables or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use crate::plan::Scenario;
use crate::workload::{CPU_METRIC, QUANTILE_METRICS};

/// The systems that can be the baseline of a table's ratio column. The first of these that the
/// table has is used.
const REFERENCES: [&str; 11] = [
    "tcp-tls",
    "mptcp",
    "tcp",
    "nftables",
    "nebula",
    "aes",
    "host",
    "batch",
    "btl-tcp",
    "rsync",
    "python-ssl",
];

/// All results of one run. The field names are the keys of the JSON output.
#[derive(Serialize)]
pub(crate) struct Report {
    /// The version of the JSON format.
    version: u32,
    machine: Machine,
    pub(crate) results: Vec<Measurement>,
}

/// The host on which the results were measured.
#[derive(Serialize)]
struct Machine {
    cpu: String,
    kernel: String,
    /// On veth, one core for each node. Between hosts, all cores that this process may use.
    cores: Vec<usize>,
    /// `veth`, or the rails and the server's address.
    network: String,
}

/// One metric of one system in one case: its median, minimum and maximum over the rounds.
#[derive(Serialize)]
pub(crate) struct Measurement {
    pub(crate) scenario: String,
    pub(crate) case: String,
    pub(crate) system: String,
    /// The metric's name, which ends in its unit if it has one.
    pub(crate) metric: &'static str,
    pub(crate) median: f64,
    pub(crate) min: f64,
    pub(crate) max: f64,
    /// The settings that the system did best with.
    tuning: String,
}

impl Measurement {
    /// Returns a measurement for each metric. `rounds` must not be empty, and each round has a
    /// value for each metric.
    pub(crate) fn all(
        scenario: Scenario,
        case: &str,
        system: &str,
        metrics: &[&'static str],
        rounds: &[Vec<f64>],
        tuning: &str,
    ) -> Vec<Self> {
        let measurement = |(index, &metric): (usize, _)| {
            let mut values: Vec<_> = rounds.iter().map(|round| round[index]).collect();
            values.sort_by(f64::total_cmp);
            let [min, median, max] =
                [0, values.len() / 2, values.len() - 1].map(|index| values[index]);
            let [case, system, tuning] = [case, system, tuning].map(String::from);
            Self { scenario: scenario.name(), case, system, metric, median, min, max, tuning }
        };
        metrics.iter().enumerate().map(measurement).collect()
    }

    pub(crate) fn heading(&self) -> String {
        format!("{} {}: {}", self.scenario, self.case, self.metric)
    }
}

impl Report {
    pub(crate) fn new(cores: Vec<usize>, network: String, results: Vec<Measurement>) -> Self {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let cpu = model.map_or(std::env::consts::ARCH, |(_, model)| model).into();
        let kernel = rustix::system::uname().release().to_string_lossy().into();
        Self { version: 1, machine: Machine { cpu, kernel, cores, network }, results }
    }

    pub(crate) fn print_json(&self) -> io::Result<()> {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(self)?)
    }

    pub(crate) fn title(&self) -> String {
        let Machine { cpu, kernel, cores, network } = &self.machine;
        format!("{cpu}, Linux {kernel}, {network}, cores {cores:?}")
    }

    /// Groups the measurements into one table for each scenario, case and metric. The CPU cost gets
    /// no table since it is a column of the others, and p90, p99.9 and p99.99 are only plotted.
    pub(crate) fn tables(&self) -> Vec<Vec<&Measurement>> {
        let [_, p90, _, p999, p9999] = QUANTILE_METRICS;
        let mut tables = Vec::<Vec<&Measurement>>::new();
        for measurement in self
            .results
            .iter()
            .filter(|measurement| ![CPU_METRIC, p90, p999, p9999].contains(&measurement.metric))
        {
            match tables.iter_mut().find(|table| table[0].heading() == measurement.heading()) {
                Some(table) => table.push(measurement),
                None => tables.push(vec![measurement]),
            }
        }
        tables
    }

    /// Returns the median of another metric with the same scenario, case and system as
    /// `measurement`.
    pub(crate) fn related_median(&self, measurement: &Measurement, metric: &str) -> Option<f64> {
        let is_match = |other: &&Measurement| {
            (&other.scenario, &other.case, &other.system, other.metric)
                == (&measurement.scenario, &measurement.case, &measurement.system, metric)
        };
        self.results.iter().find(is_match).map(|found| found.median)
    }

    pub(crate) fn print_tables(&self) -> io::Result<()> {
        let out = &mut io::stdout();
        writeln!(out, "{}", self.title())?;
        for table in self.tables() {
            let named = |name| {
                table
                    .iter()
                    .find(|measurement| measurement.system == name && measurement.median > 0.0)
            };
            let reference = REFERENCES.into_iter().find_map(named);
            let against = reference
                .map(|measurement| format!("/ {}", measurement.system))
                .unwrap_or_default();
            let cost = self.related_median(table[0], CPU_METRIC).map_or("", |_| "CPU s/GB");
            writeln!(out, "\n{}", table[0].heading())?;
            writeln!(
                out,
                "{:18}{:>10}{:>10}{:>10}{against:>11}{cost:>10}  tuning",
                "", "median", "min", "max"
            )?;
            for measurement @ Measurement { system, tuning, .. } in table.iter().copied() {
                let [median, min, max] =
                    [measurement.median, measurement.min, measurement.max].map(number);
                let ratio =
                    reference.map(|other| format!("{:.2}", measurement.median / other.median));
                let [ratio, cost] =
                    [ratio, self.related_median(measurement, CPU_METRIC).map(number)]
                        .map(Option::unwrap_or_default);
                writeln!(
                    out,
                    "  {system:16}{median:>10}{min:>10}{max:>10}{ratio:>11}{cost:>10}  {tuning}"
                )?;
            }
        }
        Ok(())
    }
}

/// Formats a value with up to three decimals: the larger the value, the fewer.
pub(crate) fn number(value: f64) -> String {
    let decimals = match value {
        ..1.0 => 3,
        ..100.0 => 2,
        _ => 0,
    };
    format!("{value:.decimals$}")
}
