//! The frames of ARP (RFC 826) and of IPv6's neighbour discovery (RFC 4861).

use std::net::{IpAddr, Ipv6Addr};

use senic_host::Mac;

use crate::frame::{ETHERNET, IPV4, IPV6, PROTOCOL_ICMPV6 as ICMPV6, transport_checksum};

const ARP: [u8; 2] = [0x08, 0x06];
const BROADCAST: Mac = [0xff; 6];

/// Ethernet and IPv4, their lengths, and the first byte of the operation.
const ARP_START: [u8; 7] = [0, 1, IPV4[0], IPV4[1], 6, 4, 0];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;

/// The hop limit of a message that has crossed no router.
const ON_LINK: u8 = 255;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

pub(super) type Frame = Vec<u8>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Station {
    pub(super) ip: IpAddr,
    pub(super) mac: Mac,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub(super) sender: Station,
    /// The address that it asks about, unless it is an answer.
    pub(super) wanted: Option<IpAddr>,
}

impl Message {
    pub(super) fn parse(frame: &[u8]) -> Option<Self> {
        let (ethernet, rest) = frame.split_first_chunk::<ETHERNET>()?;
        match *ethernet.last_chunk()? {
            ARP => {
                let arp = rest.first_chunk::<28>().filter(|arp| arp.starts_with(&ARP_START))?;
                let ip = |at: usize| arp[at..].first_chunk::<4>().map(|&octets| octets.into());
                let sender = Station { ip: ip(14)?, mac: *arp[8..].first_chunk()? };
                Some(Self { sender, wanted: ip(24).filter(|_| arp[7] == REQUEST) })
            }
            IPV6 => Self::parse_ipv6(*ethernet[6..].first_chunk()?, rest),
            _ => None,
        }
    }

    fn parse_ipv6(source: Mac, packet: &[u8]) -> Option<Self> {
        let (ip, rest) = packet.split_first_chunk::<40>()?;
        let icmp = rest.get(..u16::from_be_bytes([ip[4], ip[5]]).into())?;
        let (fixed, mut options) = icmp.split_first_chunk::<24>()?;
        if ip[6..8] != [ICMPV6, ON_LINK]
            || fixed[1] != 0
            || transport_checksum(&ip[8..], ICMPV6, icmp) != [0; 2]
        {
            return None;
        }
        let (from, target) =
            (*ip[8..].first_chunk::<16>()?, IpAddr::from(*fixed.last_chunk::<16>()?));
        let (ip, wanted, option) = match fixed[0] {
            SOLICITATION => (from.into(), Some(target), SOURCE_MAC),
            ADVERTISEMENT => (target, None, TARGET_MAC),
            _ => return None,
        };
        let mut mac = source;
        while let [kind, len @ 1..=u8::MAX, value @ ..] = options {
            mac = *value.first_chunk().filter(|_| *kind == option).unwrap_or(&mac);
            options = options.get(8 * usize::from(*len)..)?;
        }
        Some(Self { sender: Station { ip, mac }, wanted })
    }
}

impl Station {
    /// Gives nothing for an address of the other family, here and below.
    pub(super) fn ask(self, wanted: IpAddr) -> Option<Frame> {
        match (self.ip, wanted) {
            (IpAddr::V4(own), IpAddr::V4(wanted)) => {
                let ends = [&self.mac[..], &own.octets(), &[0; 6], &wanted.octets()];
                Some(self.arp(BROADCAST, REQUEST, ends))
            }
            (IpAddr::V6(own), IpAddr::V6(wanted)) => {
                let group =
                    Ipv6Addr::from(SOLICITED_NODES.to_bits() | wanted.to_bits() & 0xff_ffff);
                Some(self.icmp(
                    multicast(group),
                    [own, group, wanted],
                    [SOLICITATION, 0, SOURCE_MAC],
                ))
            }
            _ => None,
        }
    }

    pub(super) fn answer(self, asker: Self) -> Option<Frame> {
        match (self.ip, asker.ip) {
            (IpAddr::V4(own), IpAddr::V4(theirs)) => {
                let ends = [&self.mac[..], &own.octets(), &asker.mac, &theirs.octets()];
                Some(self.arp(asker.mac, REPLY, ends))
            }
            // It looks for a duplicate before it takes the address itself.
            (IpAddr::V6(own), IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => {
                let fields = [ADVERTISEMENT, OVERRIDE, TARGET_MAC];
                Some(self.icmp(multicast(ALL_NODES), [own, ALL_NODES, own], fields))
            }
            (IpAddr::V6(own), IpAddr::V6(theirs)) => {
                let fields = [ADVERTISEMENT, SOLICITED | OVERRIDE, TARGET_MAC];
                Some(self.icmp(asker.mac, [own, theirs, own], fields))
            }
            _ => None,
        }
    }

    /// Padded to Ethernet's least.
    fn arp(self, to: Mac, operation: u8, ends: [&[u8]; 4]) -> Frame {
        [&to[..], &self.mac, &ARP, &ARP_START, &[operation], &ends.concat(), &[0; 18]].concat()
    }

    /// The addresses are the source, the destination and the target.
    fn icmp(self, to: Mac, addresses: [Ipv6Addr; 3], [kind, flags, option]: [u8; 3]) -> Frame {
        let [source, destination, target] = addresses.map(|address| address.octets());
        let mut icmp =
            [&[kind, 0, 0, 0, flags, 0, 0, 0][..], &target, &[option, 1], &self.mac].concat();
        let ends = [source, destination].concat();
        let sum = transport_checksum(&ends, ICMPV6, &icmp);
        icmp[2..4].copy_from_slice(&sum);
        let fixed = [0x60, 0, 0, 0, 0, icmp.len() as u8, ICMPV6, ON_LINK];
        [&to[..], &self.mac, &IPV6, &fixed, &ends, &icmp].concat()
    }
}

fn multicast(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn questions_and_answers_parse_and_no_damage_to_them_causes_a_panic() {
        for ips in [["10.0.0.1", "10.0.0.2"], ["fd00::1", "fd00::2"]] {
            let [a, b] = [0, 1]
                .map(|end| Station { ip: ips[end].parse().unwrap(), mac: [2 * end as u8; 6] });
            for (frame, sender, wanted) in [(a.ask(b.ip), a, Some(b.ip)), (b.answer(a), b, None)] {
                let frame = frame.unwrap();
                assert_eq!(Message::parse(&frame), Some(Message { sender, wanted }));
                for (place, byte) in
                    (0..frame.len()).flat_map(|place| [0, 1, 255].map(|byte| (place, byte)))
                {
                    let mut damaged = frame.clone();
                    damaged[place] = byte;
                    let is_checked = a.ip.is_ipv6() && place >= ETHERNET + 4 && damaged != frame;
                    assert!(Message::parse(&damaged).is_none() || !is_checked, "{place}");
                    assert!(
                        Message::parse(&frame[..place]).is_none() || place >= 42 && a.ip.is_ipv4()
                    );
                }
            }
        }
    }
}
