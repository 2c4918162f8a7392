//! Asks a NIC's driver. Unlike sysfs, this follows the thread into its network namespace.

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

/// A NIC's queues.
#[derive(Clone, Copy, Debug)]
pub struct Queues {
    /// Receive queues in use, and the most that the NIC has.
    pub used: u32,
    pub most: u32,
    /// Transmit queues in use.
    pub transmit: u32,
    /// The word for the receive queues in `ethtool -L`.
    pub kind: &'static str,
}

/// A driver that cannot tell has one.
pub fn receive_queues(interface: &str) -> io::Result<Queues> {
    // `struct ethtool_channels`: the limits and then the counts, each of rx, tx, other and combined.
    match ask(interface, ETHTOOL_GCHANNELS) {
        Ok([_, most_rx, _, _, most_combined, rx, tx, _, combined, ..]) => Ok(Queues {
            used: (rx + combined).max(1),
            most: most_rx.max(most_combined).max(1),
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
    // `struct ethtool_ringparam`: four limits, and then the counts, starting with this one.
    ask(interface, ETHTOOL_GRINGPARAM).ok().map(|words| words[5])
}

/// Whether large receive offload is on.
pub fn has_lro(interface: &str) -> bool {
    ask(interface, ETHTOOL_GFLAGS).is_ok_and(|words| words[1] & ETH_FLAG_LRO != 0)
}

/// Whether the hash that chooses a UDP packet's receive queue covers the ports.
pub fn hashes_udp_ports(interface: &str, ipv6: bool) -> Option<bool> {
    // `struct ethtool_rxnfc`: the flow type, and then the fields as 64 bits.
    let flow = if ipv6 { UDP_V6_FLOW } else { UDP_V4_FLOW };
    let words = ask_about(interface, ETHTOOL_GRXFH, flow).ok()?;
    let fields = [words[2], words[3]].map(u32::to_ne_bytes).concat().try_into().ok()?;
    Some(u64::from_ne_bytes(fields) & RXH_PORTS == RXH_PORTS)
}

/// Its name, such as `mlx5_core`.
pub fn driver(interface: &str) -> io::Result<String> {
    // `struct ethtool_drvinfo` starts with the name's 32 bytes.
    let words = ask(interface, ETHTOOL_GDRVINFO)?;
    let name = words[1..9].iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0);
    Ok(String::from_utf8_lossy(&Vec::from_iter(name)).into())
}

/// In Mb/s.
pub fn link_speed(interface: &str) -> Option<u32> {
    // `struct ethtool_cmd` has its two halves at bytes 12 and 28.
    let words = ask(interface, ETHTOOL_GSET).ok()?;
    let half =
        |word: u32| u32::from(u16::from_ne_bytes([0, 1].map(|byte| word.to_ne_bytes()[byte])));
    Some(half(words[7]) << 16 | half(words[3])).filter(|speed| ![0, u32::MAX].contains(speed))
}

fn ask(interface: &str, command: u32) -> io::Result<[u32; 64]> {
    ask_about(interface, command, 0)
}

/// For the commands above, whose answers have a fixed size and follow the command's number.
fn ask_about(interface: &str, command: u32, argument: u32) -> io::Result<[u32; 64]> {
    let (mut words, mut request, socket) = ([0; 64], request(interface), UnixDatagram::unbound()?);
    (words[0], words[1]) = (command, argument);
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: the request points at `words`, which outlives the call and is longer than any answer.
    let status =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    if status == 0 { Ok(words) } else { Err(io::Error::last_os_error()) }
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
