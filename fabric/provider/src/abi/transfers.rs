//! The structs that describe a data transfer and its completion.

use std::ffi::{c_int, c_void};

use libc::iovec;

use super::{Context, Desc};

#[repr(C)]
pub(crate) struct fi_msg {
    pub(crate) msg_iov: *const iovec,
    pub(crate) desc: Desc,
    pub(crate) iov_count: usize,
    pub(crate) addr: u64,
    pub(crate) context: Context,
    pub(crate) data: u64,
}

#[repr(C)]
pub(crate) struct fi_msg_tagged {
    pub(crate) msg_iov: *const iovec,
    pub(crate) desc: Desc,
    pub(crate) iov_count: usize,
    pub(crate) addr: u64,
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) context: Context,
    pub(crate) data: u64,
}

/// Also `fi_rma_ioc`, where `len` counts elements.
#[repr(C)]
pub(crate) struct fi_rma_iov {
    pub(crate) addr: u64,
    pub(crate) len: usize,
    pub(crate) key: u64,
}

#[repr(C)]
pub(crate) struct fi_msg_rma {
    pub(crate) msg_iov: *const iovec,
    pub(crate) desc: Desc,
    pub(crate) iov_count: usize,
    pub(crate) addr: u64,
    pub(crate) rma_iov: *const fi_rma_iov,
    pub(crate) rma_iov_count: usize,
    pub(crate) context: Context,
    pub(crate) data: u64,
}

#[repr(C)]
pub(crate) struct fi_ioc {
    pub(crate) addr: *mut c_void,
    pub(crate) count: usize,
}

#[repr(C)]
pub(crate) struct fi_msg_atomic {
    pub(crate) msg_iov: *const fi_ioc,
    pub(crate) desc: Desc,
    pub(crate) iov_count: usize,
    pub(crate) addr: u64,
    pub(crate) rma_iov: *const fi_rma_iov,
    pub(crate) rma_iov_count: usize,
    pub(crate) datatype: c_int,
    pub(crate) op: c_int,
    pub(crate) context: Context,
    pub(crate) data: u64,
}

/// The entries of the other formats are prefixes of this one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(crate) struct fi_cq_tagged_entry {
    pub(crate) op_context: Context,
    pub(crate) flags: u64,
    pub(crate) len: usize,
    pub(crate) buf: usize,
    pub(crate) data: u64,
    pub(crate) tag: u64,
}

#[repr(C)]
pub(crate) struct fi_cq_err_entry {
    pub(crate) entry: fi_cq_tagged_entry,
    pub(crate) olen: usize,
    pub(crate) err: c_int,
    pub(crate) prov_errno: c_int,
    pub(crate) err_data: *mut c_void,
    pub(crate) err_data_size: usize,
}
