//! One deadline for each of many slots, with the earliest first.

use std::cmp::Reverse;

use keyed_priority_queue::KeyedPriorityQueue;
use rustc_hash::FxBuildHasher;

use crate::Instant;

/// A slot stays in the queue once it has been set, so only a new slot allocates.
#[derive(Default)]
pub(crate) struct Timers(KeyedPriorityQueue<usize, Reverse<Instant>, FxBuildHasher>);

impl Timers {
    /// The earliest deadline.
    #[inline]
    pub(crate) fn next(&self) -> Instant {
        self.0.peek().map_or(Instant::NEVER, |(_, at)| at.0)
    }

    /// Takes a slot whose deadline has come, and clears that deadline.
    #[inline]
    pub(crate) fn pop(&mut self, now: Instant) -> Option<usize> {
        let (&slot, _) = self.0.peek().filter(|(_, at)| at.0 <= now)?;
        self.set(slot, Instant::NEVER);
        Some(slot)
    }

    pub(crate) fn set(&mut self, slot: usize, at: Instant) {
        self.0.push(slot, Reverse(at));
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn slots_come_due_in_the_order_of_their_latest_deadlines() {
        let mut rng = SmallRng::seed_from_u64(1);
        let (mut timers, mut model) = (Timers::default(), [Instant::NEVER; 50]);
        for _ in 0..5000 {
            let (slot, at) = (rng.random_range(0..50), Instant(rng.random_range(0..1000)));
            timers.set(slot, at);
            model[slot] = at;
            let earliest = *model.iter().min().unwrap();
            assert_eq!(timers.next(), earliest);
            match timers.pop(Instant(100)) {
                Some(slot) => {
                    assert_eq!(std::mem::replace(&mut model[slot], Instant::NEVER), earliest);
                }
                None => assert!(earliest > Instant(100)),
            }
        }
    }
}
