//! `senicctl listen`.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;

use anyhow::Context;
use senic::Client;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    port: u16,
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    // `Stdout` would hold bytes back until a line ends.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut channel = client.listen(arguments.port)?.accept()?;
    // The sender succeeds when this has seen the end, and so after the last byte is written out.
    while let bytes @ [_, ..] = channel.fill_buf()? {
        output.write_all(bytes).context("cannot write to stdout")?;
        let len = bytes.len();
        channel.consume(len);
    }
    Ok(channel.shutdown()?)
}
