//! The scenarios `rails`, `loss`, `failover` and `sharing`. Their rails are rate-limited (shaped),
//! so that the network is the bottleneck and not the cores.

mod experiment;
mod flow;
mod stack;

use anyhow::{Context, Result};

use self::experiment::Experiment;
use self::stack::{RunningStack, Stack};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::Testbed;

/// One experiment on one set of rails.
struct Case {
    name: &'static str,
    /// Each rail's rate, in Mb/s.
    rates: &'static [u32],
    experiment: Experiment,
    /// The systems that the case compares.
    stacks: &'static [Stack],
}

fn cases(scenario: Scenario) -> Vec<Case> {
    use Stack::{Mptcp, Senic, SenicTcp, Tcp};
    let case = |name, rates, experiment, stacks| Case { name, rates, experiment, stacks };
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
            case("rival-cubic", &[500], Experiment::Competitor(Stack::Cubic), &[Senic]),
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
    for case in cases(scenario).into_iter().filter(|case| selection.has_case(case.name)) {
        let lab = testbed.shaped(case.rates)?;
        let stacks: Vec<_> =
            case.stacks.iter().filter(|stack| selection.has_system(stack.name())).collect();
        let rounds = effort.interleave(scenario, case.name, &stacks, |&&stack| {
            let outcome = RunningStack::start(stack, lab, cores)
                .and_then(|running| case.experiment.run(&running, effort.shaped_round));
            (0..case.rates.len()).try_for_each(|rail| lab.switch()?.set_loss(rail, 0.0))?;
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
