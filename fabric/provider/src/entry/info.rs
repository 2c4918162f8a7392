//! `fi_getinfo`: reads the hints, and builds the `fi_info` that libfabric will own.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use super::library::{Libfabric, version, warn};
use super::{required, status};
use crate::abi::*;
use crate::address_vector::{RawAddress, decode};
use crate::daemon;
use crate::error::{Errno, Result};
use crate::objects::lock;
use crate::offer::{Attributes, NAME, asks_for_local_comm, offer};

pub(super) unsafe extern "C" fn getinfo(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    _flags: u64,
    hints: Option<&fi_info>,
    out: Out<*mut fi_info>,
) -> c_int {
    status(|| {
        let (out, hints) = (required(out)?, hints.copied().unwrap_or_default());
        // The daemon chooses each endpoint's address, so no name resolves to one.
        Errno::NODATA.unless(node.is_null() && service.is_null() && hints.src_addr.is_null())?;
        // SAFETY: the contract.
        let (asked, is_named, destination) =
            unsafe { (attributes(&hints), names_this_provider(&hints), destination(&hints)?) };
        let offer = offer(api_version, &asked).filter(|_| is_named).ok_or(Errno::NODATA)?;
        daemon::probe().map_err(|error| {
            warn(&format!("the provider senic offers nothing: {error}"));
            Errno::NODATA
        })?;
        lock().waits.has_asked_for_local_comm |= asks_for_local_comm(&asked);
        *out = MaybeUninit::new(build(&offer, destination)?);
        Ok(())
    })
}

/// # Safety
/// Each of the pointers in `info` is null or valid.
pub(super) unsafe fn attributes(info: &fi_info) -> Attributes {
    // SAFETY: the caller's promise.
    unsafe {
        Attributes {
            caps: info.caps,
            addr_format: info.addr_format,
            tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
            rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
            ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
            domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
        }
    }
}

/// Whether the hints name no other fabric or domain.
///
/// # Safety
/// As for [`attributes`].
unsafe fn names_this_provider(hints: &fi_info) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let fabric = hints.fabric_attr.as_ref().map(|fabric| fabric.name);
        let domain = hints.domain_attr.as_ref().map(|domain| domain.name);
        fabric.into_iter().chain(domain).all(|name| name.is_null() || CStr::from_ptr(name) == NAME)
    }
}

/// The destination in the hints, which the application expects back. Fails if it is another
/// provider's.
///
/// # Safety
/// As for [`attributes`].
unsafe fn destination(hints: &fi_info) -> Result<Option<RawAddress>> {
    if hints.dest_addr.is_null() {
        return Ok(None);
    }
    Errno::NODATA.unless(hints.dest_addrlen == size_of::<RawAddress>())?;
    // SAFETY: the caller's promise, and the length is right.
    let address = unsafe { *hints.dest_addr.cast::<RawAddress>() };
    Errno::NODATA.unless(decode(address).is_ok()).map(|()| Some(address))
}

/// Allocates an `fi_info` in the way that `fi_freeinfo` undoes. The running libfabric's structs may
/// be longer than ours, and the rest of them stays zero.
fn build(offer: &Attributes, destination: Option<RawAddress>) -> Result<*mut fi_info> {
    let libfabric = Libfabric::get().ok_or(Errno::NODATA)?;
    // SAFETY: `fi_dupinfo(NULL)` gives null, or a zeroed `fi_info` that has all five structs of
    // attributes. Each of ours ends at a field of libfabric's, with no padding.
    unsafe {
        let allocation = (libfabric.dupinfo)(std::ptr::null());
        let info = allocation.as_mut().ok_or(Errno::NOMEM)?;
        let [fabric_name, name] = [NAME; 2].map(|name| libc::strdup(name.as_ptr()));
        (info.caps, info.addr_format) = (offer.caps, offer.addr_format);
        (*info.tx_attr, *info.rx_attr, *info.ep_attr) = (offer.tx, offer.rx, offer.ep);
        *info.domain_attr = fi_domain_attr { name, ..offer.domain };
        ((*info.fabric_attr).name, (*info.fabric_attr).prov_version) = (fabric_name, version());
        if let Some(address) = destination {
            info.dest_addrlen = size_of::<RawAddress>();
            info.dest_addr = libc::malloc(info.dest_addrlen);
            super::copy_out(address.as_flattened(), info.dest_addr.cast(), info.dest_addrlen);
        }
        if fabric_name.is_null()
            || name.is_null()
            || destination.is_some() && info.dest_addr.is_null()
        {
            (libfabric.freeinfo)(allocation);
            return Err(Errno::NOMEM);
        }
        Ok(allocation)
    }
}
