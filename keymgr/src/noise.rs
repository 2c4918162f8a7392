//! Sets `snow` up with `ring`'s primitives and the caller's randomness.

use std::sync::Mutex;

use rand::CryptoRng;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error, HandshakeState};

use crate::Identity;
use crate::identity::{Bytes, random};

const PATTERN: &str = "Noise_XXpsk3_25519_AESGCM_SHA256";

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Initiator,
    Responder,
}

/// The pre-shared key is set later, when it is known which the peer has.
pub(crate) fn start(
    role: Role,
    identity: &Identity,
    rng: &mut dyn CryptoRng,
) -> Result<HandshakeState, Error> {
    let resolver = Resolver(Mutex::new(Some(Ephemeral(Some(random(rng))))));
    let builder = Builder::with_resolver(PATTERN.parse()?, Box::new(resolver))
        .prologue(b"senic")?
        .local_private_key(identity.secret.as_bytes())?;
    match role {
        Role::Initiator => builder.build_initiator(),
        Role::Responder => builder.build_responder(),
    }
}

/// The randomness of one handshake: its ephemeral key, given out once.
struct Ephemeral(Option<Bytes>);

impl Random for Ephemeral {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Error> {
        let seed = self.0.take().filter(|seed| seed.len() == into.len()).ok_or(Error::Rng)?;
        into.copy_from_slice(&**seed);
        Ok(())
    }
}

struct Resolver(Mutex<Option<Ephemeral>>);

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(self.0.lock().ok()?.take()?))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        let cipher = RingResolver.resolve_cipher(choice);
        #[cfg(feature = "audit")]
        let cipher = cipher.map(crate::audit::watch);
        cipher
    }
}
