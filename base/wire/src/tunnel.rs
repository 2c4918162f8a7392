//! The messages on a tunnel channel. Each is an offload header (Linux's `virtio_net_hdr`,
//! little-endian) followed by one IP packet.
//!
//! The offload header says which segmentation (GSO) and checksumming the sending kernel has left
//! undone. The receiving kernel accepts the packet in that state, so neither side does that work.

use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr};

use arrayvec::ArrayVec;
use etherparse::{
    Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, IpNumber, Ipv4Header, Ipv4HeaderSlice,
    Ipv6Header, Ipv6HeaderSlice, icmpv4, icmpv6,
};
use rustc_hash::FxBuildHasher;

use crate::DropReason;
use crate::codec::Reader;

/// Bytes in the offload header, which precedes the IP packet.
pub const OFFLOAD_LEN: usize = 10;

/// Bytes in the longest message: an IPv6 packet with the largest payload.
pub const MAX_MESSAGE: usize = OFFLOAD_LEN + Ipv6Header::LEN + u16::MAX as usize;

/// The most bytes that [`Packet::parse`] reads from the start of a message: the offload header,
/// the longest IP header, and the ports.
pub const HEAD_LEN: usize = OFFLOAD_LEN + Ipv4Header::MAX_LEN + 4;

/// Bytes in the smallest window that a tunnel channel may have. The longest message must fit even
/// while the receiver's flow-control credit lags behind what it has read.
pub const MIN_WINDOW: usize = 256 << 10;

// Values of the offload header's `flags`, named after Linux's `VIRTIO_NET_HDR_F_*`.
const F_NEEDS_CSUM: u8 = 1;
const F_DATA_VALID: u8 = 2;

// Values of the offload header's `gso_type`, named after Linux's `VIRTIO_NET_HDR_GSO_*`.
const GSO_NONE: u8 = 0;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_ECN: u8 = 0x80;

/// The smallest `gso_size` that is accepted, in bytes. Smaller segments would let one message
/// become thousands of packets, and Linux never asks for them.
const MIN_GSO_SIZE: usize = 8;

/// ICMPv6 types below this value are errors (RFC 4443, section 2.1).
const FIRST_ICMPV6_INFORMATIONAL_TYPE: u8 = 128;

/// The most bytes of the undeliverable packet that an ICMP error quotes.
const MAX_QUOTED_LEN: usize = 512;

/// Bytes in the longest message that holds an ICMP error.
const MAX_ICMP_ERROR_LEN: usize =
    OFFLOAD_LEN + Ipv6Header::LEN + Icmpv6Header::MIN_LEN + MAX_QUOTED_LEN;

/// The time to live, or hop limit, of an ICMP error.
const ICMP_ERROR_TTL: u8 = 64;

/// The fields of a tunnelled IP packet that routing, flow hashing and ICMP errors need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// IPv4's protocol, or IPv6's next header. Extension headers are not followed.
    protocol: IpNumber,
    /// The first four bytes after the IP header: the ports of TCP and UDP, or ICMP's type, code and
    /// checksum. `None` for any IPv4 fragment, and for a shorter payload.
    payload_start: Option<[u8; 4]>,
    /// Whether the packet is an IPv4 fragment other than the first.
    is_later_fragment: bool,
}

impl Packet {
    /// Validates the offload header and the IP header of a message of `len` bytes. `head` is the
    /// start of the message, of which [`HEAD_LEN`] bytes are enough.
    #[inline]
    pub fn parse(head: &[u8], len: usize) -> Result<Self, DropReason> {
        Self::read(&mut Reader(head), len.saturating_sub(OFFLOAD_LEN))
            .ok_or(DropReason::TunnelMalformed)
    }

    /// Returns `None` if either header is invalid. `ip_len` is the IP packet's real length.
    #[inline]
    fn read(reader: &mut Reader, ip_len: usize) -> Option<Self> {
        let [flags, gso_type] = reader.array().ok()?;
        let mut field = || reader.array().ok().map(|bytes| usize::from(u16::from_le_bytes(bytes)));
        let [hdr_len, gso_size, csum_start, csum_offset] = [field()?, field()?, field()?, field()?];

        let ip = reader.0;
        let payload_start = |ip_header_len: usize| ip.get(ip_header_len..)?.first_chunk().copied();
        let (packet, ip_header_len, claimed_len, allowed_gso_type) = match ip.first()? >> 4 {
            4 => {
                let header = Ipv4HeaderSlice::from_slice(ip).ok()?;
                let len = header.slice().len();
                let packet = Self {
                    source: header.source_addr().into(),
                    destination: header.destination_addr().into(),
                    protocol: header.protocol(),
                    payload_start: payload_start(len).filter(|_| !header.is_fragmenting_payload()),
                    is_later_fragment: header.fragments_offset().value() != 0,
                };
                (packet, len, usize::from(header.total_len()), GSO_TCPV4)
            }
            6 => {
                let header = Ipv6HeaderSlice::from_slice(ip).ok()?;
                let len = Ipv6Header::LEN;
                let packet = Self {
                    source: header.source_addr().into(),
                    destination: header.destination_addr().into(),
                    protocol: header.next_header(),
                    payload_start: payload_start(len),
                    is_later_fragment: false,
                };
                (packet, len, len + usize::from(header.payload_length()), GSO_TCPV6)
            }
            _ => return None,
        };
        let lengths_are_valid =
            claimed_len == ip_len && ip_header_len <= ip_len && hdr_len <= ip_len;
        // A checksum that is still to be computed must lie past the IP header. Otherwise the
        // kernel could overwrite the source address with it, after that address has been checked.
        let checksum_is_valid = flags != F_NEEDS_CSUM
            || ip_header_len <= csum_start && csum_start + csum_offset + 2 <= ip_len;
        let gso_is_valid = gso_type == GSO_NONE
            || gso_type & !GSO_ECN == allowed_gso_type && gso_size >= MIN_GSO_SIZE;
        (lengths_are_valid && flags <= F_DATA_VALID && checksum_is_valid && gso_is_valid)
            .then_some(packet)
    }

    /// The flow hash: a hash of the addresses, the protocol and, for TCP and UDP, the ports.
    #[inline]
    pub fn flow(&self) -> u64 {
        let has_ports = matches!(self.protocol, IpNumber::TCP | IpNumber::UDP);
        let ports = self.payload_start.filter(|_| has_ports);
        FxBuildHasher.hash_one((self.source, self.destination, self.protocol, ports))
    }

    /// Builds the message that carries an ICMP "destination unreachable" to this packet's sender.
    /// `message` is the one that this packet was parsed from. Returns `None` where ICMP forbids an
    /// error: in reply to another error, to a later fragment, or if an address is not unicast.
    pub fn unreachable(&self, message: &[u8]) -> Option<ArrayVec<u8, MAX_ICMP_ERROR_LEN>> {
        if self.is_icmp_error()
            || self.is_later_fragment
            || !is_unicast(self.source)
            || !is_unicast(self.destination)
        {
            return None;
        }
        let quoted = message.get(OFFLOAD_LEN..message.len().min(OFFLOAD_LEN + MAX_QUOTED_LEN))?;
        let mut reply = ArrayVec::from_iter([0; OFFLOAD_LEN]);
        // The error's source is the unreachable destination, because the kernel would refuse a
        // packet that comes from one of its own addresses.
        match (self.destination, self.source) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let kind = Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Host);
                let icmp = Icmpv4Header::with_checksum(kind, quoted);
                let mut ip = Ipv4Header {
                    total_len: (Ipv4Header::MIN_LEN + icmp.header_len() + quoted.len()) as u16,
                    dont_fragment: false,
                    time_to_live: ICMP_ERROR_TTL,
                    protocol: IpNumber::ICMP,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv4Header::default()
                };
                ip.header_checksum = ip.calc_header_checksum();
                reply.extend(ip.to_bytes());
                reply.extend(icmp.to_bytes());
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (source, destination) = (from.octets(), to.octets());
                let kind = Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Address);
                let icmp = Icmpv6Header::with_checksum(kind, source, destination, quoted).ok()?;
                let ip = Ipv6Header {
                    payload_length: (icmp.header_len() + quoted.len()) as u16,
                    next_header: IpNumber::IPV6_ICMP,
                    hop_limit: ICMP_ERROR_TTL,
                    source,
                    destination,
                    ..Ipv6Header::default()
                };
                reply.extend(ip.to_bytes());
                reply.extend(icmp.to_bytes());
            }
            _ => return None,
        }
        reply.try_extend_from_slice(quoted).ok()?;
        Some(reply)
    }

    fn is_icmp_error(&self) -> bool {
        match (self.protocol, self.payload_start) {
            (IpNumber::ICMP, Some([kind, ..])) => matches!(
                kind,
                icmpv4::TYPE_DEST_UNREACH
                    | icmpv4::TYPE_SOURCE_QUENCH
                    | icmpv4::TYPE_REDIRECT
                    | icmpv4::TYPE_TIME_EXCEEDED
                    | icmpv4::TYPE_PARAMETER_PROBLEM
            ),
            (IpNumber::IPV6_ICMP, Some([kind, ..])) => kind < FIRST_ICMPV6_INFORMATIONAL_TYPE,
            _ => false,
        }
    }
}

/// Gives the packet in `message` the ECN mark "congestion experienced". Returns false, and changes
/// nothing, if the packet's sender does not support ECN.
pub fn mark_congestion(message: &mut [u8]) -> bool {
    const ECN_BITS: u8 = 0b11;
    match message.get_mut(OFFLOAD_LEN..) {
        Some([first @ 0x40..=0x4f, tos, _, _, _, _, _, _, _, _, high, low, ..])
            if *tos & ECN_BITS != 0 =>
        {
            let marked = *tos | ECN_BITS;
            [*high, *low] =
                internet_checksum::update([*high, *low], &[*first, *tos], &[*first, marked]);
            *tos = marked;
            true
        }
        Some([0x60..=0x6f, second, ..]) if *second >> 4 & ECN_BITS != 0 => {
            *second |= ECN_BITS << 4;
            true
        }
        _ => false,
    }
}

/// Lowers the maximum segment size in a TCP SYN from this host to `max`. Any other message stays as
/// it is, and so does a signed SYN, in which Linux puts the signature first.
#[inline]
pub fn clamp_mss(message: &mut [u8], max: u16) {
    const TCP_CHECKSUM_OFFSET: u8 = 16;
    const SYN: u8 = 2;
    const MSS_OPTION: [u8; 2] = [2, 4];
    // The checksum is still to be computed, so the change cannot make it wrong.
    let [F_NEEDS_CSUM, GSO_NONE, _, _, _, _, low, high, TCP_CHECKSUM_OFFSET, 0, ref mut ip @ ..] =
        *message
    else {
        return;
    };
    let tcp = ip.get_mut(usize::from(u16::from_le_bytes([low, high]))..);
    if let Some(tcp) = tcp.and_then(<[u8]>::first_chunk_mut::<24>)
        && let [.., data_offset, flags, _, _, _, _, _, _, kind, len, mss_high, mss_low] = tcp
        && *flags & SYN != 0
        && *data_offset >> 4 >= 6
        && [*kind, *len] == MSS_OPTION
    {
        [*mss_high, *mss_low] = u16::from_be_bytes([*mss_high, *mss_low]).min(max).to_be_bytes();
    }
}

/// Whether `ip` can be the address of a single host: not multicast, unspecified or broadcast.
pub fn is_unicast(ip: IpAddr) -> bool {
    !(ip.is_multicast() || ip.is_unspecified() || ip == Ipv4Addr::BROADCAST)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A message with a 3,000-byte TCP/IPv4 packet, which is still to be checksummed and cut into
    /// 1,000-byte segments.
    fn message() -> Vec<u8> {
        let offload = [1, 1, 40, 0, 0xe8, 3, 20, 0, 16, 0];
        let ip = [0x45, 0, 0x0b, 0xb8, 0, 0, 0x40, 0, 64, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
        [&offload[..], &ip, &[7; 2980]].concat()
    }

    #[test]
    fn every_field_that_the_kernel_would_act_on_is_checked() {
        let parse = |message: &[u8]| Packet::parse(&message[..HEAD_LEN], message.len());
        assert_eq!(parse(&message()).unwrap().source, IpAddr::from([10, 0, 0, 1]));
        for (what, at, bytes) in [
            ("unknown flags", 0, &[4][..]),
            ("UDP segments", 1, &[5]),
            ("IPv6 segments", 1, &[4]),
            ("headers beyond the end", 2, &[0, 0x10]),
            ("tiny segments", 4, &[1, 0]),
            ("a checksum inside the IP header", 6, &[0, 0, 12, 0]),
            ("a checksum beyond the end", 8, &[0xa3, 0x0b]),
            ("another version", 10, &[0x55]),
            ("a short IP header", 10, &[0x44]),
            ("another length", 12, &[0x0b, 0xb7]),
        ] {
            let mut message = message();
            message[at..][..bytes.len()].copy_from_slice(bytes);
            assert_eq!(parse(&message), Err(DropReason::TunnelMalformed), "{what}");
        }
    }

    #[test]
    fn only_a_packet_that_supports_ecn_is_marked_and_its_checksum_stays_right() {
        let with_tos = |tos| {
            let mut message = message();
            message[OFFLOAD_LEN + 1] = tos;
            let checksum =
                internet_checksum::checksum(&message[OFFLOAD_LEN..][..Ipv4Header::MIN_LEN]);
            message[OFFLOAD_LEN + 10..][..2].copy_from_slice(&checksum);
            message
        };
        let ipv6 = |second| [&[0; OFFLOAD_LEN][..], &[0x6b, second]].concat();
        for (mut message, expected, is_marked) in [
            (with_tos(0xb8), with_tos(0xb8), false),
            (with_tos(0xba), with_tos(0xbb), true),
            (ipv6(0x8f), ipv6(0x8f), false),
            (ipv6(0x9f), ipv6(0xbf), true),
        ] {
            assert_eq!(mark_congestion(&mut message), is_marked);
            assert_eq!(message, expected);
        }
    }

    #[test]
    fn only_the_mss_of_a_syn_whose_checksum_is_pending_is_lowered() {
        let segment = |offload_flags, tcp_flags, mss: u16| {
            let mut message = message();
            message[..2].copy_from_slice(&[offload_flags, GSO_NONE]);
            let tcp = &mut message[OFFLOAD_LEN + Ipv4Header::MIN_LEN..];
            tcp[12..14].copy_from_slice(&[0xa0, tcp_flags]);
            tcp[20..24].copy_from_slice(&[[2, 4], mss.to_be_bytes()].concat());
            message
        };
        for (offload_flags, tcp_flags, mss, expected) in [
            (1, 0x12, 65_480, 8960),
            (1, 0x02, 1460, 1460),
            (1, 0x10, 65_480, 65_480),
            (0, 0x02, 65_480, 65_480),
        ] {
            let mut message = segment(offload_flags, tcp_flags, mss);
            clamp_mss(&mut message, 8960);
            assert_eq!(message, segment(offload_flags, tcp_flags, expected));
        }
    }

    #[test]
    fn an_error_is_never_answered_with_another() {
        let answer =
            |message: &[u8]| Packet::parse(message, message.len()).unwrap().unreachable(message);
        assert_eq!(answer(&answer(&message()).unwrap()), None);
    }
}
