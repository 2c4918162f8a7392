//! The side of a copy that sends files. Every receiver gets the plan and the digests from the sender itself.
//! Only the data passes along a chain, so a node in the chain can neither add a file nor change one.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use indicatif::ProgressBar;

use super::digest::{Algorithm, Digest};
use super::protocol::{
    Answer, BLOCK_BYTES, Block, BlockBuffer, Entry, Kind, Link, Order, Report, malformed,
};
use super::root::extents;
use super::tree::{Tree, changed, check_unchanged};

/// How many entries a plan has. With the longest paths and links, that is 8 MiB.
const PLAN_ENTRIES: usize = 1024;

/// A node that receives.
pub(super) struct Target {
    pub(super) name: String,
    pub(super) link: Link,
    /// The node gets the data from another one.
    pub(super) is_relayed_to: bool,
    /// The answer that has ended the node's part, if it came in place of another.
    pub(super) last_answer: Option<Answer>,
}

impl Target {
    pub(super) fn new(name: &str, link: Link) -> Self {
        Self { name: name.into(), link, is_relayed_to: false, last_answer: None }
    }

    /// Reads an answer, and fails if it says that the node has stopped.
    pub(super) fn answer(&mut self) -> io::Result<Answer> {
        match self.link.receive()? {
            last @ (Answer::Failed(_) | Answer::Interrupted(_)) => {
                self.last_answer = Some(last);
                Err(io::ErrorKind::ConnectionAborted.into())
            }
            answer => Ok(answer),
        }
    }
}

pub(super) struct Sender<'a> {
    tree: &'a Tree<'a>,
    targets: &'a mut [Target],
    progress: &'a ProgressBar,
    buffer: Box<BlockBuffer>,
    /// The errors in listing and reading the sources.
    report: Report,
}

impl<'a> Sender<'a> {
    pub(super) fn new(
        tree: &'a Tree,
        targets: &'a mut [Target],
        progress: &'a ProgressBar,
    ) -> Self {
        let report = Report { errors: tree.report.errors.clone(), ..Report::default() };
        Self { tree, targets, progress, buffer: BlockBuffer::new(), report }
    }

    /// Sends what the targets lack, and returns the errors of the sources. Each target's report follows on its
    /// link. Fails if any channel does.
    pub(super) fn run(mut self) -> io::Result<Vec<String>> {
        self.order(&Order::Total(self.tree.total_bytes()))?;
        for plan in self.tree.entries.chunks(PLAN_ENTRIES) {
            for (index, (listed, start)) in plan.iter().zip(self.ask_for_needs(plan)?).enumerate() {
                let before = self.progress.position();
                if let Some(start) = start.filter(|_| matches!(listed.0.kind, Kind::File { .. })) {
                    self.send_file(listed, index, start)?;
                }
                self.progress.set_position(before.saturating_add(listed.0.size()));
            }
        }
        self.order(&Order::Finish(self.report.errors.clone()))?;
        self.targets.iter_mut().try_for_each(|target| target.link.writer.flush())?;
        Ok(self.report.errors)
    }

    /// The lowest offset from which any target needs each entry.
    fn ask_for_needs(&mut self, plan: &[(Entry, usize)]) -> io::Result<Vec<Option<u64>>> {
        let order = Order::Plan(plan.iter().map(|(entry, _)| entry.clone()).collect());
        // A node that is relayed to reads the plan only once it has the data that waits in another's buffer.
        self.targets.iter_mut().try_for_each(|target| target.link.writer.flush())?;
        self.targets.iter_mut().try_for_each(|target| target.link.send(&order))?;
        let mut starts = vec![None; plan.len()];
        for target in &mut *self.targets {
            let Answer::Needs(needs) = target.answer()? else { return Err(malformed()) };
            for (start, need) in starts.iter_mut().zip(needs) {
                *start = need.into_iter().chain(*start).min();
            }
        }
        Ok(starts)
    }

    fn send_file(
        &mut self,
        listed @ (entry, _): &(Entry, usize),
        index: usize,
        start: u64,
    ) -> io::Result<()> {
        let (file, stat) = match self.tree.open_file(listed) {
            Ok(opened) => opened,
            Err(cause) => {
                self.report.add_error(&entry.path, cause);
                return Ok(());
            }
        };
        let has_chain = self.targets.iter().any(|target| target.is_relayed_to);
        let algorithm = if has_chain { Algorithm::Blake3 } else { Algorithm::Xxh3 };
        self.order(&Order::File { index, start, algorithm })?;
        let mut digest = Digest::new(algorithm);
        let read = self.send_blocks(&file, (start, entry.size()), &mut digest)?;
        digest.add(Block::default(), &[]);
        self.send_data(Block::default(), 0)?;
        let checked = read.and_then(|()| check_unchanged(&file, &stat));
        let digest = checked
            .map_err(|cause| self.report.add_error(&entry.path, cause))
            .ok()
            .map(|()| digest.finish());
        self.order(&Order::End(digest))
    }

    /// The outer error is a channel's, and the inner one the file's.
    fn send_blocks(
        &mut self,
        file: &File,
        (start, size): (u64, u64),
        digest: &mut Digest,
    ) -> io::Result<io::Result<()>> {
        let (before, start) = (self.progress.position(), start.min(size));
        for extent in extents(file, 0..start).chain(extents(file, start..size)) {
            let extent = match extent {
                Ok(extent) => extent,
                Err(cause) => return Ok(Err(cause)),
            };
            for offset in extent.clone().step_by(BLOCK_BYTES) {
                let block @ Block { len, .. } =
                    Block { offset, len: (extent.end - offset).min(BLOCK_BYTES as u64) as usize };
                if let Err(cause) = file.read_exact_at(&mut self.buffer.0[..len], offset) {
                    return Ok(Err(if cause.kind() == io::ErrorKind::UnexpectedEof {
                        changed()
                    } else {
                        cause
                    }));
                }
                digest.add(block, &self.buffer.0[..len]);
                self.send_data(block, if offset < start { 0 } else { len })?;
                self.progress.set_position(before.saturating_add(offset));
            }
        }
        Ok(Ok(()))
    }

    /// Sends a block's header, and the first `len` bytes of the buffer.
    fn send_data(&mut self, block: Block, len: usize) -> io::Result<()> {
        self.targets.iter_mut().filter(|target| !target.is_relayed_to).try_for_each(|target| {
            target.link.writer.write_all(&block.to_bytes())?;
            target.link.writer.write_all(&self.buffer.0[..len])
        })
    }

    /// A node that is relayed to needs each order at once, or it would hold up the data that follows.
    fn order(&mut self, order: &Order) -> io::Result<()> {
        self.targets.iter_mut().try_for_each(|Target { link, is_relayed_to, .. }| {
            match is_relayed_to {
                true => link.send(order),
                false => link.queue(order),
            }
        })
    }
}
