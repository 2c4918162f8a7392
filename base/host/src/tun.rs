//! Opens the queues of a multi-queue TUN interface.

#![expect(unsafe_code, reason = "ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use crate::ethtool::ifreq_for;

/// One worker's pair of non-blocking TUN fds. Each packet is preceded by a little-endian
/// `virtio_net_hdr`.
pub struct TunQueue {
    /// The fd from which the kernel's outgoing packets are read.
    pub reader: OwnedFd,
    /// The fd to which incoming packets are written. The kernel moves a flow to the queue on which
    /// its replies are written, which would reorder the flow. This fd is a detached queue, so no
    /// flow moves to it.
    pub writer: OwnedFd,
}

impl TunQueue {
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { reader: self.reader.try_clone()?, writer: self.writer.try_clone()? })
    }

    /// Keeps the interface in existence when its last queue is closed.
    pub fn make_persistent(&self) -> io::Result<()> {
        // SAFETY: `TUNSETPERSIST` takes a number.
        check(unsafe {
            libc::ioctl(self.reader.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong)
        })
    }
}

/// Opens this many queues of the interface, and creates it if need be. With `must_be_new`, fails with
/// `ResourceBusy` if it exists already.
pub fn open_tun(name: &str, queues: usize, must_be_new: bool) -> io::Result<Vec<TunQueue>> {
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
        let owner = libc::c_ulong::from(rustix::process::geteuid().as_raw());
        // SAFETY: `TUNSETOWNER` and `TUNSETOFFLOAD` take a number, and `TUNSETVNETLE` reads one
        // integer.
        unsafe {
            // The kernel lets any user open a queue of an interface that has no owner.
            check(libc::ioctl(file.as_raw_fd(), libc::TUNSETOWNER, owner))?;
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
        let (reader, writer) = (open(must_be_new && number == 0)?, open(false)?);
        set_flags(&writer, libc::TUNSETQUEUE, name, libc::IFF_DETACH_QUEUE)?;
        Ok(TunQueue { reader: reader.into(), writer: writer.into() })
    };
    (0..queues).map(queue).collect()
}

fn set_flags(file: &File, command: libc::Ioctl, name: &str, flags: libc::c_int) -> io::Result<()> {
    let mut request = ifreq_for(name);
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    // SAFETY: `command` is `TUNSETIFF` or `TUNSETQUEUE`, and both take an `ifreq`.
    check(unsafe { libc::ioctl(file.as_raw_fd(), command, &raw mut request) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
