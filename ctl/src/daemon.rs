//! Requests to the daemon, and what comes back.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;

use anyhow::Context;
use senic::Client;
use senic_ipc::admin::Admin;
use senic_ipc::control::{Connection, Reply, Request, read_document};
use serde::de::DeserializeOwned;

#[derive(Default, clap::Args)]
pub(crate) struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub(crate) json: bool,
}

/// Says something to the user. With nobody there to hear it, the work goes on.
pub(crate) fn remark(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "senicctl: {}", senic_config::plain(text));
}

pub(crate) fn administer(client: &Client, command: Admin) -> anyhow::Result<()> {
    finish(&client.ask(&Request::Admin(command))?)
}

/// Waits until the request has been carried out.
pub(crate) fn finish(connection: &Connection) -> anyhow::Result<()> {
    if let (Reply::Done { warning: Some(warning) }, _) = connection.reply()? {
        remark(format_args!("warning: {warning}"));
    }
    Ok(())
}

fn document(client: &Client, request: &Request) -> anyhow::Result<OwnedFd> {
    client.ask(request)?.reply()?.1.pop().context("senicd gave an unexpected reply")
}

pub(crate) fn fetch<T: DeserializeOwned>(client: &Client, request: &Request) -> anyhow::Result<T> {
    Ok(read_document(document(client, request)?)?)
}

/// Prints the document that answers the request.
pub(crate) fn print<T: DeserializeOwned>(
    client: &Client,
    request: &Request,
    format: &Format,
    show: impl FnOnce(&mut dyn Write, &T) -> io::Result<()>,
) -> anyhow::Result<()> {
    let (document, mut out) = (document(client, request)?, BufWriter::new(io::stdout().lock()));
    if format.json {
        // As it came, with any fields that a newer daemon has added.
        io::copy(&mut File::from(document), &mut out)?;
        writeln!(out)?;
    } else {
        show(&mut out, &read_document(document)?)?;
    }
    Ok(out.flush()?)
}
