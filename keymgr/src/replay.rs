//! Replay protection: a sliding window that accepts each packet number once.

use senic_wire::{DropReason, PacketNumber};

/// The size of the window's bitmap, in words of 64 packets. The window reaches back 31 to 32 words.
/// Packet numbers are per path, so it need only cover reordering within one path.
const WORDS: u64 = 32;

/// Remembers which recent packet numbers have been accepted.
#[derive(Default)]
pub(crate) struct ReplayWindow {
    /// The highest accepted packet number, divided by 64.
    newest_word: u64,
    /// A circular bitmap. Packet `n` has bit `n % 64` of word `n / 64 % WORDS`.
    seen: [u64; WORDS as usize],
}

impl ReplayWindow {
    /// Accepts `number` unless it has been seen or is older than the window. Call this only for
    /// authentic packets: a forged number would slide the window past real ones.
    #[inline]
    pub(crate) fn admit(&mut self, number: PacketNumber) -> Result<(), DropReason> {
        let (word, bit) = (number.0 / 64, 1 << (number.0 % 64));
        if word + WORDS <= self.newest_word {
            return Err(DropReason::Replay);
        }
        for entering in (self.newest_word + 1..word + 1).take(WORDS as usize) {
            self.seen[(entering % WORDS) as usize] = 0;
        }
        self.newest_word = self.newest_word.max(word);

        let seen = &mut self.seen[(word % WORDS) as usize];
        if *seen & bit != 0 {
            return Err(DropReason::Replay);
        }
        *seen |= bit;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn admits_recent_numbers_exactly_once(
            steps in prop::collection::vec(prop_oneof![-4i64..5, -2500i64..2600], 1..500),
        ) {
            let (mut window, mut seen) = (ReplayWindow::default(), BTreeSet::new());
            let mut number = 1u64 << 40;
            for step in steps {
                number = number.saturating_add_signed(step);
                let recent = seen.last().is_none_or(|newest| number + (WORDS - 1) * 64 >= *newest);
                match window.admit(PacketNumber(number)) {
                    Ok(()) => prop_assert!(seen.insert(number)),
                    Err(_) => prop_assert!(seen.contains(&number) || !recent),
                }
            }
        }
    }
}
