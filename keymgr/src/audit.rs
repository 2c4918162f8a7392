//! Records every key and nonce pair that this thread encrypts with, in handshakes and packets.

use std::cell::RefCell;
use std::collections::HashSet;

use snow::types::Cipher;

thread_local! {
    static LEDGER: RefCell<Option<Ledger>> = const { RefCell::new(None) };
}

/// What was recorded between [`start`] and [`finish`].
#[derive(Default)]
pub struct Ledger {
    pairs: HashSet<(Fingerprint, u64)>,
    /// Encryptions that used a pair for the second time.
    pub repeats: usize,
}

impl Ledger {
    pub fn pairs(&self) -> usize {
        self.pairs.len()
    }
}

pub fn start() {
    LEDGER.set(Some(Ledger::default()));
}

pub fn finish() -> Ledger {
    LEDGER.take().unwrap_or_default()
}

/// Stands for a key without revealing it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub(crate) fn of(key: &[u8]) -> Self {
        Self(crate::digest(key))
    }

    pub(crate) fn record(self, nonce: u64) {
        LEDGER.with_borrow_mut(|ledger| {
            if let Some(ledger) = ledger {
                ledger.repeats += usize::from(!ledger.pairs.insert((self, nonce)));
            }
        });
    }
}

pub(crate) fn watch(cipher: Box<dyn Cipher>) -> Box<dyn Cipher> {
    Box::new(Watched(cipher, Fingerprint::default()))
}

struct Watched(Box<dyn Cipher>, Fingerprint);

impl Cipher for Watched {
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
