//! Every format reads back what was written, and no input makes a parser panic.

use std::time::Duration;

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use senic_wire::*;

#[test]
fn a_full_data_packet_has_at_most_56_bytes_of_overhead() {
    let mut body = [0; 1500];
    let mut writer = Writer::new(&mut body);
    writer.stream(ChannelId(u64::MAX), Span::new(Offset(1 << 61), 1400));
    assert_eq!(writer.written(), STREAM_HEADER_LEN + 1400);
    assert!(HEADER_LEN + writer.written() + TAG_LEN - 1400 <= 56);
}

#[test]
fn an_offset_that_could_overflow_is_malformed() {
    let mut body = [0; STREAM_HEADER_LEN];
    Writer::new(&mut body).stream(ChannelId(1), Span::new(Offset(u64::MAX), 0));
    assert_eq!(Frames::new(&body).collect::<Vec<_>>(), [Err(DropReason::Malformed)]);
}

#[test]
fn messages_read_back_and_ignore_later_fields() {
    let offer = PathOffer {
        path: 1,
        serial: Serial(7),
        index: KeyIndex(9),
        max_packet: 1472,
        workers: 1,
        shards: [0; 2],
        rail: 2,
        mac: [3; 6],
    };
    let window = Window::DEFAULT;
    let params = ChannelParams {
        redundant: true,
        protection: Protection::Authenticate,
        group: "small".parse().ok(),
        ..Default::default()
    };
    let request =
        OpenRequest { port: 80, window, params, user: User { id: 1000, name: "ada".parse().ok() } };
    let open = OpenChannel { sequence: 3, answered: 2, channel: ChannelId(5), request };
    for message in [
        Message::Confirm,
        Message::Goodbye(Fault::PeerStopped),
        Message::Goodbye(Fault::RemovedByPeer),
        Message::Query(Query { id: 1, first: 16, wanted: 5, question: Chunk::new(b"?").unwrap() }),
        Message::AnswerChunk(AnswerChunk {
            id: 1,
            total: 999,
            index: 2,
            chunk: Chunk::new(&[7; Chunk::MAX_LEN]).unwrap(),
        }),
        Message::OpenPath(offer),
        Message::AcceptPath { to: Serial(1), offer },
        Message::OpenChannel(open),
        Message::ClosePath { path: 4 },
        Message::PeerListDigest {
            version: 2,
            digest: PeerListDigest {
                own: 3,
                yours: 4,
                others: 5,
                signed: ListId { serial: 6, digest: 7 },
            },
        },
        Message::PeerListAck { version: 2 },
        Message::AnswerChannel { sequence: 3, answer: Ok(ChannelId(8)) },
        Message::AnswerChannel { sequence: 3, answer: Err(Refusal::NoListener) },
    ] {
        let mut body = [0xee; limits::MAX_CONTROL_PACKET - HEADER_LEN - TAG_LEN];
        message.write(&mut Writer::new(&mut body));
        assert_eq!(Message::parse(&body), Ok(message));
    }
}

#[test]
fn a_hello_must_mirror_the_names_and_share_a_version() {
    let hello = |from: &str, to: &str| {
        Hello::new(BootId([1; 16]), from.parse().unwrap(), to.parse().unwrap(), &Cipher::ALL)
    };
    let ours = hello("a", "b");
    assert_eq!(
        ours.agree(&Hello { versions: Versions(0b111), ..hello("b", "a") }),
        Ok(Cipher::Aes256)
    );
    assert_eq!(ours.agree(&Hello { ciphers: 0b110, ..hello("b", "a") }), Ok(Cipher::Aes128));
    assert_eq!(
        ours.agree(&Hello { ciphers: 0b100, ..hello("b", "a") }),
        Err(DropReason::Incompatible)
    );
    assert_eq!(ours.agree(&ours), Err(DropReason::WrongName));
    assert_eq!(ours.agree(&hello("b", "c")), Err(DropReason::WrongName));
    let newer = Hello { versions: Versions(0b100), ..hello("b", "a") };
    assert_eq!(ours.agree(&newer), Err(DropReason::Incompatible));
}

#[test]
fn names_cannot_carry_control_characters() {
    for bad in ["", "a b", "a\n", "\u{1b}[2J", &"x".repeat(64)] {
        assert_eq!(bad.parse::<Name>(), Err(NameError));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2000)
    })]

    #[test]
    fn parsers_take_any_bytes(kind in 0u8..12, rest in vec(prop_oneof![Just(0), any::<u8>()], 0..90)) {
        let bytes = [&[kind], &rest[..]].concat();
        let _ = (Message::parse(&bytes), Hello::parse(&bytes));
        if let Ok(header) = Header::parse(&bytes) {
            prop_assert_eq!(&header.to_bytes()[..], &bytes[..HEADER_LEN]);
        }
        for frame in Frames::new(&bytes) {
            if let Ok(Frame::Ack(ack)) = frame {
                prop_assert!(ack.ranges().all(|range| range.start <= range.end));
            }
        }
    }

    #[test]
    fn frames_read_back(
        bounds in btree_set(0u64..1 << 31, 2..100),
        data in vec(any::<u8>(), 0..200),
        offset in 0u64..1 << 61,
        flags in 0u8..16,
    ) {
        let bounds: Vec<_> = bounds.into_iter().map(|bound| PacketNumber(offset + bound)).collect();
        let ranges: Vec<_> = bounds.chunks_exact(2).map(|pair| pair[0]..pair[1]).collect();
        let (channel, offset) = (ChannelId(!offset), Offset(offset));
        let state = ChannelState::from_flags(flags, offset, offset + 1);

        let mut body = [0; 1000];
        let mut writer = Writer::new(&mut body);
        writer.ack(Duration::from_micros(5), 3, &ranges);
        writer.state(channel, state);
        prop_assert_eq!(writer.written(), Ack::len(ranges.len()) + STATE_LEN);
        writer.probe();
        writer.stream(channel, Span::new(offset, data.len())).copy_from_slice(&data);

        let frames = Frames::new(&body).collect::<Result<Vec<_>, _>>()?;
        let Frame::Ack(ack) = frames[0] else { panic!("not an acknowledgement") };
        prop_assert!(ack.ranges().eq(ranges.into_iter().rev()));
        prop_assert_eq!((ack.delay, ack.marks), (Duration::from_micros(5), 3));
        let stream = Frame::Stream { channel, offset, bytes: &data };
        prop_assert_eq!(&frames[1..], [Frame::State { channel, state }, Frame::Probe, stream]);
    }
}
