//! `senicctl connect`: joins stdin and stdout to a channel, as ssh's `ProxyCommand` needs.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use senic::{Client, Writer};

use crate::listen::copy_to_stdout;

/// How often an idle sender checks whether the other side has closed the channel.
const CLOSE_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

#[derive(clap::Args)]
pub(crate) struct Arguments {
    peer: String,
    port: u16,
}

/// Succeeds when the other side's stream has ended cleanly, and stdin has ended too or the other side has
/// closed the channel.
pub(crate) fn run(client: &Client, Arguments { peer, port }: &Arguments) -> Result<()> {
    let (mut reader, writer) = client.connect(peer, *port)?.split();
    let (sender, outcomes) = mpsc::channel();
    let receiver = sender.clone();
    thread::spawn(move || sender.send(send_stdin(writer)));
    thread::spawn(move || {
        let close_stdout = |()| Ok(rustix::stdio::dup2_stdout(File::create("/dev/null")?)?);
        receiver.send(copy_to_stdout(&mut reader).and_then(close_stdout))
    });
    outcomes.iter().try_for_each(|outcome| outcome)
}

fn send_stdin(mut writer: Writer) -> Result<()> {
    // Unlike `Stdin`, a `File` has no buffer, and so reads straight into the channel's send ring.
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    loop {
        let is_readable =
            poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&CLOSE_CHECK_INTERVAL)) == Ok(1);
        match writer.write_in_place(|space| if is_readable { input.read(space) } else { Ok(0) }) {
            Ok(0) if is_readable => return Ok(writer.shutdown()?),
            // Whether that is a failure shows in how the other side's stream ends.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            outcome => _ = outcome.context("cannot send stdin")?,
        }
    }
}
