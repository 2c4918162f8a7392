//! Overhears the frames on one interface of a lab, and sends made-up ones.

use std::io::Read;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use senic_nic::frame::{self, Headers};
use socket2::{Domain, Socket, Type};

use crate::Namespace;

/// `ETH_P_ALL`.
const EVERYTHING: u16 = 3;

pub struct Tap(Socket);

impl Tap {
    /// Without `listening` it only sends, and costs the traffic nothing.
    pub fn open(namespace: &Namespace, interface: &str, listening: bool) -> Result<Self> {
        namespace.run(|| {
            let protocol = i32::from(if listening { EVERYTHING.to_be() } else { 0 });
            let socket = Socket::new(Domain::PACKET, Type::RAW, Some(protocol.into()))?;
            let mut own = getifaddrs()?.filter(|entry| entry.interface_name == interface);
            let link = own.find_map(|entry| entry.address?.as_link_addr().copied());
            nix::sys::socket::bind(socket.as_raw_fd(), &link.context("no such interface")?)?;
            socket.set_read_timeout(Some(Duration::from_secs(20)))?;
            Ok(Self(socket))
        })
    }

    /// The next UDP payload from this address that is `wanted`.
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

    /// Sends a UDP payload. Returns whether the interface took it.
    pub fn send(&self, headers: &Headers, payload: &[u8]) -> bool {
        let mut frame = [&[0; frame::MAX_HEADERS][..headers.size()], payload].concat();
        headers.write(&mut frame);
        self.0.send(&frame).is_ok()
    }
}
