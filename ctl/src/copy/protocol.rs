//! What `senicctl cp` and `senicctl serve` say to each other. `docs/copy.md` describes the order.
//!
//! A message is its length in four bytes and then its `postcard` encoding. A file's data is a series of
//! [`Block`]s, on the same channel or on one from the node before in a chain.

use std::io::{self, BufWriter, Read, Write};
use std::time::Duration;

use senic::{Channel, Reader, Writer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::digest::Algorithm;

/// What a client sends first, and a server answers with. It ends in the protocol's version.
pub(super) const GREETING: &[u8; 16] = b"senic copy v001\n";
/// What the next node in a chain sends first. A relay sends nothing to a listener that does not.
pub(super) const RELAY_GREETING: &[u8; 16] = b"senic relay 001\n";

const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// Bytes in a full block.
pub(super) const BLOCK_BYTES: usize = 256 << 10;

/// Small messages and blocks are gathered into writes of this size.
const WRITE_BYTES: usize = 64 << 10;

/// A file's name or path, which may have any bytes.
pub(super) type Name = Vec<u8>;

/// A secret by which a node knows the channel from the node before it.
pub(super) type Token = [u8; 16];

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The client sends the files or folders with these `names` to `path`.
    Put { path: Name, names: Vec<Name> },
    /// The `Put` with these fields has succeeded on all nodes, so no second run will go on with it.
    Complete { path: Name, names: Vec<Name> },
    /// The server sends these paths.
    Get { paths: Vec<Name>, recursive: bool },
}

/// From the side that sends files.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Listen for the data from this node. Answered by [`Answer::Listening`].
    Listen { from: String },
    /// Pass all data on to that listener. Answered by [`Answer::Relaying`].
    Relay { to: String, port: u16, token: Token, timeout: Duration },
    /// The data will come to the listener.
    Accept { timeout: Duration },
    /// The bytes in all files, for the progress bar.
    Total(u64),
    /// The next entries, each after its folder. Answered by [`Answer::Needs`].
    Plan(Vec<Entry>),
    /// The blocks of an entry of the last plan follow. Those before `start` come without their bytes.
    File { index: usize, start: u64, algorithm: Algorithm },
    /// Ends a file with its digest; `None` if the sender could not read it whole and unchanged.
    End(Option<[u8; 32]>),
    /// Has the errors that the sender has met. Answered by [`Answer::Done`].
    Finish(Vec<String>),
}

/// From the side that receives files, except that a server answers a request with `Ready` or `Failed`.
#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Ready,
    Listening(Option<(u16, Token)>),
    Relaying(bool),
    /// For each entry, the offset from which its bytes are needed; `None` if no data is.
    Needs(Vec<Option<u64>>),
    Done(Report),
    /// This node cannot go on.
    Failed(String),
    /// The data has stopped coming, or cannot be passed on. Another node may be the cause.
    Interrupted(String),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) errors: Vec<String>,
    /// What was left of an earlier copy has turned out not to fit, so the copy must be run once more.
    pub(super) needs_another_pass: bool,
}

/// A file, a folder or a symbolic link.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// Starts with the name of a source, which is `.` for a folder of which only the contents are copied.
    pub(super) path: Name,
    pub(super) kind: Kind,
    pub(super) mode: u32,
    /// Seconds and nanoseconds since 1970.
    pub(super) modified: (i64, u32),
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Kind {
    File { size: u64 },
    Folder,
    Link { target: Name },
}

impl Entry {
    pub(super) fn size(&self) -> u64 {
        if let Kind::File { size } = self.kind { size } else { 0 }
    }
}

impl Report {
    /// More errors than this are not listed.
    const MAX_ERRORS: usize = 100;

    pub(super) fn add_error(&mut self, path: &[u8], cause: impl std::fmt::Display) {
        if self.errors.len() < Self::MAX_ERRORS {
            self.errors.push(format!("{}: {cause}", shown(path)));
        } else {
            self.errors.resize(Self::MAX_ERRORS + 1, "further errors are left out".into());
        }
    }
}

/// A name for a message.
pub(super) fn shown(name: &[u8]) -> String {
    format!("{:.500}", String::from_utf8_lossy(if name.is_empty() { b"." } else { name }))
}

/// The header of some of a file's bytes. A hole has no block, and an empty block follows the last.
#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    pub(super) offset: u64,
    pub(super) len: usize,
}

impl Block {
    pub(super) fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.offset.to_be_bytes());
        bytes[8..].copy_from_slice(&(self.len as u32).to_be_bytes());
        bytes
    }

    pub(super) fn from_bytes([offset @ .., a, b, c, d]: [u8; 12]) -> Self {
        Self { offset: u64::from_be_bytes(offset), len: u32::from_be_bytes([a, b, c, d]) as usize }
    }
}

/// Room for a block's bytes. On AMD processors the kernel copies from a file several times slower to an
/// address just after the start of a page, which is where a large `Vec` begins.
#[repr(align(4096))]
pub(super) struct BlockBuffer(pub(super) [u8; BLOCK_BYTES]);

impl BlockBuffer {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self([0; BLOCK_BYTES]))
    }
}

/// A channel that carries messages.
pub(super) struct Link {
    pub(super) reader: Reader,
    pub(super) writer: BufWriter<Writer>,
}

impl Link {
    pub(super) fn new(channel: Channel) -> Self {
        let (reader, writer) = channel.split();
        Self { reader, writer: BufWriter::with_capacity(WRITE_BYTES, writer) }
    }

    pub(super) fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.reader.set_timeout(timeout);
        self.writer.get_mut().set_timeout(timeout);
    }

    /// Queues a message, which leaves with a later one or at a flush.
    pub(super) fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_allocvec(message).map_err(io::Error::other)?;
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("there are too many names for one command"));
        }
        self.writer.write_all(&(bytes.len() as u32).to_be_bytes())?;
        self.writer.write_all(&bytes)
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(message).and_then(|()| self.writer.flush())
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        receive(&mut self.reader)
    }

    /// Cuts the outgoing stream off, and returns the incoming one.
    pub(super) fn into_reader(self) -> Reader {
        drop(self.writer.into_parts());
        self.reader
    }
}

pub(super) fn receive<T: DeserializeOwned>(reader: &mut Reader) -> io::Result<T> {
    let len = u32::from_be_bytes(read_array(reader)?) as usize;
    let mut bytes =
        vec![0; Some(len).filter(|&len| len <= MAX_MESSAGE_BYTES).ok_or_else(malformed)?];
    reader.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(|_| malformed())
}

pub(super) fn read_array<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

pub(super) fn malformed() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "the other side has broken the protocol of senicctl cp",
    )
}
