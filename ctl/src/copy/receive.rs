//! The side of a copy that receives files, and passes their data on to the next node of a chain.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use indicatif::ProgressBar;
use senic::{Channel, Client, Listener};

use super::destination::Destination;
use super::digest::{Algorithm, Digest};
use super::partial::Partial;
use super::protocol::{
    Answer, BLOCK_BYTES, Block, BlockBuffer, Entry, Link, Order, RELAY_GREETING, Report, Token,
    malformed, read_array, shown,
};

/// How long two nodes of a chain wait for each other at its start.
const RELAY_TIMEOUT: Duration = Duration::from_secs(10);

/// Each node of a chain delays the data by the time that this many bytes take.
const RELAY_BYTES: usize = 64 << 10;

/// A large file is synced in steps, since one long sync at its end would look like a node that has stalled.
const SYNC_EVERY_BYTES: u64 = 1 << 30;

/// Why receiving has stopped early.
pub(super) enum Stop {
    /// This node's files cannot be written.
    Failed(String),
    /// A channel has failed.
    Interrupted(io::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Interrupted(error)
    }
}

pub(super) struct Receiver<'a> {
    link: &'a mut Link,
    destination: &'a mut Destination,
    progress: &'a ProgressBar,
    /// `None` if this side takes no part in a chain.
    client: Option<&'a Client>,
    /// Where the node before this one will connect, until it has.
    listener: Option<(Listener, Token)>,
    /// The channel that the data comes on, unless that is `link`.
    upstream: Option<Channel>,
    downstream: Option<Channel>,
    /// The entries of the last plan, each with the offset from which this node needs it.
    plan: Vec<(Entry, Option<u64>)>,
    buffer: Box<BlockBuffer>,
}

/// A file whose blocks are coming in.
struct Incoming {
    partial: Partial,
    digest: Digest,
    /// What an earlier copy has left has data where the source has a hole.
    is_stale: bool,
}

impl<'a> Receiver<'a> {
    pub(super) fn new(
        link: &'a mut Link,
        destination: &'a mut Destination,
        progress: &'a ProgressBar,
        client: Option<&'a Client>,
    ) -> Self {
        let (listener, upstream, downstream, plan) = Default::default();
        let buffer = BlockBuffer::new();
        Self { link, destination, progress, client, listener, upstream, downstream, plan, buffer }
    }

    /// Returns this side's report and the sender's errors. Even after a failure, the whole files get their names.
    pub(super) fn run(mut self) -> Result<(Report, Vec<String>), Stop> {
        let senders_errors =
            self.follow_orders().inspect_err(|_| _ = self.destination.publish())?;
        let report = self.destination.finish().map_err(|cause| Stop::Failed(cause.to_string()))?;
        Ok((report, senders_errors))
    }

    fn follow_orders(&mut self) -> Result<Vec<String>, Stop> {
        loop {
            match self.link.receive()? {
                Order::Listen { from } => {
                    let listener = self
                        .client
                        .and_then(|client| client.listen_with(None, Some(vec![from])).ok());
                    self.listener = listener.map(|listener| (listener, rand::random()));
                    let place =
                        self.listener.as_ref().map(|(listener, token)| (listener.port(), *token));
                    self.link.send(&Answer::Listening(place))?;
                }
                Order::Relay { to, port, token, timeout } => {
                    self.start_relay(&to, port, token, timeout)?
                }
                Order::Accept { timeout } => self.upstream = Some(self.accept_upstream(timeout)?),
                Order::Total(bytes) => self.progress.set_length(bytes),
                Order::Plan(entries) => self.on_plan(entries)?,
                Order::File { index, start, algorithm } => {
                    self.receive_file(index, start, algorithm)?
                }
                Order::End(_) => return Err(malformed().into()),
                Order::Finish(errors) => return Ok(errors),
            }
        }
    }

    fn start_relay(
        &mut self,
        to: &str,
        port: u16,
        token: Token,
        timeout: Duration,
    ) -> io::Result<()> {
        let channel =
            self.client.and_then(|client| client.connect_with(to, port, &super::options()).ok());
        self.link.send(&Answer::Relaying(channel.is_some()))?;
        let Some(mut channel) = channel else { return Ok(()) };
        channel.set_timeout(Some(RELAY_TIMEOUT));
        // The sender must not be able to make this node write to a listener of any other kind.
        if read_array(&mut channel)? != *RELAY_GREETING {
            return Err(malformed());
        }
        channel.set_timeout(Some(timeout));
        self.downstream.insert(channel).write_all(&token)
    }

    fn accept_upstream(&mut self, timeout: Duration) -> io::Result<Channel> {
        let (mut listener, token) = self.listener.take().ok_or_else(malformed)?;
        listener.set_timeout(Some(RELAY_TIMEOUT));
        let mut channel = listener.accept()?;
        channel.set_timeout(Some(RELAY_TIMEOUT));
        channel.write_all(RELAY_GREETING)?;
        let has_token = read_array(&mut channel)? == token;
        channel.set_timeout(Some(timeout));
        has_token.then_some(channel).ok_or_else(malformed)
    }

    fn on_plan(&mut self, entries: Vec<Entry>) -> Result<(), Stop> {
        self.plan.clear();
        for entry in entries {
            let planned = self.destination.plan(&entry);
            let need = planned.or_else(|cause| self.on_error(&entry, &cause).map(|()| None))?;
            self.progress.inc(need.map_or(entry.size(), |_| 0));
            self.plan.push((entry, need));
        }
        Ok(self.link.send(&Answer::Needs(self.plan.iter().map(|&(_, need)| need).collect()))?)
    }

    /// Reads a file's blocks, and stores them if this node needs the file.
    fn receive_file(&mut self, index: usize, start: u64, algorithm: Algorithm) -> Result<(), Stop> {
        let (entry, need) = self.plan.get(index).cloned().ok_or_else(malformed)?;
        let opened = need.map(|need| match start <= need {
            true => self.destination.open_file(&entry, start),
            false => Err(malformed()),
        });
        let opened =
            opened.transpose().or_else(|cause| self.on_error(&entry, &cause).map(|()| None))?;
        let mut file = opened.map(|partial| Incoming {
            partial,
            digest: Digest::new(algorithm),
            is_stale: false,
        });
        let mut end = 0;
        loop {
            let mut header = [0; 12];
            read_data(self.upstream.as_mut(), self.link, &mut self.downstream, &mut header)?;
            let block @ Block { offset, len } = Block::from_bytes(header);
            let hole = end..if len == 0 { start } else { offset.min(start) };
            if len > BLOCK_BYTES
                || len > 0 && (offset < end || offset.saturating_add(len as u64) > entry.size())
            {
                return Err(malformed().into());
            }
            let bytes = &mut self.buffer.0[..len];
            if offset >= start {
                read_data(self.upstream.as_mut(), self.link, &mut self.downstream, bytes)?;
            }
            let stored = file.as_mut().map(|file| file.store(hole, block, offset < start, bytes));
            if let Some(Err(cause)) = stored {
                file.take().inspect(|file| file.partial.discard());
                self.on_error(&entry, &cause)?;
            }
            if len == 0 {
                break;
            }
            self.progress
                .inc(offset + len as u64 - std::mem::replace(&mut end, offset + len as u64));
        }
        self.progress.inc(entry.size() - end);
        let Order::End(digest) = self.link.receive()? else { return Err(malformed().into()) };
        file.map_or(Ok(()), |file| self.complete(&entry, file, digest, (start, end)))
    }

    /// Checks a file against the sender's digest. Its bytes from `start` to `end` have just come.
    fn complete(
        &mut self,
        entry: &Entry,
        Incoming { partial, digest, is_stale }: Incoming,
        expected: Option<[u8; 32]>,
        (start, end): (u64, u64),
    ) -> Result<(), Stop> {
        let outcome = match expected {
            Some(expected) if expected == digest.finish() && !is_stale => match partial
                .complete(entry, end)
            {
                Ok(()) => {
                    let added = self.destination.add_whole(entry, partial);
                    return added.map_err(|cause| Stop::Failed(format!("cannot sync: {cause}")));
                }
                Err(cause) => self.on_error(entry, &cause),
            },
            Some(_) if start == 0 => {
                self.on_error(entry, &io::Error::other("its checksum is wrong"))
            }
            _ => {
                self.destination.report.needs_another_pass |= expected.is_some();
                Ok(())
            }
        };
        partial.discard();
        outcome
    }

    /// Records an error about one entry. One that would hit all the others too ends the copy.
    fn on_error(&mut self, entry: &Entry, cause: &io::Error) -> Result<(), Stop> {
        use ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        if matches!(cause.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem) {
            return Err(Stop::Failed(format!("{}: {cause}", shown(&entry.path))));
        }
        self.destination.report.add_error(&entry.path, cause);
        Ok(())
    }
}

/// Fills `bytes` with the next data, and passes each piece on as it arrives.
fn read_data(
    upstream: Option<&mut Channel>,
    link: &mut Link,
    downstream: &mut Option<Channel>,
    bytes: &mut [u8],
) -> io::Result<()> {
    let reader = upstream.map_or(&mut link.reader, Channel::reader);
    bytes.chunks_mut(RELAY_BYTES).try_for_each(|piece| {
        reader.read_exact(piece)?;
        downstream.iter_mut().try_for_each(|channel| channel.write_all(piece))
    })
}

impl Incoming {
    /// Writes a block, or reads it into `bytes` if an earlier copy has left it. That copy must have left
    /// nothing in `hole`.
    fn store(
        &mut self,
        hole: Range<u64>,
        block: Block,
        is_there: bool,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        self.is_stale |= !self.partial.is_zero(hole)?;
        match is_there {
            true => self.partial.file.read_exact_at(bytes, block.offset)?,
            false => self.partial.file.write_all_at(bytes, block.offset)?,
        }
        if !is_there && block.offset % SYNC_EVERY_BYTES + block.len as u64 >= SYNC_EVERY_BYTES {
            self.partial.file.sync_data()?;
        }
        self.digest.add(block, bytes);
        Ok(())
    }
}
