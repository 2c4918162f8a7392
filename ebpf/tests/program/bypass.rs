//! Tests of the tc program's bypass ring, and of its handling of merged packets.

use std::net::SocketAddr;

use aya::programs::{TestRun, TestRunOptions};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use senic_ebpf::BypassRing;
use senic_wire::DropReason::{UnknownKey, UnknownSource};
use senic_wire::{KeyIndex, Kind, WorkerId};

use crate::steering::{frame, from_peer, packet};
use crate::{Filter, TC_ACT_SHOT, load, run};

/// The tc program with a known key, and its one bypass ring, which is open.
fn load_with_ring() -> Option<(Filter, BypassRing)> {
    let mut filter = load().pop()?;
    let addresses = ["10.0.0.1:7364", "[fd00::1]:7364"].map(|address| address.parse().unwrap());
    let ring = filter.add_listeners(&addresses).unwrap().unwrap();
    assert!(filter.add_listeners(&[]).unwrap().is_none(), "a ring has two consumers");
    filter.keys.add_path(key()).unwrap();
    ring.set_read(Some(0));
    Some((filter, ring))
}

fn key() -> KeyIndex {
    KeyIndex::for_path(WorkerId(0), 0, 1)
}

/// A data packet of `len` bytes, whose last byte is `mark`.
fn data(len: usize, mark: u8) -> Vec<u8> {
    [packet(Kind::Data, key(), len - 1), vec![mark]].concat()
}

/// Whether the program keeps the frame from the kernel.
fn is_taken(filter: &mut Filter, frame: &[u8]) -> bool {
    let options = TestRunOptions { data_in: Some(frame), ..TestRunOptions::default() };
    filter.classifier().unwrap().test_run(options).unwrap().return_value == TC_ACT_SHOT
}

fn drain(ring: &mut BypassRing) -> Vec<(SocketAddr, bool, Vec<u8>)> {
    let mut packets = Vec::new();
    ring.receive(|from, is_marked, payload| packets.push((from, is_marked, payload.to_vec())));
    packets
}

#[test]
fn packets_come_whole_with_their_source_and_ecn_mark_as_the_ring_wraps_around() {
    let Some((mut filter, mut ring)) = load_with_ring() else { return };
    for len in (33..=1472).rev().step_by(5) {
        let (from, to, congestion_experienced) = match len % 2 {
            0 => ("10.0.0.2:9", "10.0.0.1:7364", 0x03),
            _ => ("[fd00::2]:9", "[fd00::1]:7364", 0x30),
        };
        let (payload, is_marked) = (data(len, len as u8), len % 3 == 0);
        let mut frame = frame(from, to, &payload);
        frame[15] |= congestion_experienced * u8::from(is_marked);
        assert!(is_taken(&mut filter, &frame));
        assert_eq!(drain(&mut ring), [(from.parse().unwrap(), is_marked, payload)]);
    }
    assert_eq!(ring.passed(), 0);
}

#[test]
fn no_packet_overtakes_one_that_went_to_the_socket() {
    let Some((mut filter, mut ring)) = load_with_ring() else { return };
    let mut is_bypassed = |len| is_taken(&mut filter, &from_peer(&data(len, 0)));
    assert_eq!([100, 1473, 100].map(&mut is_bypassed), [true, false, false]);
    ring.set_read(Some(1));
    assert!(!is_bypassed(100));
    ring.set_read(Some(ring.passed()));
    let room = (0..1000).take_while(|_| is_bypassed(100)).count();
    assert!((8..1000).contains(&room), "{room}");
    assert_eq!((drain(&mut ring).len(), ring.passed()), (1 + room, 4));
    assert!(!is_bypassed(100));
}

#[test]
fn the_descriptor_is_readable_only_for_a_packet_that_has_not_been_received() {
    let Some((mut filter, mut ring)) = load_with_ring() else { return };
    let is_readable = |ring: &BypassRing| {
        ring.request_wake_up();
        poll(&mut [PollFd::new(ring, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    };
    assert!(!is_readable(&ring) && is_taken(&mut filter, &from_peer(&data(100, 0))));
    assert!(is_readable(&ring) && drain(&mut ring).len() == 1 && !is_readable(&ring));
}

#[test]
fn merged_packets_are_checked_only_for_their_source_and_each_is_counted() {
    let Some((mut filter, ring)) = load_with_ring() else { return };
    // The context is a `struct __sk_buff`, with its `gso_segs` and `gso_size` set.
    let mut context = [[0; 4]; 48];
    (context[41], context[44]) = (5_u32.to_ne_bytes(), 200_u32.to_ne_bytes());
    let mut drop_reason = |from, context| {
        let frame = frame(from, "10.0.0.1:7364", &packet(Kind::Data, KeyIndex(7), 1000));
        run(
            &mut filter,
            TestRunOptions { data_in: Some(&frame), ctx_in: context, ..Default::default() },
        )
    };
    assert_eq!(drop_reason("10.0.0.2:9", None), Some(UnknownKey));
    assert_eq!(drop_reason("10.0.0.2:9", Some(context.as_flattened())), None);
    assert_eq!(drop_reason("10.0.0.3:9", Some(context.as_flattened())), Some(UnknownSource));
    assert_eq!((filter.drops(UnknownSource), ring.passed()), (5, 1));
}
