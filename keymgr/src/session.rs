//! The keys from one handshake: the control threads' own, and the source of each path's.

use ring::hkdf;
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{
    DropReason, HEADER_LEN, Header, KeyIndex, Kind, Message, PacketNumber, Serial, Writer,
};
use zeroize::Zeroizing;

use crate::keyring::Key;
use crate::{ControlPacket, KeyPair, Keyring, USAGE_LIMIT};

/// The serial of the keys that protect control packets. Paths count on from here.
const CONTROL: Serial = Serial(0);

type Secret = Zeroizing<[u8; 32]>;

pub struct Session {
    sending: Secret,
    receiving: Secret,
    last_serial: Serial,
    index: KeyIndex,
    control: Keyring,
}

/// A sealing key that has its serial, and waits for the peer's half of the path.
pub struct Ticket {
    serial: Serial,
    key: Key,
}

impl Ticket {
    pub fn serial(&self) -> Serial {
        self.serial
    }
}

impl Session {
    pub(crate) fn new(
        sending: Secret,
        receiving: Secret,
        local: KeyIndex,
        remote: KeyIndex,
    ) -> Self {
        let mut control = Keyring::new(Kind::Control, PacketNumber(0), USAGE_LIMIT);
        let (sealing, opening) = (derive(&sending, CONTROL), derive(&receiving, CONTROL));
        control.adopt(Box::new(KeyPair { sealing, remote, opening, local }));
        Self { sending, receiving, last_serial: CONTROL, index: local, control }
    }

    /// The index that the peer puts on this session's control packets.
    pub fn index(&self) -> KeyIndex {
        self.index
    }

    /// Derives a sealing key that was never derived before.
    pub fn ticket(&mut self) -> Ticket {
        self.last_serial.0 += 1;
        Ticket { serial: self.last_serial, key: derive(&self.sending, self.last_serial) }
    }

    /// Joins our half of a path (`ticket`, `local`) and the peer's (`serial`, `remote`).
    pub fn pair(
        &self,
        ticket: Ticket,
        local: KeyIndex,
        serial: Serial,
        remote: KeyIndex,
    ) -> Box<KeyPair> {
        let opening = derive(&self.receiving, serial);
        Box::new(KeyPair { sealing: ticket.key, remote, opening, local })
    }

    /// Gives nothing once the control key is worn out.
    pub fn seal(&mut self, message: Message) -> Option<ControlPacket> {
        let mut packet = ControlPacket::from([0; MAX_CONTROL_PACKET]);
        let mut body = Writer::new(&mut packet[HEADER_LEN..]);
        message.write(&mut body);
        let len = HEADER_LEN + body.written() + senic_wire::TAG_LEN;
        packet.truncate(len);
        self.control.seal(&mut packet).map(|_| packet)
    }

    pub fn open(&mut self, packet: &mut [u8]) -> Result<Message, DropReason> {
        Message::parse(self.control.open(Header::parse(packet)?, packet)?.body)
    }
}

fn derive(secret: &Secret, serial: Serial) -> Key {
    let mut key = Zeroizing::new([0; 32]);
    #[expect(clippy::expect_used, reason = "fails only for outputs of over 8 KB")]
    hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, &**secret)
        .expand(&[b"senic key", &serial.0.to_be_bytes()], hkdf::HKDF_SHA256)
        .and_then(|output| output.fill(&mut *key))
        .expect("short output");
    Key::new(&key)
}
