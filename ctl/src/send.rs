//! `senicctl send`: copies stdin to a channel, and waits until the listener has read it all.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use senic::{Client, Options, Writer};

use crate::progress;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    peer: String,
    port: u16,
    /// Bytes that may be in flight, from 4KiB to 512MiB [default: the daemon's]
    #[arg(long, value_name = "SIZE")]
    window: Option<ByteSize>,
    /// Whether to tune the channel for throughput or for latency
    #[arg(long, value_enum, default_value_t = Class::Bulk)]
    class: Class,
    /// Send everything on two paths
    #[arg(long)]
    redundant: bool,
    /// Never resend: each read from stdin, of 16 KiB at most, arrives whole or not at all
    #[arg(long)]
    unreliable: bool,
    /// How the bytes are protected on the wire
    #[arg(long, value_enum, default_value_t = Protection::Encrypt)]
    protection: Protection,
    /// Keep to the rails of this group in the configuration
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Class {
    /// Fill all rails
    Bulk,
    /// Go first, by the fastest path
    Latency,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Protection {
    /// Secret and tamper-proof
    Encrypt,
    /// Readable, but tamper-proof; the peer must allow it for the port
    Authenticate,
}

/// Bytes in the longest unreliable message. One lost packet loses the whole message.
const MAX_UNRELIABLE_MESSAGE: usize = 16 << 10;

impl Arguments {
    fn options(&self) -> Options {
        let class = match self.class {
            Class::Bulk => senic::Class::Bulk,
            Class::Latency => senic::Class::Latency,
        };
        let protection = match self.protection {
            Protection::Encrypt => senic::Protection::Encrypt,
            Protection::Authenticate => senic::Protection::Authenticate,
        };
        let options = Options::default()
            .protection(protection)
            .class(class)
            .redundant(self.redundant)
            .unreliable(self.unreliable);
        let options = self.window.into_iter().fold(options, |options, size| options.window(size.0));
        self.group.iter().fold(options, |options, name| options.group(name))
    }
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    // Unlike `Stdin`, a `File` has no buffer, and so reads straight into the channel's send ring.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (options, unreliable) = (arguments.options(), arguments.unreliable);
    let (mut reader, mut writer) =
        client.connect_with(&arguments.peer, arguments.port, &options)?.split();
    let progress = progress::start(bytes_left(&input)?)?;

    // A read from stdin may block for ever, so a second thread watches for the channel's failure.
    // Once everything is written, only the listener's confirmation decides the outcome.
    let (result_sender, result_receiver) = mpsc::channel();
    let (failure_sender, bar) = (result_sender.clone(), progress.clone());
    thread::spawn(move || {
        result_sender.send(copy(input, &mut writer, unreliable, &bar).map(|()| writer))
    });
    thread::spawn(move || {
        io::copy(&mut reader, &mut io::sink())
            .map_err(|error| failure_sender.send(Err(explain(error))))
    });
    let outcome = result_receiver.recv()?.and_then(|mut writer| Ok(writer.finish()?));
    progress::end(&progress);
    outcome
}

/// Copies `input` to the channel until the input ends.
fn copy(
    mut input: File,
    writer: &mut Writer,
    unreliable: bool,
    progress: &ProgressBar,
) -> anyhow::Result<()> {
    // An unreliable message goes through this buffer. If it were read straight into the ring, the
    // ring's wrap-around would split one read into two messages.
    let mut message = vec![0; MAX_UNRELIABLE_MESSAGE.min(writer.max_message())];
    loop {
        let mut read = Ok(0);
        let mut fill = |space: &mut [u8]| {
            read = input.read(space);
            *read.as_ref().unwrap_or(&0)
        };
        if unreliable {
            let len = fill(&mut message);
            writer.write_all(&message[..len])?;
        } else {
            writer.write_in_place(|space| Ok(fill(space)))?;
        }
        match read.context("cannot read stdin")? {
            0 => return Ok(()),
            len => progress.inc(len as u64),
        }
    }
}

/// Rewords the channel's read error for the user.
fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => anyhow!("the listener went away before reading everything"),
        _ => error.into(),
    }
}

/// How many bytes are left of `input`, if it is a file.
fn bytes_left(mut input: &File) -> io::Result<Option<u64>> {
    let file = Some(input.metadata()?).filter(|metadata| metadata.is_file());
    file.map(|file| Ok(file.len().saturating_sub(input.stream_position()?))).transpose()
}
