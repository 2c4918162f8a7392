//! `senicctl listen`.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;

use anyhow::Context;
use senic::{Client, Listener};

use crate::daemon::remark;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    port: u16,
    /// Refuse all peers but these
    #[arg(long, value_name = "PEER", value_delimiter = ',')]
    from: Vec<String>,
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    // `Stdout` would hold bytes back until a line ends.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let Arguments { port, from } = arguments;
    let mut channel = listen(client, *port, from)?.accept()?;
    let name = channel.peer_user().map(|name| format!(" ({name})")).unwrap_or_default();
    let user = channel.peer_uid().map(|id| format!(", user {id}{name}")).unwrap_or_default();
    remark(format_args!("accepted a channel from {}{user}", channel.peer()));
    // The sender succeeds when this has seen the end, and so after the last byte is written out.
    while let bytes @ [_, ..] = channel.fill_buf()? {
        output.write_all(bytes).context("cannot write to stdout")?;
        let len = bytes.len();
        channel.consume(len);
    }
    Ok(channel.shutdown()?)
}

/// For all peers, if `from` names none.
pub(crate) fn listen(client: &Client, port: u16, from: &[String]) -> io::Result<Listener> {
    if from.is_empty() { client.listen(port) } else { client.listen_from(port, from) }
}
