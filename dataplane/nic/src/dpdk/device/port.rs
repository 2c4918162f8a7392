//! Finds, starts and resets DPDK's ports.
//!
//! A port stays open until the process ends, and a rail that is reopened gets the same port again.
//! Every control call is made with [`DEVICES`] locked. Calls that change a port are made only while
//! no [`Queue`] of it exists.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use senic_host::{Mac, Netlink};

use super::{Queue, STARTED, check, name};
use crate::dpdk::OpenDevice;
use crate::{NicStats, RailInterface};

/// Bytes in a buffer beyond the MTU. The margin holds Ethernet's framing, and allows for NICs that
/// round a buffer's size down.
const BUFFER_MARGIN: usize = 1024;

/// A DPDK Ethernet port. Mirrors `struct port` in `shim.c`.
#[repr(C)]
pub(super) struct Port {
    /// The port's `rte_mempool` of packet buffers; null until the port is first started.
    pool: *mut c_void,
    /// DPDK's port id.
    id: u16,
    mac: Mac,
}

// SAFETY: any thread may use a pool, and the rest changes only through `&mut`.
unsafe impl Send for Port {}
// SAFETY: any thread may use a pool, and a shared reference cannot change the other fields.
unsafe impl Sync for Port {}

/// A port's link state and packet counters. Mirrors `struct port_stats` in `shim.c`.
#[derive(Default)]
#[repr(C)]
struct PortStats {
    /// Packets with receive or transmit errors.
    errors: u64,
    /// Receive failures because the pool had no free buffer.
    drops: u64,
    /// Packets that the NIC dropped because a receive ring was full.
    ring_drops: u64,
    /// The link speed in Mb/s; zero if unknown.
    megabits: u32,
    link_up: bool,
    /// Whether the driver reported the three counters.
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
        first_port: u16,
        queues: u16,
    ) -> c_int;
    fn senic_dpdk_wants_reset(id: u16) -> bool;
    fn senic_dpdk_reset(id: u16) -> c_int;
    fn senic_dpdk_read_stats(id: u16, stats: &mut PortStats);
}

/// Every device that this process has found.
static DEVICES: Mutex<Vec<Device>> = Mutex::new(Vec::new());

/// A port that DPDK has found. The entry is kept even if the port fails to start, since it may hold
/// a pool.
struct Device {
    /// The device string, number of queues and rail MTU that the device was first opened with.
    /// Reopening it with other values fails.
    request: (String, usize, usize),
    /// Each [`Queue`] holds a clone, so a unique reference means that no queue exists.
    port: Arc<Port>,
    /// The MTU that the port is asked for: the rail's, or the kernel's if the port is isolated. A
    /// device with a lower limit runs at that limit.
    mtu: usize,
    /// The size of each packet buffer, in bytes.
    capacity: u16,
    /// Whether the port is in flow isolation mode: it receives only senic's packets, and leaves the
    /// rest to the kernel's driver.
    is_isolated: bool,
    /// Whether the port is running. A reset stops it.
    has_started: bool,
}

fn devices() -> MutexGuard<'static, Vec<Device>> {
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Finds, resets and starts the device as needed, and returns a queue for each of the rail's
/// workers.
pub(crate) fn open(
    device: &str,
    iface: &RailInterface,
    address: IpAddr,
    netlink: &Netlink,
) -> io::Result<OpenDevice> {
    check(*STARTED.get().unwrap_or(&-libc::ENODEV), "open a device before it has started")?;
    let (mut devices, request) = (devices(), (device.to_owned(), iface.shards, iface.link.mtu));
    let known = devices.iter().position(|other| name(&other.request.0) == name(device));
    let index = known.unwrap_or(devices.len());
    if known.is_none() {
        devices.push(Device::find(request.clone(), address, netlink)?);
    }
    let Device { request: old, port, mtu, capacity, is_isolated, has_started } =
        &mut devices[index];
    let Some(exclusive) = Arc::get_mut(port).filter(|_| *old == request) else {
        return Err(io::Error::other("this process has that device open already"));
    };
    if exclusive.wants_reset() {
        // SAFETY: the port is open, and no queue of it exists.
        check(unsafe { senic_dpdk_reset(exclusive.id) }, "reset the device")?;
        *is_isolated = *is_isolated && exclusive.isolate();
        *has_started = false;
    }
    if !*has_started {
        exclusive.start(iface.shards, *mtu, *capacity)?;
        *has_started = true;
    }
    let kernel_link =
        is_isolated.then(|| shared_link(netlink, exclusive.mac, address)).transpose()?;
    if *is_isolated {
        exclusive.steer(address, iface)?;
    }
    let (mac, queue) =
        (exclusive.mac, |number| Queue::new(port.clone(), number, usize::from(*capacity)));
    Ok(OpenDevice { queues: (0..iface.shards as u16).map(queue).collect(), mac, kernel_link })
}

/// Whether the device's driver has asked for a reset. Reopening the device performs the reset.
pub(crate) fn needs_reset(device: &str) -> bool {
    devices().iter().any(|entry| name(&entry.request.0) == name(device) && entry.port.wants_reset())
}

pub(crate) fn stats(device: &str) -> NicStats {
    let (devices, mut stats) = (devices(), PortStats::default());
    if let Some(Device { port, .. }) =
        devices.iter().find(|entry| name(&entry.request.0) == name(device))
    {
        // SAFETY: the device is open, and the lock keeps other control calls away. Its queues may
        // be in use meanwhile.
        unsafe { senic_dpdk_read_stats(port.id, &mut stats) };
    }
    let [errors, drops, ring_drops] = [stats.errors, stats.drops, stats.ring_drops]
        .map(|count| stats.has_counts.then_some(count));
    let megabits = Some(stats.megabits).filter(|&speed| speed > 0);
    NicStats { link_up: stats.link_up, megabits, errors, drops, ring_drops }
}

/// The index of the kernel's interface on a NIC that the kernel shares with DPDK. That interface
/// must have the rail's address, because the kernel answers ARP for the rail.
fn shared_link(netlink: &Netlink, mac: Mac, address: IpAddr) -> io::Result<u32> {
    let owner =
        netlink.interface_with_address(address).and_then(|interface| netlink.link(&interface));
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
        let mut port = Port::find(device, mtu + BUFFER_MARGIN)?;
        // A bifurcated driver such as mlx5 would otherwise take the kernel's traffic too.
        let kernel = netlink.link_with_mac(port.mac)?;
        let is_isolated = kernel.is_some() && port.isolate();
        if is_isolated {
            shared_link(netlink, port.mac, address)?;
        }
        let device_mtu = kernel.filter(|_| is_isolated).map_or(mtu, |link| link.mtu);
        let capacity =
            (mtu.max(device_mtu) + BUFFER_MARGIN).try_into().map_err(io::Error::other)?;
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
        // The memif driver overruns its ring if the ring fills up in the middle of a multi-buffer
        // frame, so make each buffer large enough for a whole frame.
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

    /// Turns on flow isolation. Returns whether the port's driver supports it.
    fn isolate(&mut self) -> bool {
        // SAFETY: the port has been found, and no queue of it exists.
        unsafe { senic_dpdk_isolate(self.id) }
    }

    fn start(&mut self, queues: usize, mtu: usize, capacity: u16) -> io::Result<()> {
        let mut step = c"".as_ptr();
        // SAFETY: the port has been found, and no queue of it exists.
        let status =
            unsafe { senic_dpdk_start_port(self, queues as u16, mtu as u32, capacity, &mut step) };
        // SAFETY: `step` points at a string literal.
        check(status, &unsafe { CStr::from_ptr(step) }.to_string_lossy())
    }

    /// Installs flow rules that send each worker's UDP port to that worker's queue.
    fn steer(&mut self, address: IpAddr, iface: &RailInterface) -> io::Result<()> {
        let octets = match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let (is_ipv6, queues) = (address.is_ipv6(), iface.shards as u16);
        // SAFETY: the port has started, and the address has as many bytes as its family says.
        let status =
            unsafe { senic_dpdk_steer(self.id, octets.as_ptr(), is_ipv6, iface.port, queues) };
        check(status, "steer senic's ports to its queues")
    }

    fn wants_reset(&self) -> bool {
        // SAFETY: the id is one that DPDK gave.
        unsafe { senic_dpdk_wants_reset(self.id) }
    }
}
