//! Reads the XDP features that a driver advertises. Linux reports them since 6.3, by generic
//! netlink.

use std::io;

use netlink_packet_core::NLM_F_REQUEST;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_GENERIC;

/// `GENL_ID_CTRL` in `linux/genetlink.h`: the family that resolves other families' names.
const CONTROLLER: u16 = 0x10;
/// `CTRL_CMD_GETFAMILY`.
const GET_FAMILY: u8 = 3;
/// `CTRL_ATTR_FAMILY_ID`.
const FAMILY_ID: u16 = 1;
/// `CTRL_ATTR_FAMILY_NAME`.
const FAMILY_NAME: u16 = 2;

/// `NETDEV_CMD_DEV_GET` in `linux/netdev.h`.
const GET_DEVICE: u8 = 1;
/// `NETDEV_A_DEV_IFINDEX`.
const IFINDEX: u16 = 1;
/// `NETDEV_A_DEV_XDP_FEATURES`.
const XDP_FEATURES: u16 = 3;

/// Bytes in the netlink header and the generic netlink header together.
const HEADERS_LEN: usize = 20;

/// The XDP features that a driver advertises.
#[derive(Clone, Copy, Debug)]
pub struct XdpFeatures {
    /// Whether the driver runs XDP programs itself, and supports redirecting to a socket.
    pub native: bool,
    /// Whether the driver supports AF_XDP's zero-copy mode.
    pub zero_copy: bool,
    /// Whether the driver supports XDP on frames that span several buffers.
    pub multi_buffer: bool,
}

/// Reads the features of the interface with index `link`. Fails before Linux 6.3.
pub fn xdp_features(link: u32) -> io::Result<XdpFeatures> {
    let mut socket = Socket::new(NETLINK_GENERIC)?;
    socket.bind_auto()?;
    let family = query(&socket, CONTROLLER, GET_FAMILY, (FAMILY_NAME, b"netdev\0"), FAMILY_ID)?;
    let request = (IFINDEX, &link.to_ne_bytes()[..]);
    let bits = u64::from_ne_bytes(query(
        &socket,
        u16::from_ne_bytes(family),
        GET_DEVICE,
        request,
        XDP_FEATURES,
    )?);
    Ok(XdpFeatures {
        native: bits & 0b11 == 0b11,
        zero_copy: bits & 1 << 3 != 0,
        multi_buffer: bits & 1 << 5 != 0,
    })
}

/// Sends a command with one attribute, and returns the first `N` bytes of the reply's attribute of
/// type `wanted`.
fn query<const N: usize>(
    socket: &Socket,
    family: u16,
    command: u8,
    (kind, value): (u16, &[u8]),
    wanted: u16,
) -> io::Result<[u8; N]> {
    let len = (HEADERS_LEN + 4 + value.len()).next_multiple_of(4);
    let [family, flags, value_len, kind] =
        [family, NLM_F_REQUEST, 4 + value.len() as u16, kind].map(u16::to_ne_bytes);
    let mut request = [
        &(len as u32).to_ne_bytes()[..],
        &family,
        &flags,
        &[0; 8],
        &[command, 1, 0, 0],
        &value_len,
        &kind,
        value,
    ]
    .concat();
    request.resize(len, 0);
    socket.send(&request, 0)?;

    let (reply, _) = socket.recv_from_full()?;
    // An error reply has a message type other than `family`, and is treated as having no
    // attributes.
    let mut rest = reply.get(HEADERS_LEN..).filter(|_| reply[4..6] == family).unwrap_or_default();
    while let Some((&[a, b, c, d], value)) = rest.split_first_chunk() {
        if let Some(&value) = value.first_chunk().filter(|_| u16::from_ne_bytes([c, d]) == wanted) {
            return Ok(value);
        }
        rest = rest
            .get(usize::from(u16::from_ne_bytes([a, b])).max(4).next_multiple_of(4)..)
            .unwrap_or_default();
    }
    Err(io::ErrorKind::Unsupported.into())
}
