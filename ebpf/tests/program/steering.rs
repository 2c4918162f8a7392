//! Tests of how the XDP program recognises and checks senic's own packets.

use std::net::SocketAddr;

use aya::programs::{TestRun, TestRunOptions};
use senic_nic::frame::Headers;
use senic_wire::DropReason::{Malformed, Throttled, UnknownKey, UnknownSource};
use senic_wire::limits::{MAX_CONTROL_PACKET, MAX_PACKET};
use senic_wire::{HEADER_LEN, Header, KeyIndex, Kind, PacketNumber, Protection, TAG_LEN, WorkerId};

use crate::{LOOPBACK, drop_reason, load, load_xdp, run};

/// Packets shorter than this many bytes fit in one buffer of a test run.
const SINGLE_BUFFER: usize = 3000;

pub(crate) fn frame(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let [from, to] = [from, to].map(|address| ([0; 6], address.parse::<SocketAddr>().unwrap()));
    let headers = Headers::new(from, to).unwrap();
    let mut frame = [&vec![0; headers.size()], payload].concat();
    headers.write(&mut frame);
    frame
}

/// A frame from the configured peer to the rail's address and port.
pub(crate) fn from_peer(payload: &[u8]) -> Vec<u8> {
    frame("10.0.0.2:7364", "10.0.0.1:7364", payload)
}

/// A senic packet of `len` bytes: a valid header followed by zeroes.
pub(crate) fn packet(kind: Kind, index: KeyIndex, len: usize) -> Vec<u8> {
    let mut packet =
        Header { kind, protection: Protection::Encrypt, index, number: PacketNumber(1) }
            .to_bytes()
            .to_vec();
    packet.resize(len, 0);
    packet
}

#[test]
fn unknown_sources_are_dropped_only_at_senics_address_and_port() {
    for program in &mut load() {
        let initiation = packet(Kind::Initiation, KeyIndex(0), 96);
        for (from, to, expected) in [
            ("10.0.0.2:1", "10.0.0.1:7364", None),
            ("10.0.0.3:1", "10.0.0.1:7364", Some(UnknownSource)),
            ("10.0.0.3:1", "10.0.0.1:53", None),
            ("10.0.0.3:1", "10.0.0.9:7364", None),
            ("[fd00::2]:1", "[fd00::1]:7364", None),
            ("[fd00::3]:1", "[fd00::1]:7364", Some(UnknownSource)),
            ("[fd00::3]:1", "[fd00::1]:53", None),
            ("[fd00::3]:1", "[fd00::9]:7364", None),
        ] {
            assert_eq!(
                drop_reason(program, &frame(from, to, &initiation)),
                expected,
                "{from} to {to}"
            );
        }
        let unknown_source = frame("10.0.0.3:1", "10.0.0.1:7364", &initiation);
        for (what, offset, byte) in
            [("ARP", 13, 6), ("options", 14, 0x46), ("fragment", 21, 1), ("TCP", 23, 6)]
        {
            let mut changed = unknown_source.clone();
            changed[offset] = byte;
            assert_eq!(drop_reason(program, &changed), None, "{what}");
        }
        assert!((34..42).all(|len| drop_reason(program, &unknown_source[..len]).is_none()));
        program.remove_peer("10.0.0.2".parse().unwrap());
        assert_eq!(drop_reason(program, &from_peer(&initiation)), Some(UnknownSource));
    }
}

#[test]
fn the_program_and_the_workers_agree_on_malformed_headers() {
    for (program, is_multi_buffer) in load().iter_mut().zip([true, false]) {
        for kind in [Kind::Initiation, Kind::Control, Kind::Data] {
            for (offset, byte) in [0, 1, 2, 3, 8]
                .into_iter()
                .flat_map(|offset| (0..=255).map(move |byte| (offset, byte)))
            {
                let mut packet = packet(kind, KeyIndex(0), 96);
                packet[offset] = byte;
                assert_eq!(
                    drop_reason(program, &from_peer(&packet)) == Some(Malformed),
                    Header::parse(&packet).is_err(),
                    "{packet:?}"
                );
            }
            let max_len = if kind == Kind::Data { MAX_PACKET } else { MAX_CONTROL_PACKET };
            let min_len = HEADER_LEN + TAG_LEN;
            let lens = [0, HEADER_LEN - 1, min_len - 1, min_len, max_len, max_len + 1];
            for len in lens.into_iter().filter(|&len| is_multi_buffer || len < SINGLE_BUFFER) {
                let malformed = drop_reason(program, &from_peer(&packet(kind, KeyIndex(0), len)))
                    == Some(Malformed);
                assert_eq!(
                    malformed,
                    !(min_len..=max_len).contains(&len),
                    "{kind:?} of {len} bytes"
                );
            }
        }
        let whole = from_peer(&packet(Kind::Initiation, KeyIndex(0), 96));
        assert_eq!(drop_reason(program, &whole[..whole.len() - 1]), Some(Malformed));
    }
}

#[test]
fn only_key_indexes_in_use_get_through() {
    for program in &mut load() {
        let path = |slot, generation| KeyIndex::for_path(WorkerId(5), slot, generation);
        program.keys.add_path(path(7, 1024 + 1)).unwrap();
        (0..2).for_each(|_| program.keys.add_session(KeyIndex(99)).unwrap());
        program.keys.remove_session(KeyIndex(99));
        let known =
            [(Kind::Data, path(7, 1)), (Kind::Data, path(7, 1020)), (Kind::Control, KeyIndex(99))];
        let unknown = [
            (Kind::Data, path(7, 2)),
            (Kind::Data, path(7, 500)),
            (Kind::Data, path(8, 1)),
            (Kind::Data, KeyIndex(99)),
            (Kind::Control, path(7, 1)),
        ];
        let check = |program: &mut _, &(kind, index): &_| {
            drop_reason(program, &from_peer(&packet(kind, index, 96)))
        };
        assert!(known.iter().all(|key| check(program, key).is_none()));
        assert!(unknown.iter().all(|key| check(program, key) == Some(UnknownKey)));
        program.keys.remove_path(path(7, 0));
        program.keys.remove_session(KeyIndex(99));
        assert!(known.iter().all(|key| check(program, key) == Some(UnknownKey)));
    }
}

#[test]
fn a_handshake_flood_is_rate_limited_per_address_and_only_while_it_lasts() {
    for program in &mut load() {
        let initiation = packet(Kind::Initiation, KeyIndex(0), 96);
        let forged = from_peer(&initiation);
        let options =
            TestRunOptions { data_in: Some(&forged), repeat: 100_000, ..TestRunOptions::default() };
        program.xdp().unwrap().test_run(options).unwrap();
        assert!((1..=100_000 - 4096).contains(&program.drops(Throttled)));
        assert_eq!(
            drop_reason(program, &frame("[fd00::2]:1", "[fd00::1]:7364", &initiation)),
            None
        );
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(drop_reason(program, &forged), None);
    }
}

#[test]
fn headers_beyond_the_first_buffer_are_read() {
    let Some(program) = &mut load().into_iter().next() else { return };
    // The context is a `struct xdp_md`, whose `data_end` says how much of the frame is in the first
    // buffer.
    let context = [0, 14, 0, LOOPBACK, 0, 0].map(u32::to_ne_bytes);
    let unknown = from_peer(&packet(Kind::Data, KeyIndex(7), 1000));
    let options = || TestRunOptions {
        data_in: Some(&unknown),
        ctx_in: Some(context.as_flattened()),
        ..TestRunOptions::default()
    };
    if program.xdp().unwrap().test_run(options()).is_err() {
        return eprintln!("SKIPPED: a test run can split a frame only since Linux 6.18");
    }
    assert_eq!(run(program, options()), Some(UnknownKey));
}

#[test]
fn any_frame_sets_has_received() {
    for program in &mut load_xdp() {
        assert!(!program.activity(LOOPBACK).has_received);
        drop_reason(program, &[0; 60]);
        let activity = program.activity(LOOPBACK);
        assert!(activity.has_received && !activity.has_redirected);
    }
}
