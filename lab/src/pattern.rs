//! An endless stream whose every byte is known, and that costs almost nothing to make or check.

use std::io::{self, Read, Write};
use std::sync::LazyLock;

use rand::prelude::*;

/// Prime, so that bytes which land a window or a packet from their place do not match.
const PERIOD: usize = 65_537;

static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let period: Vec<u8> = SmallRng::seed_from_u64(0).random_iter().take(PERIOD).collect();
    period.into_iter().cycle().take(PERIOD + Pattern::LONGEST).collect()
});

pub struct Pattern;

impl Pattern {
    /// Bytes in the longest piece.
    pub const LONGEST: usize = 256 << 10;

    #[inline]
    pub fn piece(offset: u64, len: usize) -> &'static [u8] {
        &BYTES[(offset % PERIOD as u64) as usize..][..len]
    }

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

    /// Checks all that `from` gives, and returns its length. Tells `progress` the length so far.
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
