//! Finds, starts and resets DPDK's ports.
//!
//! A port stays open until the process ends, and a rail that is opened anew gets it again. Every
//! control call is made under the lock on [`DEVICES`], and all but reading while no queue exists.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use senic_host::{Mac, Netlink};

use super::{Queue, STARTED, check, name};
use crate::dpdk::Opened;
use crate::{NicStats, RailInterface};

/// Bytes in a buffer beyond the MTU. They hold Ethernet's framing, and cover NICs that round a
/// buffer's size down.
const SLACK: usize = 1024;

#[repr(C)]
pub(super) struct Port {
    pool: *mut c_void,
    id: u16,
    mac: Mac,
}

// SAFETY: any thread may use a pool, and the rest changes only through `&mut`.
unsafe impl Send for Port {}
// SAFETY: the same.
unsafe impl Sync for Port {}

#[derive(Default)]
#[repr(C)]
struct Readings {
    errors: u64,
    drops: u64,
    ring_drops: u64,
    megabits: u32,
    link_up: bool,
    has_counts: bool,
}

unsafe extern "C" {
    fn senic_dpdk_find(device: *const c_char, name: *const c_char, port: &mut Port) -> c_int;
    fn senic_dpdk_isolate(id: u16) -> bool;
    fn senic_dpdk_start_port(
        port: &mut Port,
        queues: u16,
        mtu: u32,
        capacity: u16,
        step: &mut *const c_char,
    ) -> c_int;
    fn senic_dpdk_steer(
        id: u16,
        address: *const u8,
        is_ipv6: bool,
        first: u16,
        queues: u16,
    ) -> c_int;
    fn senic_dpdk_wants_reset(id: u16) -> bool;
    fn senic_dpdk_reset(id: u16) -> c_int;
    fn senic_dpdk_read(id: u16, readings: &mut Readings);
}

static DEVICES: Mutex<Vec<Device>> = Mutex::new(Vec::new());

/// A port that has been found. It is kept even if it does not start, since it may hold a pool.
struct Device {
    /// What it was opened for: its string, the number of queues and the rail's MTU.
    request: (String, usize, usize),
    port: Arc<Port>,
    /// The MTU that it runs at, which is the kernel's where the kernel uses the NIC too.
    mtu: usize,
    /// Bytes in each of its buffers.
    capacity: u16,
    /// It receives only senic's own packets, and leaves the rest to the kernel's driver.
    is_isolated: bool,
    has_started: bool,
}

fn devices() -> MutexGuard<'static, Vec<Device>> {
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives a queue for each of the site's workers.
pub(crate) fn open(
    device: &str,
    site: &RailInterface,
    address: IpAddr,
    netlink: &Netlink,
) -> io::Result<Opened> {
    check(*STARTED.get().unwrap_or(&-libc::ENODEV), "open a device before it has started")?;
    let (mut devices, request) = (devices(), (device.to_owned(), site.shards, site.link.mtu));
    let known = devices.iter().position(|other| name(&other.request.0) == name(device));
    let place = known.unwrap_or(devices.len());
    if known.is_none() {
        devices.push(Device::find(request.clone(), address, netlink)?);
    }
    let Device { request: old, port, mtu, capacity, is_isolated, has_started } =
        &mut devices[place];
    let Some(own) = Arc::get_mut(port).filter(|_| *old == request) else {
        return Err(io::Error::other("this process has that device open already"));
    };
    if own.wants_reset() {
        // SAFETY: the port is open, and no queue of it exists.
        check(unsafe { senic_dpdk_reset(own.id) }, "reset the device")?;
        *is_isolated = *is_isolated && own.isolate();
        *has_started = false;
    }
    if !*has_started {
        own.start(site.shards, *mtu, *capacity)?;
        *has_started = true;
    }
    let kernel_link = is_isolated.then(|| shared_link(netlink, own.mac, address)).transpose()?;
    if *is_isolated {
        own.steer(address, site)?;
    }
    let (mac, queue) = (own.mac, |number| Queue::new(port.clone(), number, usize::from(*capacity)));
    Ok(Opened { queues: (0..site.shards as u16).map(queue).collect(), mac, kernel_link })
}

/// Whether the device's driver has asked for a reset, which opening it anew carries out.
pub(crate) fn needs_reset(device: &str) -> bool {
    devices().iter().any(|one| name(&one.request.0) == name(device) && one.port.wants_reset())
}

pub(crate) fn stats(device: &str) -> NicStats {
    let (devices, mut read) = (devices(), Readings::default());
    if let Some(Device { port, .. }) =
        devices.iter().find(|one| name(&one.request.0) == name(device))
    {
        // SAFETY: the device is open, and the lock keeps other control calls away. Its queues may
        // be in use meanwhile.
        unsafe { senic_dpdk_read(port.id, &mut read) };
    }
    let [errors, drops, ring_drops] =
        [read.errors, read.drops, read.ring_drops].map(|count| read.has_counts.then_some(count));
    let megabits = Some(read.megabits).filter(|&speed| speed > 0);
    NicStats { link_up: read.link_up, megabits, errors, drops, ring_drops }
}

/// The kernel's link on a NIC that it shares with DPDK. The kernel answers ARP for the rail there.
fn shared_link(netlink: &Netlink, mac: Mac, address: IpAddr) -> io::Result<u32> {
    let owner = netlink.owner(address).and_then(|interface| netlink.link(&interface));
    owner.ok().filter(|link| link.mac == Some(mac)).map(|link| link.index).ok_or_else(|| {
        io::Error::other(format!(
            "the kernel uses this NIC too, and must have {address} on it to answer ARP; \
            add that with `ip address add`"
        ))
    })
}

impl Device {
    fn find(
        request: (String, usize, usize),
        address: IpAddr,
        netlink: &Netlink,
    ) -> io::Result<Self> {
        let (device, mtu) = (&request.0, request.2);
        let mut port = Port::find(device, mtu + SLACK)?;
        // A bifurcated driver such as mlx5 would otherwise take the kernel's traffic too.
        let kernel = netlink.addressed_link(port.mac)?;
        let is_isolated = kernel.is_some() && port.isolate();
        if is_isolated {
            shared_link(netlink, port.mac, address)?;
        }
        let device_mtu = kernel.filter(|_| is_isolated).map_or(mtu, |link| link.mtu);
        let capacity = (mtu.max(device_mtu) + SLACK).try_into().map_err(io::Error::other)?;
        Ok(Self {
            request,
            port: port.into(),
            mtu: device_mtu,
            capacity,
            is_isolated,
            has_started: false,
        })
    }
}

impl Port {
    fn find(device: &str, capacity: usize) -> io::Result<Self> {
        let mut device = device.to_owned();
        // That driver overruns its ring if it fills up in the middle of a frame of several buffers.
        if device.starts_with("net_memif") && !device.contains("bsize=") {
            device += &format!(",bsize={}", capacity.next_multiple_of(64));
        }
        let (name, device) = (CString::new(name(&device))?, CString::new(device)?);
        let mut port = Self { pool: ptr::null_mut(), id: 0, mac: [0; 6] };
        // SAFETY: DPDK has started, and the strings outlive the call.
        let status = unsafe { senic_dpdk_find(device.as_ptr(), name.as_ptr(), &mut port) };
        check(status, "find the device")?;
        Ok(port)
    }

    /// Returns whether its driver can do that.
    fn isolate(&mut self) -> bool {
        // SAFETY: the port has been found, and no queue of it exists.
        unsafe { senic_dpdk_isolate(self.id) }
    }

    fn start(&mut self, queues: usize, mtu: usize, capacity: u16) -> io::Result<()> {
        let mut step = c"".as_ptr();
        // SAFETY: the port has been found, and no queue of it exists.
        let status =
            unsafe { senic_dpdk_start_port(self, queues as u16, mtu as u32, capacity, &mut step) };
        // SAFETY: it points at a string literal.
        check(status, &unsafe { CStr::from_ptr(step) }.to_string_lossy())
    }

    /// Has each worker's UDP port go to that worker's queue.
    fn steer(&mut self, address: IpAddr, site: &RailInterface) -> io::Result<()> {
        let octets = match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let (is_ipv6, queues) = (address.is_ipv6(), site.shards as u16);
        // SAFETY: the port has started, and the address has as many bytes as its family says.
        let status =
            unsafe { senic_dpdk_steer(self.id, octets.as_ptr(), is_ipv6, site.port, queues) };
        check(status, "steer senic's ports to its queues")
    }

    fn wants_reset(&self) -> bool {
        // SAFETY: the id is one that DPDK gave.
        unsafe { senic_dpdk_wants_reset(self.id) }
    }
}
