use std::net::SocketAddr;

use aya::programs::{TestRun, TestRunOptions};
use senic_nic::frame::Headers;
use senic_wire::DropReason::{Malformed, Throttled, UnknownKey, UnknownSource};
use senic_wire::limits::{MAX_CONTROL_PACKET, MAX_PACKET};
use senic_wire::{HEADER_LEN, Header, KeyIndex, Kind, PacketNumber, Protection, TAG_LEN, WorkerId};

use crate::{LOOPBACK, load, run, verdict};

/// A test run takes a frame of this many bytes in one buffer.
const SINGLE_BUFFER: usize = 3000;

fn frame(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let [from, to] = [from, to].map(|address| ([0; 6], address.parse::<SocketAddr>().unwrap()));
    let headers = Headers::new(from, to).unwrap();
    let mut frame = [&vec![0; headers.size()], payload].concat();
    headers.write(&mut frame);
    frame
}

fn from_peer(payload: &[u8]) -> Vec<u8> {
    frame("10.0.0.2:7364", "10.0.0.1:7364", payload)
}

fn packet(kind: Kind, index: KeyIndex, len: usize) -> Vec<u8> {
    let mut packet =
        Header { kind, protection: Protection::Encrypt, index, number: PacketNumber(1) }
            .to_bytes()
            .to_vec();
    packet.resize(len, 0);
    packet
}

#[test]
fn only_strangers_to_senics_own_address_and_port_are_dropped() {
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
            assert_eq!(verdict(program, &frame(from, to, &initiation)), expected, "{from} to {to}");
        }
        let stranger = frame("10.0.0.3:1", "10.0.0.1:7364", &initiation);
        for (what, place, byte) in
            [("ARP", 13, 6), ("options", 14, 0x46), ("fragment", 21, 1), ("TCP", 23, 6)]
        {
            let mut changed = stranger.clone();
            changed[place] = byte;
            assert_eq!(verdict(program, &changed), None, "{what}");
        }
        assert!((34..42).all(|len| verdict(program, &stranger[..len]).is_none()));
        program.remove_peer("10.0.0.2".parse().unwrap());
        assert_eq!(verdict(program, &from_peer(&initiation)), Some(UnknownSource));
    }
}

#[test]
fn it_finds_the_same_headers_malformed_as_the_workers_do() {
    for (program, is_multi_buffer) in load().iter_mut().zip([true, false]) {
        for kind in [Kind::Initiation, Kind::Control, Kind::Data] {
            for (place, byte) in [0, 1, 2, 3, 8]
                .into_iter()
                .flat_map(|place| (0..=255).map(move |byte| (place, byte)))
            {
                let mut packet = packet(kind, KeyIndex(0), 96);
                packet[place] = byte;
                assert_eq!(
                    verdict(program, &from_peer(&packet)) == Some(Malformed),
                    Header::parse(&packet).is_err(),
                    "{packet:?}"
                );
            }
            let most = if kind == Kind::Data { MAX_PACKET } else { MAX_CONTROL_PACKET };
            let least = HEADER_LEN + TAG_LEN;
            let lens = [0, HEADER_LEN - 1, least - 1, least, most, most + 1];
            for len in lens.into_iter().filter(|&len| is_multi_buffer || len < SINGLE_BUFFER) {
                let malformed = verdict(program, &from_peer(&packet(kind, KeyIndex(0), len)))
                    == Some(Malformed);
                assert_eq!(malformed, !(least..=most).contains(&len), "{kind:?} of {len} bytes");
            }
        }
        let whole = from_peer(&packet(Kind::Initiation, KeyIndex(0), 96));
        assert_eq!(verdict(program, &whole[..whole.len() - 1]), Some(Malformed));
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
        let judge = |program: &mut _, &(kind, index): &_| {
            verdict(program, &from_peer(&packet(kind, index, 96)))
        };
        assert!(known.iter().all(|one| judge(program, one).is_none()));
        assert!(unknown.iter().all(|one| judge(program, one) == Some(UnknownKey)));
        program.keys.remove_path(path(7, 0));
        program.keys.remove_session(KeyIndex(99));
        assert!(known.iter().all(|one| judge(program, one) == Some(UnknownKey)));
    }
}

#[test]
fn a_flood_of_handshakes_is_thinned_and_leaves_no_mark() {
    for program in &mut load() {
        let initiation = packet(Kind::Initiation, KeyIndex(0), 96);
        let forged = from_peer(&initiation);
        let options =
            TestRunOptions { data_in: Some(&forged), repeat: 100_000, ..TestRunOptions::default() };
        program.xdp().unwrap().test_run(options).unwrap();
        assert!((1..=100_000 - 4096).contains(&program.drops(Throttled)));
        assert_eq!(verdict(program, &frame("[fd00::2]:1", "[fd00::1]:7364", &initiation)), None);
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(verdict(program, &forged), None);
    }
}

#[test]
fn headers_beyond_the_first_buffer_are_read() {
    let Some(program) = &mut load().into_iter().next() else { return };
    // `struct xdp_md`. Its `data_end` says how much of the frame is in the first buffer.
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
fn it_notes_that_a_rail_has_received_whatever_the_frame_is() {
    for program in &mut load() {
        assert!(!program.activity(LOOPBACK).has_received);
        verdict(program, &[0; 60]);
        let activity = program.activity(LOOPBACK);
        assert!(activity.has_received && !activity.has_redirected);
    }
}
