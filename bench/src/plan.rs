//! What is measured, and in which order.
//!
//! Each system first tries each of its tunings briefly, and keeps the best. Then the systems take
//! turns, round after round, so that the machine's moods fall on all alike.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::report::Figure;
use crate::systems::{Kind, System, Tuning};
use crate::testbed::Testbed;
use crate::trial::Trial;
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Scenario {
    /// The round trip of one message
    Latency,
    /// One stream in one direction
    Bulk,
    /// Small messages in one direction, one write each
    Rate,
    /// One stream over several shaped rails
    Rails,
    /// The same with random loss
    Loss,
    /// The same when a rail goes silent, or all start to swallow large packets
    Failover,
    /// The same beside a ping-pong, or beside TCP
    Sharing,
    /// iperf3 and ping through the tunnel, beside Nebula and wireguard-go
    Tunnel,
    /// The cost of dropping a flood
    Filter,
    /// The cost of a packet, and the memory, with many peers
    Peers,
}

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// Measure only these systems
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    system: Vec<String>,
    /// Measure only these cases
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    case: Vec<String>,
}

impl Selection {
    pub(crate) fn has_system(&self, name: &str) -> bool {
        self.system.is_empty() || self.system.iter().any(|one| one == name)
    }

    pub(crate) fn has_case(&self, name: &str) -> bool {
        self.case.is_empty() || self.case.iter().any(|one| one == name)
    }
}

pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) mtu: usize,
    pub(crate) workload: Workload,
}

#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub(crate) rounds: usize,
    pub(crate) round: Duration,
    pub(crate) shaped_round: Duration,
    tuning: Duration,
    /// Otherwise the first case's tunings serve for all.
    pub(crate) tunes_each_case: bool,
}

impl Effort {
    pub(crate) const FULL: Self = Self {
        rounds: 5,
        round: Duration::from_secs(1),
        shaped_round: Duration::from_secs(1),
        tuning: Duration::from_millis(400),
        tunes_each_case: true,
    };
    pub(crate) const QUICK: Self = Self {
        rounds: 3,
        round: Duration::from_millis(150),
        shaped_round: Duration::from_millis(300),
        tuning: Duration::from_millis(80),
        tunes_each_case: false,
    };

    /// Lets the systems take turns. Returns each one's values, round by round.
    pub(crate) fn alternate<S>(
        self,
        scenario: Scenario,
        case: &str,
        systems: &[S],
        mut run: impl FnMut(&S) -> Result<Vec<f64>>,
    ) -> Result<Vec<Vec<Vec<f64>>>> {
        eprintln!("measuring {} {case}", scenario.name());
        let mut rounds = vec![Vec::new(); systems.len()];
        for _ in 0..self.rounds {
            for (system, rounds) in systems.iter().zip(&mut rounds) {
                rounds.push(run(system)?);
            }
        }
        Ok(rounds)
    }
}

impl Scenario {
    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(crate) fn cases(self) -> Vec<Case> {
        let sized = |name: &str, workload| Case { name: name.into(), mtu: 1500, workload };
        let bulk = |mtu| Case { name: format!("mtu{mtu}"), mtu, workload: Workload::Bulk };
        match self {
            Self::Latency => [("64B", 64), ("1KiB", 1 << 10), ("16KiB", 16 << 10)]
                .map(|(name, size)| sized(name, Workload::Latency(size)))
                .into(),
            Self::Bulk => [1500, 3498, 9000].map(bulk).into(),
            Self::Rate => vec![sized("64B", Workload::Rate(64))],
            _ => Vec::new(),
        }
    }

    pub(crate) fn systems(self) -> Vec<System> {
        let plain = Kind::ALL.map(|kind| System { kind, offload: false });
        let offloaded =
            [Kind::Tcp, Kind::Tls, Kind::Udp].map(|kind| System { kind, offload: true });
        plain.into_iter().chain(offloaded.into_iter().filter(|_| self == Self::Bulk)).collect()
    }
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Figure>> {
    let (mut figures, mut tunings) = (Vec::new(), Vec::new());
    let mut systems = scenario.systems();
    systems.retain(|system| selection.has_system(&system.name()));
    for case in scenario.cases().iter().filter(|case| selection.has_case(&case.name)) {
        let mut run = |system: System, tuning, time| {
            let trial = Trial { system, tuning, mtu: case.mtu, workload: case.workload, time };
            trial.run(testbed).with_context(|| format!("{} ({tuning})", system.name()))
        };
        if tunings.is_empty() || effort.tunes_each_case {
            let best = |&system: &System| -> Result<Tuning> {
                let mut best = (f64::MIN, Tuning::default());
                for tuning in system.tunings(case.workload) {
                    let merit = case.workload.merit(&run(system, tuning, effort.tuning)?);
                    best = if merit > best.0 { (merit, tuning) } else { best };
                }
                Ok(best.1)
            };
            tunings = systems.iter().map(best).collect::<Result<_>>()?;
        }
        let tuned = Vec::from_iter(systems.iter().zip(&tunings));
        let rounds = effort.alternate(scenario, &case.name, &tuned, |&(&system, &tuning)| {
            run(system, tuning, effort.round)
        })?;
        for ((system, tuning), rounds) in systems.iter().zip(&tunings).zip(rounds) {
            let (metrics, tuning) = (case.workload.metrics(), tuning.to_string());
            figures.extend(Figure::all(
                scenario,
                &case.name,
                &system.name(),
                metrics,
                &rounds,
                &tuning,
            ));
        }
    }
    Ok(figures)
}
