//! The digest of a file's blocks, by which a receiver checks the file from end to end.

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use super::protocol::Block;

/// How a file's bytes are hashed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Algorithm {
    /// Several times faster. It is enough where the bytes come straight from the sender, since the channel
    /// keeps others from changing them.
    Xxh3,
    /// A node that passes the bytes on cannot find others with the same digest.
    Blake3,
}

pub(super) struct Digest {
    /// The bytes have a hasher of their own, which is fastest on whole blocks.
    bytes: Hasher,
    headers: blake3::Hasher,
}

enum Hasher {
    Xxh3(Box<XxHash3_128>),
    Blake3(Box<blake3::Hasher>),
}

impl Digest {
    pub(super) fn new(algorithm: Algorithm) -> Self {
        let bytes = match algorithm {
            Algorithm::Xxh3 => Hasher::Xxh3(Box::default()),
            Algorithm::Blake3 => Hasher::Blake3(Box::default()),
        };
        Self { bytes, headers: blake3::Hasher::new() }
    }

    pub(super) fn add(&mut self, block: Block, bytes: &[u8]) {
        self.headers.update(&block.to_bytes());
        match &mut self.bytes {
            Hasher::Xxh3(hasher) => hasher.write(bytes),
            Hasher::Blake3(hasher) => _ = hasher.update(bytes),
        }
    }

    pub(super) fn finish(mut self) -> [u8; 32] {
        match self.bytes {
            Hasher::Xxh3(hasher) => self.headers.update(&hasher.finish_128().to_be_bytes()),
            Hasher::Blake3(hasher) => self.headers.update(hasher.finalize().as_bytes()),
        };
        self.headers.finalize().into()
    }
}
