//! Big-endian fields, read with bounds checks and written into buffers of known size.

use crate::{DropReason, Name, Offset};

/// Offsets, packet numbers and sequence numbers must be below this limit, so that adding to them
/// cannot overflow.
const COUNTER_LIMIT: u64 = 1 << 62;

/// Takes fields off the front of a slice, which holds the bytes not yet read. Reading past the end
/// gives [`DropReason::Malformed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, len: usize) -> Result<&'a [u8], DropReason> {
        self.0.split_off(..len).ok_or(DropReason::Malformed)
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], DropReason> {
        let (field, rest) = self.0.split_first_chunk().ok_or(DropReason::Malformed)?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    pub(crate) fn u8(&mut self) -> Result<u8, DropReason> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u16(&mut self) -> Result<u16, DropReason> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u24(&mut self) -> Result<usize, DropReason> {
        self.array().map(|[high, middle, low]| u32::from_be_bytes([0, high, middle, low]) as usize)
    }

    /// Reads a length byte and a name of that length. Returns `None` if the length is zero.
    pub(crate) fn name(&mut self) -> Result<Option<Name>, DropReason> {
        let len = self.u8()?;
        let text = str::from_utf8(self.bytes(len.into())?).or(Err(DropReason::Malformed))?;
        (len > 0).then(|| text.parse().or(Err(DropReason::Malformed))).transpose()
    }

    #[inline]
    pub(crate) fn u32(&mut self) -> Result<u32, DropReason> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> Result<u64, DropReason> {
        self.array().map(u64::from_be_bytes)
    }

    /// Reads a `u64` that must be below [`COUNTER_LIMIT`].
    #[inline]
    pub(crate) fn counter(&mut self) -> Result<u64, DropReason> {
        Some(self.u64()?).filter(|&n| n < COUNTER_LIMIT).ok_or(DropReason::Malformed)
    }

    #[inline]
    pub(crate) fn offset(&mut self) -> Result<Offset, DropReason> {
        self.counter().map(Offset)
    }
}

/// Appends fields to a buffer, and panics if they do not fit. The caller checks
/// [`room`](Self::room) first: sizes come from this node, never from the network.
pub struct Writer<'a> {
    buffer: &'a mut [u8],
    /// Bytes written so far.
    len: usize,
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    #[inline]
    pub fn written(&self) -> usize {
        self.len
    }

    /// Bytes that can still be written.
    #[inline]
    pub fn room(&self) -> usize {
        self.buffer.len() - self.len
    }

    /// Discards everything written after the first `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Counts the next `len` bytes as written, and returns them for the caller to fill.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> &mut [u8] {
        self.len += len;
        &mut self.buffer[self.len - len..self.len]
    }

    #[inline]
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.reserve(bytes.len()).copy_from_slice(bytes);
        self
    }

    #[inline]
    pub(crate) fn u8(&mut self, value: u8) -> &mut Self {
        self.bytes(&[value])
    }

    #[inline]
    pub(crate) fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_be_bytes())
    }

    #[inline]
    pub(crate) fn u24(&mut self, value: usize) -> &mut Self {
        self.bytes(&(value as u32).to_be_bytes()[1..])
    }

    /// Writes a length byte and the name, or a zero byte for `None`.
    pub(crate) fn name(&mut self, name: Option<Name>) -> &mut Self {
        let text = name.as_ref().map_or("", Name::as_str);
        self.u8(text.len() as u8).bytes(text.as_bytes())
    }

    #[inline]
    pub(crate) fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_be_bytes())
    }

    #[inline]
    pub(crate) fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_be_bytes())
    }
}
