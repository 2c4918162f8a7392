//! The results, as tables or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use crate::plan::Scenario;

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
    /// One for each node.
    cores: [usize; 2],
    network: &'static str,
}

#[derive(Serialize)]
pub(crate) struct Figure {
    scenario: String,
    case: String,
    system: String,
    metric: &'static str,
    pub(crate) median: f64,
    min: f64,
    max: f64,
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

    fn heading(&self) -> String {
        format!("{} {}: {}", self.scenario, self.case, self.metric)
    }
}

impl Report {
    pub(crate) fn new(cores: [usize; 2]) -> Self {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let cpu = model.map_or(std::env::consts::ARCH, |(_, model)| model).into();
        let kernel = rustix::system::uname().release().to_string_lossy().into();
        Self {
            version: 1,
            machine: Machine { cpu, kernel, cores, network: "veth" },
            results: Vec::new(),
        }
    }

    pub(crate) fn print_json(&self) -> io::Result<()> {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(self)?)
    }

    pub(crate) fn print_tables(&self) -> io::Result<()> {
        let (out, Machine { cpu, kernel, cores, network }) = (&mut io::stdout(), &self.machine);
        writeln!(out, "{cpu}, Linux {kernel}, {network}, cores {cores:?}")?;
        let mut shown = Vec::new();
        for heading in self.results.iter().map(Figure::heading) {
            if shown.contains(&heading) {
                continue;
            }
            writeln!(out, "\n{heading:32} {:>10} {:>10} {:>10}  tuning", "median", "min", "max")?;
            for figure in self.results.iter().filter(|figure| figure.heading() == heading) {
                let Figure { system, median, min, max, tuning, .. } = figure;
                let digits = match median {
                    ..1.0 => 3,
                    ..1000.0 => 2,
                    _ => 0,
                };
                writeln!(
                    out,
                    "  {system:30} {median:10.digits$} {min:10.digits$} {max:10.digits$}  {tuning}"
                )?;
            }
            shown.push(heading);
        }
        Ok(())
    }
}
