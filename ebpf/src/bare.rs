//! Loads the minimal XDP program of `bare.c`, for the benchmark's raw AF_XDP baseline.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::maps::XskMap;
use aya::{Ebpf, EbpfLoader};

use crate::{Link, to_io_error, xdp};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/bare.o"));

/// The loaded program, which redirects all UDP over IPv4 to one AF_XDP socket.
pub struct BaselineProgram(Ebpf);

impl BaselineProgram {
    pub fn load() -> io::Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT).map_err(to_io_error)?;
        xdp(&mut ebpf, "receive")?.load().map_err(to_io_error)?;
        Ok(Self(ebpf))
    }

    /// Attaches the program in native mode to the interface with this index.
    pub fn attach(&mut self, interface: u32) -> io::Result<Link> {
        Link::xdp(xdp(&mut self.0, "receive")?.fd().map_err(to_io_error)?.as_fd(), interface, true)
    }

    /// Sets the AF_XDP socket that the program redirects to.
    pub fn set_socket(&mut self, socket: BorrowedFd) -> io::Result<()> {
        let map = self.0.map_mut("sockets").ok_or(io::ErrorKind::NotFound)?;
        XskMap::try_from(map)
            .and_then(|mut map| map.set(0, socket.as_raw_fd(), 0))
            .map_err(to_io_error)
    }
}
