//! `senicctl send`.

use std::fs::File;
use std::io::{self, Read, Seek};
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
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    // Unlike `Stdin`, a file reads straight into the ring.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let options =
        arguments.window.map_or(Options::default(), |size| Options::default().window(size.0));
    let (mut reader, mut writer) =
        client.connect_with(&arguments.peer, arguments.port, &options)?.split();
    let progress = progress_bar(&input)?;

    // Stdin may stall for good, so a second thread reports the channel's failure meanwhile. Once
    // all is written, only the listener's word counts.
    let (events, event) = mpsc::channel();
    let (failures, bar) = (events.clone(), progress.clone());
    thread::spawn(move || events.send(copy(input, &mut writer, &bar).map(|()| writer)));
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

fn copy(mut input: File, writer: &mut Writer, progress: &ProgressBar) -> anyhow::Result<()> {
    loop {
        let mut read = Ok(0);
        writer.write_in_place(|space| {
            read = input.read(space);
            Ok(*read.as_ref().unwrap_or(&0))
        })?;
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
