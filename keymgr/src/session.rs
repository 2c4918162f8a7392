//! The keys from one handshake: the control threads' own, and the source of each path's.

use ring::hkdf;
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{
    Cipher, DropReason, HEADER_LEN, Header, KeyIndex, Kind, Message, PacketNumber, Protection,
    Serial, Writer,
};

use crate::identity::Bytes;
use crate::keyring::Key;
use crate::{ControlPacket, KeyPair, Keyring, USAGE_LIMIT};

/// The serial of the keys that protect control packets. Paths count on from here.
const CONTROL: Serial = Serial(0);

pub struct Session {
    cipher: Cipher,
    sending: Bytes,
    receiving: Bytes,
    last_serial: Serial,
    index: KeyIndex,
    /// Boxed like all keys, so that it is freed, and so wiped, with the session.
    control: Box<Keyring>,
}

/// A sealing key that has its serial, and waits for the peer's half of the path.
pub struct PendingKey {
    serial: Serial,
    key: Bytes,
}

impl PendingKey {
    pub fn serial(&self) -> Serial {
        self.serial
    }
}

impl Session {
    pub(crate) fn new(
        cipher: Cipher,
        [sending, receiving]: [Bytes; 2],
        local: KeyIndex,
        remote: KeyIndex,
    ) -> Self {
        let mut control = Box::new(Keyring::new(Kind::Control, PacketNumber(0), USAGE_LIMIT));
        let [sealing, opening] =
            [&sending, &receiving].map(|secret| Key::new(cipher, &derive(secret, CONTROL)));
        control.adopt(Box::new(KeyPair { sealing, remote, opening, local }));
        Self { cipher, sending, receiving, last_serial: CONTROL, index: local, control }
    }

    pub fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// The index that the peer puts on this session's control packets.
    pub fn index(&self) -> KeyIndex {
        self.index
    }

    /// Derives a sealing key that was never derived before.
    pub fn pending_key(&mut self) -> PendingKey {
        self.last_serial.0 += 1;
        PendingKey { serial: self.last_serial, key: derive(&self.sending, self.last_serial) }
    }

    /// Joins our half of a path (`pending_key`, `local`) and the peer's (`serial`, `remote`).
    pub fn pair(
        &self,
        pending_key: PendingKey,
        local: KeyIndex,
        serial: Serial,
        remote: KeyIndex,
    ) -> Box<KeyPair> {
        let [sealing, opening] = [pending_key.key, derive(&self.receiving, serial)]
            .map(|key| Key::new(self.cipher, &key));
        Box::new(KeyPair { sealing, remote, opening, local })
    }

    /// Gives nothing once the control key is worn out.
    pub fn seal(&mut self, message: Message) -> Option<ControlPacket> {
        let mut packet = ControlPacket::from([0; MAX_CONTROL_PACKET]);
        let mut body = Writer::new(&mut packet[HEADER_LEN..]);
        message.write(&mut body);
        let len = HEADER_LEN + body.written() + senic_wire::TAG_LEN;
        packet.truncate(len);
        self.control.seal(Protection::Encrypt, &mut packet).map(|_| packet)
    }

    pub fn open(&mut self, packet: &mut [u8]) -> Result<Message, DropReason> {
        Message::parse(self.control.open(Header::parse(packet)?, packet)?.body)
    }
}

fn derive(secret: &[u8; 32], serial: Serial) -> Bytes {
    let mut key = Bytes::default();
    #[expect(clippy::expect_used, reason = "fails only for outputs of over 8 KB")]
    hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, secret)
        .expand(&[b"senic key", &serial.0.to_be_bytes()], hkdf::HKDF_SHA256)
        .and_then(|output| output.fill(&mut **key))
        .expect("short output");
    key
}
