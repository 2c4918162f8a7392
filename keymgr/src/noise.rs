//! Sets `snow` up with `ring`'s primitives and the caller's randomness.

use std::sync::Mutex;

use rand::CryptoRng;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error, HandshakeState};
use zeroize::Zeroizing;

use crate::Identity;

const PATTERN: &str = "Noise_XXpsk3_25519_AESGCM_SHA256";

/// The pre-shared key of nodes that know each other by public key alone.
const NO_SECRET: [u8; 32] = [0; 32];

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Initiator,
    Responder,
}

pub(crate) fn start(
    role: Role,
    identity: &Identity,
    rng: &mut dyn CryptoRng,
) -> Result<HandshakeState, Error> {
    let mut seed = Zeroizing::new([0; 32]);
    rng.fill_bytes(&mut *seed);
    let resolver = Resolver(Mutex::new(Some(Ephemeral(Some(seed)))));
    let builder = Builder::with_resolver(PATTERN.parse()?, Box::new(resolver))
        .prologue(b"senic")?
        .psk(3, &NO_SECRET)?
        .local_private_key(identity.secret.as_bytes())?;
    match role {
        Role::Initiator => builder.build_initiator(),
        Role::Responder => builder.build_responder(),
    }
}

/// The randomness of one handshake: its ephemeral key, given out once.
struct Ephemeral(Option<Zeroizing<[u8; 32]>>);

impl Random for Ephemeral {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Error> {
        let seed = self.0.take().filter(|seed| seed.len() == into.len()).ok_or(Error::Rng)?;
        into.copy_from_slice(&*seed);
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
