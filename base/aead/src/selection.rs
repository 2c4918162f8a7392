//! Finds the libraries that work on this machine, and orders them by speed.

use std::hint::black_box;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU8;
use std::time::{Duration, Instant};

use senic_wire::limits::MAX_PACKET;
use senic_wire::{Cipher, HEADER_LEN, TAG_LEN};

use crate::{Key, Library, Nonce, ipsec_mb};

/// Test cases 2 and 14 of the GCM specification: the ciphertext and the tag for one block of zeros,
/// under a key and a nonce of zeros.
const KNOWN_ANSWERS: [(Cipher, [u128; 2]); 2] = [
    (Cipher::Aes128, [0x0388dace60b6a392f328c2b971b2fe78, 0xab6e47d42cec13bdf53a67b21257bddf]),
    (Cipher::Aes256, [0xcea7403d4d606b6e074ec5d3baf39d18, 0xd0d1c8a799996bf0265b98b5d48ab919]),
];

/// The bytes in the body of a full packet at MTU 1500, which is the size that is timed.
const FULL_BODY: usize = 1440;

/// A library has other code for short, medium and long bodies, so each of these is checked.
const CHECKED_LENGTHS: [usize; 6] = [0, 26, 300, 1000, FULL_BODY, MAX_PACKET];

/// Each library's time is its best of this many rounds, which take turns.
const TIMED_ROUNDS: usize = 16;
const PACKETS_PER_ROUND: usize = 32;

impl Library {
    /// The libraries that are installed and give the right answers, the fastest first. The first call
    /// takes a few milliseconds.
    pub fn available() -> &'static [Self] {
        static AVAILABLE: LazyLock<Vec<Library>> = LazyLock::new(|| {
            let others = ipsec_mb::INSTALLED.iter().map(|variant| Library(Some(variant)));
            let working = others.chain([Library::default()]).filter(|library| library.works());
            let mut timed = Vec::from_iter(working.map(|library| (Duration::MAX, library)));
            for _ in 0..TIMED_ROUNDS {
                timed.iter_mut().for_each(|(best, library)| *best = library.time().min(*best));
            }
            timed.sort_by_key(|&(time, _)| time);
            timed.into_iter().map(|(_, library)| library).collect()
        });
        &AVAILABLE
    }

    /// Whether the library gives the known answers, and agrees with `ring` on longer bodies.
    fn works(self) -> bool {
        KNOWN_ANSWERS.iter().all(|&(cipher, answer)| {
            let mut block = [0; 16];
            let tag = Key::new(self, cipher, &[0; 32]).seal(Nonce::default(), &[], &mut block, &[]);
            tag.map(|tag| [block, tag].map(u128::from_be_bytes)) == Some(answer)
                && CHECKED_LENGTHS.iter().all(|&len| {
                    let body = Vec::from_iter((0..len).map(|at| (at % 251) as u8));
                    let (key, aad) = (std::array::from_fn(|at| at as u8), [9; HEADER_LEN]);
                    [0, len / 2]
                        .iter()
                        .all(|&tail| self.agrees(cipher, &key, [7; 12], &aad, &body, tail))
                })
        })
    }

    /// Whether the library seals `body` as `ring` does, with its last `tail_len` bytes out of place,
    /// opens the result, and refuses it with a wrong tag.
    pub(crate) fn agrees(
        self,
        cipher: Cipher,
        key: &[u8; 32],
        nonce: Nonce,
        aad: &[u8],
        body: &[u8],
        tail_len: usize,
    ) -> bool {
        let seal = |key: &Key, tail_len| {
            let (head, tail) = body.split_at(body.len() - tail_len);
            let mut sealed = [head, &vec![0; tail_len]].concat();
            let tail = Vec::from_iter(tail.iter().copied().map(AtomicU8::new));
            key.seal(nonce, aad, &mut sealed, &tail).map(|tag| [&sealed[..], &tag].concat())
        };
        let [key, reference] =
            [self, Self::default()].map(|library| Key::new(library, cipher, key));
        let Some(mut sealed) = seal(&key, tail_len) else { return false };
        let mut forged = sealed.clone();
        forged[body.len() + TAG_LEN - 1] ^= 1;
        seal(&reference, 0).as_ref() == Some(&sealed)
            && key.open(nonce, aad, &mut sealed)
            && sealed.starts_with(body)
            && !key.open(nonce, aad, &mut forged)
    }

    /// How long the library takes to seal and open [`PACKETS_PER_ROUND`] packets, under a key that
    /// protects nothing.
    fn time(self) -> Duration {
        let (key, aad) = (Key::new(self, Cipher::Aes256, &[0; 32]), [0; HEADER_LEN]);
        let (mut packet, start) = ([0; FULL_BODY + TAG_LEN], Instant::now());
        for _ in 0..PACKETS_PER_ROUND {
            let (body, tag) = packet.split_at_mut(FULL_BODY);
            tag.copy_from_slice(&key.seal(Nonce::default(), &aad, body, &[]).unwrap_or_default());
            black_box(key.open(Nonce::default(), &aad, &mut packet));
        }
        start.elapsed()
    }
}
