//! Test data: an endless stream whose every byte is known from its offset, and that costs almost
//! nothing to generate or check.

use std::io::{self, Read, Write};
use std::sync::LazyLock;

use rand::prelude::*;

/// The stream repeats after this many bytes. The number is prime, so that bytes which are misplaced
/// by a window or by a packet do not match.
const PERIOD: usize = 65_537;

/// One period of random bytes, followed by its repetition for `Pattern::LONGEST` more bytes, so
/// that every piece is one contiguous slice.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let period: Vec<u8> = SmallRng::seed_from_u64(0).random_iter().take(PERIOD).collect();
    period.into_iter().cycle().take(PERIOD + Pattern::LONGEST).collect()
});

/// Generates and checks the test stream.
pub struct Pattern;

impl Pattern {
    /// The largest `len` that [`Pattern::piece`] supports at every offset, in bytes.
    pub const LONGEST: usize = 256 << 10;

    /// Returns the `len` bytes of the stream that start at `offset`.
    #[inline]
    pub fn piece(offset: u64, len: usize) -> &'static [u8] {
        &BYTES[(offset % PERIOD as u64) as usize..][..len]
    }

    /// Fails unless `bytes` equal the stream's bytes at `offset`.
    #[inline]
    pub fn check(mut offset: u64, bytes: &[u8]) -> io::Result<()> {
        for piece in bytes.chunks(Self::LONGEST) {
            if piece != Self::piece(offset, piece.len()) {
                return Err(io::Error::other(format!("a wrong byte after offset {offset}")));
            }
            offset += piece.len() as u64;
        }
        Ok(())
    }

    /// Writes the stream's first `len` bytes.
    pub fn write(mut to: impl Write, len: u64) -> io::Result<()> {
        let piece = |offset| Self::piece(offset, (len - offset).min(Self::LONGEST as u64) as usize);
        (0..len).step_by(Self::LONGEST).try_for_each(|offset| to.write_all(piece(offset)))
    }

    /// Reads `from` to its end, checks it against the stream, and returns its length in bytes.
    /// After each read, calls `progress` with the length so far.
    pub fn read(mut from: impl Read, mut progress: impl FnMut(u64)) -> io::Result<u64> {
        let (mut buffer, mut offset) = (vec![0; Self::LONGEST], 0);
        while let len @ 1.. = from.read(&mut buffer)? {
            Self::check(offset, &buffer[..len])?;
            offset += len as u64;
            progress(offset);
        }
        Ok(offset)
    }
}
