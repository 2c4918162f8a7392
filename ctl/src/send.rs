//! `senicctl send`.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use senic::{Client, Options, Writer};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    peer: String,
    port: u16,
    /// Bytes that may be under way, from 4KiB to 512MiB [default: the daemon's]
    #[arg(long, value_name = "SIZE")]
    window: Option<ByteSize>,
    /// What to tune for
    #[arg(long, value_enum, default_value_t = Class::Bulk)]
    class: Class,
    /// Send everything on two paths
    #[arg(long)]
    redundant: bool,
    /// Never resend: each read from stdin, of 16 KiB at most, arrives whole or not at all
    #[arg(long)]
    unreliable: bool,
    /// What is done to the bytes on the wire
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

/// Bytes in an unreliable message. One lost packet costs all of them.
const UNRELIABLE_MESSAGE: usize = 16 << 10;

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
    // Unlike `Stdin`, a file reads straight into the ring.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (options, unreliable) = (arguments.options(), arguments.unreliable);
    let (mut reader, mut writer) =
        client.connect_with(&arguments.peer, arguments.port, &options)?.split();
    let progress = progress_bar(&input)?;

    // Stdin may stall for good, so a second thread reports the channel's failure meanwhile. Once
    // all is written, only the listener's word counts.
    let (events, event) = mpsc::channel();
    let (failures, bar) = (events.clone(), progress.clone());
    thread::spawn(move || events.send(copy(input, &mut writer, unreliable, &bar).map(|()| writer)));
    thread::spawn(move || {
        io::copy(&mut reader, &mut io::sink()).map_err(|error| failures.send(Err(explain(error))))
    });
    let outcome = event.recv()?.and_then(|mut writer| Ok(writer.finish()?));
    progress.abandon();
    if !progress.is_hidden() {
        eprintln!();
    }
    outcome
}

fn copy(
    mut input: File,
    writer: &mut Writer,
    unreliable: bool,
    progress: &ProgressBar,
) -> anyhow::Result<()> {
    // In place, the end of the ring would split a read into two messages.
    let mut message = vec![0; UNRELIABLE_MESSAGE.min(writer.max_message())];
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

fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => anyhow!("the listener went away before reading everything"),
        _ => error.into(),
    }
}

/// It shows only if stderr is a terminal.
fn progress_bar(mut input: &File) -> anyhow::Result<ProgressBar> {
    let file = Some(input.metadata()?).filter(|metadata| metadata.is_file());
    let (bar, template) = match file {
        Some(file) => (
            ProgressBar::new(file.len().saturating_sub(input.stream_position()?)),
            "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}
