//! Opening an endpoint, and its calls that transfer no data.

use std::ffi::c_int;

use super::descriptor::open;
use super::{
    Fid, atomics, copy_out, info, messages, required, rma, started, status, unsupported, warn_user,
};
use crate::abi::*;
use crate::address_vector::{RawAddress, encode};
use crate::daemon::Attachment;
use crate::endpoint::Endpoint;
use crate::error::{Errno, Result};
use crate::objects::lock;

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt,
    setopt,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
};

static CM_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: unsupported,
    getname,
    getpeer: unsupported,
    connect: unsupported,
    listen: unsupported,
    accept: unsupported,
    reject: unsupported,
    shutdown: unsupported,
    join: unsupported,
};

static COLLECTIVE_OPS: fi_ops_collective =
    fi_ops_collective { size: size_of::<fi_ops_collective>(), slots: [unsupported; _] };

/// Gets the endpoint from the daemon at once, so that it has its address before it is enabled.
pub(super) unsafe extern "C" fn open_endpoint(
    domain: Fid,
    info: Option<&fi_info>,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    open(out, || {
        let domain = domain.key(FI_CLASS_DOMAIN)?;
        // SAFETY: the contract.
        let attributes = unsafe { info::attributes(required(info)?) };
        Errno::INVAL.unless([0, FI_EP_RDM].contains(&attributes.ep.r#type))?;
        let attachment = Attachment::open().map_err(|error| {
            warn_user(&format!("cannot open an endpoint: {error}"));
            Errno::from(&error)
        })?;
        let key = lock().endpoints.insert(Endpoint::new(domain, attachment, &attributes));
        let fields = ep_fields {
            ops: &OPS,
            cm: &CM_OPS,
            msg: &messages::MSG_OPS,
            rma: &rma::OPS,
            tagged: &messages::TAGGED_OPS,
            atomic: &atomics::OPS,
            collective: &COLLECTIVE_OPS,
        };
        Ok(Fid::new(FI_CLASS_EP, key, context, fields))
    })
}

extern "C" fn cancel(endpoint: Fid, context: Context) -> isize {
    started(|| crate::receive::cancel(endpoint.key(FI_CLASS_EP)?, context))
}

/// Returns the endpoint's key if the option is the only one that it has, `FI_OPT_MIN_MULTI_RECV`.
fn check_option(endpoint: Fid, level: c_int, name: c_int) -> Result<usize> {
    Errno::NOPROTOOPT.unless((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV))?;
    endpoint.key(FI_CLASS_EP)
}

unsafe extern "C" fn getopt(
    endpoint: Fid,
    level: c_int,
    name: c_int,
    value: *mut usize,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        let bytes =
            lock().endpoints[check_option(endpoint, level, name)?].min_multi_recv.to_ne_bytes();
        Errno::TOOSMALL.unless(std::mem::replace(required(len)?, bytes.len()) >= bytes.len())?;
        // SAFETY: the contract, and the length suffices.
        unsafe { copy_out(&bytes, value.cast(), bytes.len()) };
        Ok(())
    })
}

unsafe extern "C" fn setopt(
    endpoint: Fid,
    level: c_int,
    name: c_int,
    value: *const usize,
    len: usize,
) -> c_int {
    status(|| {
        let key = check_option(endpoint, level, name)?;
        Errno::INVAL.unless(len == size_of::<usize>() && !value.is_null())?;
        // SAFETY: the contract, and the length is right.
        lock().endpoints[key].min_multi_recv = unsafe { value.read_unaligned() };
        Ok(())
    })
}

unsafe extern "C" fn getname(endpoint: Fid, into: *mut u8, len: Option<&mut usize>) -> c_int {
    status(|| {
        let address = encode(lock().endpoints[endpoint.key(FI_CLASS_EP)?].messaging.address());
        let room = std::mem::replace(required(len)?, size_of::<RawAddress>());
        // SAFETY: the contract.
        unsafe { copy_out(address.as_flattened(), into, room) };
        Errno::TOOSMALL.unless(room >= size_of::<RawAddress>())
    })
}
