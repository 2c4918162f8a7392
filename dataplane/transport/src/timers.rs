//! One deadline for each of many slots: a binary heap that can move any entry.

use crate::Instant;

const ABSENT: usize = usize::MAX;

#[derive(Default)]
pub(crate) struct Timers {
    heap: Vec<(Instant, usize)>,
    /// Each slot's place in the heap. A slot stays there once set, so only a new one allocates.
    places: Vec<usize>,
}

impl Timers {
    #[inline]
    pub(crate) fn next(&self) -> Instant {
        self.heap.first().map_or(Instant::NEVER, |&(at, _)| at)
    }

    /// Takes a slot whose deadline has come, and clears that deadline.
    #[inline]
    pub(crate) fn pop(&mut self, now: Instant) -> Option<usize> {
        let &(_, slot) = self.heap.first().filter(|&&(at, _)| at <= now)?;
        self.set(slot, Instant::NEVER);
        Some(slot)
    }

    pub(crate) fn set(&mut self, slot: usize, at: Instant) {
        if slot >= self.places.len() {
            self.places.resize(slot + 1, ABSENT);
        }
        if self.places[slot] == ABSENT {
            self.places[slot] = self.heap.len();
            self.heap.push((at, slot));
        }
        let mut place = self.places[slot];
        self.heap[place].0 = at;
        while let Some(other) = self.out_of_order_with(place) {
            self.heap.swap(place, other);
            self.places[self.heap[place].1] = place;
            place = other;
        }
        self.places[slot] = place;
    }

    fn out_of_order_with(&self, place: usize) -> Option<usize> {
        let at = |place: usize| self.heap.get(place).map_or(Instant::NEVER, |&(at, _)| at);
        let parent = place.saturating_sub(1) / 2;
        let (left, right) = (2 * place + 1, 2 * place + 2);
        let child = if at(right) < at(left) { right } else { left };
        if at(place) < at(parent) { Some(parent) } else { (at(child) < at(place)).then_some(child) }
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
