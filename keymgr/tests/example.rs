//! Keeps the worked example in `docs/protocol.md` true.

#![cfg(test)]

use std::convert::Infallible;
use std::fmt::Write;

use rand::{TryCryptoRng, TryRng};
use senic_keymgr::*;
use senic_wire::*;

const MANUAL: &str = include_str!("../../docs/protocol.md");

/// A fake random number generator that returns one byte over and over.
struct Repeat(u8);

impl TryRng for Repeat {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(u32::from_ne_bytes([self.0; 4]))
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(u64::from_ne_bytes([self.0; 8]))
    }

    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Infallible> {
        into.fill(self.0);
        Ok(())
    }
}

impl TryCryptoRng for Repeat {}

#[test]
fn the_manuals_example_is_what_two_nodes_send() {
    let mut text = String::new();
    let mut show = |title: &str, bytes: &[u8]| {
        writeln!(text, "{title}").unwrap();
        for line in bytes.chunks(32) {
            let word =
                |word: &[u8]| word.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
            writeln!(text, "  {}", Vec::from_iter(line.chunks(4).map(word)).join(" ")).unwrap();
        }
    };
    let names = ["a", "b"].map(|name| name.parse::<Name>().unwrap());
    let nodes = [1, 2].map(|byte| Credentials {
        identity: Identity::generate(&mut Repeat(byte)).into(),
        secrets: Vec::new(),
    });
    let keys = nodes.each_ref().map(|node| node.identity.public_key());
    let authenticators = [0, 1].map(|own| {
        PeerAuthenticator::new(&nodes[own], [names[own], names[1 - own]], &[keys[1 - own]]).unwrap()
    });
    let hello = |own: usize| {
        let (boot, release) = (BootId([[0xaa, 0xbb][own]; 16]), "0.1.0".parse().unwrap());
        Hello {
            release,
            versions: senic_wire::Versions::FIRST,
            ..Hello::new(boot, names[own], names[1 - own], &Cipher::ALL)
        }
    };
    show("a's public key", &keys[0].0);
    show("b's public key", &keys[1].0);

    let attempt = Attempt { series: 0x1000, count: 1 };
    let (mut initiator, initiations) = Initiator::start(
        &nodes[0].identity,
        &authenticators[0],
        None,
        hello(0),
        attempt,
        &mut Repeat(3),
    )
    .unwrap();
    let (mut responder, response) = Responder::start(
        &nodes[1].identity,
        &authenticators[1],
        hello(1),
        &initiations[0],
        &mut Repeat(4),
    )
    .unwrap();
    let (Completed { session: mut a, .. }, completion) =
        initiator.complete(&authenticators[0], &response).unwrap();
    let mut b = responder.complete(&authenticators[1], &completion).unwrap().session;
    show("initiation, from a", &initiations[0]);
    show("response, from b", &response);
    show("completion, from a", &completion);
    show("confirm, from b", &b.seal(Message::Confirm).unwrap());

    let [pending_a, pending_b] = [a.pending_key(), b.pending_key()];
    let offer = |pending_key: &PendingKey, path, index| PathOffer {
        path,
        serial: pending_key.serial(),
        index: KeyIndex(index),
        max_packet: 1472,
        workers: 1,
        shards: [0; 2],
        rail: 0,
        mac: [0; 6],
    };

    let (ours, theirs) = (offer(&pending_a, 0x0a, 0xa0), offer(&pending_b, 0x0b, 0xb0));
    show("open path, from a", &a.seal(Message::OpenPath(ours)).unwrap());
    show(
        "accept path, from b",
        &b.seal(Message::AcceptPath { to: ours.serial, offer: theirs }).unwrap(),
    );

    let mut path = Keyring::new(Kind::Data, PacketNumber(7), USAGE_LIMIT);
    path.adopt(a.pair(Default::default(), pending_a, ours.index, theirs.serial, theirs.index));
    let mut packet = [0; HEADER_LEN + STREAM_HEADER_LEN + 9 + TAG_LEN];
    Writer::new(&mut packet[HEADER_LEN..])
        .stream(ChannelId(0xc), Span::new(Offset(0), 9))
        .copy_from_slice(b"\0\0\0\x05hello");
    show("a data packet's body", &packet[HEADER_LEN..packet.len() - TAG_LEN]);
    path.seal(Protection::Encrypt, &mut packet).unwrap();
    show("that packet, from a", &packet);

    assert!(MANUAL.contains(&text), "the manual should say:\n{text}");
}
