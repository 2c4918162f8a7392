//! Builds and parses the frames of ARP (RFC 826) and of IPv6 neighbour discovery (RFC 4861).

use std::net::{IpAddr, Ipv6Addr};

use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacketSlice, EtherType, Ethernet2Header, Ethernet2HeaderSlice,
    Icmpv6Slice, IpNumber, Ipv6Header, Ipv6HeaderSlice,
};
use senic_host::Mac;

use crate::frame::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, PROTOCOL_ICMPV6, icmpv6_checksum};

const ETHERTYPE_ARP: [u8; 2] = [0x08, 0x06];
const BROADCAST: Mac = [0xff; 6];

/// The fixed start of an ARP packet: hardware type Ethernet, protocol type IPv4, the lengths of
/// those two kinds of address, and the high byte of the operation.
const ARP_START: [u8; 7] = [0, 1, ETHERTYPE_IPV4[0], ETHERTYPE_IPV4[1], 6, 4, 0];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;

/// The ICMPv6 type of a neighbour solicitation.
const SOLICITATION: u8 = 135;
/// The ICMPv6 type of a neighbour advertisement.
const ADVERTISEMENT: u8 = 136;
/// The advertisement flag that marks a reply to a solicitation.
const SOLICITED: u8 = 0x40;
/// The advertisement flag that tells the receiver to replace its cached MAC address.
const OVERRIDE: u8 = 0x20;
/// The type of the "source link-layer address" option.
const SOURCE_MAC: u8 = 1;
/// The type of the "target link-layer address" option.
const TARGET_MAC: u8 = 2;

/// The hop limit of a message that has crossed no router.
const ON_LINK_HOP_LIMIT: u8 = 255;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The prefix of the solicited-node multicast groups. The target's low 24 bits complete it.
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

/// A whole Ethernet frame.
pub(super) type Frame = Vec<u8>;

/// The IP address and MAC address of a host on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Host {
    pub(super) ip: IpAddr,
    pub(super) mac: Mac,
}

/// A received ARP or neighbour discovery message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Message {
    /// The IP and MAC address that the message announces.
    pub(super) sender: Host,
    /// The IP address that a request asks about; `None` for a reply.
    pub(super) requested_ip: Option<IpAddr>,
}

impl Message {
    /// Returns `None` unless the frame is a valid ARP or neighbour discovery message.
    pub(super) fn parse(frame: &[u8]) -> Option<Self> {
        let ethernet = Ethernet2HeaderSlice::from_slice(frame).ok()?;
        let packet = &frame[Ethernet2Header::LEN..];
        match ethernet.ether_type() {
            EtherType::ARP => Self::parse_arp(packet),
            EtherType::IPV6 => Self::parse_ipv6(ethernet.source(), packet),
            _ => None,
        }
    }

    /// Parses an ARP packet for IPv4 over Ethernet. Any operation below 256 other than a request
    /// counts as a reply.
    fn parse_arp(packet: &[u8]) -> Option<Self> {
        let arp = ArpPacketSlice::from_slice(packet).ok()?;
        if arp.hw_addr_type() != ArpHardwareId::ETHERNET
            || arp.proto_addr_type() != EtherType::IPV4
            || arp.operation().0 > u8::MAX.into()
        {
            return None;
        }
        let ip = |octets: &[u8]| <[u8; 4]>::try_from(octets).ok().map(IpAddr::from);
        let mac = arp.sender_hw_addr().try_into().ok()?;
        let sender = Host { ip: ip(arp.sender_protocol_addr())?, mac };
        let is_request = arp.operation() == ArpOperation::REQUEST;
        Some(Self { sender, requested_ip: ip(arp.target_protocol_addr()).filter(|_| is_request) })
    }

    /// Parses a neighbour solicitation or advertisement. `source` is the frame's source MAC
    /// address, which is used if the message has no link-layer address option.
    fn parse_ipv6(source: Mac, packet: &[u8]) -> Option<Self> {
        let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
        let payload = packet[Ipv6Header::LEN..].get(..ip.payload_length().into())?;
        let icmp = Icmpv6Slice::from_slice(payload).ok()?;
        let (&target, mut options) = icmp.payload().split_first_chunk::<16>()?;
        if ip.next_header() != IpNumber::IPV6_ICMP
            || ip.hop_limit() != ON_LINK_HOP_LIMIT
            || icmp.code_u8() != 0
            || !icmp.is_checksum_valid(ip.source(), ip.destination())
        {
            return None;
        }
        let target = IpAddr::from(target);
        let (ip, requested_ip, option) = match icmp.type_u8() {
            SOLICITATION => (ip.source().into(), Some(target), SOURCE_MAC),
            ADVERTISEMENT => (target, None, TARGET_MAC),
            _ => return None,
        };
        let mut mac = source;
        while let [kind, len @ 1..=u8::MAX, value @ ..] = options {
            mac = *value.first_chunk().filter(|_| *kind == option).unwrap_or(&mac);
            options = options.get(8 * usize::from(*len)..)?;
        }
        Some(Self { sender: Host { ip, mac }, requested_ip })
    }
}

impl Host {
    /// Builds an ARP request or neighbour solicitation from this host for `requested_ip`. Returns
    /// `None` if that address is of the other family.
    pub(super) fn request(self, requested_ip: IpAddr) -> Option<Frame> {
        match (self.ip, requested_ip) {
            (IpAddr::V4(local), IpAddr::V4(requested_ip)) => {
                let endpoints = [&self.mac[..], &local.octets(), &[0; 6], &requested_ip.octets()];
                Some(self.arp(BROADCAST, ARP_REQUEST, endpoints))
            }
            (IpAddr::V6(local), IpAddr::V6(requested_ip)) => {
                let group =
                    Ipv6Addr::from(SOLICITED_NODES.to_bits() | requested_ip.to_bits() & 0xff_ffff);
                Some(self.icmp(
                    multicast_mac(group),
                    [local, group, requested_ip],
                    [SOLICITATION, 0, SOURCE_MAC],
                ))
            }
            _ => None,
        }
    }

    /// Builds this host's ARP reply or neighbour advertisement to `requester`. Returns `None` if
    /// the requester's address is of the other family.
    pub(super) fn reply(self, requester: Self) -> Option<Frame> {
        match (self.ip, requester.ip) {
            (IpAddr::V4(local), IpAddr::V4(remote)) => {
                let endpoints = [&self.mac[..], &local.octets(), &requester.mac, &remote.octets()];
                Some(self.arp(requester.mac, ARP_REPLY, endpoints))
            }
            // An unspecified source means duplicate address detection. The requester has no address
            // yet, so the reply goes to all nodes.
            (IpAddr::V6(local), IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => {
                let fields = [ADVERTISEMENT, OVERRIDE, TARGET_MAC];
                Some(self.icmp(multicast_mac(ALL_NODES), [local, ALL_NODES, local], fields))
            }
            (IpAddr::V6(local), IpAddr::V6(remote)) => {
                let fields = [ADVERTISEMENT, SOLICITED | OVERRIDE, TARGET_MAC];
                Some(self.icmp(requester.mac, [local, remote, local], fields))
            }
            _ => None,
        }
    }

    /// Builds an ARP frame, padded to Ethernet's minimum length. `endpoints` holds the sender's MAC
    /// and IP address, and then the target's.
    fn arp(self, to: Mac, operation: u8, endpoints: [&[u8]; 4]) -> Frame {
        [
            &to[..],
            &self.mac,
            &ETHERTYPE_ARP,
            &ARP_START,
            &[operation],
            &endpoints.concat(),
            &[0; 18],
        ]
        .concat()
    }

    /// Builds a neighbour discovery frame with one link-layer address option. `addresses` holds the
    /// source, the destination and the target.
    fn icmp(self, to: Mac, addresses: [Ipv6Addr; 3], [kind, flags, option]: [u8; 3]) -> Frame {
        let [source, destination, target] = addresses.map(|address| address.octets());
        let mut icmp =
            [&[kind, 0, 0, 0, flags, 0, 0, 0][..], &target, &[option, 1], &self.mac].concat();
        let endpoints = [source, destination].concat();
        let sum = icmpv6_checksum(&endpoints, &icmp);
        icmp[2..4].copy_from_slice(&sum);
        let fixed = [0x60, 0, 0, 0, 0, icmp.len() as u8, PROTOCOL_ICMPV6, ON_LINK_HOP_LIMIT];
        [&to[..], &self.mac, &ETHERTYPE_IPV6, &fixed, &endpoints, &icmp].concat()
    }
}

/// The Ethernet address of an IPv6 multicast group.
fn multicast_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_and_replies_parse_and_corrupt_frames_cause_no_panic() {
        for ips in [["10.0.0.1", "10.0.0.2"], ["fd00::1", "fd00::2"]] {
            let [a, b] =
                [0, 1].map(|end| Host { ip: ips[end].parse().unwrap(), mac: [2 * end as u8; 6] });
            for (frame, sender, requested_ip) in
                [(a.request(b.ip), a, Some(b.ip)), (b.reply(a), b, None)]
            {
                let frame = frame.unwrap();
                assert_eq!(Message::parse(&frame), Some(Message { sender, requested_ip }));
                for (offset, byte) in
                    (0..frame.len()).flat_map(|offset| [0, 1, 255].map(|byte| (offset, byte)))
                {
                    let mut damaged = frame.clone();
                    damaged[offset] = byte;
                    let is_checked =
                        a.ip.is_ipv6() && offset >= Ethernet2Header::LEN + 4 && damaged != frame;
                    assert!(Message::parse(&damaged).is_none() || !is_checked, "{offset}");
                    assert!(
                        Message::parse(&frame[..offset]).is_none()
                            || offset >= 42 && a.ip.is_ipv4()
                    );
                }
            }
        }
    }
}
