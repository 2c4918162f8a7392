//! Where a rail is, and kernel sockets that keep to it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use socket2::{Domain, Socket, Type};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailInterface {
    pub interface: String,
    pub link: senic_host::Link,
    /// At most one of each family.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    /// How many workers share it. Each has a port, from that one up.
    pub shards: usize,
}

impl RailInterface {
    /// One worker's part.
    pub fn shard(&self, shard: usize) -> Self {
        Self { port: self.port + shard as u16, shards: 1, ..self.clone() }
    }

    pub fn ports(&self) -> RangeInclusive<u16> {
        self.port..=self.port + (self.shards - 1) as u16
    }

    /// Its address of the same family.
    pub fn facing(&self, other: SocketAddr) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|own| own.is_ipv4() == other.is_ipv4())
    }

    /// A socket that does not block, and sends by this rail alone.
    pub(crate) fn bind(&self, kind: Type, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        socket.set_nonblocking(true)?;
        socket.set_reuse_address(kind == Type::STREAM)?;
        if address.is_ipv6() {
            // The address may still be in duplicate detection.
            socket.set_freebind_v6(true)?;
        }
        if address.is_ipv4() && kind == Type::DGRAM {
            // With several NICs on a subnet, any may answer ARP and so get this one's packets.
            let index = self.link.index.to_be().cast_signed();
            set_option(socket.as_fd(), (libc::IPPROTO_IP, libc::IP_UNICAST_IF), index)?;
        } else {
            socket.bind_device(Some(self.interface.as_bytes()))?;
        }
        socket.bind(&address.into())?;
        Ok(socket)
    }
}

#[expect(unsafe_code, reason = "socket options that socket2 lacks")]
pub(crate) fn set_option(
    socket: BorrowedFd,
    (level, name): (i32, i32),
    value: i32,
) -> io::Result<()> {
    let (value, size) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads one integer.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, size) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Packets that found its receive buffer full; none if it is no socket.
#[expect(unsafe_code, reason = "a socket option that socket2 lacks")]
pub(crate) fn socket_drops(socket: &impl AsRawFd) -> Option<u64> {
    let mut words = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let (place, mut size) = (words.as_mut_ptr().cast(), size_of_val(&words) as libc::socklen_t);
    // SAFETY: the kernel writes `size` bytes at most.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            place,
            &raw mut size,
        )
    };
    (status == 0).then_some(words[libc::SK_MEMINFO_DROPS as usize].into())
}
