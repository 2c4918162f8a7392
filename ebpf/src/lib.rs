//! Loads the XDP and tc programs of `steer.c`, and owns their maps.
//!
//! The daemon gives up the right to load a program, so one instance of each is loaded at the start
//! and serves every rail, including those added later. Nothing is pinned, so a program stops
//! filtering when its [`Link`] or [`TcAttachment`] is dropped, or the process dies.

mod bare;
mod bypass;
mod keys;
mod link;
mod rules;
mod tc;

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::maps::{HashMap, Map, MapData, MapError, PerCpuArray, PerCpuValues, XskMap};
use aya::programs::Xdp;
use aya::{Ebpf, EbpfLoader};
pub use bare::BaselineProgram;
pub use bypass::BypassRing;
pub use keys::Keys;
pub use link::Link;
pub use rules::Rules;
use senic_wire::limits::{MAX_PEERS, MAX_RAILS, MAX_RULES, MAX_SHARDS};
use senic_wire::{DropReason, RailId};
pub use tc::{TcAttachment, TcHook};

use self::tc::TcMaps;

/// The most receive queues that one rail may have.
pub const MAX_QUEUES: usize = 256;

/// The compiled program, which libbpf can load too.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));

/// The program compiled for kernels before 5.18, which have no multi-buffer XDP.
pub static SINGLE_BUFFER_OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer-single-buffer.o"));

/// The size of `struct rail` in `xdp.h`, in bytes. Its last four bytes hold the [`Activity`]
/// flags.
const RAIL_LEN: usize = 44;

/// The drop reasons that the program counts, in the order of `enum drop_reason` in `packets.h`.
const DROP_REASONS: [DropReason; 5] = [
    DropReason::Malformed,
    DropReason::UnknownSource,
    DropReason::UnknownKey,
    DropReason::Filtered,
    DropReason::Throttled,
];

/// The loaded XDP and tc programs and their maps. Methods return the operating system's error where there is
/// one.
pub struct Program {
    /// The XDP program's id, as `ip link` shows it.
    pub id: u32,
    pub keys: Keys,
    pub rules: Rules,
    /// Why the kernel refused the multi-buffer object; `None` unless [`Self::load`] fell back to
    /// the single-buffer one.
    pub multi_buffer_error: Option<io::Error>,
    ebpf: Ebpf,
    /// Each rail's `struct rail`, by interface index.
    rails: HashMap<MapData, u32, [u8; RAIL_LEN]>,
    /// The peers' IP addresses (IPv4 mapped into IPv6), each with the state of its handshake rate
    /// limit.
    peers: HashMap<MapData, [u8; 16], [u32; 2]>,
    /// The AF_XDP sockets, at `rail * MAX_QUEUES + queue`.
    sockets: XskMap<MapData>,
    /// Dropped packets for each reason in `DROP_REASONS`.
    drops: PerCpuArray<MapData, u64>,
    /// The source of each CPU's latest packet from an unknown source, or zeroes.
    stranger: PerCpuArray<MapData, [u8; 16]>,
    tc: TcMaps,
}

/// What the program has seen on a rail since the rail was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Whether any frame has arrived, be it senic's or not.
    pub has_received: bool,
    /// Whether a frame has been redirected to an AF_XDP socket.
    pub has_redirected: bool,
}

impl Program {
    /// Loads the multi-buffer object, or the single-buffer one if the kernel refuses that.
    /// Distributions backport multi-buffer XDP, so the kernel's version would not tell which to
    /// use. `bypass_rings` is how many [`BypassRing`]s can exist at once.
    pub fn load(bypass_rings: usize) -> io::Result<Self> {
        Self::load_object(OBJECT, bypass_rings).or_else(|error| {
            let program = Self::load_object(SINGLE_BUFFER_OBJECT, bypass_rings)?;
            Ok(Self { multi_buffer_error: Some(error), ..program })
        })
    }

    /// Loads [`OBJECT`] or [`SINGLE_BUFFER_OBJECT`].
    pub fn load_object(object: &[u8], bypass_rings: usize) -> io::Result<Self> {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .map_max_entries("rails", MAX_RAILS as u32)
            .map_max_entries("peers", (MAX_PEERS * MAX_RAILS) as u32)
            .map_max_entries("keys", (2 * MAX_PEERS * MAX_RAILS) as u32)
            .map_max_entries("sockets", (MAX_RAILS * MAX_QUEUES) as u32)
            .map_max_entries("listeners", (2 * MAX_RAILS * MAX_SHARDS) as u32)
            .map_max_entries("bypass_rings", bypass_rings as u32)
            .map_max_entries("socket_counts", bypass_rings as u32)
            // Room for the live rules, the configured ones, and their replacements during a reload.
            .map_max_entries("rules", 3 * MAX_RULES as u32)
            .load(object)
            .map_err(to_io_error)?;
        xdp(&mut ebpf, "senic")?.load().map_err(to_io_error)?;
        Ok(Self {
            id: xdp(&mut ebpf, "senic")?.info().map_err(to_io_error)?.id(),
            tc: TcMaps::load(&mut ebpf)?,
            keys: Keys { map: take_map(&mut ebpf, "keys")?, sessions: Default::default() },
            rules: Rules {
                trie: take_map(&mut ebpf, "rules")?,
                classes: take_map(&mut ebpf, "classes")?,
                counts: Default::default(),
            },
            rails: take_map(&mut ebpf, "rails")?,
            peers: take_map(&mut ebpf, "peers")?,
            sockets: take_map(&mut ebpf, "sockets")?,
            drops: take_map(&mut ebpf, "drops")?,
            stranger: take_map(&mut ebpf, "stranger")?,
            multi_buffer_error: None,
            ebpf,
        })
    }

    /// Attaches the program to an interface, but never replaces another program. Unless `native` is
    /// set, the kernel may fall back to generic XDP, which is slow.
    pub fn attach(&mut self, interface: u32, native: bool) -> io::Result<Link> {
        Link::xdp(self.descriptor()?, interface, native)
    }

    /// Replaces the XDP program that an earlier daemon has attached by this link.
    pub fn take_over(&mut self, link: &Link) -> io::Result<()> {
        link.replace_program(self.descriptor()?)
    }

    /// Tells the program which packets on the interface are senic's: UDP to one of `addresses` and
    /// `ports`. `addresses` holds at most one address of each family.
    pub fn add_rail(
        &mut self,
        rail: RailId,
        interface: u32,
        addresses: &[IpAddr],
        ports: RangeInclusive<u16>,
    ) -> io::Result<()> {
        // A family without an address gets an all-ones multicast address, to which no packet is
        // sent.
        let local_address = |v4| {
            addresses.iter().find(|ip| ip.is_ipv4() == v4).map_or([0xff; 16], |&ip| octets(ip))
        };
        let ports = [*ports.start(), ports.len() as u16].map(u16::to_ne_bytes);
        let fields = [
            &local_address(true)[..],
            &local_address(false),
            &socket_index(rail, 0).to_ne_bytes(),
            ports.as_flattened(),
        ];
        let mut entry = [0; RAIL_LEN];
        entry[..RAIL_LEN - 4].copy_from_slice(&fields.concat());
        self.rails.insert(interface, entry, 0).map_err(to_io_error)
    }

    /// Removes a rail and its sockets from the maps. The sockets may stay open, and be added again
    /// under another rail id.
    pub fn remove_rail(&mut self, rail: RailId, interface: u32) {
        let _ = self.rails.remove(&interface);
        (0..MAX_QUEUES).for_each(|queue| _ = self.sockets.unset(socket_index(rail, queue)));
    }

    /// What the program has seen on the interface; all `false` if it is not a rail.
    pub fn activity(&self, interface: u32) -> Activity {
        let [.., a, b, c, d] = self.rails.get(&interface, 0).unwrap_or([0; RAIL_LEN]);
        Activity { has_received: [a, b] != [0; 2], has_redirected: [c, d] != [0; 2] }
    }

    /// Whether the calling thread may use the maps. Before Linux 5.19 that takes `CAP_BPF` on hosts
    /// that have `kernel.unprivileged_bpf_disabled` set.
    pub fn is_accessible(&self) -> bool {
        self.drops.get(&0, 0).is_ok()
    }

    /// Registers the AF_XDP socket for one of a rail's queues. A socket leaves the map when it is
    /// closed.
    pub fn add_socket(&mut self, rail: RailId, queue: usize, fd: BorrowedFd) -> io::Result<()> {
        self.sockets.set(socket_index(rail, queue), fd.as_raw_fd(), 0).map_err(to_io_error)
    }

    /// Accepts senic's packets from this source address.
    pub fn add_peer(&mut self, address: IpAddr) -> io::Result<()> {
        self.peers.insert(octets(address), [0; 2], 0).map_err(to_io_error)
    }

    pub fn remove_peer(&mut self, address: IpAddr) {
        let _ = self.peers.remove(&octets(address));
    }

    /// How many packets the program has dropped for `reason`; zero for a reason that it does not
    /// count.
    pub fn drops(&self, reason: DropReason) -> u64 {
        let index = DROP_REASONS.iter().position(|&counted| counted == reason);
        let counts = index.and_then(|index| self.drops.get(&(index as u32), 0).ok());
        counts.map_or(0, |counts| counts.iter().sum())
    }

    /// Some of the unknown sources whose packets the program has dropped since the last call.
    pub fn take_strangers(&mut self) -> Vec<IpAddr> {
        let Ok(latest) = self.stranger.get(&0, 0) else { return Vec::new() };
        if let Ok(zeroes) = PerCpuValues::try_from(vec![[0; 16]; latest.len()]) {
            let _ = self.stranger.set(0, zeroes, 0);
        }
        let seen = latest.iter().filter(|&&octets| octets != [0; 16]);
        seen.map(|&octets| Ipv6Addr::from(octets).to_canonical()).collect()
    }

    /// The program's fd.
    pub fn descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.xdp()?.fd().map_err(to_io_error)?.as_fd())
    }

    /// The program itself, for running it with `BPF_PROG_TEST_RUN`.
    pub fn xdp(&mut self) -> io::Result<&Xdp> {
        xdp(&mut self.ebpf, "senic").map(|program| &*program)
    }
}

fn xdp<'a>(ebpf: &'a mut Ebpf, name: &str) -> io::Result<&'a mut Xdp> {
    ebpf.program_mut(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(to_io_error)
}

fn take_map<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> io::Result<T> {
    ebpf.take_map(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(to_io_error)
}

/// The index of a rail's queue in the `sockets` map.
fn socket_index(rail: RailId, queue: usize) -> u32 {
    (rail.0 * MAX_QUEUES + queue) as u32
}

/// An address as the maps store it: IPv6, with IPv4 mapped into it.
fn octets(ip: IpAddr) -> [u8; 16] {
    Ipv6Addr::octets(&match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    })
}

/// Converts one of aya's errors to the OS error behind it, or wraps it if there is none.
fn to_io_error(error: impl Error + Send + Sync + 'static) -> io::Error {
    let mut chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let code = chain.find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error), io::Error::from_raw_os_error)
}
