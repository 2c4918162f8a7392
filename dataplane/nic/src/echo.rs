//! Sends ICMP echo requests (pings) to the hosts that a rail reaches. The replies show which sizes
//! of frame get through, by the kernel and by AF_XDP.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use etherparse::{Icmpv4Slice, Icmpv6Slice, Ipv4HeaderSlice, icmpv4, icmpv6};
use internet_checksum::checksum;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use senic_host::Mac;
use senic_wire::limits::MAX_PACKET;
use socket2::{Domain, Protocol, Socket, Type};

use crate::interface::set_option;
use crate::{RailInterface, frame};

/// The length of a small request's ICMP message, in bytes.
const SMALL_REQUEST_LEN: usize = 64;

/// How many bytes of a reply are read: the longest IPv4 header, and enough of the ICMP message to
/// identify the request.
const REPLY_READ_LEN: usize = 60 + 24;

/// The most packets that one call to [`Echo::replies`] reads.
const MAX_REPLIES: usize = 64;

/// The kinds of request: sent by the kernel or through AF_XDP, and small or as large as the MTU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    KernelSmall,
    KernelFull,
    XdpSmall,
    XdpFull,
}

impl Probe {
    pub const ALL: [Self; 4] = [Self::KernelSmall, Self::KernelFull, Self::XdpSmall, Self::XdpFull];
}

/// A raw ICMP socket on one address of a rail.
pub struct Echo {
    socket: Socket,
    from: IpAddr,
    /// The length of a full-size request's ICMP message, in bytes.
    full_request_len: usize,
    /// Bytes that each request carries and each reply must echo, so that only a host which received
    /// a request can reply.
    cookie: [u8; 8],
    /// The ICMP sequence number of the last request.
    sequence: u16,
}

impl Echo {
    /// Opens a socket on the rail's address of the same family as `to`.
    pub fn open(iface: &RailInterface, to: IpAddr, cookie: [u8; 8]) -> io::Result<Self> {
        let from =
            iface.local_address_for((to, 0).into()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        // A request is never fragmented, whatever the kernel has learnt of the path.
        let (domain, protocol, header, mtu_discover) = match from {
            IpAddr::V4(_) => {
                (Domain::IPV4, Protocol::ICMPV4, 20, (libc::IPPROTO_IP, libc::IP_MTU_DISCOVER))
            }
            IpAddr::V6(_) => {
                (Domain::IPV6, Protocol::ICMPV6, 40, (libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER))
            }
        };
        let socket = Socket::new(domain, Type::RAW, Some(protocol))?;
        socket.set_nonblocking(true)?;
        socket.bind_device(Some(iface.interface.as_bytes()))?;
        set_option(socket.as_fd(), mtu_discover, libc::IP_PMTUDISC_PROBE)?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
        let full_request_len = (iface.link.mtu - header).min(MAX_PACKET);
        Ok(Self { socket, from, full_request_len, cookie, sequence: 0 })
    }

    /// Sends a request through the kernel. A send error is ignored, and looks like a lost request.
    pub fn send(&mut self, probe: Probe, to: IpAddr) {
        let request = self.request(probe);
        let _ = self.socket.send_to(&request, &SocketAddr::new(to, 0).into());
    }

    /// Builds a request as a whole Ethernet frame, for the caller to send through AF_XDP.
    pub fn frame(&mut self, probe: Probe, own_mac: Mac, to: (Mac, IpAddr)) -> Option<Vec<u8>> {
        frame::icmp((own_mac, self.from), to, &self.request(probe))
    }

    /// Reads the replies that have arrived. Yields the kind of request that each answers, and its
    /// sender.
    pub fn replies(&self) -> impl Iterator<Item = (Probe, IpAddr)> {
        let receive = || {
            let mut start = [0; REPLY_READ_LEN];
            let sender = self.socket.peek_sender().ok()?.as_socket()?.ip();
            let len = (&self.socket).read(&mut start).ok()?;
            Some(self.parse(&start[..len]).map(|probe| (probe, sender)))
        };
        std::iter::from_fn(receive).take(MAX_REPLIES).flatten()
    }

    /// Sends each host a full-size request, and returns the first that answers within `limit`.
    pub fn first_to_answer(&mut self, hosts: &[IpAddr], timeout: Duration) -> Option<IpAddr> {
        let deadline = Instant::now() + timeout;
        hosts.iter().for_each(|&host| self.send(Probe::KernelFull, host));
        loop {
            let left = Timespec::try_from(deadline.checked_duration_since(Instant::now())?).ok()?;
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&left));
            if let Some((_, host)) = self.replies().find(|(_, host)| hosts.contains(host)) {
                return Some(host);
            }
        }
    }

    fn request_type(&self) -> u8 {
        if self.from.is_ipv4() { icmpv4::TYPE_ECHO_REQUEST } else { icmpv6::TYPE_ECHO_REQUEST }
    }

    /// Builds an echo request: the ICMP header, the cookie, the probe's kind and zero padding. The
    /// ICMPv6 checksum is left for the kernel or [`frame::icmp`] to fill in.
    fn request(&mut self, probe: Probe) -> Vec<u8> {
        self.sequence = self.sequence.wrapping_add(1);
        let (id, sequence) = (&self.cookie[..2], self.sequence.to_be_bytes());
        let mut request =
            [&[self.request_type(), 0, 0, 0], id, &sequence, &self.cookie, &[probe as u8]].concat();
        request.resize(
            if matches!(probe, Probe::KernelFull | Probe::XdpFull) {
                self.full_request_len
            } else {
                SMALL_REQUEST_LEN
            },
            0,
        );
        if self.from.is_ipv4() {
            let sum = checksum(&request);
            request[2..4].copy_from_slice(&sum);
        }
        request
    }

    /// Returns the kind of request that `packet` answers, or `None` if it is not an echo reply with
    /// our cookie.
    fn parse(&self, packet: &[u8]) -> Option<Probe> {
        // A raw socket delivers the IPv4 header, but not the IPv6 header.
        let (is_reply, payload) = if self.from.is_ipv4() {
            let header_len = Ipv4HeaderSlice::from_slice(packet).ok()?.slice().len();
            let icmp = Icmpv4Slice::from_slice(&packet[header_len..]).ok()?;
            (icmp.type_u8() == icmpv4::TYPE_ECHO_REPLY, icmp.payload())
        } else {
            let icmp = Icmpv6Slice::from_slice(packet).ok()?;
            (icmp.type_u8() == icmpv6::TYPE_ECHO_REPLY, icmp.payload())
        };
        let kind = *payload.strip_prefix(&self.cookie)?.first()?;
        Probe::ALL.get(usize::from(kind)).copied().filter(|_| is_reply)
    }
}
