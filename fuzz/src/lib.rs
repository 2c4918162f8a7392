//! Feeds any bytes to the parsers, and to a running node behind them. A fault is a panic.
//!
//! Random bytes would die at the first MAC or tag. So they also come sealed with the right keys,
//! as from a peer that has gone mad.

#![expect(clippy::expect_used, clippy::panic, reason = "a fuzzer reports faults by panicking")]

mod node;

use std::path::Path;

use senic_keymgr::{Identity, Secret};
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{ChannelParams, Frames, Header, Hello, Message, Protection, Writer};

use self::node::{Node, Peer};

/// Packets in one input, at most.
const PIECES: usize = 32;

/// Each follows its length.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        let len = *input.split_off_first()?;
        input.split_off(..input.len().min(len.into()))
    };
    std::iter::from_fn(next).take(PIECES)
}

/// An Ethernet frame, a packet, a tunnel's message, and the frames of data packets.
pub fn packet(input: &[u8]) {
    senic_nic::frame::parse(&mut input.to_vec());
    if let Ok(header) = Header::parse(input) {
        assert!(input.starts_with(&header.to_bytes()));
    }
    if let Ok(packet) = senic_wire::tunnel::Packet::parse(input, input.len()) {
        packet.unreachable(input);
    }
    assert!(Frames::new(input).count() <= input.len());

    let Some((&choices, input)) = input.split_first() else { return };
    let [unreliable, redundant, readable] = [1, 2, 4].map(|bit| choices & bit != 0);
    let protection = if readable { Protection::Authenticate } else { Protection::Encrypt };
    let (mut peer, mut newest) =
        (Peer::new(ChannelParams { unreliable, redundant, ..ChannelParams::default() }), 0);
    peer.node.exchange(input);
    for piece in pieces(input) {
        // No fuzzer would guess the channel's id, or the packet numbers to acknowledge.
        let mut frames = piece.to_vec();
        match &mut frames[..] {
            [2, rest @ ..] if rest.len() >= 17 && rest[9] == 0 => {
                rest[9..17].copy_from_slice(&u64::to_be_bytes(newest + 1))
            }
            [3..=5, rest @ ..] if rest.len() >= 8 && rest[0] == 0 => {
                rest[..8].copy_from_slice(&peer.channel.0.to_be_bytes())
            }
            _ => {}
        }
        newest = peer.send(protection, &frames).map_or(newest, |number| number.0);
    }
}

/// Handshake packets, greetings and key files. Afterwards a real handshake must still work.
pub fn handshake(input: &[u8]) {
    if let Ok(hello) = Hello::parse(input) {
        assert!(input.starts_with(&written(|writer| hello.write(writer))));
    }
    let text = String::from_utf8_lossy(input);
    assert!(Identity::from_text(&text).is_err() || Secret::from_text(&text).is_err());

    let mut node = Node::new();
    // The index of its latest handshake, which an answer must name.
    let mut index = [0; 4];
    for piece in pieces(input) {
        let mut message = piece.to_vec();
        if let [1, 2 | 3, _, _, 0, ..] = message[..]
            && message.len() >= 8
        {
            message[4..8].copy_from_slice(&index);
        }
        let stamped = node.authenticator.add_macs(&message).unwrap_or_default();
        for answer in [node.exchange(piece), node.exchange(&stamped)].concat() {
            index.copy_from_slice(&answer[12..16]);
        }
    }
    // A series that the input cannot have used.
    node.session(senic_keymgr::digest(input) as u32);
}

/// Control messages from a peer, requests on the control socket, and the configuration.
pub fn control(input: &[u8]) {
    let _ = serde_json::from_slice::<senic_ipc::control::Request>(input);
    // That would be read from the disk.
    if let Some(text) = str::from_utf8(input).ok().filter(|text| !text.contains("peer_file")) {
        let _ = senic_config::Config::parse(text, Path::new("/none/a.toml"));
    }
    let mut peer = None;
    for message in pieces(input).filter_map(|piece| Message::parse(piece).ok()) {
        assert_eq!(Message::parse(&written(|writer| message.write(writer))), Ok(message));
        peer.get_or_insert_with(|| Peer::new(ChannelParams::default())).say(message);
    }
}

fn written(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut bytes = [0; MAX_CONTROL_PACKET];
    let mut writer = Writer::new(&mut bytes);
    write(&mut writer);
    let len = writer.written();
    bytes[..len].into()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Pieces that start like this, and go on mostly with zeroes, as plausible fields do.
    fn input(start: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
        let rest = vec(prop_oneof![12 => Just(0), 2 => 1..17_u8, 1 => any::<u8>()], 0..200);
        let piece = (start, rest).prop_map(|(start, rest)| {
            [vec![(start.len() + rest.len()) as u8], start, rest].concat()
        });
        vec(piece, 0..16).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_packet_harms_a_node(choices: u8, input in input(vec(1..6_u8, 1))) {
            super::packet(&[&[choices], &input[..]].concat());
        }

        #[test]
        fn no_handshake_keeps_a_real_one_from_completing(input in input((1..4_u8).prop_map(|kind| vec![1, kind, 0, 0]))) {
            super::handshake(&input);
        }

        #[test]
        fn every_control_message_is_written_as_it_was_read_and_harms_no_node(input in input(vec(1..11_u8, 1))) {
            super::control(&input);
        }
    }
}
