//! Sets up `snow`, the Noise implementation, with `ring`'s primitives and the caller's randomness.

use std::sync::Mutex;

use rand::CryptoRng;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error, HandshakeState};

use crate::Identity;
use crate::identity::{KeyBytes, random};

const PATTERN: &str = "Noise_XXpsk3_25519_AESGCM_SHA256";

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Initiator,
    Responder,
}

/// Creates the Noise state for one handshake. The caller sets the pre-shared key later, when it
/// knows which cluster secret the peer has.
pub(crate) fn start(
    role: Role,
    identity: &Identity,
    rng: &mut dyn CryptoRng,
) -> Result<HandshakeState, Error> {
    let resolver = Resolver(Mutex::new(Some(EphemeralKeyRng(Some(random(rng))))));
    let builder = Builder::with_resolver(PATTERN.parse()?, Box::new(resolver))
        .prologue(b"senic")?
        .local_private_key(identity.secret.as_bytes())?;
    match role {
        Role::Initiator => builder.build_initiator(),
        Role::Responder => builder.build_responder(),
    }
}

/// The only randomness that `snow` gets in one handshake: the ephemeral private key. It is given
/// out once, and `None` afterwards.
struct EphemeralKeyRng(Option<KeyBytes>);

impl Random for EphemeralKeyRng {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Error> {
        let seed = self.0.take().filter(|seed| seed.len() == into.len()).ok_or(Error::Rng)?;
        into.copy_from_slice(&**seed);
        Ok(())
    }
}

/// Supplies `snow` with its primitives, and hands over the random source once.
struct Resolver(Mutex<Option<EphemeralKeyRng>>);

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
        let cipher = cipher.map(crate::audit::wrap_cipher);
        cipher
    }
}
