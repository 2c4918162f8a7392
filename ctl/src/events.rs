//! `senicctl events`: prints what has happened to the node's rails, peers and paths, oldest first.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use senic::Client;
use senic_ipc::control::Request;
use senic_ipc::events::{Event, Events};

use crate::daemon::{self, Format};

pub(crate) fn run(client: &Client, format: &Format) -> anyhow::Result<()> {
    daemon::print(client, &Request::Events, format, show)
}

fn show(out: &mut dyn Write, Events { events, .. }: &Events) -> io::Result<()> {
    events.iter().try_for_each(|Event { time_ms, warning, text, .. }| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(*time_ms);
        let mark = if *warning { '!' } else { ' ' };
        writeln!(out, "{} {mark} {text}", humantime::format_rfc3339_millis(time))
    })
}
