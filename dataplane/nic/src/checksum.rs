//! The Internet checksum (RFC 1071), for the frames that workers send.
//!
//! The `internet_checksum` crate takes more than half as long for a full packet as sealing it does.
//! The loop here compiles to vector instructions, and a [`Sum`] of the fields that never change can
//! be kept.

/// The bytes that the loop adds at once.
const BLOCK_LEN: usize = 32;

/// A sum of 16-bit words in the CPU's byte order, whose carries have not been folded in yet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum(u64);

impl Sum {
    /// Adds up to 64 KiB of `bytes`, which start at an even offset of the message.
    #[inline]
    pub(crate) fn with(self, bytes: &[u8]) -> Self {
        let (blocks, rest) = bytes.as_chunks::<BLOCK_LEN>();
        // Each lane adds its 32-bit words and, separately, their upper halves. The sum of the lower
        // halves follows from those two.
        let (mut words, mut uppers) = ([0_u32; BLOCK_LEN / 4], [0_u32; BLOCK_LEN / 4]);
        for block in blocks {
            for (lane, &word) in block.as_chunks().0.iter().enumerate() {
                words[lane] = words[lane].wrapping_add(u32::from_ne_bytes(word));
                uppers[lane] += u32::from_ne_bytes(word) >> 16;
            }
        }
        let uppers: u32 = uppers.iter().sum();
        let lowers = words.into_iter().fold(0, u32::wrapping_add).wrapping_sub(uppers << 16);
        let (pairs, odd) = rest.as_chunks();
        let pairs = pairs.iter().copied().chain(odd.iter().map(|&byte| [byte, 0]));
        pairs.fold(Self(self.0 + u64::from(lowers) + u64::from(uppers)), Self::with_word)
    }

    #[inline]
    pub(crate) fn with_word(self, word: [u8; 2]) -> Self {
        Self(self.0 + u64::from(u16::from_ne_bytes(word)))
    }

    /// The checksum, as it goes into a header.
    #[inline]
    pub(crate) fn finish(self) -> [u8; 2] {
        let folded = (0..4).fold(self.0, |sum, _| (sum & 0xffff) + (sum >> 16));
        (!folded as u16).to_ne_bytes()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_checksum_is_that_of_the_crate(
            head: [u8; 6],
            message in prop_oneof![
                prop::collection::vec(any::<u8>(), 0..2000),
                (0..=65_536_usize).prop_map(|len| vec![0xff; len]),
            ],
        ) {
            let expected = internet_checksum::checksum(&[&head[..], &message].concat());
            prop_assert_eq!(Sum::default().with(&head).with(&message).finish(), expected);
        }
    }
}
