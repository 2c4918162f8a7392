//! The wire of `senic-engine`: two DPDK ports that are joined by a ring in each direction. A packet's
//! buffer passes from one to the other without a copy, as a NIC's DMA costs the CPU none.

#![expect(unsafe_code, reason = "calls into DPDK")]

use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};
use libloading::os::unix::{Library, Symbol};

/// How many packets a ring holds, as a NIC's receive ring might.
const RING_PACKETS: c_uint = 1024;

/// `RING_F_SP_ENQ | RING_F_SC_DEQ`: each ring has one producer and one consumer.
const RING_FLAGS: c_uint = 3;

type Ring = *mut c_void;
/// `rte_ring_create`, which takes a name, a size, a NUMA node and flags.
type CreateRing = unsafe extern "C" fn(*const c_char, c_uint, c_int, c_uint) -> Ring;
/// `rte_eth_from_rings`, which takes a name, the receive rings and their number, the transmit rings
/// and their number, and a NUMA node.
type CreatePort =
    unsafe extern "C" fn(*const c_char, &Ring, c_uint, &Ring, c_uint, c_uint) -> c_int;

/// Returns the device names of the two ports for this MTU, and makes them on first use. DPDK must
/// have been started.
pub(super) fn devices(mtu: usize) -> Result<[String; 2]> {
    static MADE: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    let (names, mut made) = (
        [0, 1].map(|node| format!("{mtu}_{node}")),
        MADE.lock().unwrap_or_else(PoisonError::into_inner),
    );
    if !made.contains(&mtu) {
        // SAFETY: DPDK has loaded this driver, and never unloads it. The types are the signatures in
        // `rte_ring.h` and `rte_eth_ring.h`.
        let (create_ring, create_port): (Symbol<CreateRing>, Symbol<CreatePort>) = unsafe {
            let driver = Library::new("librte_net_ring.so")?;
            (driver.get(b"rte_ring_create")?, driver.get(b"rte_eth_from_rings")?)
        };
        let names = [CString::new(&*names[0])?, CString::new(&*names[1])?];
        // SAFETY: DPDK has started, and copies the name.
        let rings = names
            .each_ref()
            .map(|name| unsafe { create_ring(name.as_ptr(), RING_PACKETS, 0, RING_FLAGS) });
        ensure!(!rings.iter().any(|ring| ring.is_null()), "DPDK cannot make a ring");
        for (node, name) in names.iter().enumerate() {
            // SAFETY: the rings last as long as the process, and DPDK copies the name and pointers.
            let port =
                unsafe { create_port(name.as_ptr(), &rings[node], 1, &rings[1 - node], 1, 0) };
            ensure!(port >= 0, "DPDK cannot make a port of rings");
        }
        made.insert(mtu);
    }
    Ok(names.map(|name| format!("net_ring_{name}")))
}
