//! Builds, shapes, breaks and removes test networks, for the tests, the benchmark and the demo.
//!
//! A [`Lab`] is a set of senic nodes with keys, joined by veth pairs between network namespaces or
//! by loopback. One node may be an emulated [`Machine`] with real NIC drivers. The namespaces have
//! no names and live only while this process holds them open, and each child process dies with the
//! thread that started it. So even `kill -9` leaves no network behind.

mod daemon;
mod guest;
mod lab;
mod mpi;
mod namespace;
mod pattern;
mod process;
mod python;
mod relay;
mod tap;
mod transfer;
mod wiring;

use std::io::Write;

pub use daemon::Daemon;
pub use guest::{Guest, Machine, NicModel};
pub use lab::{Lab, Node, Setup};
pub use mpi::{Job, Launcher, Mpi, Transport, provider_path};
pub use namespace::Namespace;
pub use pattern::Pattern;
pub use process::{Process, binary, wait_until};
pub use tap::Tap;
pub use transfer::Transfer;
pub use wiring::{Layout, Switch};

/// Whether this process can make namespaces and use AF_XDP.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Returns whether the calling test, which needs root, must be skipped. A skip is reported directly
/// on stderr, so that the test harness does not capture the report. With `CI=true` a skip is a
/// failure.
pub fn skipped() -> bool {
    if is_root() {
        return false;
    }
    assert!(std::env::var("CI").as_deref() != Ok("true"), "this test needs root, and CI=true");
    let test = std::thread::current();
    let _ = writeln!(std::io::stderr(), "SKIPPED, needs root: {}", test.name().unwrap_or("a test"));
    true
}
