//! ICMP echo requests to the hosts that a rail reaches. Their answers show which frames get through.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use internet_checksum::checksum;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use senic_host::Mac;
use senic_wire::limits::MAX_PACKET;
use socket2::{Domain, Protocol, Socket, Type};

use crate::site::set_option;
use crate::{RailInterface, frame};

/// ICMP's types for a request and its reply, over IPv4 and over IPv6.
const TYPES_V4: (u8, u8) = (8, 0);
const TYPES_V6: (u8, u8) = (128, 129);

/// Bytes of ICMP in a small request.
const SMALL: usize = 64;

/// Bytes of a reply that are read: the longest IPv4 header, and all that identifies the request.
const REPLY_START: usize = 60 + 24;

/// Replies that are read at one time, at most.
const MOST_REPLIES: usize = 64;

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
    /// Bytes of ICMP in a full-size request.
    full: usize,
    /// In each request, so that only a host which got one can answer.
    cookie: [u8; 8],
    /// Each request's place in the order sent.
    sequence: u16,
}

impl Echo {
    /// For hosts of the same family as `to`.
    pub fn open(site: &RailInterface, to: IpAddr, cookie: [u8; 8]) -> io::Result<Self> {
        let from = site.facing((to, 0).into()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        // A request is never fragmented, whatever the kernel has learnt of the path.
        let (domain, protocol, header, discovery) = match from {
            IpAddr::V4(_) => {
                (Domain::IPV4, Protocol::ICMPV4, 20, (libc::IPPROTO_IP, libc::IP_MTU_DISCOVER))
            }
            IpAddr::V6(_) => {
                (Domain::IPV6, Protocol::ICMPV6, 40, (libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER))
            }
        };
        let socket = Socket::new(domain, Type::RAW, Some(protocol))?;
        socket.set_nonblocking(true)?;
        socket.bind_device(Some(site.interface.as_bytes()))?;
        set_option(socket.as_fd(), discovery, libc::IP_PMTUDISC_PROBE)?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
        let full = (site.link.mtu - header).min(MAX_PACKET);
        Ok(Self { socket, from, full, cookie, sequence: 0 })
    }

    /// Sends a request through the kernel. One that cannot leave goes unanswered like any other.
    pub fn send(&mut self, probe: Probe, to: IpAddr) {
        let request = self.request(probe);
        let _ = self.socket.send_to(&request, &SocketAddr::new(to, 0).into());
    }

    /// Makes a request into a frame for AF_XDP.
    pub fn frame(&mut self, probe: Probe, own: Mac, to: (Mac, IpAddr)) -> Option<Vec<u8>> {
        frame::icmp((own, self.from), to, &self.request(probe))
    }

    /// The kind of request behind each reply that has come, and who sent the reply.
    pub fn replies(&self) -> impl Iterator<Item = (Probe, IpAddr)> {
        let receive = || {
            let mut start = [0; REPLY_START];
            let sender = self.socket.peek_sender().ok()?.as_socket()?.ip();
            let len = (&self.socket).read(&mut start).ok()?;
            Some(self.parse(&start[..len]).map(|probe| (probe, sender)))
        };
        std::iter::from_fn(receive).take(MOST_REPLIES).flatten()
    }

    /// Sends each host a full-size request, and returns the first that answers within `limit`.
    pub fn first_to_answer(&mut self, hosts: &[IpAddr], limit: Duration) -> Option<IpAddr> {
        let deadline = Instant::now() + limit;
        hosts.iter().for_each(|&host| self.send(Probe::KernelFull, host));
        loop {
            let left = Timespec::try_from(deadline.checked_duration_since(Instant::now())?).ok()?;
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&left));
            if let Some((_, host)) = self.replies().find(|(_, host)| hosts.contains(host)) {
                return Some(host);
            }
        }
    }

    fn types(&self) -> (u8, u8) {
        if self.from.is_ipv4() { TYPES_V4 } else { TYPES_V6 }
    }

    /// ICMP's header, the cookie, the probe's kind and zeroes. ICMPv6's checksum is left out.
    fn request(&mut self, probe: Probe) -> Vec<u8> {
        self.sequence = self.sequence.wrapping_add(1);
        let (id, sequence) = (&self.cookie[..2], self.sequence.to_be_bytes());
        let mut request =
            [&[self.types().0, 0, 0, 0], id, &sequence, &self.cookie, &[probe as u8]].concat();
        request.resize(
            if matches!(probe, Probe::KernelFull | Probe::XdpFull) { self.full } else { SMALL },
            0,
        );
        if self.from.is_ipv4() {
            let sum = checksum(&request);
            request[2..4].copy_from_slice(&sum);
        }
        request
    }

    fn parse(&self, packet: &[u8]) -> Option<Probe> {
        // A raw socket shows IPv4's header, and not IPv6's.
        let header = if self.from.is_ipv4() { 4 * usize::from(packet.first()? & 0xf) } else { 0 };
        let reply = packet.get(header..)?.first_chunk::<17>()?;
        let is_ours = reply[0] == self.types().1 && reply[8..16] == self.cookie;
        Probe::ALL.get(usize::from(reply[16])).copied().filter(|_| is_ours)
    }
}
