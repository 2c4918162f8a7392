//! A message on a tunnel's channel: Linux's `virtio_net_hdr`, little-endian, and an IP packet.
//!
//! The header says which segmenting and checksumming has been left undone. The far kernel takes
//! the packet as it is, so nobody ever does that work.

use std::hash::BuildHasher;
use std::net::IpAddr;

use arrayvec::ArrayVec;
use internet_checksum::Checksum;
use rustc_hash::FxBuildHasher;

use crate::DropReason;
use crate::codec::Reader;

/// Bytes before the IP packet.
pub const OFFLOAD_LEN: usize = 10;

/// Bytes in the longest message.
pub const MAX_MESSAGE: usize = OFFLOAD_LEN + 40 + u16::MAX as usize;

/// Bytes at the start of a message that [`Packet::parse`] needs, at most.
pub const HEAD_LEN: usize = OFFLOAD_LEN + 60 + 4;

/// Bytes in the smallest window that takes the longest message while credit lags.
pub const LEAST_WINDOW: usize = 256 << 10;

const NEEDS_CHECKSUM: u8 = 1;
const CHECKSUM_IS_VALID: u8 = 2;
const SEGMENT_TCP_V4: u8 = 1;
const SEGMENT_TCP_V6: u8 = 4;
const SEGMENT_ECN: u8 = 0x80;

/// Smaller segments would let one message become thousands of packets. Linux makes none.
const LEAST_SEGMENT: usize = 8;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;

/// Bytes of a packet that an ICMP error quotes.
const QUOTED: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    protocol: u8,
    /// The first bytes after the IP header, such as ports. A fragment has none.
    start: Option<[u8; 4]>,
    is_later_fragment: bool,
}

impl Packet {
    /// Checks both headers of a message of `len` bytes, which starts with `head`.
    #[inline]
    pub fn parse(head: &[u8], len: usize) -> Result<Self, DropReason> {
        Self::read(&mut Reader(head), len.saturating_sub(OFFLOAD_LEN))
            .or(Err(DropReason::TunnelMalformed))
    }

    #[inline]
    fn read(reader: &mut Reader, len: usize) -> Result<Self, DropReason> {
        let [flags, segmenting] = reader.array()?;
        let mut field = || reader.array().map(|bytes| usize::from(u16::from_le_bytes(bytes)));
        let [headers, segment, sum_start, sum_offset] = [field()?, field()?, field()?, field()?];

        let (packet, header_len, claimed_len, segmentable) = match *reader.0 {
            [first @ 0x45..=0x4f, ..] => {
                let [_, _, high, low, _, _, fragment, offset, _, protocol, _, _] =
                    reader.array()?;
                let (source, destination) =
                    (reader.array::<4>()?.into(), reader.array::<4>()?.into());
                let (header_len, fragment) =
                    (4 * usize::from(first & 0xf), u16::from_be_bytes([fragment, offset]));
                reader.bytes(header_len - 20)?;
                let start = reader.array().ok().filter(|_| fragment & 0x3fff == 0);
                let packet = Self {
                    source,
                    destination,
                    protocol,
                    start,
                    is_later_fragment: fragment & 0x1fff != 0,
                };
                (packet, header_len, usize::from(u16::from_be_bytes([high, low])), SEGMENT_TCP_V4)
            }
            [0x60..=0x6f, ..] => {
                let [_, _, _, _, high, low, protocol, _] = reader.array()?;
                let (source, destination) =
                    (reader.array::<16>()?.into(), reader.array::<16>()?.into());
                let packet = Self {
                    source,
                    destination,
                    protocol,
                    start: reader.array().ok(),
                    is_later_fragment: false,
                };
                (packet, 40, 40 + usize::from(u16::from_be_bytes([high, low])), SEGMENT_TCP_V6)
            }
            _ => return Err(DropReason::Malformed),
        };
        let needs_checksum = flags == NEEDS_CHECKSUM;
        let is_sound = claimed_len == len
            && header_len <= len
            && headers <= len
            && flags <= CHECKSUM_IS_VALID
            // Else finishing the checksum could rewrite the source address.
            && (!needs_checksum || header_len <= sum_start && sum_start + sum_offset + 2 <= len)
            && (segmenting == 0 || segmenting & !SEGMENT_ECN == segmentable && segment >= LEAST_SEGMENT);
        is_sound.then_some(packet).ok_or(DropReason::Malformed)
    }

    /// The same for all packets of a flow.
    #[inline]
    pub fn flow(&self) -> u64 {
        let ports = self.start.filter(|_| matches!(self.protocol, TCP | UDP));
        FxBuildHasher.hash_one((self.source, self.destination, self.protocol, ports))
    }

    /// The message that tells this one's sender that its destination cannot be reached. Gives
    /// nothing where ICMP forbids an error.
    pub fn unreachable(
        &self,
        message: &[u8],
    ) -> Option<ArrayVec<u8, { OFFLOAD_LEN + 48 + QUOTED }>> {
        let is_error = match (self.protocol, self.start) {
            (ICMP, Some([kind, ..])) => matches!(kind, 3 | 4 | 5 | 11 | 12),
            (ICMPV6, Some([kind, ..])) => kind < 128,
            _ => false,
        };
        if is_error || self.is_later_fragment || !is_host(self.source) || !is_host(self.destination)
        {
            return None;
        }
        let quoted = message.get(OFFLOAD_LEN..message.len().min(OFFLOAD_LEN + QUOTED))?;
        let (mut reply, icmp_len) =
            (ArrayVec::from_iter([0; OFFLOAD_LEN]), 8 + quoted.len() as u16);
        let mut append = |parts: &[&[u8]]| reply.extend(parts.iter().copied().flatten().copied());
        // It comes from the destination, since the kernel would refuse one of its own addresses.
        match (self.destination, self.source) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let (start, middle) = ([0x45, 0], [0, 0, 0, 0, 64, ICMP]);
                let (len, from, to, kind) =
                    ((20 + icmp_len).to_be_bytes(), from.octets(), to.octets(), [3, 1]);
                append(&[
                    &start,
                    &len,
                    &middle,
                    &checksum(&[&start, &len, &middle, &from, &to]),
                    &from,
                    &to,
                ]);
                append(&[&kind, &checksum(&[&kind, quoted]), &[0; 4], quoted]);
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (len, from, to, kind) =
                    (icmp_len.to_be_bytes(), from.octets(), to.octets(), [1, 3]);
                append(&[&[0x60, 0, 0, 0], &len, &[ICMPV6, 64], &from, &to]);
                append(&[
                    &kind,
                    &checksum(&[&from, &to, &len, &[0, ICMPV6], &kind, quoted]),
                    &[0; 4],
                    quoted,
                ]);
            }
            _ => return None,
        }
        Some(reply)
    }
}

/// Whether it can be one host's.
pub fn is_host(ip: IpAddr) -> bool {
    !(ip.is_multicast() || ip.is_unspecified() || ip == IpAddr::from([255; 4]))
}

fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let mut sum = Checksum::new();
    parts.iter().for_each(|part| sum.add_bytes(part));
    sum.checksum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 3,000 bytes of TCP over IPv4, to be checksummed and cut into segments of 1,000.
    fn message() -> Vec<u8> {
        let offload = [1, 1, 40, 0, 0xe8, 3, 20, 0, 16, 0];
        let ip = [0x45, 0, 0x0b, 0xb8, 0, 0, 0x40, 0, 64, TCP, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
        [&offload[..], &ip, &[7; 2980]].concat()
    }

    #[test]
    fn every_field_that_the_kernel_would_act_on_is_checked() {
        let parse = |message: &[u8]| Packet::parse(&message[..HEAD_LEN], message.len());
        assert_eq!(parse(&message()).unwrap().source, IpAddr::from([10, 0, 0, 1]));
        for (what, place, bytes) in [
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
            message[place..][..bytes.len()].copy_from_slice(bytes);
            assert_eq!(parse(&message), Err(DropReason::TunnelMalformed), "{what}");
        }
    }

    #[test]
    fn an_error_is_never_answered_with_another() {
        let answer =
            |message: &[u8]| Packet::parse(message, message.len()).unwrap().unreachable(message);
        assert_eq!(answer(&answer(&message()).unwrap()), None);
    }
}
