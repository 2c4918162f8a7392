//! Takes the place of `device` in a build without DPDK.

use std::io;
use std::net::IpAddr;

use senic_host::Netlink;

use super::Opened;
use crate::{NicStats, RailInterface};

pub const HAS_DPDK: bool = false;

pub fn start_dpdk(_devices: &[&str], _extra: &[String]) -> io::Result<()> {
    Err(lacking())
}

pub(super) fn open(_: &str, _: &RailInterface, _: IpAddr, _: &Netlink) -> io::Result<Opened> {
    Err(lacking())
}

pub(super) fn needs_reset(_device: &str) -> bool {
    false
}

pub(super) fn stats(_device: &str) -> NicStats {
    NicStats::default()
}

fn lacking() -> io::Error {
    io::Error::other("this build has no dpdk backend; build it with `--features dpdk`")
}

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
