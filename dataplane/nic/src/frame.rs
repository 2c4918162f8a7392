//! The Ethernet, IP and UDP headers around a packet, for backends that bypass the kernel.

use std::net::{IpAddr, SocketAddr};

use internet_checksum::{Checksum, checksum};
use senic_host::Mac;

pub(crate) const ETHERNET: usize = 14;
const UDP: usize = 8;
pub(crate) const IPV4: [u8; 2] = [0x08, 0x00];
pub(crate) const IPV6: [u8; 2] = [0x86, 0xdd];
const PROTOCOL_UDP: u8 = 17;
const PROTOCOL_ICMP: u8 = 1;
pub(crate) const PROTOCOL_ICMPV6: u8 = 58;
const HOP_LIMIT: u8 = 64;
const DONT_FRAGMENT: u8 = 0x40;

/// IPv4's "more fragments" flag, and its offset.
const FRAGMENT: u16 = 0x3fff;

/// ECN: the sender reacts to marks.
const CAPABLE: u8 = 0b10;
/// ECN: a router has marked the packet.
const CONGESTED: u8 = 0b11;

/// Bytes in the longest headers, those of IPv6.
pub const MAX_HEADERS: usize = ETHERNET + 40 + UDP;

/// The headers for one destination, complete but for lengths and checksums.
#[derive(Clone, Copy)]
pub struct Headers {
    bytes: [u8; MAX_HEADERS],
    size: usize,
}

impl Headers {
    /// Gives nothing if the two addresses are of different families.
    pub fn new(
        (from_mac, from): (Mac, SocketAddr),
        (to_mac, to): (Mac, SocketAddr),
    ) -> Option<Self> {
        let mut headers = Self::up_to_ip((from_mac, from.ip()), (to_mac, to.ip()), PROTOCOL_UDP)?;
        headers.append(&[&from.port().to_be_bytes(), &to.port().to_be_bytes(), &[0; 4]]);
        Some(headers)
    }

    fn up_to_ip(
        (from_mac, from): (Mac, IpAddr),
        (to_mac, to): (Mac, IpAddr),
        protocol: u8,
    ) -> Option<Self> {
        let mut headers = Self { bytes: [0; MAX_HEADERS], size: 0 };
        let ecn = if protocol == PROTOCOL_UDP { CAPABLE } else { 0 };
        headers.append(&[&to_mac, &from_mac]);
        match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let fixed = [0x45, ecn, 0, 0, 0, 0, DONT_FRAGMENT, 0, HOP_LIMIT, protocol, 0, 0];
                headers.append(&[&IPV4, &fixed, &from.octets(), &to.octets()]);
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let fixed = [0x60, ecn << 4, 0, 0, 0, 0, protocol, HOP_LIMIT];
                headers.append(&[&IPV6, &fixed, &from.octets(), &to.octets()]);
            }
            _ => return None,
        }
        Some(headers)
    }

    fn append(&mut self, parts: &[&[u8]]) {
        for part in parts {
            self.bytes[self.size..][..part.len()].copy_from_slice(part);
            self.size += part.len();
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Makes a frame around the payload that `fill` writes, and returns its length.
    #[inline]
    pub(crate) fn wrap(
        &self,
        frame: &mut [u8],
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        let len = self.size + fill(&mut frame[self.size..])?;
        self.write(&mut frame[..len]);
        Some(len)
    }

    /// Writes them to the start of `frame`, whose rest is the payload.
    ///
    /// IPv4 would allow a UDP checksum of zero, but a peer's kernel does no GRO on such packets.
    #[inline]
    pub fn write(&self, frame: &mut [u8]) {
        frame[..self.size].copy_from_slice(&self.bytes[..self.size]);
        let (ip, udp) = frame[ETHERNET..].split_at_mut(self.size - ETHERNET - UDP);
        finish_ip(ip, udp.len());
        let len = (udp.len() as u16).to_be_bytes();
        udp[4..6].copy_from_slice(&len);
        let addresses = &ip[if self.size == MAX_HEADERS { 8 } else { 12 }..];
        let sum = transport_checksum(addresses, PROTOCOL_UDP, udp);
        udp[6..8].copy_from_slice(if sum == [0; 2] { &[0xff; 2] } else { &sum });
    }
}

/// Fills in an IP header's length and, for IPv4, its checksum.
#[inline]
fn finish_ip(ip: &mut [u8], payload: usize) {
    if ip.len() == 20 {
        ip[2..4].copy_from_slice(&((20 + payload) as u16).to_be_bytes());
        let sum = checksum(ip);
        ip[10..12].copy_from_slice(&sum);
    } else {
        ip[4..6].copy_from_slice(&(payload as u16).to_be_bytes());
    }
}

/// The checksum of UDP or ICMPv6, which covers the source and destination `addresses` too.
#[inline]
pub(crate) fn transport_checksum(addresses: &[u8], protocol: u8, message: &[u8]) -> [u8; 2] {
    let ([high, low], mut sum) = ((message.len() as u16).to_be_bytes(), Checksum::new());
    [addresses, &[0, protocol, high, low], message].iter().for_each(|part| sum.add_bytes(part));
    sum.checksum()
}

/// A frame around an ICMP message. Over IPv6 this adds the message's checksum, as a raw socket does.
pub(crate) fn icmp(from: (Mac, IpAddr), to: (Mac, IpAddr), message: &[u8]) -> Option<Vec<u8>> {
    let protocol = if to.1.is_ipv4() { PROTOCOL_ICMP } else { PROTOCOL_ICMPV6 };
    let Headers { bytes, size } = Headers::up_to_ip(from, to, protocol)?;
    let mut frame = [&bytes[..size], message].concat();
    let (ip, message) = frame[ETHERNET..].split_at_mut(size - ETHERNET);
    finish_ip(ip, message.len());
    if protocol == PROTOCOL_ICMPV6 {
        let sum = transport_checksum(&ip[8..], protocol, message);
        message.get_mut(2..4)?.copy_from_slice(&sum);
    }
    Some(frame)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// It has the ECN "congestion experienced" mark.
    pub marked: bool,
    pub payload: &'a mut [u8],
}

/// Gives nothing unless the frame is whole, plain UDP.
///
/// Checksums are not checked: a kernel at the other end of a veth leaves them unfinished.
#[inline]
pub fn parse(frame: &mut [u8]) -> Option<Datagram<'_>> {
    let (ethernet, rest) = frame.split_first_chunk_mut::<ETHERNET>()?;
    let ([from, to], protocol, ecn, rest) = match *ethernet.last_chunk()? {
        IPV4 => {
            let (ip, rest) = rest.split_first_chunk_mut::<20>()?;
            if ip[0] != 0x45 || u16::from_be_bytes([ip[6], ip[7]]) & FRAGMENT != 0 {
                return None;
            }
            let ends = *ip[12..].as_chunks::<4>().0.first_chunk()?;
            (ends.map(IpAddr::from), ip[9], ip[1], rest)
        }
        IPV6 => {
            let (ip, rest) = rest.split_first_chunk_mut::<40>()?;
            let ends = *ip[8..].as_chunks::<16>().0.first_chunk()?;
            (ends.map(IpAddr::from), ip[6], ip[1] >> 4, rest)
        }
        _ => return None,
    };
    let udp = *rest.first_chunk::<UDP>().filter(|_| protocol == PROTOCOL_UDP)?;
    let field = |at: usize| u16::from_be_bytes([udp[at], udp[at + 1]]);
    Some(Datagram {
        from: (from, field(0)).into(),
        to: (to, field(2)).into(),
        marked: ecn & 0b11 == CONGESTED,
        payload: rest.get_mut(UDP..field(4).into())?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frame(from: SocketAddr, to: &str, payload: &[u8]) -> Vec<u8> {
        let headers = Headers::new(([1; 6], from), ([2; 6], to.parse().unwrap())).unwrap();
        let mut frame = [&vec![0; headers.size()], payload].concat();
        headers.write(&mut frame);
        frame
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn what_is_written_parses_and_a_part_of_it_does_not(payload: Vec<u8>, cut in 1..60_usize) {
            for (from, to) in [("10.0.0.1:7", "10.0.0.2:8"), ("[fd00::1]:7", "[fd00::2]:8")] {
                let from = from.parse().unwrap();
                let mut frame = frame(from, to, &payload);
                let short = frame.len().saturating_sub(cut);
                prop_assert_eq!(parse(&mut frame[..short]), None);
                // Ethernet pads short frames.
                frame.extend([0; 9]);
                let (to, payload) = (to.parse().unwrap(), &mut payload.clone()[..]);
                prop_assert_eq!(parse(&mut frame), Some(Datagram { from, to, marked: false, payload }));
            }
        }
    }
}
