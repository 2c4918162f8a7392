//! Fabrics, domains and the registration of memory.

use std::ffi::{c_int, c_void};

use libc::iovec;

use super::descriptor::open;
use super::{
    Fid, Memory, address_vector, array, atomics, endpoint, info, queues, required, unsupported,
};
use crate::abi::*;
use crate::error::{Errno, Result};
use crate::objects::{Domain, lock};
use crate::regions::{RegionTable, Registration};

static FABRIC_OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: open_domain,
    passive_ep: unsupported,
    eq_open: queues::open_event_queue,
    wait_open: unsupported,
    trywait: unsupported,
    domain2: unsupported,
};

static DOMAIN_OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: address_vector::open_vector,
    cq_open: queues::open_queue,
    endpoint: endpoint::open_endpoint,
    scalable_ep: unsupported,
    cntr_open: queues::open_counter,
    poll_open: unsupported,
    stx_ctx: unsupported,
    srx_ctx: unsupported,
    query_atomic: atomics::query,
    query_collective: unsupported,
    endpoint2: unsupported,
};

static MR_OPS: fi_ops_mr = fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };

pub(super) extern "C" fn open_fabric(
    attr: Option<&fi_fabric_attr>,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    open(out, || {
        let fields = fabric_fields { ops: &FABRIC_OPS, api_version: required(attr)?.api_version };
        let mut objects = lock();
        objects.sleepers.open().map_err(|error| Errno::from(&error))?;
        Ok(Fid::new(FI_CLASS_FABRIC, objects.fabrics.insert(()), context, fields))
    })
}

unsafe extern "C" fn open_domain(
    fabric: Fid,
    info: Option<&fi_info>,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    open(out, || {
        // SAFETY: the contract.
        let mr_mode = unsafe { info::attributes(required(info)?) }.domain.mr_mode;
        let domain =
            Domain { fabric: fabric.key(FI_CLASS_FABRIC)?, regions: RegionTable::new(mr_mode) };
        let fields = domain_fields { ops: &DOMAIN_OPS, mr: &MR_OPS };
        Ok(Fid::new(FI_CLASS_DOMAIN, lock().domains.insert(domain), context, fields))
    })
}

unsafe extern "C" fn reg(
    domain: Fid,
    buf: *mut c_void,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    let iov = iovec { iov_base: buf, iov_len: len };
    // SAFETY: the contract.
    unsafe { regv(domain, &iov, 1, access, offset, requested_key, flags, out, context) }
}

unsafe extern "C" fn regv(
    domain: Fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context };
    // SAFETY: the contract.
    unsafe { regattr(domain, Some(&attr), flags, out) }
}

unsafe extern "C" fn regattr(
    domain: Fid,
    attr: Option<&fi_mr_attr>,
    flags: u64,
    out: Out<Fid>,
) -> c_int {
    open(out, || {
        let attr = required(attr)?;
        Errno::BADFLAGS.unless(flags == 0)?;
        // SAFETY: the contract. Closing the descriptor takes the region out of the domain's table.
        let memory = unsafe {
            let [iov] = array(attr.mr_iov, attr.iov_count)? else { return Err(Errno::INVAL) };
            Memory::region(iov.iov_base, iov.iov_len)
        };
        register(domain.key(FI_CLASS_DOMAIN)?, memory, attr)
    })
}

fn register(domain: usize, memory: Memory, attr: &fi_mr_attr) -> Result<Fid> {
    Errno::INVAL.unless(attr.offset == 0)?;
    let mut objects = lock();
    let (key, is_remote) =
        objects.domains[domain].regions.register(memory, attr.access, attr.requested_key)?;
    let registration = objects.registrations.insert(Registration { domain, key, is_remote });
    let fields = mr_fields { mem_desc: std::ptr::null_mut(), key };
    Ok(Fid::new(FI_CLASS_MR, registration, attr.context, fields))
}
