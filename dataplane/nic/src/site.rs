//! Where a rail is, and kernel sockets that keep to it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub interface: String,
    pub link: senic_host::Link,
    /// At most one of each family.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
}

impl Site {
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
            send_by(&socket, self.link.index)?;
        } else {
            socket.bind_device(Some(self.interface.as_bytes()))?;
        }
        socket.bind(&address.into())?;
        Ok(socket)
    }
}

#[expect(unsafe_code, reason = "a socket option that socket2 lacks")]
fn send_by(socket: &Socket, interface: u32) -> io::Result<()> {
    let index = interface.to_be();
    let (value, size) = ((&raw const index).cast(), size_of_val(&index) as libc::socklen_t);
    // SAFETY: the kernel reads one integer.
    let status = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, libc::IP_UNICAST_IF, value, size)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
