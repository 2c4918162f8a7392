//! A `bpf_link`, which keeps a program attached to an interface until its last descriptor closes. `aya`
//! does not give up a link's descriptor, which a hand-over has to pass on.

#![expect(unsafe_code, reason = "the bpf system call")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, bpf_attach_type, bpf_cmd};

/// Keeps a program attached to an interface. Dropping it detaches the program, unless another process
/// has the link too.
pub struct Link(OwnedFd);

impl Link {
    /// Attaches an XDP program, but never replaces another. Unless `native` is set, the kernel may fall
    /// back to generic XDP.
    pub(crate) fn xdp(program: BorrowedFd, interface: u32, native: bool) -> io::Result<Self> {
        let flags = if native { XDP_FLAGS_DRV_MODE } else { 0 };
        Self::create(program, interface, bpf_attach_type::BPF_XDP, flags)
    }

    /// Attaches a tc program ahead of any others, unless the interface has that program. Needs Linux 6.6.
    pub(crate) fn tc_ingress(program: BorrowedFd, interface: u32) -> io::Result<Self> {
        Self::create(program, interface, bpf_attach_type::BPF_TCX_INGRESS, BPF_F_BEFORE)
    }

    fn create(
        program: BorrowedFd,
        interface: u32,
        hook: bpf_attach_type,
        flags: u32,
    ) -> io::Result<Self> {
        let link = bpf(bpf_cmd::BPF_LINK_CREATE, [number(program), interface, hook as u32, flags])?;
        // SAFETY: this command returns a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(link) }))
    }

    /// Puts `program` in the place of the link's program, with no moment in which neither runs.
    pub(crate) fn replace_program(&self, program: BorrowedFd) -> io::Result<()> {
        bpf(bpf_cmd::BPF_LINK_UPDATE, [number(self.as_fd()), number(program), 0, 0]).map(drop)
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Link {
    fn from(link: OwnedFd) -> Self {
        Self(link)
    }
}

fn number(file: BorrowedFd) -> u32 {
    file.as_raw_fd().cast_unsigned()
}

/// `attributes` are the first four fields of the command's part of `union bpf_attr`. The kernel takes the
/// others for zero.
fn bpf(command: bpf_cmd, attributes: [u32; 4]) -> io::Result<RawFd> {
    // SAFETY: the kernel reads the array, in which neither command of this module has a pointer.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, attributes.as_ptr(), size_of_val(&attributes))
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as RawFd) }
}
