//! `senicctl listen`: accepts one channel, and copies its bytes to stdout.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;

use anyhow::Context;
use senic::{Client, Reader};

use crate::accept;
use crate::daemon::print_notice;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    port: u16,
    /// Accept channels only from these peers
    #[arg(long, value_name = "PEER", value_delimiter = ',')]
    from: Vec<String>,
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    let Arguments { port, from } = arguments;
    let mut channel = accept::listen(client, *port, from)?.accept()?;
    let name = channel.peer_user().map(|name| format!(" ({name})")).unwrap_or_default();
    let user = channel.peer_uid().map(|id| format!(", user {id}{name}")).unwrap_or_default();
    print_notice(format_args!("accepted a channel from {}{user}", channel.peer()));
    copy_to_stdout(channel.reader())?;
    Ok(channel.shutdown()?)
}

/// Copies a stream to stdout until its clean end.
pub(crate) fn copy_to_stdout(reader: &mut Reader) -> anyhow::Result<()> {
    // `Stdout` would hold bytes back until a line ends.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // The sender succeeds only once this loop has read the end of the stream, which is after the
    // last byte has been written to stdout.
    while let bytes @ [_, ..] = reader.fill_buf()? {
        output.write_all(bytes).context("cannot write to stdout")?;
        let len = bytes.len();
        reader.consume(len);
    }
    Ok(())
}
