use std::net::{Ipv4Addr, Ipv6Addr};

use senic_ebpf::Program;
use senic_wire::Action::{self, Allow, Deny};
use senic_wire::{DropReason, Protocol, Rule, Selector};

use crate::{load, verdict};

const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
const FRAGMENT: u8 = 44;
const OPTIONS: u8 = 60;
const MORE: u16 = 0x2000;

fn add(
    program: &mut Program,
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

fn is_denied(program: &mut Program, frame: &[u8]) -> bool {
    verdict(program, frame) == Some(DropReason::Filtered)
}

fn to_port(port: u16) -> Vec<u8> {
    [&[0, 1][..], &port.to_be_bytes(), &[0; 20]].concat()
}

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

/// An extension header of 8 bytes, before `rest`.
fn extension(next: u8, offset: u8, rest: &[u8]) -> Vec<u8> {
    [&[next, 0, 0, offset, 0, 0, 0, 7], rest].concat()
}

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
fn no_header_hides_a_port() {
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
                ipv4("192.0.2.1", TCP, MORE, 0, &tcp[..8]),
                ipv6("fd00::9", 0, 64, &chain),
                ipv6("fd00::9", OPTIONS, 64, &long),
            ];
            for (place, frame) in frames.iter().enumerate() {
                assert!(
                    (0..=4).all(|tags| is_denied(program, &tagged(tags, frame)) == denied),
                    "frame {place} to {port}"
                );
            }
        }

        let harmless = &to_port(23);
        let endless =
            (0..9).fold(extension(TCP, 0, harmless), |rest, _| extension(OPTIONS, 0, &rest));
        for (what, frame) in [
            ("many tags", tagged(5, &ipv4("192.0.2.1", TCP, 0, 0, harmless))),
            ("many extensions", ipv6("fd00::9", OPTIONS, 64, &endless)),
            (
                "a port in the padding",
                [&ipv4("192.0.2.1", TCP, MORE, 0, &[])[..], harmless].concat(),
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
                    &extension(FRAGMENT, 1, &extension(TCP, 8, harmless)),
                ),
            ),
            ("an IPv4 source in IPv6", ipv6("::ffff:192.0.2.1", TCP, 64, harmless)),
        ] {
            assert!(is_denied(program, &frame), "{what}");
        }
    }
}

#[test]
fn later_fragments_follow_an_allowed_first() {
    for program in &mut load() {
        for all in ["0.0.0.0/0", "::/0"] {
            add(program, Deny, all, None, None);
            add(program, Allow, all, Some(UDP), Some(53));
        }
        let v4 =
            |offset: u8, port| ipv4("192.0.2.1", UDP, MORE | u16::from(offset), 0, &to_port(port));
        let v6 = |offset: u8, port| {
            ipv6("fd00::9", FRAGMENT, 64, &extension(UDP, offset << 3 | 1, &to_port(port)))
        };
        for fragment in [v4, v6] {
            let verdicts = [(0, 54), (3, 53), (0, 53), (3, 0)]
                .map(|(offset, port)| is_denied(program, &fragment(offset, port)));
            assert_eq!(verdicts, [true, true, false, false]);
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
