//! Loads the XDP program of `steer.c` for one rail, and owns its maps.
//!
//! The program is attached by a `bpf_link` and nothing is pinned, so it goes when the
//! [`Program`] is dropped or the process dies.

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use aya::maps::{HashMap, MapData, PerCpuArray, XskMap};
use aya::programs::links::FdLink;
use aya::programs::{Xdp, XdpMode};
use aya::{Ebpf, EbpfLoader};
use senic_wire::limits::{MAX_PEERS, MAX_RAILS};

/// The compiled program, which libbpf can load too.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));

pub struct Program {
    ebpf: Ebpf,
    peers: HashMap<MapData, [u8; 16], u8>,
    sockets: XskMap<MapData>,
    strangers: PerCpuArray<MapData, u64>,
    link: Option<FdLink>,
}

impl Program {
    /// For a rail with this UDP port, at most one address of each family, and this many receive
    /// queues. Errors, here and below, are the operating system's wherever it gave one.
    pub fn load(port: u16, addresses: &[IpAddr], queues: u32) -> io::Result<Self> {
        // With no address of a family, a multicast address that no packet of it is sent to.
        let own =
            |v4| addresses.iter().find(|ip| ip.is_ipv4() == v4).map_or([0xff; 16], |&ip| key(ip));
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("port", &port.to_be(), true)
            .override_global("own_v4", &own(true), true)
            .override_global("own_v6", &own(false), true)
            .map_max_entries("peers", (MAX_PEERS * MAX_RAILS) as u32)
            .map_max_entries("sockets", queues)
            .load(OBJECT)
            .map_err(cause)?;
        xdp(&mut ebpf)?.load().map_err(cause)?;
        let mut map = |name| ebpf.take_map(name).ok_or(io::ErrorKind::NotFound);
        Ok(Self {
            peers: map("peers")?.try_into().map_err(cause)?,
            sockets: map("sockets")?.try_into().map_err(cause)?,
            strangers: map("strangers")?.try_into().map_err(cause)?,
            ebpf,
            link: None,
        })
    }

    /// Never replaces another program. Unless `native`, the kernel may stand in for a driver that
    /// lacks XDP, which is slow.
    pub fn attach(&mut self, interface: u32, native: bool) -> io::Result<()> {
        let program = xdp(&mut self.ebpf)?;
        let mode = if native { XdpMode::Driver } else { XdpMode::Default };
        let id = program.attach_to_if_index(interface, mode).map_err(cause)?;
        // aya falls back to netlink, which would outlive a killed process. Dropping undoes that.
        let link = FdLink::try_from(program.take_link(id).map_err(cause)?);
        self.link = Some(link.or(Err(io::Error::other("the kernel has no bpf_link for XDP")))?);
        Ok(())
    }

    pub fn add_socket(&mut self, queue: u32, socket: BorrowedFd) -> io::Result<()> {
        self.sockets.set(queue, socket.as_raw_fd(), 0).map_err(cause)
    }

    pub fn add_peer(&mut self, address: IpAddr) -> io::Result<()> {
        self.peers.insert(key(address), 1, 0).map_err(cause)
    }

    /// Packets to senic's port that were dropped because no peer has their source address.
    pub fn strangers(&self) -> io::Result<u64> {
        Ok(self.strangers.get(&0, 0).map_err(cause)?.iter().sum())
    }

    /// For running it with `BPF_PROG_TEST_RUN`.
    pub fn xdp(&mut self) -> io::Result<&Xdp> {
        xdp(&mut self.ebpf).map(|program| &*program)
    }
}

fn xdp(ebpf: &mut Ebpf) -> io::Result<&mut Xdp> {
    ebpf.program_mut("senic").ok_or(io::ErrorKind::NotFound)?.try_into().map_err(cause)
}

fn key(ip: IpAddr) -> [u8; 16] {
    Ipv6Addr::octets(&match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    })
}

fn cause(error: impl Error + Send + Sync + 'static) -> io::Error {
    let mut chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let code = chain.find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error), io::Error::from_raw_os_error)
}
