//! Captures the frames on one interface of a lab, and injects crafted ones.

use std::io::Read;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use senic_nic::frame::{self, Headers};
use socket2::{Domain, Socket, Type};

use crate::Namespace;

/// The protocol number with which a packet socket receives every EtherType.
const ETH_P_ALL: u16 = 3;

/// An `AF_PACKET` socket that is bound to one interface. This is a network tap in the sense of
/// packet capture, and not a TUN/TAP device.
pub struct Tap(Socket);

impl Tap {
    /// Opens a tap on `interface`. If `listening` is false the tap only sends, and does not slow
    /// the interface's traffic.
    pub fn open(namespace: &Namespace, interface: &str, listening: bool) -> Result<Self> {
        namespace.run(|| {
            let protocol = i32::from(if listening { ETH_P_ALL.to_be() } else { 0 });
            let socket = Socket::new(Domain::PACKET, Type::RAW, Some(protocol.into()))?;
            let mut entries = getifaddrs()?.filter(|entry| entry.interface_name == interface);
            let link = entries.find_map(|entry| entry.address?.as_link_addr().copied());
            nix::sys::socket::bind(socket.as_raw_fd(), &link.context("no such interface")?)?;
            socket.set_read_timeout(Some(Duration::from_secs(20)))?;
            Ok(Self(socket))
        })
    }

    /// Returns the next captured UDP payload that comes from `from` and that `wanted` accepts.
    /// Fails if the interface carries no frame for 20 s.
    pub fn overhear(&self, from: SocketAddr, wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let len = (&self.0).read(&mut buffer)?;
            if let Some(frame::Datagram { from: source, payload, .. }) =
                frame::parse(&mut buffer[..len])
                && source == from
                && wanted(payload)
            {
                return Ok(payload.into());
            }
        }
    }

    /// Sends one frame with these Ethernet, IP and UDP headers and this payload. Returns whether
    /// the interface accepted the frame.
    pub fn send(&self, headers: &Headers, payload: &[u8]) -> bool {
        let mut frame = [&[0; frame::MAX_HEADERS][..headers.size()], payload].concat();
        headers.write(&mut frame);
        self.0.send(&frame).is_ok()
    }
}
