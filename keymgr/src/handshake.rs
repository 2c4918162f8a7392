//! The handshake: the three messages of Noise XXpsk3 (initiation, response and completion), as
//! whole packets.
//!
//! Each side builds each of its packets once. To retransmit, the caller sends the same bytes again.

use rand::CryptoRng;
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{
    BootId, Cipher, DropReason, HEADER_LEN, Header, Hello, KeyIndex, Kind, PacketNumber,
    Protection, PublicKey, Writer,
};
use snow::HandshakeState;

use crate::authenticator::{KeySource, MACS_LEN, MacKeys};
use crate::identity::KeyBytes;
use crate::noise::{self, Role};
use crate::{ControlPacket, Identity, PeerAuthenticator, PeerCredential, Session};

/// Noise's pre-shared key when there is no cluster secret, and nodes know each other by public key
/// alone.
const NO_SECRET: [u8; 32] = [0; 32];

/// The outcome of a handshake with the expected peer.
pub struct Completed {
    pub session: Session,
    /// The boot id in the peer's hello, which changes when the peer has forgotten its channels.
    pub peer_boot: BootId,
    /// The public key, and the cluster secret if any, that the peer authenticated with.
    pub credential: PeerCredential,
}

/// Numbers a node's initiations to one peer, so that a replayed initiation is detected without any
/// Diffie-Hellman, and without a clock. The numbers travel in the header, which the MACs cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// A random number that the node picks each time it starts.
    pub series: u32,
    /// Grows with each new initiation within the series.
    pub count: u32,
}

impl Attempt {
    /// Verifies an initiation's MACs, and reads the attempt from its header.
    pub fn of(authenticator: &PeerAuthenticator, initiation: &[u8]) -> Result<Self, DropReason> {
        authenticator.check(initiation)?;
        let Header { index: KeyIndex(series), number, .. } = Header::parse(initiation)?;
        Ok(Self { series, count: (number.0 as u32).wrapping_sub(series) })
    }
}

/// The initiator's side of a handshake, which has sent the initiation and awaits the response.
pub struct Initiator(Handshake);

impl Initiator {
    /// Starts a handshake. Returns one copy of the initiation for each of the authenticator's sets
    /// of MAC keys, since the peer may hold only one set. The copy that suits `last_credential`,
    /// which the peer last authenticated with, comes first.
    pub fn start(
        identity: &Identity,
        authenticator: &PeerAuthenticator,
        last_credential: Option<PeerCredential>,
        hello: Hello,
        attempt: Attempt,
        rng: &mut dyn CryptoRng,
    ) -> Result<(Self, Vec<ControlPacket>), DropReason> {
        let local = KeyIndex(attempt.series.wrapping_add(attempt.count));
        let mut handshake = Handshake::new(Role::Initiator, identity, hello, local, rng)?;
        handshake.remote = KeyIndex(attempt.series);
        let packet = handshake.write(Kind::Initiation)?;
        let mut key_sets = Vec::from_iter(&authenticator.mac_keys);
        key_sets.sort_by_key(|mac_keys| {
            last_credential.is_none_or(|credential| !mac_keys.accepts(credential))
        });
        Ok((
            Self(handshake),
            key_sets.iter().map(|mac_keys| mac_keys.add_macs(packet.clone())).collect(),
        ))
    }

    /// The key index that the peer's response will carry.
    pub fn index(&self) -> KeyIndex {
        self.0.local
    }

    /// The peer's hello, once the peer is authenticated. It is kept even if the handshake then
    /// fails over names, versions or ciphers.
    pub fn peer_hello(&self) -> Option<&Hello> {
        self.0.peer_hello.as_ref()
    }

    /// Takes the response, and returns the completion to send. Succeeds once at most.
    pub fn complete(
        &mut self,
        authenticator: &PeerAuthenticator,
        response: &[u8],
    ) -> Result<(Completed, ControlPacket), DropReason> {
        let mac_keys = &authenticator.mac_keys[authenticator.check(response)?];
        let verified = self.0.read_hello(authenticator, mac_keys, response)?;
        let packet = mac_keys.add_macs(self.0.write(Kind::Completion)?);
        Ok((self.0.finish(verified), packet))
    }
}

/// The responder's side of a handshake, which has sent the response and awaits the completion.
pub struct Responder(Handshake);

impl Responder {
    /// Takes an initiation, and returns the response to send.
    pub fn start(
        identity: &Identity,
        authenticator: &PeerAuthenticator,
        hello: Hello,
        initiation: &[u8],
        rng: &mut dyn CryptoRng,
    ) -> Result<(Self, ControlPacket), DropReason> {
        let (mac_keys, local) =
            (&authenticator.mac_keys[authenticator.check(initiation)?], KeyIndex(rng.next_u32()));
        let mut handshake = Handshake::new(Role::Responder, identity, hello, local, rng)?;
        handshake.read(mac_keys, initiation)?;
        let packet = mac_keys.add_macs(handshake.write(Kind::Response)?);
        Ok((Self(handshake), packet))
    }

    /// The key index that the peer's completion will carry.
    pub fn index(&self) -> KeyIndex {
        self.0.local
    }

    /// The peer's hello, once the peer is authenticated. See [`Initiator::peer_hello`].
    pub fn peer_hello(&self) -> Option<&Hello> {
        self.0.peer_hello.as_ref()
    }

    /// Takes the completion. Succeeds once at most.
    pub fn complete(
        &mut self,
        authenticator: &PeerAuthenticator,
        completion: &[u8],
    ) -> Result<Completed, DropReason> {
        let mac_keys = &authenticator.mac_keys[authenticator.check(completion)?];
        self.0
            .read_hello(authenticator, mac_keys, completion)
            .map(|verified| self.0.finish(verified))
    }
}

/// The state of a handshake in progress, in either role.
struct Handshake {
    noise: Box<HandshakeState>,
    /// The hello that this node sends.
    hello: Hello,
    /// The peer's hello; `None` until the peer is authenticated.
    peer_hello: Option<Hello>,
    /// The key index that this node chose, for packets that it receives.
    local: KeyIndex,
    /// The key index for the header of the packets that this node sends. Until the peer's first
    /// packet gives it, an initiator keeps its attempt's series here.
    remote: KeyIndex,
}

/// What is learnt from a peer's hello that has passed every check.
struct VerifiedHello {
    boot: BootId,
    cipher: Cipher,
    credential: PeerCredential,
}

impl Handshake {
    fn new(
        role: Role,
        identity: &Identity,
        hello: Hello,
        local: KeyIndex,
        rng: &mut dyn CryptoRng,
    ) -> Result<Self, DropReason> {
        let noise = Box::new(noise::start(role, identity, rng).map_err(drop_reason)?);
        Ok(Self { noise, hello, peer_hello: None, local, remote: KeyIndex(0) })
    }

    /// Builds the next handshake packet, without its MACs.
    fn write(&mut self, kind: Kind) -> Result<ControlPacket, DropReason> {
        let mut payload = [0; MAX_CONTROL_PACKET];
        let mut writer = Writer::new(&mut payload);
        // The initiation carries no hello, because there is no key to encrypt it with yet.
        if kind != Kind::Initiation {
            self.hello.write(&mut writer);
        }
        let len = writer.written();
        let mut message = [0; MAX_CONTROL_PACKET - HEADER_LEN - MACS_LEN];
        let len = self.noise.write_message(&payload[..len], &mut message).map_err(drop_reason)?;

        let (index, number) = (self.remote, PacketNumber(self.local.0.into()));
        let header = Header { kind, protection: Protection::Encrypt, index, number };
        Ok(header.to_bytes().iter().chain(&message[..len]).copied().collect())
    }

    /// Verifies and decrypts the peer's next packet, and returns its Noise payload. A packet that
    /// does not decrypt changes nothing.
    fn read(&mut self, mac_keys: &MacKeys, packet: &[u8]) -> Result<ControlPacket, DropReason> {
        let packet = mac_keys.check(packet)?;
        let sender = Header::parse(packet)?.number.0.try_into().or(Err(DropReason::Malformed))?;
        let psk = match &mac_keys.source {
            KeySource::Secret(secret) => &**secret.0,
            KeySource::Key(_) => &NO_SECRET,
        };
        self.noise.set_psk(3, psk).map_err(drop_reason)?;
        let mut payload = ControlPacket::from([0; MAX_CONTROL_PACKET]);
        let len =
            self.noise.read_message(&packet[HEADER_LEN..], &mut payload).map_err(drop_reason)?;
        payload.truncate(len);
        self.remote = KeyIndex(sender);
        Ok(payload)
    }

    /// Reads a response or a completion, and checks the peer's static key and its hello.
    fn read_hello(
        &mut self,
        authenticator: &PeerAuthenticator,
        mac_keys: &MacKeys,
        packet: &[u8],
    ) -> Result<VerifiedHello, DropReason> {
        let payload = self.read(mac_keys, packet)?;
        let key = self.noise.get_remote_static().and_then(|key| key.try_into().ok());
        let credential = key
            .map(|key| mac_keys.credential(PublicKey(key)))
            .filter(|&credential| authenticator.admits(credential));
        let (credential, theirs) =
            (credential.ok_or(DropReason::WrongKey)?, Hello::parse(&payload)?);
        let theirs = self.peer_hello.insert(theirs);
        Ok(VerifiedHello { boot: theirs.boot, cipher: self.hello.agree(theirs)?, credential })
    }

    /// Turns the finished Noise handshake into a session.
    fn finish(&mut self, VerifiedHello { boot, cipher, credential }: VerifiedHello) -> Completed {
        let (from_initiator, from_responder) = self.noise.dangerously_get_raw_split();
        let mut secrets =
            [from_initiator, from_responder].map(|secret| KeyBytes::new(secret.into()));
        if !self.noise.is_initiator() {
            secrets.reverse();
        }
        let session = Session::new(cipher, secrets, self.local, self.remote);
        Completed { session, peer_boot: boot, credential }
    }
}

fn drop_reason(error: snow::Error) -> DropReason {
    match error {
        snow::Error::Decrypt => DropReason::BadTag,
        snow::Error::State(_) => DropReason::Replay,
        _ => DropReason::Malformed,
    }
}
