//! Tests of the filter rules in the XDP program.

use std::net::{Ipv4Addr, Ipv6Addr};

use senic_wire::Action::{self, Allow, Deny};
use senic_wire::{DropReason, Protocol, Rule, Selector};

use crate::{Filter, drop_reason, load};

const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
const FRAGMENT: u8 = 44;
/// IPv6's destination options header.
const OPTIONS: u8 = 60;
/// IPv4's "more fragments" flag.
const MORE_FRAGMENTS: u16 = 0x2000;

fn add(
    program: &mut Filter,
    action: Action,
    source: &str,
    protocol: Option<u8>,
    port: Option<u16>,
) -> Selector {
    let selector =
        Selector { source: source.parse().unwrap(), protocol: protocol.map(Protocol), port };
    program.rules.add(Rule { action, selector }).unwrap();
    selector
}

fn is_denied(program: &mut Filter, frame: &[u8]) -> bool {
    drop_reason(program, frame) == Some(DropReason::Filtered)
}

/// A TCP or UDP header with this destination port.
fn to_port(port: u16) -> Vec<u8> {
    [&[0, 1][..], &port.to_be_bytes(), &[0; 20]].concat()
}

/// An IPv4 frame. `fragment` is the flags and offset field, and `options` the bytes of IP options.
fn ipv4(from: &str, protocol: u8, fragment: u16, options: usize, payload: &[u8]) -> Vec<u8> {
    let (header, from) = (20 + options, from.parse::<Ipv4Addr>().unwrap().octets());
    let ([high, low], [flags, offset]) =
        (((header + payload.len()) as u16).to_be_bytes(), fragment.to_be_bytes());
    let fixed =
        [8, 0, 0x40 | (header / 4) as u8, 0, high, low, 0, 7, flags, offset, 64, protocol, 0, 0];
    [&[0; 12][..], &fixed, &from, &[10, 0, 0, 1], &vec![1; options], payload].concat()
}

fn ipv6(from: &str, next: u8, hop_limit: u8, payload: &[u8]) -> Vec<u8> {
    let ([high, low], from) =
        ((payload.len() as u16).to_be_bytes(), from.parse::<Ipv6Addr>().unwrap().octets());
    [
        &[0; 12][..],
        &[0x86, 0xdd, 0x60, 0, 0, 0, high, low, next, hop_limit],
        &from,
        &[0xfd; 16],
        payload,
    ]
    .concat()
}

/// An IPv6 extension header of 8 bytes, followed by `rest`. In a fragment header, `offset` is the
/// low byte of the offset and flags field.
fn extension(next: u8, offset: u8, rest: &[u8]) -> Vec<u8> {
    [&[next, 0, 0, offset, 0, 0, 0, 7], rest].concat()
}

/// The frame with this many VLAN tags inserted.
fn tagged(tags: usize, frame: &[u8]) -> Vec<u8> {
    let tags = [[0x88, 0xa8, 0, 0], [0x81, 0, 0, 0]].into_iter().cycle().take(tags).flatten();
    [&frame[..12], &Vec::from_iter(tags), &frame[12..]].concat()
}

#[test]
fn the_longest_prefix_decides_and_then_the_port_and_then_the_protocol() {
    for program in &mut load() {
        let wide = add(program, Deny, "192.0.0.0/8", Some(TCP), Some(22));
        add(program, Allow, "192.0.2.0/24", None, None);
        add(program, Deny, "192.0.2.0/24", Some(UDP), None);
        add(program, Allow, "192.0.2.0/24", None, Some(53));
        add(program, Deny, "192.0.2.9", None, None);
        add(program, Deny, "::/0", None, None);
        for (from, protocol, port, denied) in [
            ("192.9.9.9", TCP, 22, true),
            ("192.9.9.9", TCP, 23, false),
            ("192.9.9.9", UDP, 22, false),
            ("193.0.0.0", TCP, 22, false),
            ("192.0.2.1", TCP, 22, false),
            ("192.0.2.1", UDP, 22, true),
            ("192.0.2.1", UDP, 53, false),
            ("192.0.2.9", UDP, 53, true),
        ] {
            assert_eq!(
                is_denied(program, &ipv4(from, protocol, 0, 0, &to_port(port))),
                denied,
                "{from} {protocol} {port}"
            );
        }
        assert_eq!(program.rules.packets(wide), 1);
        program.rules.remove(wide).unwrap();
        assert!(!is_denied(program, &ipv4("192.9.9.9", TCP, 0, 0, &to_port(22))));
    }
}

#[test]
fn port_rules_apply_behind_tags_options_and_extension_headers() {
    for program in &mut load() {
        ["0.0.0.0/0", "::/0"]
            .iter()
            .for_each(|all| _ = add(program, Deny, all, Some(TCP), Some(22)));
        for (port, denied) in [(22, true), (23, false)] {
            let tcp = &to_port(port);
            let chain = extension(
                43,
                0,
                &extension(FRAGMENT, 0, &extension(OPTIONS, 1, &extension(TCP, 0, tcp))),
            );
            let long = [&[TCP, 2][..], &[0; 22], tcp].concat();
            let frames = [
                ipv4("192.0.2.1", TCP, 0, 40, tcp),
                ipv4("192.0.2.1", TCP, MORE_FRAGMENTS, 0, &tcp[..8]),
                ipv6("fd00::9", 0, 64, &chain),
                ipv6("fd00::9", OPTIONS, 64, &long),
            ];
            for (index, frame) in frames.iter().enumerate() {
                assert!(
                    (0..=4).all(|tags| is_denied(program, &tagged(tags, frame)) == denied),
                    "frame {index} to {port}"
                );
            }
        }

        let allowed_port = &to_port(23);
        let too_many_extensions =
            (0..9).fold(extension(TCP, 0, allowed_port), |rest, _| extension(OPTIONS, 0, &rest));
        for (what, frame) in [
            ("many tags", tagged(5, &ipv4("192.0.2.1", TCP, 0, 0, allowed_port))),
            ("many extensions", ipv6("fd00::9", OPTIONS, 64, &too_many_extensions)),
            (
                "a port in the padding",
                [&ipv4("192.0.2.1", TCP, MORE_FRAGMENTS, 0, &[])[..], allowed_port].concat(),
            ),
            (
                "a port in the next fragment",
                ipv6("fd00::9", FRAGMENT, 64, &extension(OPTIONS, 1, &extension(TCP, 0, &[]))),
            ),
            (
                "nested fragments",
                ipv6(
                    "fd00::9",
                    FRAGMENT,
                    64,
                    &extension(FRAGMENT, 1, &extension(TCP, 8, allowed_port)),
                ),
            ),
            ("an IPv4 source in IPv6", ipv6("::ffff:192.0.2.1", TCP, 64, allowed_port)),
        ] {
            assert!(is_denied(program, &frame), "{what}");
        }
    }
}

#[test]
fn later_fragments_pass_only_after_an_allowed_first_fragment() {
    for program in &mut load() {
        for all in ["0.0.0.0/0", "::/0"] {
            add(program, Deny, all, None, None);
            add(program, Allow, all, Some(UDP), Some(53));
        }
        let v4 = |offset: u8, port| {
            ipv4("192.0.2.1", UDP, MORE_FRAGMENTS | u16::from(offset), 0, &to_port(port))
        };
        let v6 = |offset: u8, port| {
            ipv6("fd00::9", FRAGMENT, 64, &extension(UDP, offset << 3 | 1, &to_port(port)))
        };
        for fragment in [v4, v6] {
            let denied = [(0, 54), (3, 53), (0, 53), (3, 0)]
                .map(|(offset, port)| is_denied(program, &fragment(offset, port)));
            assert_eq!(denied, [true, true, false, false]);
        }
    }
}

#[test]
fn address_resolution_always_passes() {
    for program in &mut load() {
        ["0.0.0.0/0", "::/0"].iter().for_each(|all| _ = add(program, Deny, all, None, None));
        let arp = [&[0; 12][..], &[8, 6], &[0; 28]].concat();
        assert!(!is_denied(program, &arp) && !is_denied(program, &tagged(1, &arp)));
        for (kind, hop_limit, denied) in [
            (135, 255, false),
            (136, 255, false),
            (134, 255, false),
            (135, 64, true),
            (128, 255, true),
        ] {
            assert_eq!(
                is_denied(program, &ipv6("fe80::9", ICMPV6, hop_limit, &[kind; 24])),
                denied,
                "{kind}"
            );
        }
    }
}
