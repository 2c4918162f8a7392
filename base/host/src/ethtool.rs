//! Asks a NIC's driver. Unlike sysfs, this follows the thread into its network namespace.

#![expect(unsafe_code, reason = "an ioctl")]

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// The kernel's `struct ethtool_channels`.
#[derive(Default)]
#[repr(C)]
struct Channels {
    command: u32,
    limits: [u32; 4],
    rx: u32,
    tx: u32,
    other: u32,
    combined: u32,
}

/// The receive queues in use. A driver that cannot tell has one.
pub fn receive_queues(interface: &str) -> io::Result<u32> {
    let mut channels = Channels { command: ETHTOOL_GCHANNELS, ..Channels::default() };
    let (mut request, socket) = (request(interface), UnixDatagram::unbound()?);
    request.ifr_ifru.ifru_data = (&raw mut channels).cast();
    // SAFETY: the request points at `channels`, which outlives the call and has the layout that
    // its command makes the kernel write.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } == 0 {
        return Ok((channels.rx + channels.combined).max(1));
    }
    match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(1),
        error => Err(error),
    }
}

/// All zeroes but for the name.
pub(crate) fn request(interface: &str) -> libc::ifreq {
    // SAFETY: it holds only integers and raw pointers.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *place = byte as libc::c_char;
    }
    request
}
