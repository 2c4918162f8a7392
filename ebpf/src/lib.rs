//! Loads the XDP program of `steer.c`, and owns its maps.
//!
//! The daemon gives up the right to load a program, so one instance is loaded at the start and
//! serves every rail, also those added later. It is attached by `bpf_link` and nothing is pinned, so it goes when an
//! [`Attachment`] is dropped or the process dies.

mod bare;
mod keys;
mod rules;

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::maps::{HashMap, MapData, PerCpuArray, XskMap};
use aya::programs::links::FdLink;
use aya::programs::{Xdp, XdpMode};
use aya::{Ebpf, EbpfLoader};
pub use bare::Bare;
pub use keys::Keys;
pub use rules::Rules;
use senic_wire::limits::{MAX_PEERS, MAX_RAILS, MAX_RULES};
use senic_wire::{DropReason, RailId};

/// Receive queues of one rail.
pub const MAX_QUEUES: usize = 256;

/// The compiled program, which libbpf can load too.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));

/// The same program for kernels before 5.18, which have no multi-buffer XDP.
pub static SINGLE_BUFFER_OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer-single-buffer.o"));

/// Bytes in the program's `struct rail`, whose last four are [`Activity`].
const RAIL_LEN: usize = 44;

/// The program's `enum drop`.
const COUNTED: [DropReason; 5] = [
    DropReason::Malformed,
    DropReason::UnknownSource,
    DropReason::UnknownKey,
    DropReason::Filtered,
    DropReason::Throttled,
];

/// Errors are the operating system's wherever it gave one.
pub struct Program {
    pub keys: Keys,
    pub rules: Rules,
    /// Why the kernel refused the multi-buffer object, if this is the other one.
    pub multi_buffer_error: Option<io::Error>,
    ebpf: Ebpf,

    rails: HashMap<MapData, u32, [u8; RAIL_LEN]>,
    peers: HashMap<MapData, [u8; 16], [u32; 2]>,
    sockets: XskMap<MapData>,
    drops: PerCpuArray<MapData, u64>,
}

/// What the program has seen on a rail since the rail was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Any frame has come in, whoever it was for.
    pub has_received: bool,
    /// A frame has been sent to an AF_XDP socket.
    pub has_redirected: bool,
}

pub struct Attachment {
    _link: FdLink,
}

impl Attachment {
    fn new(program: &mut Xdp, interface: u32, native: bool) -> io::Result<Self> {
        let mode = if native { XdpMode::Driver } else { XdpMode::Default };
        let id = program.attach_to_if_index(interface, mode).map_err(cause)?;
        // aya falls back to netlink, which would outlive a killed process. Dropping undoes that.
        let link = FdLink::try_from(program.take_link(id).map_err(cause)?);
        Ok(Self { _link: link.or(Err(io::Error::other("the kernel has no bpf_link for XDP")))? })
    }
}

impl Program {
    /// Loads the better of the two objects that this kernel takes. Distributions backport
    /// multi-buffer XDP, so the kernel's version would not tell.
    pub fn load() -> io::Result<Self> {
        Self::load_object(OBJECT).or_else(|error| {
            Ok(Self { multi_buffer_error: Some(error), ..Self::load_object(SINGLE_BUFFER_OBJECT)? })
        })
    }

    pub fn load_object(object: &[u8]) -> io::Result<Self> {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .map_max_entries("rails", MAX_RAILS as u32)
            .map_max_entries("peers", (MAX_PEERS * MAX_RAILS) as u32)
            .map_max_entries("keys", (2 * MAX_PEERS * MAX_RAILS) as u32)
            .map_max_entries("sockets", (MAX_RAILS * MAX_QUEUES) as u32)
            // Live rules, configured ones, and during a reload those that replace them.
            .map_max_entries("rules", 3 * MAX_RULES as u32)
            .load(object)
            .map_err(cause)?;
        xdp(&mut ebpf, "senic")?.load().map_err(cause)?;
        let mut map = |name| ebpf.take_map(name).ok_or(io::ErrorKind::NotFound);
        Ok(Self {
            keys: Keys {
                map: map("keys")?.try_into().map_err(cause)?,
                sessions: Default::default(),
            },
            rules: Rules {
                trie: map("rules")?.try_into().map_err(cause)?,
                classes: map("classes")?.try_into().map_err(cause)?,
                counts: Default::default(),
            },
            rails: map("rails")?.try_into().map_err(cause)?,
            peers: map("peers")?.try_into().map_err(cause)?,
            sockets: map("sockets")?.try_into().map_err(cause)?,
            drops: map("drops")?.try_into().map_err(cause)?,
            multi_buffer_error: None,
            ebpf,
        })
    }

    /// Never replaces another program. Unless `native`, the kernel may stand in for a driver that
    /// lacks XDP, which is slow.
    pub fn attach(&mut self, interface: u32, native: bool) -> io::Result<Attachment> {
        Attachment::new(xdp(&mut self.ebpf, "senic")?, interface, native)
    }

    /// Says which packets on the interface are senic's. It has one address of each family at most.
    pub fn add_rail(
        &mut self,
        rail: RailId,
        interface: u32,
        addresses: &[IpAddr],
        ports: RangeInclusive<u16>,
    ) -> io::Result<()> {
        // With no address of a family, a multicast address that no packet of it is sent to.
        let own = |v4| {
            addresses.iter().find(|ip| ip.is_ipv4() == v4).map_or([0xff; 16], |&ip| octets(ip))
        };
        let ports = [*ports.start(), ports.len() as u16].map(u16::to_ne_bytes);
        let fields =
            [&own(true)[..], &own(false), &socket(rail, 0).to_ne_bytes(), ports.as_flattened()];
        let mut entry = [0; RAIL_LEN];
        entry[..RAIL_LEN - 4].copy_from_slice(&fields.concat());
        self.rails.insert(interface, entry, 0).map_err(cause)
    }

    /// The rail's sockets may stay open, and be added again under another id.
    pub fn remove_rail(&mut self, rail: RailId, interface: u32) {
        let _ = self.rails.remove(&interface);
        (0..MAX_QUEUES).for_each(|queue| _ = self.sockets.unset(socket(rail, queue)));
    }

    pub fn activity(&self, interface: u32) -> Activity {
        let [.., a, b, c, d] = self.rails.get(&interface, 0).unwrap_or([0; RAIL_LEN]);
        Activity { has_received: [a, b] != [0; 2], has_redirected: [c, d] != [0; 2] }
    }

    /// Whether the calling thread may use the maps. Before Linux 5.19 that takes `CAP_BPF` on hosts
    /// that have `kernel.unprivileged_bpf_disabled` set.
    pub fn is_accessible(&self) -> bool {
        self.drops.get(&0, 0).is_ok()
    }

    /// A socket leaves the map when it is closed.
    pub fn add_socket(&mut self, rail: RailId, queue: usize, fd: BorrowedFd) -> io::Result<()> {
        self.sockets.set(socket(rail, queue), fd.as_raw_fd(), 0).map_err(cause)
    }

    pub fn add_peer(&mut self, address: IpAddr) -> io::Result<()> {
        self.peers.insert(octets(address), [0; 2], 0).map_err(cause)
    }

    pub fn remove_peer(&mut self, address: IpAddr) {
        let _ = self.peers.remove(&octets(address));
    }

    pub fn drops(&self, reason: DropReason) -> u64 {
        let place = COUNTED.iter().position(|&counted| counted == reason);
        let counts = place.and_then(|place| self.drops.get(&(place as u32), 0).ok());
        counts.map_or(0, |counts| counts.iter().sum())
    }

    pub fn descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.xdp()?.fd().map_err(cause)?.as_fd())
    }

    /// For running it with `BPF_PROG_TEST_RUN`.
    pub fn xdp(&mut self) -> io::Result<&Xdp> {
        xdp(&mut self.ebpf, "senic").map(|program| &*program)
    }
}

fn xdp<'a>(ebpf: &'a mut Ebpf, name: &str) -> io::Result<&'a mut Xdp> {
    ebpf.program_mut(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(cause)
}

fn socket(rail: RailId, queue: usize) -> u32 {
    (rail.0 * MAX_QUEUES + queue) as u32
}

fn octets(ip: IpAddr) -> [u8; 16] {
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
