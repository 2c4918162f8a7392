//! The three messages of Noise XXpsk3, as whole packets.
//!
//! Each side makes each of its packets once. To resend, the caller sends the same bytes again.

use rand::CryptoRng;
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{
    BootId, DropReason, HEADER_LEN, Header, Hello, KeyIndex, Kind, PacketNumber, Writer,
};
use snow::HandshakeState;

use crate::gate::STAMP_LEN;
use crate::noise::{self, Role};
use crate::{ControlPacket, Gate, Identity, Session};

/// The outcome of a handshake with the expected peer.
pub struct Completed {
    pub session: Session,
    pub peer_boot: BootId,
}

/// Numbers a node's initiations to one peer, so that a replayed one is known without any
/// Diffie-Hellman, and without a clock. It travels in the header, under the gate's MACs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// Random at each start of the node.
    pub series: u32,
    pub count: u32,
}

impl Attempt {
    pub fn of(gate: &Gate, initiation: &[u8]) -> Result<Self, DropReason> {
        let Header { index: KeyIndex(series), number, .. } =
            Header::parse(gate.check(initiation)?)?;
        Ok(Self { series, count: (number.0 as u32).wrapping_sub(series) })
    }
}

/// Has sent the first message and awaits the second.
pub struct Initiator(Exchange);

impl Initiator {
    /// Returns the initiation to send.
    pub fn start(
        identity: &Identity,
        gate: &Gate,
        hello: Hello,
        attempt: Attempt,
        rng: &mut dyn CryptoRng,
    ) -> Result<(Self, ControlPacket), DropReason> {
        let mut exchange = Exchange::new(Role::Initiator, identity, hello, rng)?;
        exchange.remote = KeyIndex(attempt.series);
        exchange.local = KeyIndex(attempt.series.wrapping_add(attempt.count));
        let packet = exchange.write(gate, Kind::Initiation)?;
        Ok((Self(exchange), packet))
    }

    pub fn index(&self) -> KeyIndex {
        self.0.local
    }

    /// Takes the response, and returns the completion to send. Succeeds once at most.
    pub fn complete(
        &mut self,
        gate: &Gate,
        response: &[u8],
    ) -> Result<(Completed, ControlPacket), DropReason> {
        let peer_boot = self.0.read_hello(gate, response)?;
        let packet = self.0.write(gate, Kind::Completion)?;
        Ok((Completed { session: self.0.session(), peer_boot }, packet))
    }
}

/// Has sent the second message and awaits the third.
pub struct Responder(Exchange);

impl Responder {
    /// Takes an initiation, and returns the response to send.
    pub fn start(
        identity: &Identity,
        gate: &Gate,
        hello: Hello,
        initiation: &[u8],
        rng: &mut dyn CryptoRng,
    ) -> Result<(Self, ControlPacket), DropReason> {
        let mut exchange = Exchange::new(Role::Responder, identity, hello, rng)?;
        exchange.read(gate, initiation)?;
        let packet = exchange.write(gate, Kind::Response)?;
        Ok((Self(exchange), packet))
    }

    pub fn index(&self) -> KeyIndex {
        self.0.local
    }

    /// Takes the completion. Succeeds once at most.
    pub fn complete(&mut self, gate: &Gate, completion: &[u8]) -> Result<Completed, DropReason> {
        let peer_boot = self.0.read_hello(gate, completion)?;
        Ok(Completed { session: self.0.session(), peer_boot })
    }
}

struct Exchange {
    noise: Box<HandshakeState>,
    hello: Hello,
    local: KeyIndex,
    remote: KeyIndex,
}

impl Exchange {
    fn new(
        role: Role,
        identity: &Identity,
        hello: Hello,
        rng: &mut dyn CryptoRng,
    ) -> Result<Self, DropReason> {
        let noise = Box::new(noise::start(role, identity, rng).map_err(reason)?);
        Ok(Self { noise, hello, local: KeyIndex(rng.next_u32()), remote: KeyIndex(0) })
    }

    fn write(&mut self, gate: &Gate, kind: Kind) -> Result<ControlPacket, DropReason> {
        let mut payload = [0; MAX_CONTROL_PACKET];
        let mut writer = Writer::new(&mut payload);
        // Nothing in the first message is secret yet.
        if kind != Kind::Initiation {
            self.hello.write(&mut writer);
        }
        let len = writer.written();
        let mut message = [0; MAX_CONTROL_PACKET - HEADER_LEN - STAMP_LEN];
        let len = self.noise.write_message(&payload[..len], &mut message).map_err(reason)?;

        let header = Header { kind, index: self.remote, number: PacketNumber(self.local.0.into()) };
        let mut packet = header.to_bytes().iter().chain(&message[..len]).copied().collect();
        gate.stamp(&mut packet);
        Ok(packet)
    }

    /// Returns the payload. A packet that does not decrypt changes nothing.
    fn read(&mut self, gate: &Gate, packet: &[u8]) -> Result<ControlPacket, DropReason> {
        let packet = gate.check(packet)?;
        let sender = Header::parse(packet)?.number.0.try_into().or(Err(DropReason::Malformed))?;
        let mut payload = ControlPacket::from([0; MAX_CONTROL_PACKET]);
        let len = self.noise.read_message(&packet[HEADER_LEN..], &mut payload).map_err(reason)?;
        payload.truncate(len);
        self.remote = KeyIndex(sender);
        Ok(payload)
    }

    fn read_hello(&mut self, gate: &Gate, packet: &[u8]) -> Result<BootId, DropReason> {
        let payload = self.read(gate, packet)?;
        if self.noise.get_remote_static() != Some(&gate.peer.0) {
            return Err(DropReason::WrongKey);
        }
        let theirs = Hello::parse(&payload)?;
        self.hello.check(&theirs).map(|()| theirs.boot)
    }

    fn session(&mut self) -> Session {
        let (forward, back) = self.noise.dangerously_get_raw_split();
        let (sending, receiving) =
            if self.noise.is_initiator() { (forward, back) } else { (back, forward) };
        Session::new(sending.into(), receiving.into(), self.local, self.remote)
    }
}

fn reason(error: snow::Error) -> DropReason {
    match error {
        snow::Error::Decrypt => DropReason::BadTag,
        snow::Error::State(_) => DropReason::Replay,
        _ => DropReason::Malformed,
    }
}
