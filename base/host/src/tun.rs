//! Makes a TUN interface. It goes when its last queue is closed.

#![expect(unsafe_code, reason = "ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use crate::ethtool::request;

/// Neither blocks. Each packet follows a little-endian `virtio_net_hdr`.
pub struct TunQueue {
    pub reader: OwnedFd,
    /// The kernel moves a flow to the queue on which its answers are written, which would reorder
    /// it. This one is detached, and so draws none.
    pub writer: OwnedFd,
}

/// Fails with `ResourceBusy` if the interface exists.
pub fn open_tun(name: &str, queues: usize) -> io::Result<Vec<TunQueue>> {
    let open = |exclusive: bool| {
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")?;
        let kind = libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_MULTI_QUEUE;
        set_flags(
            &file,
            libc::TUNSETIFF,
            name,
            kind | if exclusive { libc::IFF_TUN_EXCL } else { 0 },
        )?;
        let (offloads, on) =
            (libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN, 1);
        // SAFETY: the first takes a number, and the second reads one integer.
        unsafe {
            check(libc::ioctl(
                file.as_raw_fd(),
                libc::TUNSETOFFLOAD,
                libc::c_ulong::from(offloads),
            ))?;
            check(libc::ioctl(file.as_raw_fd(), libc::TUNSETVNETLE, &raw const on))?;
        }
        io::Result::Ok(file)
    };
    let queue = |number| {
        let (reader, writer) = (open(number == 0)?, open(false)?);
        set_flags(&writer, libc::TUNSETQUEUE, name, libc::IFF_DETACH_QUEUE)?;
        Ok(TunQueue { reader: reader.into(), writer: writer.into() })
    };
    (0..queues).map(queue).collect()
}

fn set_flags(file: &File, command: libc::Ioctl, name: &str, flags: libc::c_int) -> io::Result<()> {
    let mut request = request(name);
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    // SAFETY: both commands that this is used for take an `ifreq`.
    check(unsafe { libc::ioctl(file.as_raw_fd(), command, &raw mut request) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
