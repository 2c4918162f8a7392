//! The messages by which one daemon asks another a question, and fetches the answer in chunks.

use crate::DropReason;
use crate::codec::{Reader, Writer};

/// The bytes of a question or of an answer that one control packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    len: u16,
    bytes: [u8; Self::MAX_LEN],
}

/// Asks for up to [`Query::BURST`] chunks of the answer to a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// A random number that is the same in all queries for one answer.
    pub id: u64,
    pub first: u32,
    /// Bit n is set if the chunk whose index is `first` + n is wanted.
    pub wanted: u16,
    pub question: Chunk,
}

/// One chunk of an answer. Every chunk but the last is full. An empty answer is a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnswerChunk {
    pub id: u64,
    /// Bytes in the whole answer.
    pub total: u32,
    pub index: u32,
    pub chunk: Chunk,
}

impl Chunk {
    pub const MAX_LEN: usize = 320;

    /// Returns `None` for more than [`MAX_LEN`](Self::MAX_LEN) bytes.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut chunk = Self { len: bytes.len() as u16, bytes: [0; Self::MAX_LEN] };
        chunk.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(chunk)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    fn parse(reader: &mut Reader) -> Result<Self, DropReason> {
        let len = reader.u16()?;
        Self::new(reader.bytes(len.into())?).ok_or(DropReason::Malformed)
    }

    fn write<'w, 'b>(&self, writer: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        writer.u16(self.len).bytes(self.bytes())
    }
}

impl Query {
    pub const BURST: usize = u16::BITS as usize;

    pub(crate) fn parse(reader: &mut Reader) -> Result<Self, DropReason> {
        let (id, first, wanted) = (reader.u64()?, reader.u32()?, reader.u16()?);
        Ok(Self { id, first, wanted, question: Chunk::parse(reader)? })
    }

    pub(crate) fn write<'w, 'b>(&self, writer: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        self.question.write(writer.u64(self.id).u32(self.first).u16(self.wanted))
    }
}

impl AnswerChunk {
    pub(crate) fn parse(reader: &mut Reader) -> Result<Self, DropReason> {
        let (id, total, index) = (reader.u64()?, reader.u32()?, reader.u32()?);
        Ok(Self { id, total, index, chunk: Chunk::parse(reader)? })
    }

    pub(crate) fn write<'w, 'b>(&self, writer: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        self.chunk.write(writer.u64(self.id).u32(self.total).u32(self.index))
    }
}
