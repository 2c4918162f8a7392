//! A session: the secrets from one handshake. The keys for control packets, and those of each path,
//! are derived from them.

use ring::hkdf;
use senic_aead::Library;
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{
    Cipher, DropReason, HEADER_LEN, Header, KeyIndex, Kind, Message, PacketNumber, Protection,
    Serial, Writer,
};

use crate::identity::KeyBytes;
use crate::keyring::Key;
use crate::{ControlPacket, KeyPair, Keyring, USAGE_LIMIT};

/// The serial of the keys that protect control packets. Paths use the serials above it.
const CONTROL_SERIAL: Serial = Serial(0);

/// The result of one handshake with a peer. It seals and opens control packets, and derives the
/// paths' keys.
pub struct Session {
    cipher: Cipher,
    /// The secret from which this node's sealing keys are derived.
    sending: KeyBytes,
    /// The secret from which the peer's sealing keys, which this node opens with, are derived.
    receiving: KeyBytes,
    /// The highest serial that a sealing key has been derived with.
    last_serial: Serial,
    /// The key index in the header of the control packets that this node receives.
    index: KeyIndex,
    /// The keyring for control packets. It is boxed like all keys, so that it is freed, and so
    /// wiped, with the session.
    control: Box<Keyring>,
}

/// A path's new sealing key, which cannot be used until the peer's offer supplies the serial and
/// key index for the other direction.
pub struct PendingKey {
    serial: Serial,
    key: KeyBytes,
}

impl PendingKey {
    pub fn serial(&self) -> Serial {
        self.serial
    }
}

impl Session {
    pub(crate) fn new(
        cipher: Cipher,
        [sending, receiving]: [KeyBytes; 2],
        local: KeyIndex,
        remote: KeyIndex,
    ) -> Self {
        let mut control = Box::new(Keyring::new(Kind::Control, PacketNumber(0), USAGE_LIMIT));
        let [sealing, opening] = [&sending, &receiving]
            .map(|secret| Key::new(Library::default(), cipher, &derive(secret, CONTROL_SERIAL)));
        control.adopt(Box::new(KeyPair { sealing, remote, opening, local }));
        Self { cipher, sending, receiving, last_serial: CONTROL_SERIAL, index: local, control }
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

    /// Makes a path's key pair from this node's sealing key and key index (`pending_key`, `local`),
    /// and the serial and key index in the peer's offer (`serial`, `remote`). `library` will seal and open
    /// with the pair.
    pub fn pair(
        &self,
        library: Library,
        pending_key: PendingKey,
        local: KeyIndex,
        serial: Serial,
        remote: KeyIndex,
    ) -> Box<KeyPair> {
        let [sealing, opening] = [pending_key.key, derive(&self.receiving, serial)]
            .map(|key| Key::new(library, self.cipher, &key));
        Box::new(KeyPair { sealing, remote, opening, local })
    }

    /// Builds the control packet for `message`. Returns `None` once the control key has reached its
    /// usage limit.
    pub fn seal(&mut self, message: Message) -> Option<ControlPacket> {
        let mut packet = ControlPacket::from([0; MAX_CONTROL_PACKET]);
        let mut body = Writer::new(&mut packet[HEADER_LEN..]);
        message.write(&mut body);
        let len = HEADER_LEN + body.written() + senic_wire::TAG_LEN;
        packet.truncate(len);
        self.control.seal(Protection::Encrypt, &mut packet).map(|_| packet)
    }

    /// Verifies and decrypts a control packet in place, and parses its message.
    pub fn open(&mut self, packet: &mut [u8]) -> Result<Message, DropReason> {
        Message::parse(self.control.open(Header::parse(packet)?, packet)?.body)
    }
}

/// Derives the key with this `serial` from one direction's secret.
fn derive(secret: &[u8; 32], serial: Serial) -> KeyBytes {
    let mut key = KeyBytes::default();
    #[expect(clippy::expect_used, reason = "fails only for outputs of over 8 KB")]
    hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, secret)
        .expand(&[b"senic key", &serial.0.to_be_bytes()], hkdf::HKDF_SHA256)
        .and_then(|output| output.fill(&mut **key))
        .expect("short output");
    key
}
