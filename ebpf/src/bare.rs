//! The program of `bare.c`, for the benchmark.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use aya::maps::XskMap;

use aya::{Ebpf, EbpfLoader};

use crate::{Attachment, cause, xdp};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/bare.o"));

pub struct Bare(Ebpf);

impl Bare {
    pub fn load() -> io::Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT).map_err(cause)?;
        xdp(&mut ebpf, "receive")?.load().map_err(cause)?;
        Ok(Self(ebpf))
    }

    /// From now on, all UDP over IPv4 on the interface goes to the socket.
    pub fn attach(&mut self, interface: u32) -> io::Result<Attachment> {
        Attachment::new(xdp(&mut self.0, "receive")?, interface, true)
    }

    pub fn set_socket(&mut self, socket: BorrowedFd) -> io::Result<()> {
        let map = self.0.map_mut("sockets").ok_or(io::ErrorKind::NotFound)?;
        XskMap::try_from(map).and_then(|mut map| map.set(0, socket.as_raw_fd(), 0)).map_err(cause)
    }
}
