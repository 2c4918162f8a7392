//! The stub that replaces the `device` module in a build without DPDK. Opening a device fails.

use std::io;
use std::net::IpAddr;

use senic_host::Netlink;

use super::OpenDevice;
use crate::{NicStats, RailInterface};

/// Whether this build has the `dpdk` backend.
pub const HAS_DPDK: bool = false;

pub fn start_dpdk(_devices: &[&str], _extra: &[String]) -> io::Result<()> {
    Err(unsupported())
}

pub fn is_dpdk_started() -> bool {
    false
}

pub(super) fn open(_: &str, _: &RailInterface, _: IpAddr, _: &Netlink) -> io::Result<OpenDevice> {
    Err(unsupported())
}

pub(super) fn needs_reset(_device: &str) -> bool {
    false
}

pub(super) fn stats(_device: &str) -> NicStats {
    NicStats::default()
}

fn unsupported() -> io::Error {
    io::Error::other("this build has no dpdk backend; build it with `--features dpdk`")
}

/// A queue cannot exist in this build, so the type has no values.
pub(super) enum Queue {}

impl Queue {
    pub(super) fn receive(&mut self, _deliver: impl FnMut(&mut [u8])) -> usize {
        match *self {}
    }

    pub(super) fn room(&mut self) -> usize {
        match *self {}
    }

    pub(super) fn send(&mut self, _size: usize, _fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        match *self {}
    }

    pub(super) fn flush(&mut self) -> bool {
        match *self {}
    }
}
