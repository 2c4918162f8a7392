//! Takes the place of `device.rs` in a build without DPDK.

use std::io;

use senic_host::Mac;

use crate::Vitals;

pub const HAS_DPDK: bool = false;

pub fn start_dpdk(_devices: &[&str], _extra: &[String]) -> io::Result<()> {
    Err(lacking())
}

pub(super) fn vitals(_device: &str) -> Vitals {
    Vitals::default()
}

fn lacking() -> io::Error {
    io::Error::other("this build has no dpdk backend; build it with `--features dpdk`")
}

pub(super) enum Queue {}

impl Queue {
    pub(super) fn open(_device: &str, _count: usize, _mtu: usize) -> io::Result<(Vec<Self>, Mac)> {
        Err(lacking())
    }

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
