//! A test aid that detects nonce reuse. It records every key and nonce pair that this thread
//! encrypts with, in handshakes and packets.

use std::cell::RefCell;
use std::collections::HashSet;

use snow::types::Cipher;

thread_local! {
    /// This thread's log; `None` while it is not recording.
    static NONCE_LOG: RefCell<Option<NonceLog>> = const { RefCell::new(None) };
}

/// The key and nonce pairs that were used between [`start`] and [`finish`].
#[derive(Default)]
pub struct NonceLog {
    pairs: HashSet<(Fingerprint, u64)>,
    /// How many encryptions used a pair that had been used before.
    pub repeats: usize,
}

impl NonceLog {
    /// How many distinct pairs were used.
    pub fn pairs(&self) -> usize {
        self.pairs.len()
    }
}

/// Starts recording on this thread, with an empty log.
pub fn start() {
    NONCE_LOG.set(Some(NonceLog::default()));
}

/// Stops recording on this thread, and returns the log.
pub fn finish() -> NonceLog {
    NONCE_LOG.take().unwrap_or_default()
}

/// A digest that identifies a key without revealing it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub(crate) fn of(key: &[u8]) -> Self {
        Self(crate::digest(key))
    }

    /// Logs one encryption with this key and `nonce`, if this thread is recording.
    pub(crate) fn record(self, nonce: u64) {
        NONCE_LOG.with_borrow_mut(|log| {
            if let Some(log) = log {
                log.repeats += usize::from(!log.pairs.insert((self, nonce)));
            }
        });
    }
}

pub(crate) fn wrap_cipher(cipher: Box<dyn Cipher>) -> Box<dyn Cipher> {
    Box::new(RecordingCipher(cipher, Fingerprint::default()))
}

/// A Noise cipher that logs each encryption, with the fingerprint of its current key.
struct RecordingCipher(Box<dyn Cipher>, Fingerprint);

impl Cipher for RecordingCipher {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn set(&mut self, key: &[u8; 32]) {
        self.1 = Fingerprint::of(key);
        self.0.set(key);
    }

    fn encrypt(&self, nonce: u64, aad: &[u8], plain: &[u8], out: &mut [u8]) -> usize {
        self.1.record(nonce);
        self.0.encrypt(nonce, aad, plain, out)
    }

    fn decrypt(
        &self,
        nonce: u64,
        aad: &[u8],
        sealed: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        self.0.decrypt(nonce, aad, sealed, out)
    }
}
