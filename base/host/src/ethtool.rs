//! Queries a NIC's driver with the ethtool ioctl. Unlike sysfs, the ioctl follows the calling
//! thread into its network namespace.

#![expect(unsafe_code, reason = "an ioctl")]

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

const ETHTOOL_GSET: u32 = 0x01;
const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_GRXFH: u32 = 0x29;
const ETHTOOL_GCHANNELS: u32 = 0x3c;

const ETH_FLAG_LRO: u32 = 1 << 15;
const UDP_V4_FLOW: u32 = 0x02;
const UDP_V6_FLOW: u32 = 0x06;
/// `RXH_L4_B_0_1` and `RXH_L4_B_2_3`: the source and destination ports.
const RXH_PORTS: u64 = 0b11 << 6;

/// A NIC's queue counts, as `ethtool -l` shows them.
#[derive(Clone, Copy, Debug)]
pub struct Queues {
    /// Receive queues in use.
    pub used: u32,
    /// The most receive queues that the NIC supports.
    pub most: u32,
    /// Transmit queues in use.
    pub transmit: u32,
    /// The `ethtool -L` parameter that sets the receive queues: `combined` or `rx`.
    pub kind: &'static str,
}

/// Reads the NIC's queue counts. A driver that does not report them is taken to have one queue.
pub fn receive_queues(interface: &str) -> io::Result<Queues> {
    // `struct ethtool_channels`: the limits and then the counts, each of rx, tx, other and combined.
    match query(interface, ETHTOOL_GCHANNELS) {
        Ok([_, max_rx, _, _, max_combined, rx, tx, _, combined, ..]) => Ok(Queues {
            used: (rx + combined).max(1),
            most: max_rx.max(max_combined).max(1),
            transmit: (tx + combined).max(1),
            kind: if combined > 0 { "combined" } else { "rx" },
        }),
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Ok(Queues { used: 1, most: 1, transmit: 1, kind: "rx" })
        }
        Err(error) => Err(error),
    }
}

/// Descriptors in each of the NIC's receive rings.
pub fn receive_ring(interface: &str) -> Option<u32> {
    // `struct ethtool_ringparam`: the command, four limits, and then the receive ring's size.
    query(interface, ETHTOOL_GRINGPARAM).ok().map(|words| words[5])
}

/// Whether large receive offload is on.
pub fn has_lro(interface: &str) -> bool {
    query(interface, ETHTOOL_GFLAGS).is_ok_and(|words| words[1] & ETH_FLAG_LRO != 0)
}

/// Whether the hash that chooses a UDP packet's receive queue covers the ports.
pub fn hashes_udp_ports(interface: &str, ipv6: bool) -> Option<bool> {
    // `struct ethtool_rxnfc`: the flow type, and then the fields as 64 bits.
    let flow = if ipv6 { UDP_V6_FLOW } else { UDP_V4_FLOW };
    let words = query_with(interface, ETHTOOL_GRXFH, flow).ok()?;
    let fields = [words[2], words[3]].map(u32::to_ne_bytes).concat().try_into().ok()?;
    Some(u64::from_ne_bytes(fields) & RXH_PORTS == RXH_PORTS)
}

/// The name of the interface's driver, such as `mlx5_core`.
pub fn driver(interface: &str) -> io::Result<String> {
    // `struct ethtool_drvinfo` starts with the name's 32 bytes.
    let words = query(interface, ETHTOOL_GDRVINFO)?;
    let name = words[1..9].iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0);
    Ok(String::from_utf8_lossy(&Vec::from_iter(name)).into())
}

/// The link speed in Mb/s; `None` if it is unknown.
pub fn link_speed(interface: &str) -> Option<u32> {
    // `struct ethtool_cmd` has the speed's low 16 bits at byte 12, and its high 16 bits at byte 28.
    let words = query(interface, ETHTOOL_GSET).ok()?;
    let half =
        |word: u32| u32::from(u16::from_ne_bytes([0, 1].map(|byte| word.to_ne_bytes()[byte])));
    Some(half(words[7]) << 16 | half(words[3])).filter(|speed| ![0, u32::MAX].contains(speed))
}

fn query(interface: &str, command: u32) -> io::Result<[u32; 64]> {
    query_with(interface, command, 0)
}

/// Runs an ethtool command, and returns its struct as 32-bit words. Word 0 is the command, and word
/// 1 starts as `argument`. Use this only for the commands above, whose replies have a fixed size.
fn query_with(interface: &str, command: u32, argument: u32) -> io::Result<[u32; 64]> {
    let (mut words, mut request, socket) =
        ([0; 64], ifreq_for(interface), UnixDatagram::unbound()?);
    (words[0], words[1]) = (command, argument);
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: the request points at `words`, which outlives the call and is longer than any answer.
    let status =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    if status == 0 { Ok(words) } else { Err(io::Error::last_os_error()) }
}

/// An `ifreq` that names the interface and is otherwise zero.
pub(crate) fn ifreq_for(interface: &str) -> libc::ifreq {
    // SAFETY: `ifreq` holds only integers and raw pointers, so all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    request
}
