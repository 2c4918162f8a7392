//! The calls into DPDK, by way of `shim.c`. This file starts DPDK itself.

#![expect(unsafe_code, reason = "calls into DPDK")]

mod port;
mod queue;

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{io, ptr};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use senic_host::{Capabilities, keep_capabilities};

pub(super) use self::port::{needs_reset, open, stats};
pub(super) use self::queue::Queue;

/// Whether this build has the `dpdk` backend.
pub const HAS_DPDK: bool = true;

unsafe extern "C" {
    fn senic_dpdk_start(
        count: c_int,
        arguments: *mut *mut c_char,
        on_interrupt_thread: extern "C" fn(*mut c_void),
    ) -> c_int;
}

/// The result of initialising DPDK: zero or a negative errno. Unset until [`start_dpdk`] is called.
static STARTED: OnceLock<c_int> = OnceLock::new();

/// Whether this process may hold DPDK devices, which it does until it exits.
pub fn is_dpdk_started() -> bool {
    STARTED.get().is_some()
}

/// Initialises DPDK's EAL, which probes no PCI device except those in `devices`. `extra` holds
/// further EAL arguments. Only the first call in a process has any effect.
pub fn start_dpdk(devices: &[&str], extra: &[String]) -> io::Result<()> {
    let core = format!("--lcores=0@{}", sched_getcpu());
    let mut arguments = vec![
        "senic",
        "--no-shconf",
        "--no-telemetry",
        "--huge-unlink",
        "--log-level=*:error",
        &core,
    ];
    if extra.iter().any(|argument| argument == "--no-huge") {
        arguments.retain(|&argument| argument != "--huge-unlink");
    }
    let on_pci = Vec::from_iter(devices.iter().filter(|device| name(device).contains(':')));
    arguments.extend(on_pci.iter().flat_map(|device| ["-a", device]));
    arguments.extend(on_pci.is_empty().then_some("--no-pci"));
    arguments.extend(extra.iter().map(String::as_str));
    let arguments = arguments.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;

    // `rte_eal_init` pins the calling thread, so its affinity is saved here and restored below.
    let cores = sched_getaffinity(None)?;
    let status = *STARTED.get_or_init(|| {
        let count = arguments.len();
        let arguments = arguments.into_iter().map(CString::into_raw).chain([ptr::null_mut()]);
        // SAFETY: this runs only once, and passes `count` leaked strings that DPDK may keep and
        // reorder.
        unsafe {
            senic_dpdk_start(
                count as c_int,
                Vec::from_iter(arguments).leak().as_mut_ptr(),
                drop_capabilities,
            )
        }
    });
    sched_setaffinity(None, &cores)?;
    check(status, "start; it needs huge pages, or `--no-huge` in `dpdk_arguments`")
}

/// Runs on DPDK's interrupt thread, which would otherwise keep the capabilities that it inherited.
extern "C" fn drop_capabilities(_: *mut c_void) {
    let _ = keep_capabilities(Capabilities::empty());
}

/// A device string without the options that follow its first comma.
fn name(device: &str) -> &str {
    device.split(',').next().unwrap_or(device)
}

/// Turns a negative errno from the shim into an error that names the failed step.
fn check(status: c_int, step: &str) -> io::Result<()> {
    let cause = io::Error::from_raw_os_error(-status);
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("DPDK cannot {step}: {cause}"))) }
}
