//! A rail's network interface, addresses and ports, and kernel sockets that are bound to them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use socket2::{Domain, SockRef, Socket, Type};

/// The local end of a rail: the interface, addresses and ports that it sends and receives on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailInterface {
    /// The interface's name, such as `eth1`.
    pub interface: String,
    /// The interface's index, MTU and MAC address, as read when this value was made.
    pub link: senic_host::Link,
    /// The rail's local IP addresses, at most one of each family.
    pub addresses: Vec<IpAddr>,
    /// The port of the first shard.
    pub port: u16,
    /// How many workers share the rail. Each worker's share is a shard, and shard N uses `port +
    /// N`.
    pub shards: usize,
    /// The kernel's IPv4 routes to the peers leave by this interface anyway, and choose among several
    /// gateways. A socket that named the interface would always get the first gateway, dead or alive.
    pub lets_kernel_choose: bool,
}

impl RailInterface {
    /// A copy of this value that is narrowed to the port of one shard.
    pub fn shard(&self, shard: usize) -> Self {
        Self { port: self.port + shard as u16, shards: 1, ..self.clone() }
    }

    /// The ports of all shards.
    pub fn ports(&self) -> RangeInclusive<u16> {
        self.port..=self.port + (self.shards - 1) as u16
    }

    /// Each of the rail's addresses with each of its ports.
    pub fn socket_addresses(&self) -> Vec<SocketAddr> {
        let with_ports = |&ip| self.ports().map(move |port| SocketAddr::new(ip, port));
        self.addresses.iter().flat_map(with_ports).collect()
    }

    /// The rail's local address of the same family as `other`, if it has one.
    pub fn local_address_for(&self, other: SocketAddr) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|own| own.is_ipv4() == other.is_ipv4())
    }

    /// Returns the socket among `inherited` that is of this kind and bound to `address`, or else binds one.
    pub(crate) fn inherit_or_bind(
        &self,
        inherited: &[OwnedFd],
        kind: Type,
        address: SocketAddr,
    ) -> io::Result<Socket> {
        let matches = |socket: &SockRef| {
            let bound = socket.local_addr().ok().and_then(|bound| bound.as_socket());
            bound.is_some_and(|bound| (bound.ip(), bound.port()) == (address.ip(), address.port()))
                && socket.r#type().is_ok_and(|found| found == kind)
        };
        let found = inherited.iter().map(SockRef::from).find(matches);
        found.map_or_else(|| self.bind(kind, address), |socket| socket.try_clone())
    }

    /// Creates a non-blocking socket that is bound to `address` and sends only through this
    /// interface.
    pub(crate) fn bind(&self, kind: Type, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        socket.set_nonblocking(true)?;
        socket.set_reuse_address(kind == Type::STREAM)?;
        if address.is_ipv6() {
            // The address may still be tentative, while duplicate address detection runs.
            socket.set_freebind_v6(true)?;
        }
        if address.is_ipv6()
            || self.link.is_in_vrf
            || kind == Type::STREAM && !self.lets_kernel_choose
        {
            socket.bind_device(Some(self.interface.as_bytes()))?;
        } else if !self.lets_kernel_choose {
            // With several NICs on a subnet, any of them may answer ARP and so receive this rail's
            // packets. So only the outgoing interface is fixed, and the socket is not bound to the
            // device.
            let index = self.link.index.to_be().cast_signed();
            set_option(socket.as_fd(), (libc::IPPROTO_IP, libc::IP_UNICAST_IF), index)?;
        }
        socket.bind(&address.into())?;
        Ok(socket)
    }
}

/// Sets a socket option whose value is an integer.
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

/// How many packets the kernel has dropped because the socket's receive buffer was full. `None` if
/// the fd is not a socket.
#[expect(unsafe_code, reason = "a socket option that socket2 lacks")]
pub(crate) fn socket_drops(socket: &impl AsRawFd) -> Option<u64> {
    let mut meminfo = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let (buffer, mut size) =
        (meminfo.as_mut_ptr().cast(), size_of_val(&meminfo) as libc::socklen_t);
    // SAFETY: the kernel writes `size` bytes at most.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            buffer,
            &raw mut size,
        )
    };
    (status == 0).then_some(meminfo[libc::SK_MEMINFO_DROPS as usize].into())
}
