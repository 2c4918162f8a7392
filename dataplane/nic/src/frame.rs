//! Builds and parses the Ethernet, IP and UDP headers around a packet, for the backends that bypass
//! the kernel.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, Ethernet2HeaderSlice, IpEcn, IpNumber, Ipv4HeaderSlice,
    Ipv6HeaderSlice, UdpHeader, UdpHeaderSlice,
};
use senic_host::Mac;

use crate::checksum::Sum;

const ETHERNET_LEN: usize = Ethernet2Header::LEN;
const UDP_LEN: usize = UdpHeader::LEN;
pub(crate) const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub(crate) const ETHERTYPE_IPV6: [u8; 2] = [0x86, 0xdd];
const PROTOCOL_UDP: u8 = 17;
const PROTOCOL_ICMP: u8 = 1;
pub(crate) const PROTOCOL_ICMPV6: u8 = 58;
const HOP_LIMIT: u8 = 64;
const DONT_FRAGMENT: u8 = 0x40;

/// The ECN codepoint ECT(0), which tells routers that the sender reacts to congestion marks.
const ECN_ECT0: u8 = 0b10;

/// Bytes in the longest headers, those of IPv6.
pub const MAX_HEADERS: usize = ETHERNET_LEN + 40 + UDP_LEN;

/// A template of the Ethernet, IP and UDP headers for one destination, complete except for lengths
/// and checksums.
///
/// Received frames are parsed with `etherparse`, but sending uses this prebuilt template: it is
/// copied once per packet, which is cheaper than serialising each header field by field.
#[derive(Clone, Copy)]
pub struct Headers {
    bytes: [u8; MAX_HEADERS],
    /// How many bytes of `bytes` are in use.
    size: usize,
    /// The sum of the IPv4 header without its length. Unused for IPv6.
    ip_sum: Sum,
    /// The sum of the pseudo-header and the transport header, without their lengths.
    transport_sum: Sum,
}

impl Headers {
    /// Builds the template. Returns `None` if the two addresses are of different families.
    pub fn new(
        (from_mac, from): (Mac, SocketAddr),
        (to_mac, to): (Mac, SocketAddr),
    ) -> Option<Self> {
        let mut headers =
            Self::ethernet_and_ip((from_mac, from.ip()), (to_mac, to.ip()), PROTOCOL_UDP)?;
        headers.append(&[&from.port().to_be_bytes(), &to.port().to_be_bytes(), &[0; 4]]);
        headers.transport_sum =
            headers.transport_sum.with(&headers.bytes[headers.size - UDP_LEN..headers.size]);
        Some(headers)
    }

    /// Builds only the Ethernet and IP headers, for a payload of the given IP protocol.
    fn ethernet_and_ip(
        (from_mac, from): (Mac, IpAddr),
        (to_mac, to): (Mac, IpAddr),
        protocol: u8,
    ) -> Option<Self> {
        let mut headers = Self {
            bytes: [0; MAX_HEADERS],
            size: 0,
            ip_sum: Sum::default(),
            transport_sum: Sum::default(),
        };
        let ecn = if protocol == PROTOCOL_UDP { ECN_ECT0 } else { 0 };
        headers.append(&[&to_mac, &from_mac]);
        match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let fixed = [0x45, ecn, 0, 0, 0, 0, DONT_FRAGMENT, 0, HOP_LIMIT, protocol, 0, 0];
                headers.append(&[&ETHERTYPE_IPV4, &fixed, &from.octets(), &to.octets()]);
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let fixed = [0x60, ecn << 4, 0, 0, 0, 0, protocol, HOP_LIMIT];
                headers.append(&[&ETHERTYPE_IPV6, &fixed, &from.octets(), &to.octets()]);
            }
            _ => return None,
        }
        let ip = &headers.bytes[ETHERNET_LEN..headers.size];
        let addresses = &ip[if to.is_ipv4() { 12 } else { 8 }..];
        headers.ip_sum = Sum::default().with(ip);
        headers.transport_sum = Sum::default().with(addresses).with_word([0, protocol]);
        Some(headers)
    }

    fn append(&mut self, parts: &[&[u8]]) {
        for part in parts {
            self.bytes[self.size..][..part.len()].copy_from_slice(part);
            self.size += part.len();
        }
    }

    /// The length of the headers in bytes, which is the payload's offset in a frame.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Has `fill` write a payload into `frame`, and puts the headers in front of it. Returns the
    /// frame's length, or `None` if `fill` wrote nothing.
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

    /// Copies the headers to the start of `frame`, whose remainder is the payload, and fills in the
    /// lengths and checksums.
    ///
    /// IPv4 would allow a UDP checksum of zero, but a peer's kernel does no GRO on such packets.
    #[inline]
    pub fn write(&self, frame: &mut [u8]) {
        let (headers, payload) = frame.split_at_mut(self.size);
        headers.copy_from_slice(&self.bytes[..self.size]);
        let (ip, udp) = headers[ETHERNET_LEN..].split_at_mut(self.size - ETHERNET_LEN - UDP_LEN);
        self.finish_ip(ip, UDP_LEN + payload.len());
        // The length is in the pseudo-header and in the UDP header.
        let len = ((UDP_LEN + payload.len()) as u16).to_be_bytes();
        let sum = self.transport_sum.with_word(len).with_word(len).with(payload).finish();
        udp[4..6].copy_from_slice(&len);
        udp[6..8].copy_from_slice(if sum == [0; 2] { &[0xff; 2] } else { &sum });
    }

    /// Fills in the length and, for IPv4, the checksum of a copy of the template's IP header.
    #[inline]
    fn finish_ip(&self, ip: &mut [u8], payload: usize) {
        if ip.len() == 20 {
            let len = ((20 + payload) as u16).to_be_bytes();
            ip[2..4].copy_from_slice(&len);
            ip[10..12].copy_from_slice(&self.ip_sum.with_word(len).finish());
        } else {
            ip[4..6].copy_from_slice(&(payload as u16).to_be_bytes());
        }
    }
}

/// The checksum of an ICMPv6 message, which covers the source and destination `addresses` too.
pub(crate) fn icmpv6_checksum(addresses: &[u8], message: &[u8]) -> [u8; 2] {
    let pseudo_header = Sum::default().with(addresses).with_word([0, PROTOCOL_ICMPV6]);
    pseudo_header.with_word((message.len() as u16).to_be_bytes()).with(message).finish()
}

/// Builds an Ethernet frame around an ICMP message. Over IPv6 this also fills in the message's
/// checksum, as a raw socket does.
pub(crate) fn icmp(from: (Mac, IpAddr), to: (Mac, IpAddr), message: &[u8]) -> Option<Vec<u8>> {
    let protocol = if to.1.is_ipv4() { PROTOCOL_ICMP } else { PROTOCOL_ICMPV6 };
    let headers @ Headers { bytes, size, .. } = Headers::ethernet_and_ip(from, to, protocol)?;
    let mut frame = [&bytes[..size], message].concat();
    let (ip, message) = frame[ETHERNET_LEN..].split_at_mut(size - ETHERNET_LEN);
    headers.finish_ip(ip, message.len());
    if protocol == PROTOCOL_ICMPV6 {
        let sum = icmpv6_checksum(&ip[8..], message);
        message.get_mut(2..4)?.copy_from_slice(&sum);
    }
    Some(frame)
}

/// A received UDP datagram, whose payload is borrowed from its frame.
#[derive(Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// Whether the packet has the ECN "congestion experienced" mark.
    pub marked: bool,
    pub payload: &'a mut [u8],
}

/// Parses a frame that holds a complete UDP datagram. Returns `None` for any other frame, and for
/// one with a VLAN tag, IPv4 options, an IPv6 extension header or a fragment.
///
/// Checksums are not verified: a kernel at the other end of a veth leaves them unfinished.
#[inline]
pub fn parse(frame: &mut [u8]) -> Option<Datagram<'_>> {
    let ether_type = Ethernet2HeaderSlice::from_slice(frame).ok()?.ether_type();
    let packet = &mut frame[ETHERNET_LEN..];
    let (from, to, protocol, ecn, ip_len): (IpAddr, IpAddr, _, _, _) = match ether_type {
        EtherType::IPV4 => {
            let ip = Ipv4HeaderSlice::from_slice(packet).ok()?;
            if !ip.options().is_empty() || ip.is_fragmenting_payload() {
                return None;
            }
            (ip.source().into(), ip.destination().into(), ip.protocol(), ip.ecn(), ip.slice().len())
        }
        EtherType::IPV6 => {
            let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
            (
                ip.source().into(),
                ip.destination().into(),
                ip.next_header(),
                ip.ecn(),
                ip.slice().len(),
            )
        }
        _ => return None,
    };
    if protocol != IpNumber::UDP {
        return None;
    }
    let datagram = &mut packet[ip_len..];
    let udp = UdpHeaderSlice::from_slice(datagram).ok()?.to_header();
    Some(Datagram {
        from: (from, udp.source_port).into(),
        to: (to, udp.destination_port).into(),
        marked: ecn == IpEcn::CongestionExperienced,
        payload: datagram.get_mut(UDP_LEN..udp.length.into())?,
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
        fn written_frames_parse_and_truncated_frames_do_not(payload: Vec<u8>, cut in 1..60_usize) {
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
