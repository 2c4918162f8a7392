//! `senicctl jobs`: lists the processes that have channels or endpoints, and how each waits for messages.

use std::io::{self, Write};

use senic::Client;
use senic_ipc::control::Request;
use senic_ipc::jobs::{Job, Jobs};

use crate::daemon::{self, Format};
use crate::table;

pub(crate) fn run(client: &Client, format: &Format) -> anyhow::Result<()> {
    daemon::print(client, &Request::Jobs, format, show)
}

fn show(
    out: &mut dyn Write,
    Jobs { policy, fallback, wake_up_us, jobs, .. }: &Jobs,
) -> io::Result<()> {
    let why = fallback.as_ref().map(|why| format!(", since {why}")).unwrap_or_default();
    writeln!(out, "policy {policy}{why}; a wake-up takes {wake_up_us:.1} µs\n")?;
    let titles = [
        "command",
        "sleeps",
        "pid",
        "unread",
        "arrival s",
        "spin µs",
        "spun s",
        "slept s",
        "boosts",
        "endpoints",
    ];
    table::write(out, titles, 2, jobs.iter().map(row))
}

fn row(job: &Job) -> [String; 10] {
    [
        job.command.escape_debug().to_string(),
        if job.asleep { "yes" } else { "no" }.into(),
        job.pid.to_string(),
        job.unread.to_string(),
        job.last_arrival_s_ago.map_or("none".into(), |ago| format!("-{ago:.3}")),
        job.spin_us.map_or("always".into(), |spin| format!("{spin:.0}")),
        format!("{:.3}", job.spun_s),
        format!("{:.3}", job.slept_s),
        job.boosts.to_string(),
        job.endpoints.to_string(),
    ]
}
