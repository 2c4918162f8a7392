//! The `mpi` scenario: latency, message rate and bandwidth between two ranks, with default settings.
//! `traffic.c` takes the measurements.

use anyhow::{Context, Result};

use super::{Cluster, JOB_TIMEOUT, LINK, has_open_mpi};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::{Shaping, Testbed};

const SOURCE: &str = include_str!("traffic.c");
const SYSTEMS: [&str; 2] = ["senic", "btl-tcp"];

struct Case {
    name: &'static str,
    /// The length of each message.
    bytes: usize,
    /// How many sends are outstanding at once.
    window: usize,
    /// The rails' rates; `None` for one unshaped rail.
    shaping: Option<Shaping>,
    metrics: &'static [&'static str],
}

const LARGE: Case =
    Case { name: "1MiB", bytes: 1 << 20, window: 16, shaping: None, metrics: &["gbit_s"] };

const CASES: [Case; 3] = [
    Case {
        name: "8B",
        bytes: 8,
        window: 64,
        shaping: None,
        metrics: &["latency_us", "messages_s"],
    },
    LARGE,
    Case { name: "2x500", shaping: Some(Shaping::new(&[500, 500])), ..LARGE },
];

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let (cores, mut measurements) = (testbed.cores, Vec::new());
    if !has_open_mpi() {
        return Ok(measurements);
    }
    let systems = Vec::from_iter(SYSTEMS.into_iter().filter(|name| selection.has_system(name)));
    for case in CASES.iter().filter(|case| selection.has_case(case.name)) {
        let (lab, time) = match case.shaping {
            Some(shaping) => (testbed.shaped(shaping)?, effort.shaped_round),
            None => (testbed.lab(LINK)?, effort.round),
        };
        let arguments = format!("{} {} {}", case.bytes, case.window, time.as_secs_f64());
        let results = effort.compare(scenario, case.name, &systems, case.metrics, |system| {
            let cluster = match system {
                "senic" => Cluster::senic(lab, cores, "", SOURCE)?,
                _ => Cluster::btl_tcp(lab, cores, SOURCE)?,
            };
            let output = cluster.start("", &arguments)?.finish(JOB_TIMEOUT)?;
            case.metrics.iter().map(|metric| case.value(metric, &output)).collect()
        })?;
        measurements.extend(results);
    }
    Ok(measurements)
}

impl Case {
    /// Takes a metric's value from what the program has printed.
    fn value(&self, metric: &str, output: &str) -> Result<f64> {
        if metric == "gbit_s" {
            return Ok(self.value("messages_s", output)? * self.bytes as f64 * 8e-9);
        }
        let value = output.lines().find_map(|line| line.strip_prefix(metric));
        Ok(value.with_context(|| format!("no {metric} in: {output}"))?.trim().parse()?)
    }
}
