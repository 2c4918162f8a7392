//! What is measured, and in which order.
//!
//! Each system first tries each of its tunings briefly, and keeps the best. Then the systems take
//! turns, round after round, so that changes in the machine's speed affect all systems alike.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::report::Measurement;
use crate::systems::{Kind, System, Tuning};
use crate::trial::{Conditions, Network, Trial};
use crate::workload::Workload;

/// A group of related measurements. A scenario has cases, and each case compares several systems.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Scenario {
    /// The round trip of one message
    Latency,
    /// One stream in one direction
    Bulk,
    /// Small messages in one direction, one write each
    Rate,
    /// Short connections, one after another
    Opens,
    /// One stream and a round trip through a bridge, with nothing tuned, and with stolen cores
    Bridge,
    /// One stream over DPDK on wires that cost little, beside the cipher alone
    Engine,
    /// One message, sealed by the application, another thread or the worker
    Schemes,
    /// One stream over several shaped rails
    Rails,
    /// One stream over shaped rails with random loss
    Loss,
    /// One stream over shaped rails when one goes silent, or all start to drop large packets
    Failover,
    /// One stream over shaped rails beside a ping-pong, or beside TCP
    Sharing,
    /// One shaped rail under many flows in the tunnel, beside CUBIC, and from eight senders
    Crowded,
    /// iperf3 and ping through the tunnel, beside Nebula and wireguard-go
    Tunnel,
    /// Parallel jobs that share cores, under each coscheduling policy
    Cosched,
    /// Two MPI ranks on the libfabric provider, beside Open MPI's btl/tcp
    Mpi,
    /// MPI jobs that share cores, under each coscheduling policy, beside mpi_yield_when_idle
    MpiCosched,
    /// The cost of dropping a flood
    Filter,
    /// The cost of a packet, and the memory, with many peers
    Peers,
    /// The longest stall of one stream while each node is upgraded, alone and among 4,000 channels
    Upgrade,
    /// senicctl cp, beside senicctl send and rsync, and to seven nodes beside one
    Copy,
    /// A round trip and large arrays in Python, beside Rust and Python's ssl
    Python,
}

// The systems and cases that the command line asks for. An empty list selects all.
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

/// One workload at one MTU, on which a scenario compares its systems.
struct Case {
    name: String,
    mtu: usize,
    workload: Workload,
    conditions: Conditions,
}

/// How many measurements are taken, and how long each lasts.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    /// How many times each system is measured in each case.
    pub(crate) rounds: usize,
    /// The length of one round.
    pub(crate) round: Duration,
    /// The length of one round on shaped rails.
    pub(crate) shaped_round: Duration,
    /// The length of one trial of a tuning.
    pub(crate) tuning: Duration,
    /// How many times each tuning is tried.
    pub(crate) tuning_rounds: usize,
    /// Whether the tunings are chosen anew for each case, or the first case's serve for all. Only a
    /// full run sets this, so it also decides whether the slow systems and cases run.
    pub(crate) tunes_each_case: bool,
}

impl Effort {
    pub(crate) const FULL: Self = Self {
        rounds: 5,
        round: Duration::from_secs(1),
        shaped_round: Duration::from_secs(1),
        tuning: Duration::from_millis(200),
        tuning_rounds: 3,
        tunes_each_case: true,
    };
    pub(crate) const QUICK: Self = Self {
        rounds: 3,
        round: Duration::from_millis(150),
        shaped_round: Duration::from_millis(300),
        tuning: Duration::from_millis(80),
        tuning_rounds: 1,
        tunes_each_case: false,
    };

    pub(crate) fn with_rounds(self, rounds: usize) -> Self {
        Self { rounds, ..self }
    }

    /// Calls `run` for each system in turn, once in each round. The result is indexed by system,
    /// then by round, and then by metric.
    pub(crate) fn interleave<S>(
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

    /// Like [`interleave`](Self::interleave), for systems that are known by their names and have no tunings.
    /// `run` returns a value for each of `metrics`.
    pub(crate) fn compare(
        self,
        scenario: Scenario,
        case: &str,
        systems: &[&'static str],
        metrics: &[&'static str],
        mut run: impl FnMut(&'static str) -> Result<Vec<f64>>,
    ) -> Result<Vec<Measurement>> {
        let rounds = self.interleave(scenario, case, systems, |&system| run(system))?;
        let all = |(system, rounds): (&&str, Vec<_>)| {
            Measurement::all(scenario, case, system, metrics, &rounds, "")
        };
        Ok(systems.iter().zip(rounds).flat_map(all).collect())
    }
}

impl Scenario {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    pub(crate) fn runs_between_hosts(self) -> bool {
        matches!(self, Self::Latency | Self::Bulk | Self::Rate)
    }

    /// Returns the cases of a scenario that [`measure`] runs. `real_mtu` is the MTU of a real
    /// network, and `None` on the test network.
    fn cases(self, real_mtu: Option<usize>) -> Vec<Case> {
        let conditions = Conditions::default();
        let sized =
            |name: &str, workload| Case { name: name.into(), mtu: 1500, workload, conditions };
        let bulk =
            |mtu| Case { name: format!("mtu{mtu}"), mtu, workload: Workload::Bulk, conditions };
        match self {
            Self::Latency => [("64B", 64), ("1KiB", 1 << 10), ("16KiB", 16 << 10)]
                .map(|(name, size)| sized(name, Workload::Latency(size)))
                .into(),
            Self::Bulk => {
                real_mtu.map_or([1500, 3498, 9000].map(bulk).into(), |mtu| vec![bulk(mtu)])
            }
            Self::Bridge => [
                ("bulk", Workload::Bulk, false),
                ("bulk-stolen", Workload::Bulk, true),
                ("64B", Workload::Latency(64), false),
                ("64B-stolen", Workload::Latency(64), true),
            ]
            .map(|(name, workload, stolen_cores)| Case {
                conditions: Conditions { bridged: true, stolen_cores },
                ..sized(name, workload)
            })
            .into(),
            Self::Engine => [1500, 9000].map(bulk).into(),
            Self::Rate => vec![sized("64B", Workload::Rate(64))],
            _ => Vec::new(),
        }
    }

    fn systems(self, effort: Effort) -> Vec<System> {
        // `senicctl send` and iperf3 take too long to start for the short rounds of a quick run.
        let programs =
            if effort.tunes_each_case { &[Kind::SenicSend, Kind::Iperf][..] } else { &[] };
        let plain = match self {
            Self::Engine if senic_nic::HAS_DPDK => {
                vec![Kind::SenicEngine, Kind::SenicDpdk, Kind::Aes]
            }
            Self::Engine => vec![Kind::Aes],
            Self::Bridge => {
                vec![Kind::SenicDaemon, Kind::SenicDaemonXdp, Kind::SenicDaemonUdp, Kind::Tls]
            }
            Self::Bulk => [&Kind::COMMON, programs].concat(),
            _ => Kind::COMMON.into(),
        };
        let uses_kernel_sockets = |kind: &&Kind| {
            matches!(kind, Kind::SenicDaemon | Kind::Tcp | Kind::Tls | Kind::Udp | Kind::Iperf)
        };
        let offloaded = plain.iter().filter(uses_kernel_sockets).filter(|_| self == Self::Bulk);
        let system = |offload| move |&kind| System { kind, offload };
        plain.iter().map(system(false)).chain(offloaded.map(system(true))).collect()
    }
}

/// Tunes and then measures the selected systems, in each selected case of `latency`, `bulk`, `rate`,
/// `bridge` or `engine`.
pub(crate) fn measure(
    network: &mut impl Network,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let (mut measurements, mut tuned, real_mtu) = (Vec::new(), Vec::new(), network.real_mtu());
    let mut systems = scenario.systems(effort);
    systems.retain(|system| selection.has_system(&system.name()));
    systems
        .retain(|system| real_mtu.is_none() || system.kind.runs_between_hosts() && !system.offload);
    for case in scenario.cases(real_mtu).iter().filter(|case| selection.has_case(&case.name)) {
        let mut run = |system: System, tuning, time| {
            let &Case { mtu, workload, conditions, .. } = case;
            let trial = Trial { system, tuning, mtu, workload, conditions, time };
            network.run(&trial).with_context(|| format!("{} ({tuning})", system.name()))
        };
        if tuned.is_empty() || effort.tunes_each_case {
            tuned.clear();
            for &system in &systems {
                let mut tunings = system.tunings(case.workload);
                let may_tune_link = real_mtu.is_none() && !case.conditions.bridged;
                tunings.retain(|tuning| may_tune_link || !tuning.threaded_napi);
                let score = |tuning| Ok(case.workload.score(&run(system, tuning, effort.tuning)?));
                match best_tuning(&tunings, effort.tuning_rounds, score) {
                    Ok(tuning) => tuned.push((system, tuning)),
                    // A real NIC may lack XDP.
                    Err(error) if real_mtu.is_some() => eprintln!("left out: {error:#}"),
                    Err(error) => return Err(error),
                }
            }
        }
        let rounds = effort.interleave(scenario, &case.name, &tuned, |&(system, tuning)| {
            run(system, tuning, effort.round)
        })?;
        for ((system, tuning), rounds) in tuned.iter().zip(rounds) {
            let (metrics, tuning) = (case.workload.metrics(), tuning.to_string());
            measurements.extend(Measurement::all(
                scenario,
                &case.name,
                &system.name(),
                metrics,
                &rounds,
                &tuning,
            ));
        }
    }
    Ok(measurements)
}

/// Returns the tuning with the highest total score. The tunings take turns, as the systems do.
fn best_tuning(
    tunings: &[Tuning],
    rounds: usize,
    mut score: impl FnMut(Tuning) -> Result<f64>,
) -> Result<Tuning> {
    let mut scores = vec![0.0; tunings.len()];
    for _ in 0..if tunings.len() > 1 { rounds } else { 1 } {
        for (&tuning, sum) in tunings.iter().zip(&mut scores) {
            *sum += score(tuning)?;
        }
    }
    let best = tunings.iter().zip(scores).max_by(|one, other| one.1.total_cmp(&other.1));
    Ok(best.map(|(&tuning, _)| tuning).unwrap_or_default())
}
