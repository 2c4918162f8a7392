//! Sends requests to the daemon, and prints its replies.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use senic::Client;
use senic_ipc::admin::Admin;
use senic_ipc::control::{Connection, Reply, Request, read_document};
use serde::de::DeserializeOwned;

// The `--json` flag, which several commands share.
#[derive(Default, clap::Args)]
pub(crate) struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub(crate) json: bool,
}

/// Prints a line to stderr. A write error is ignored, so that a closed stderr does not stop the
/// command.
pub(crate) fn print_notice(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "senicctl: {}", senic_config::plain(text));
}

/// Sends an administrative command, and waits until the daemon has carried it out.
pub(crate) fn administer(client: &Client, command: Admin) -> anyhow::Result<()> {
    administer_in_parts(client, [command])
}

/// Sends administrative commands on one connection, each when the daemon has carried out the last.
pub(crate) fn administer_in_parts(
    client: &Client,
    commands: impl IntoIterator<Item = Admin>,
) -> anyhow::Result<()> {
    let mut requests = commands.into_iter().map(Request::Admin);
    let Some(first) = requests.next() else { return Ok(()) };
    let connection = client.ask(&first)?;
    wait_until_done(&connection)?;
    requests.try_for_each(|request| {
        connection.ask(&request)?;
        wait_until_done(&connection)
    })
}

/// Waits until the daemon has carried out the connection's last request, and prints any summary
/// and warning.
fn wait_until_done(connection: &Connection) -> anyhow::Result<()> {
    if let (Reply::Done { warning, summary }, _) = connection.reply()? {
        summary.iter().for_each(print_notice);
        warning.iter().for_each(|warning| print_notice(format_args!("warning: {warning}")));
    }
    Ok(())
}

/// Sends a request, and returns the file descriptor of the JSON document that answers it.
fn document(client: &Client, request: &Request) -> anyhow::Result<OwnedFd> {
    client.ask(request)?.reply()?.1.pop().context("senicd gave an unexpected reply")
}

/// Sends a request, and parses the JSON document that answers it.
pub(crate) fn fetch<T: DeserializeOwned>(client: &Client, request: &Request) -> anyhow::Result<T> {
    Ok(read_document(document(client, request)?)?)
}

/// Prints the document that answers the request: as JSON with `--json`, and otherwise through
/// `show`.
pub(crate) fn print<T: DeserializeOwned>(
    client: &Client,
    request: &Request,
    format: &Format,
    show: impl FnOnce(&mut dyn Write, &T) -> io::Result<()>,
) -> anyhow::Result<()> {
    let (document, mut out) = (document(client, request)?, BufWriter::new(io::stdout().lock()));
    if format.json {
        // The document is copied unparsed, to keep any fields that a newer daemon has added.
        io::copy(&mut File::from(document), &mut out)?;
        writeln!(out)?;
    } else {
        show(&mut out, &read_document(document)?)?;
    }
    Ok(out.flush()?)
}

pub(crate) fn error_kind(error: &anyhow::Error) -> Option<io::ErrorKind> {
    error.downcast_ref().map(io::Error::kind)
}

/// Whether the error is `EPIPE`, and stdout is a pipe that has lost its reader.
pub(crate) fn is_about_closed_stdout(error: &anyhow::Error) -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    error.downcast_ref::<io::Error>().and_then(Errno::from_io_error) == Some(Errno::PIPE)
        && poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}
