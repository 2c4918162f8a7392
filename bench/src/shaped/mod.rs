//! The scenarios on several shaped rails, where the network is the limit and not the cores.

mod exercise;
mod flow;
mod stack;

use anyhow::{Context, Result};

use self::exercise::Exercise;
use self::stack::{Running, Stack};
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Figure;
use crate::testbed::Testbed;

struct Case {
    name: &'static str,
    /// Each rail's, in Mb/s.
    rates: &'static [u32],
    exercise: Exercise,
    stacks: &'static [Stack],
}

fn cases(scenario: Scenario) -> Vec<Case> {
    use Stack::{Mptcp, Senic, SenicTcp, Tcp};
    let case = |name, rates, exercise, stacks| Case { name, rates, exercise, stacks };
    let lossy = |name, rates, loss| case(name, rates, Exercise::Bulk(loss), &[Senic, Mptcp]);
    let clean =
        |name, rates| case(name, rates, Exercise::Bulk([0.0; 2]), &[Senic, SenicTcp, Tcp, Mptcp]);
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
            case("silent", &[500, 500], Exercise::Cut, &[Senic, Mptcp]),
            case("blackhole", &[500, 500], Exercise::BlackHole, &[Senic]),
        ],
        Scenario::Sharing => vec![
            case("ping", &[500, 500], Exercise::Ping, &[Senic, Tcp]),
            case("rival", &[500], Exercise::Rival(Tcp), &[Senic, Tcp]),
            case("rival-cubic", &[500], Exercise::Rival(Stack::Cubic), &[Senic]),
        ],
        _ => Vec::new(),
    }
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Figure>> {
    let (cores, mut figures) = (testbed.cores, Vec::new());
    for case in cases(scenario).into_iter().filter(|case| selection.has_case(case.name)) {
        let lab = testbed.shaped(case.rates)?;
        let stacks: Vec<_> =
            case.stacks.iter().filter(|stack| selection.has_system(stack.name())).collect();
        let rounds = effort.alternate(scenario, case.name, &stacks, |&&stack| {
            let outcome = Running::start(stack, lab, cores)
                .and_then(|running| case.exercise.run(&running, effort.shaped_round));
            (0..case.rates.len()).try_for_each(|rail| lab.switch()?.set_loss(rail, 0.0))?;
            outcome.context(stack.name())
        })?;
        for (stack, rounds) in stacks.into_iter().zip(rounds) {
            figures.extend(Figure::all(
                scenario,
                case.name,
                stack.name(),
                case.exercise.metrics(),
                &rounds,
                "",
            ));
        }
    }
    Ok(figures)
}
