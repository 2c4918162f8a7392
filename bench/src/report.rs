//! The results, as tables or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use crate::plan::Scenario;
use crate::workload::{CPU_METRIC, QUANTILE_METRICS};

/// What the others are held against: the first of these that a table has.
const REFERENCES: [&str; 8] =
    ["tcp-tls", "mptcp", "tcp", "nftables", "nebula", "aes", "host", "batch"];

#[derive(Serialize)]
pub(crate) struct Report {
    version: u32,
    machine: Machine,
    pub(crate) results: Vec<Figure>,
}

#[derive(Serialize)]
struct Machine {
    cpu: String,
    kernel: String,
    /// On veth, one for each node.
    cores: Vec<usize>,
    network: String,
}

#[derive(Serialize)]
pub(crate) struct Figure {
    pub(crate) scenario: String,
    pub(crate) case: String,
    pub(crate) system: String,
    pub(crate) metric: &'static str,
    pub(crate) median: f64,
    pub(crate) min: f64,
    pub(crate) max: f64,
    /// The settings that the system did best with.
    tuning: String,
}

impl Figure {
    /// One for each metric. Each round has a value for each, and there is at least one round.
    pub(crate) fn all(
        scenario: Scenario,
        case: &str,
        system: &str,
        metrics: &[&'static str],
        rounds: &[Vec<f64>],
        tuning: &str,
    ) -> Vec<Self> {
        let figure = |(place, &metric): (usize, _)| {
            let mut values: Vec<_> = rounds.iter().map(|round| round[place]).collect();
            values.sort_by(f64::total_cmp);
            let [min, median, max] =
                [0, values.len() / 2, values.len() - 1].map(|place| values[place]);
            let [case, system, tuning] = [case, system, tuning].map(String::from);
            Self { scenario: scenario.name(), case, system, metric, median, min, max, tuning }
        };
        metrics.iter().enumerate().map(figure).collect()
    }

    pub(crate) fn heading(&self) -> String {
        format!("{} {}: {}", self.scenario, self.case, self.metric)
    }
}

impl Report {
    pub(crate) fn new(cores: Vec<usize>, network: String, results: Vec<Figure>) -> Self {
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

    /// The figures under each heading. The CPU's cost is a column in these, and most quantiles are
    /// for the plot alone.
    pub(crate) fn tables(&self) -> Vec<Vec<&Figure>> {
        let [_, p90, _, p999, p9999] = QUANTILE_METRICS;
        let mut tables = Vec::<Vec<&Figure>>::new();
        for figure in self
            .results
            .iter()
            .filter(|figure| ![CPU_METRIC, p90, p999, p9999].contains(&figure.metric))
        {
            match tables.iter_mut().find(|table| table[0].heading() == figure.heading()) {
                Some(table) => table.push(figure),
                None => tables.push(vec![figure]),
            }
        }
        tables
    }

    /// Another metric from the same rounds.
    pub(crate) fn beside(&self, figure: &Figure, metric: &str) -> Option<f64> {
        let is_it = |other: &&Figure| {
            (&other.scenario, &other.case, &other.system, other.metric)
                == (&figure.scenario, &figure.case, &figure.system, metric)
        };
        self.results.iter().find(is_it).map(|found| found.median)
    }

    pub(crate) fn print_tables(&self) -> io::Result<()> {
        let out = &mut io::stdout();
        writeln!(out, "{}", self.title())?;
        for table in self.tables() {
            let named =
                |name| table.iter().find(|figure| figure.system == name && figure.median > 0.0);
            let reference = REFERENCES.into_iter().find_map(named);
            let against =
                reference.map(|figure| format!("/ {}", figure.system)).unwrap_or_default();
            let cost = self.beside(table[0], CPU_METRIC).map_or("", |_| "CPU s/GB");
            writeln!(out, "\n{}", table[0].heading())?;
            writeln!(
                out,
                "{:18}{:>10}{:>10}{:>10}{against:>11}{cost:>10}  tuning",
                "", "median", "min", "max"
            )?;
            for figure @ Figure { system, tuning, .. } in table.iter().copied() {
                let [median, min, max] = [figure.median, figure.min, figure.max].map(number);
                let ratio = reference.map(|other| format!("{:.2}", figure.median / other.median));
                let [ratio, cost] = [ratio, self.beside(figure, CPU_METRIC).map(number)]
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

/// With at least three digits.
pub(crate) fn number(value: f64) -> String {
    let decimals = match value {
        ..1.0 => 3,
        ..100.0 => 2,
        _ => 0,
    };
    format!("{value:.decimals$}")
}
