//! The scenarios `rails`, `loss`, `failover`, `sharing` and `crowded`. Their rails are rate-limited
//! (shaped), so that the network is the bottleneck and not the cores.

mod experiment;
mod flow;
mod stack;

use anyhow::{Context, Result};

use self::experiment::Experiment;
pub(crate) use self::flow::Bulk;
use self::stack::{RunningStack, Stack};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::{Shaping, Testbed};

/// One experiment on one set of rails.
struct Case {
    name: &'static str,
    shaping: Shaping,
    experiment: Experiment,
    /// The systems that the case compares.
    stacks: &'static [Stack],
}

fn cases(scenario: Scenario) -> Vec<Case> {
    use Stack::{Cubic, CubicInTunnel, Mptcp, Senic, SenicTcp, Tcp, TcpInTunnel};
    let case = |name, rates, experiment, stacks| Case {
        name,
        shaping: Shaping::new(rates),
        experiment,
        stacks,
    };
    let crowded = |name, nodes, queue_ms, experiment, stacks| Case {
        name,
        shaping: Shaping { nodes, rates: &[200], queue_ms },
        experiment,
        stacks,
    };
    let lossy = |name, rates, loss| case(name, rates, Experiment::Bulk(loss), &[Senic, Mptcp]);
    let clean =
        |name, rates| case(name, rates, Experiment::Bulk([0.0; 2]), &[Senic, SenicTcp, Tcp, Mptcp]);
    match scenario {
        Scenario::Rails => vec![
            clean("2x500", &[500, 500]),
            clean("4x250", &[250; 4]),
            clean("800+200", &[800, 200]),
            lossy("900+10", &[900, 10], [0.0; 2]),
            lossy("900", &[900], [0.0; 2]),
        ],
        Scenario::Loss => vec![
            lossy("none", &[500, 500], [0.0; 2]),
            lossy("both-1%", &[500, 500], [0.01; 2]),
            lossy("one-50%", &[500, 500], [0.0, 0.5]),
            lossy("one-rail", &[500], [0.0; 2]),
        ],
        Scenario::Failover => vec![
            case("silent", &[500, 500], Experiment::Cut, &[Senic, Mptcp]),
            case("blackhole", &[500, 500], Experiment::BlackHole, &[Senic]),
        ],
        Scenario::Sharing => vec![
            case("ping", &[500, 500], Experiment::Ping, &[Senic, Tcp]),
            case("rival", &[500], Experiment::Competitor(Tcp), &[Senic, Tcp]),
            case("rival-cubic", &[500], Experiment::Competitor(Cubic), &[Senic]),
        ],
        Scenario::Crowded => vec![
            crowded(
                "32-flows",
                2,
                10,
                Experiment::Flows(32),
                &[TcpInTunnel, CubicInTunnel, Tcp, Cubic],
            ),
            crowded("cubic-1ms", 2, 1, Experiment::Competitor(Cubic), &[Senic]),
            crowded("cubic-30ms", 2, 30, Experiment::Competitor(Cubic), &[Senic]),
            crowded("cubic-100ms", 2, 100, Experiment::Competitor(Cubic), &[Senic]),
            crowded("8-senders", 9, 2, Experiment::Incast, &[Senic, Cubic]),
            crowded("alone-100ms", 2, 100, Experiment::Queue, &[Senic, Cubic]),
        ],
        _ => Vec::new(),
    }
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let (cores, mut measurements) = (testbed.cores, Vec::new());
    // TCP takes seconds to fill a deep queue, so a crowded rail gets longer rounds, and fewer.
    let effort = match scenario {
        Scenario::Crowded => {
            Effort { shaped_round: 4 * effort.shaped_round, rounds: effort.rounds - 2, ..effort }
        }
        _ => effort,
    };
    for case in cases(scenario).into_iter().filter(|case| selection.has_case(case.name)) {
        let lab = testbed.shaped(case.shaping)?;
        let is_too_slow = |stack| {
            scenario == Scenario::Crowded
                && !effort.tunes_each_case
                && matches!(stack, Stack::Cubic | Stack::CubicInTunnel)
        };
        let stacks: Vec<_> = case
            .stacks
            .iter()
            .filter(|&&stack| selection.has_system(stack.name()) && !is_too_slow(stack))
            .collect();
        let rounds = effort.interleave(scenario, case.name, &stacks, |&&stack| {
            if scenario == Scenario::Crowded {
                lab.switch()?.copy_tcp_to(1, 0)?;
            }
            let outcome = RunningStack::start(stack, lab, cores)
                .and_then(|running| case.experiment.run(&running, effort.shaped_round));
            (0..case.shaping.rates.len()).try_for_each(|rail| lab.switch()?.set_loss(rail, 0.0))?;
            outcome.context(stack.name())
        })?;
        for (stack, rounds) in stacks.into_iter().zip(rounds) {
            measurements.extend(Measurement::all(
                scenario,
                case.name,
                stack.name(),
                case.experiment.metrics(),
                &rounds,
                "",
            ));
        }
    }
    Ok(measurements)
}
