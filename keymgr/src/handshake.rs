//! The three messages of Noise XXpsk3, as whole packets.
//!
//! Each side makes each of its packets once. To resend, the caller sends the same bytes again.

use rand::CryptoRng;
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{
    BootId, Cipher, DropReason, HEADER_LEN, Header, Hello, KeyIndex, Kind, PacketNumber,
    Protection, PublicKey, Writer,
};
use snow::HandshakeState;

use crate::authenticator::{KeySource, MACS_LEN, MacKeys};
use crate::identity::Bytes;
use crate::noise::{self, Role};
use crate::{ControlPacket, Identity, PeerAuthenticator, PeerCredential, Session};

/// The pre-shared key of nodes that know each other by public key alone.
const NO_SECRET: [u8; 32] = [0; 32];

/// The outcome of a handshake with the expected peer.
pub struct Completed {
    pub session: Session,
    pub peer_boot: BootId,
    pub proof: PeerCredential,
}

/// Numbers a node's initiations to one peer, so that a replayed one is known without any
/// Diffie-Hellman, and without a clock. It travels in the header, under the authenticator's MACs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// Random at each start of the node.
    pub series: u32,
    pub count: u32,
}

impl Attempt {
    pub fn of(authenticator: &PeerAuthenticator, initiation: &[u8]) -> Result<Self, DropReason> {
        authenticator.check(initiation)?;
        let Header { index: KeyIndex(series), number, .. } = Header::parse(initiation)?;
        Ok(Self { series, count: (number.0 as u32).wrapping_sub(series) })
    }
}

/// Has sent the first message and awaits the second.
pub struct Initiator(Exchange);

impl Initiator {
    /// Returns the initiation, once for each of the authenticator's locks, since the peer may have only
    /// one. That which fits the peer's `last` proof comes first.
    pub fn start(
        identity: &Identity,
        authenticator: &PeerAuthenticator,
        last: Option<PeerCredential>,
        hello: Hello,
        attempt: Attempt,
        rng: &mut dyn CryptoRng,
    ) -> Result<(Self, Vec<ControlPacket>), DropReason> {
        let local = KeyIndex(attempt.series.wrapping_add(attempt.count));
        let mut exchange = Exchange::new(Role::Initiator, identity, hello, local, rng)?;
        exchange.remote = KeyIndex(attempt.series);
        let packet = exchange.write(Kind::Initiation)?;
        let mut mac_keys = Vec::from_iter(&authenticator.mac_keys);
        mac_keys.sort_by_key(|lock| last.is_none_or(|proof| !lock.fits(proof)));
        Ok((Self(exchange), mac_keys.iter().map(|lock| lock.add_macs(packet.clone())).collect()))
    }

    pub fn index(&self) -> KeyIndex {
        self.0.local
    }

    /// What the peer has said of itself once it was authenticated, even if the two cannot talk.
    pub fn peer_hello(&self) -> Option<&Hello> {
        self.0.theirs.as_ref()
    }

    /// Takes the response, and returns the completion to send. Succeeds once at most.
    pub fn complete(
        &mut self,
        authenticator: &PeerAuthenticator,
        response: &[u8],
    ) -> Result<(Completed, ControlPacket), DropReason> {
        let lock = &authenticator.mac_keys[authenticator.check(response)?];
        let greeting = self.0.read_hello(authenticator, lock, response)?;
        let packet = lock.add_macs(self.0.write(Kind::Completion)?);
        Ok((self.0.finish(greeting), packet))
    }
}

/// Has sent the second message and awaits the third.
pub struct Responder(Exchange);

impl Responder {
    /// Takes an initiation, and returns the response to send.
    pub fn start(
        identity: &Identity,
        authenticator: &PeerAuthenticator,
        hello: Hello,
        initiation: &[u8],
        rng: &mut dyn CryptoRng,
    ) -> Result<(Self, ControlPacket), DropReason> {
        let (lock, local) =
            (&authenticator.mac_keys[authenticator.check(initiation)?], KeyIndex(rng.next_u32()));
        let mut exchange = Exchange::new(Role::Responder, identity, hello, local, rng)?;
        exchange.read(lock, initiation)?;
        let packet = lock.add_macs(exchange.write(Kind::Response)?);
        Ok((Self(exchange), packet))
    }

    pub fn index(&self) -> KeyIndex {
        self.0.local
    }

    /// As [`Initiator::peer_hello`].
    pub fn peer_hello(&self) -> Option<&Hello> {
        self.0.theirs.as_ref()
    }

    /// Takes the completion. Succeeds once at most.
    pub fn complete(
        &mut self,
        authenticator: &PeerAuthenticator,
        completion: &[u8],
    ) -> Result<Completed, DropReason> {
        let lock = &authenticator.mac_keys[authenticator.check(completion)?];
        self.0.read_hello(authenticator, lock, completion).map(|greeting| self.0.finish(greeting))
    }
}

struct Exchange {
    noise: Box<HandshakeState>,
    hello: Hello,
    theirs: Option<Hello>,
    local: KeyIndex,
    remote: KeyIndex,
}

/// What the peer's message has shown, once it is found acceptable.
struct Greeting {
    boot: BootId,
    cipher: Cipher,
    proof: PeerCredential,
}

impl Exchange {
    fn new(
        role: Role,
        identity: &Identity,
        hello: Hello,
        local: KeyIndex,
        rng: &mut dyn CryptoRng,
    ) -> Result<Self, DropReason> {
        let noise = Box::new(noise::start(role, identity, rng).map_err(reason)?);
        Ok(Self { noise, hello, theirs: None, local, remote: KeyIndex(0) })
    }

    /// Returns the packet without its MACs.
    fn write(&mut self, kind: Kind) -> Result<ControlPacket, DropReason> {
        let mut payload = [0; MAX_CONTROL_PACKET];
        let mut writer = Writer::new(&mut payload);
        // Nothing in the first message is secret yet.
        if kind != Kind::Initiation {
            self.hello.write(&mut writer);
        }
        let len = writer.written();
        let mut message = [0; MAX_CONTROL_PACKET - HEADER_LEN - MACS_LEN];
        let len = self.noise.write_message(&payload[..len], &mut message).map_err(reason)?;

        let (index, number) = (self.remote, PacketNumber(self.local.0.into()));
        let header = Header { kind, protection: Protection::Encrypt, index, number };
        Ok(header.to_bytes().iter().chain(&message[..len]).copied().collect())
    }

    /// Returns the payload. A packet that does not decrypt changes nothing.
    fn read(&mut self, lock: &MacKeys, packet: &[u8]) -> Result<ControlPacket, DropReason> {
        let packet = lock.check(packet)?;
        let sender = Header::parse(packet)?.number.0.try_into().or(Err(DropReason::Malformed))?;
        let shared = match &lock.source {
            KeySource::Secret(secret) => &**secret.0,
            KeySource::Key(_) => &NO_SECRET,
        };
        self.noise.set_psk(3, shared).map_err(reason)?;
        let mut payload = ControlPacket::from([0; MAX_CONTROL_PACKET]);
        let len = self.noise.read_message(&packet[HEADER_LEN..], &mut payload).map_err(reason)?;
        payload.truncate(len);
        self.remote = KeyIndex(sender);
        Ok(payload)
    }

    fn read_hello(
        &mut self,
        authenticator: &PeerAuthenticator,
        lock: &MacKeys,
        packet: &[u8],
    ) -> Result<Greeting, DropReason> {
        let payload = self.read(lock, packet)?;
        let key = self.noise.get_remote_static().and_then(|key| key.try_into().ok());
        let proof =
            key.map(|key| lock.proof(PublicKey(key))).filter(|&proof| authenticator.admits(proof));
        let (proof, theirs) = (proof.ok_or(DropReason::WrongKey)?, Hello::parse(&payload)?);
        let theirs = self.theirs.insert(theirs);
        Ok(Greeting { boot: theirs.boot, cipher: self.hello.agree(theirs)?, proof })
    }

    fn finish(&mut self, Greeting { boot, cipher, proof }: Greeting) -> Completed {
        let (forward, back) = self.noise.dangerously_get_raw_split();
        let mut secrets = [forward, back].map(|secret| Bytes::new(secret.into()));
        if !self.noise.is_initiator() {
            secrets.reverse();
        }
        let session = Session::new(cipher, secrets, self.local, self.remote);
        Completed { session, peer_boot: boot, proof }
    }
}

fn reason(error: snow::Error) -> DropReason {
    match error {
        snow::Error::Decrypt => DropReason::BadTag,
        snow::Error::State(_) => DropReason::Replay,
        _ => DropReason::Malformed,
    }
}
