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

pub const HAS_DPDK: bool = true;

unsafe extern "C" {
    fn senic_dpdk_start(
        count: c_int,
        arguments: *mut *mut c_char,
        first: extern "C" fn(*mut c_void),
    ) -> c_int;
}

static STARTED: OnceLock<c_int> = OnceLock::new();

/// Starts DPDK, which looks at no PCI device but these. Only a process's first call counts.
pub fn start_dpdk(devices: &[&str], extra: &[String]) -> io::Result<()> {
    let core = format!("--lcores=0@{}", sched_getcpu());
    let mut words = vec![
        "senic",
        "--no-shconf",
        "--no-telemetry",
        "--huge-unlink",
        "--log-level=*:error",
        &core,
    ];
    if extra.iter().any(|word| word == "--no-huge") {
        words.retain(|&word| word != "--huge-unlink");
    }
    let on_pci = Vec::from_iter(devices.iter().filter(|device| name(device).contains(':')));
    words.extend(on_pci.iter().flat_map(|device| ["-a", device]));
    words.extend(on_pci.is_empty().then_some("--no-pci"));
    words.extend(extra.iter().map(String::as_str));
    let words = words.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;

    // It pins the thread that starts it.
    let cores = sched_getaffinity(None)?;
    let status = *STARTED.get_or_init(|| {
        let count = words.len();
        let words = words.into_iter().map(CString::into_raw).chain([ptr::null_mut()]);
        // SAFETY: it is called once, with `count` strings that it may keep and reorder.
        unsafe {
            senic_dpdk_start(
                count as c_int,
                Vec::from_iter(words).leak().as_mut_ptr(),
                drop_capabilities,
            )
        }
    });
    sched_setaffinity(None, &cores)?;
    check(status, "start; it needs huge pages, or `--no-huge` in `dpdk_arguments`")
}

extern "C" fn drop_capabilities(_: *mut c_void) {
    let _ = keep_capabilities(Capabilities::empty());
}

fn name(device: &str) -> &str {
    device.split(',').next().unwrap_or(device)
}

fn check(status: c_int, step: &str) -> io::Result<()> {
    let cause = io::Error::from_raw_os_error(-status);
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("DPDK cannot {step}: {cause}"))) }
}
