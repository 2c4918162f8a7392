//! `senicctl cluster status`: asks every node what is wrong, by way of the local daemon, and prints the
//! causes that explain all of it.

mod blame;
mod causes;
mod probe;
mod survey;

use std::io::{self, IsTerminal, Write};

use senic::Client;
use senic_config::{name_some, plain};

use self::survey::Survey;
use crate::daemon::{Format, print_notice};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Load no path; slow and lossy rails then show only where they have lately carried traffic
    #[arg(long)]
    no_load: bool,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    let mut survey = Survey::take(client)?;
    if !arguments.no_load {
        let tested = Some(probe::test_rails(client, &survey));
        // The tests take a while, and may bring a fault to light.
        survey = Survey { tested, ..Survey::take(client)? };
    }
    survey.keep_what_lasts(client)?;
    let (problems, out) = (causes::find(&survey), &mut io::stdout().lock());
    let Survey { reports, too_old, .. } = &survey;
    if arguments.format.json {
        let document = serde_json::json!({
            "version": 1, "answered": reports.len(), "too_old": too_old, "problems": problems
        });
        return Ok(writeln!(out, "{document}")?);
    }
    problems.iter().try_for_each(|problem| writeln!(out, "{}", plain(&problem.text)))?;
    if !too_old.is_empty() {
        print_notice(format_args!("too old to be asked: {}", name_some(too_old)));
    }
    if problems.is_empty() && io::stderr().is_terminal() {
        print_notice(format_args!("{} nodes have answered, and nothing is wrong", reports.len()));
    }
    Ok(())
}
