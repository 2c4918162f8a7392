//! What a driver says that it can do with XDP. Linux tells since 6.3, by generic netlink.

use std::io;

use netlink_packet_core::NLM_F_REQUEST;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_GENERIC;

/// From `linux/genetlink.h`: the family that names the others, its command and two attributes.
const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;

/// The same from `linux/netdev.h`.
const GET_DEVICE: u8 = 1;
const IFINDEX: u16 = 1;
const XDP_FEATURES: u16 = 3;

/// Bytes in netlink's header and the generic one.
const HEADERS: usize = 20;

#[derive(Clone, Copy, Debug)]
pub struct XdpFeatures {
    /// It runs a program itself, and can pass packets to a socket.
    pub native: bool,
    pub zero_copy: bool,
    pub multi_buffer: bool,
}

pub fn xdp_features(link: u32) -> io::Result<XdpFeatures> {
    let mut socket = Socket::new(NETLINK_GENERIC)?;
    socket.bind_auto()?;
    let family = ask(&socket, CONTROLLER, GET_FAMILY, (FAMILY_NAME, b"netdev\0"), FAMILY_ID)?;
    let question = (IFINDEX, &link.to_ne_bytes()[..]);
    let bits = u64::from_ne_bytes(ask(
        &socket,
        u16::from_ne_bytes(family),
        GET_DEVICE,
        question,
        XDP_FEATURES,
    )?);
    Ok(XdpFeatures {
        native: bits & 0b11 == 0b11,
        zero_copy: bits & 1 << 3 != 0,
        multi_buffer: bits & 1 << 5 != 0,
    })
}

/// Sends one attribute, and returns the one that is wanted of the answer.
fn ask<const N: usize>(
    socket: &Socket,
    family: u16,
    command: u8,
    (kind, value): (u16, &[u8]),
    wanted: u16,
) -> io::Result<[u8; N]> {
    let len = (HEADERS + 4 + value.len()).next_multiple_of(4);
    let [family, flags, value_len, kind] =
        [family, NLM_F_REQUEST, 4 + value.len() as u16, kind].map(u16::to_ne_bytes);
    let mut question = [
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
    question.resize(len, 0);
    socket.send(&question, 0)?;

    let (answer, _) = socket.recv_from_full()?;
    // An error has a type of its own.
    let mut rest = answer.get(HEADERS..).filter(|_| answer[4..6] == family).unwrap_or_default();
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
