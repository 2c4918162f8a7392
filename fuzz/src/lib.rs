//! Feeds any bytes to the parsers, and to a running node behind them. A fault shows as a panic.
//!
//! Random bytes would be dropped at the first MAC or tag. So the targets also send them sealed with
//! the right keys, as a compromised peer would. Each public function here is one fuzz target.

#![expect(clippy::expect_used, clippy::panic, reason = "a fuzzer reports faults by panicking")]

mod client;
mod echo;
mod endpoint;
mod node;
mod peer;

use std::path::Path;

use senic_keymgr::{Identity, Secret};
use senic_wire::limits::MAX_CONTROL_PACKET;
use senic_wire::{ChannelParams, Frames, Header, Hello, Message, Protection, Writer};

use self::client::Scenario;
use self::echo::Echo;
pub use self::endpoint::endpoint;
use self::node::{Ingress, Node, RAILS, WORKERS};
use self::peer::{CHANNELS, PATHS, Peer};

/// How many records of one input are used, at most.
const MAX_RECORDS: usize = 32;

/// One step of an input, such as a packet. In the input, a record is a length byte, a selector byte,
/// and that many bytes.
struct Record<'a> {
    selector: Selector,
    bytes: &'a [u8],
}

/// A byte of the input that makes several small choices, such as a path and a worker.
struct Selector(u8);

impl Selector {
    /// Takes the next choice out of the byte: a number below `count`.
    fn choose(&mut self, count: usize) -> usize {
        let choice = usize::from(self.0) % count;
        self.0 /= count as u8;
        choice
    }

    fn ingress(&mut self) -> Ingress {
        Ingress { rail: self.choose(RAILS.len()), worker: self.choose(WORKERS) }
    }

    fn channel_params(&mut self) -> ChannelParams {
        let [unreliable, redundant, latency] = [(); 3].map(|()| self.choose(2) == 1);
        ChannelParams { unreliable, redundant, latency, ..ChannelParams::default() }
    }

    fn protection(&mut self) -> Protection {
        [Protection::Encrypt, Protection::Authenticate][self.choose(2)]
    }
}

fn records(mut input: &[u8]) -> impl Iterator<Item = Record<'_>> {
    let next = move || {
        let (len, selector) = (*input.split_off_first()?, Selector(*input.split_off_first()?));
        Some(Record { selector, bytes: input.split_off(..input.len().min(len.into()))? })
    };
    std::iter::from_fn(next).take(MAX_RECORDS)
}

/// Parses the input as an Ethernet frame, a packet, a tunnel's message and a data packet's frames.
/// Then sends each record to a node as the frames of a sealed packet, by any path to any worker.
pub fn packet(input: &[u8]) {
    senic_nic::frame::parse(&mut input.to_vec());
    if let Ok(header) = Header::parse(input) {
        assert!(input.starts_with(&header.to_bytes()));
    }
    if let Ok(packet) = senic_wire::tunnel::Packet::parse(input, input.len()) {
        packet.unreachable(input);
    }
    assert!(Frames::new(input).count() <= input.len());

    let Some((&first, input)) = input.split_first() else { return };
    let mut selector = Selector(first);
    let (params, protection) = (selector.channel_params(), selector.protection());
    let mut peer = Peer::<Echo>::connect(ChannelParams { protection, ..params });
    peer.node.exchange(selector.ingress(), input);
    for Record { mut selector, bytes } in records(input) {
        let [path, worker, channel] =
            [PATHS, WORKERS, CHANNELS].map(|count| selector.choose(count));
        // No fuzzer would guess a channel's id, or the packet numbers to acknowledge. So where the
        // first frame has such a field that starts with a zero, the real value is filled in.
        let mut frames = bytes.to_vec();
        match &mut frames[..] {
            // An acknowledgement.
            [2, rest @ ..] if rest.len() >= 17 && rest[9] == 0 => {
                rest[9..17].copy_from_slice(&peer.next_packet_number(path).0.to_be_bytes())
            }
            // A stream, state or datagram frame.
            [3..=5, rest @ ..] if rest.len() >= 8 && rest[0] == 0 => {
                rest[..8].copy_from_slice(&peer.channels[channel].id.0.to_be_bytes())
            }
            _ => {}
        }
        peer.send_frames(path, worker, protection, &frames);
    }
}

/// Parses the input as a handshake's hello and as a key file. Then sends each record to a node as a
/// handshake packet, with and without valid MACs. Afterwards a real handshake must still work.
pub fn handshake(input: &[u8]) {
    if let Ok(hello) = Hello::parse(input) {
        assert!(input.starts_with(&serialize::<MAX_CONTROL_PACKET>(|writer| hello.write(writer))));
    }
    let text = String::from_utf8_lossy(input);
    assert!(Identity::from_text(&text).is_err() || Secret::from_text(&text).is_err());

    let mut node = Node::<Echo>::new();
    // The key index in the node's latest handshake packet, which a reply must name.
    let mut index = [0; 4];
    for Record { mut selector, bytes } in records(input) {
        let mut message = bytes.to_vec();
        // A response or a completion whose key index starts with a zero gets the real index.
        if let [1, 2 | 3, _, _, 0, ..] = message[..]
            && message.len() >= 8
        {
            message[4..8].copy_from_slice(&index);
        }
        let with_macs = node.peer_authenticator.add_macs(&message).unwrap_or_default();
        let ingress = selector.ingress();
        for reply in [node.exchange(ingress, bytes), node.exchange(ingress, &with_macs)].concat() {
            index.copy_from_slice(&reply[12..16]);
        }
    }
    // The input cannot contain its own digest, so it has not used this series of attempts.
    node.handshake(senic_keymgr::digest(input) as u32);
}

/// Parses the input as a request on the control socket and as a configuration. Then sends each
/// record that is a control message to a node, by any rail to any worker.
pub fn control(input: &[u8]) {
    let _ = serde_json::from_slice::<senic_ipc::control::Request>(input);
    // A `peer_file` would be read from the disk.
    if let Some(text) = str::from_utf8(input).ok().filter(|text| !text.contains("peer_file")) {
        let _ = senic_config::Config::parse(text, Path::new("/none/a.toml"));
    }
    let mut peer = None;
    for Record { mut selector, bytes } in records(input) {
        let Ok(message) = Message::parse(bytes) else { continue };
        let serialized = serialize::<MAX_CONTROL_PACKET>(|writer| message.write(writer));
        assert_eq!(Message::parse(&serialized), Ok(message));
        peer.get_or_insert_with(|| Peer::<Echo>::connect(ChannelParams::default()))
            .send_message(selector.ingress(), message);
    }
}

/// Plays clients that write each record into their shared memory between a node's polls, while the
/// peer sends and acknowledges. A well-behaved client's channel must still carry the right bytes.
pub fn client(input: &[u8]) {
    let Some((&first, input)) = input.split_first() else { return };
    let mut scenario = Scenario::new(Selector(first).channel_params());
    records(input).for_each(|record| scenario.misbehave(record));
    scenario.finish();
}

/// Returns the bytes that `write` produces, which must be `CAPACITY` at most.
fn serialize<const CAPACITY: usize>(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut bytes = [0; CAPACITY];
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

    /// Records whose bytes begin with `start` and go on mostly with zeroes, as plausible fields do.
    fn records(start: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
        let rest = vec(prop_oneof![12 => Just(0), 2 => 1..17_u8, 1 => any::<u8>()], 0..200);
        let record = (any::<u8>(), start, rest).prop_map(|(selector, start, rest)| {
            [vec![(start.len() + rest.len()) as u8, selector], start, rest].concat()
        });
        vec(record, 0..super::MAX_RECORDS).prop_map(|records| records.concat())
    }

    /// The action and the argument that a record of the `client` target starts with. Closing a
    /// channel is rare and most arguments are near zero, so that channels last for some rounds.
    fn client_action() -> impl Strategy<Value = Vec<u8>> {
        let action = prop_oneof![30 => 0..7_u8, 1 => Just(7)];
        let argument = prop_oneof![-4..20_i16, -1100..4200_i16, any::<i16>()];
        (action, argument)
            .prop_map(|(action, argument)| [&[action][..], &argument.to_be_bytes()].concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_packet_harms_a_node(first: u8, input in records(vec(1..6_u8, 1))) {
            super::packet(&[&[first], &input[..]].concat());
        }

        #[test]
        fn no_handshake_keeps_a_real_one_from_completing(
            input in records((1..4_u8).prop_map(|kind| vec![1, kind, 0, 0]))
        ) {
            super::handshake(&input);
        }

        #[test]
        fn every_control_message_is_written_as_it_was_read_and_harms_no_node(
            input in records(vec(1..11_u8, 1))
        ) {
            super::control(&input);
        }

        #[test]
        fn no_client_harms_another_channel_by_writing_to_its_shared_memory(
            first: u8,
            input in records(client_action())
        ) {
            super::client(&[&[first], &input[..]].concat());
        }

        #[test]
        fn no_partner_keeps_an_endpoint_from_talking_to_others(input in records(vec(0..11_u8, 1))) {
            super::endpoint(&input);
        }
    }
}
