//! The descriptors that an application holds, and the tables of functions that they point to.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use libc::iovec;

use super::*;
use crate::address_vector::RawAddress;
use crate::entry::Fid;

/// An application's `void *context`, which the provider only hands back.
pub(crate) type Context = usize;
/// A memory descriptor, or an array of them. The provider needs none, and ignores it.
pub(crate) type Desc = *mut c_void;
/// A pointer to a result, which may be null.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// A slot whose function reads no argument, and returns `-FI_ENOSYS` as an `int` or a `ssize_t`.
/// In the C calling convention the caller removes the arguments, so this fits any signature.
type Unsupported = extern "C" fn() -> isize;

/// The type of a function in a table.
macro_rules! function {
    (($($argument:ty),*) -> $result:ty) => { unsafe extern "C" fn($($argument),*) -> $result };
}

#[repr(C)]
pub(crate) struct fi_provider {
    pub(crate) version: u32,
    pub(crate) fi_version: u32,
    pub(crate) context: [usize; 4],
    pub(crate) name: *const c_char,
    pub(crate) getinfo: function!((u32, *const c_char, *const c_char, u64, Option<&fi_info>, Out<*mut fi_info>) -> c_int),
    pub(crate) fabric: function!((Option<&fi_fabric_attr>, Out<Fid>, Context) -> c_int),
    pub(crate) cleanup: extern "C" fn(),
}

#[repr(C)]
pub(crate) struct fid {
    pub(crate) fclass: usize,
    pub(crate) context: Context,
    pub(crate) ops: &'static fi_ops,
}

/// A descriptor of any class: a [`fid`], and then the class's own fields.
#[repr(C)]
pub(crate) struct fid_with<T> {
    pub(crate) fid: fid,
    pub(crate) fields: T,
}

#[repr(C)]
pub(crate) struct fabric_fields {
    pub(crate) ops: &'static fi_ops_fabric,
    pub(crate) api_version: u32,
}

#[repr(C)]
pub(crate) struct domain_fields {
    pub(crate) ops: &'static fi_ops_domain,
    pub(crate) mr: &'static fi_ops_mr,
}

#[repr(C)]
pub(crate) struct mr_fields {
    pub(crate) mem_desc: Desc,
    pub(crate) key: u64,
}

#[repr(C)]
pub(crate) struct ep_fields {
    pub(crate) ops: &'static fi_ops_ep,
    pub(crate) cm: &'static fi_ops_cm,
    pub(crate) msg: &'static fi_ops_msg,
    pub(crate) rma: &'static fi_ops_rma,
    pub(crate) tagged: &'static fi_ops_tagged,
    pub(crate) atomic: &'static fi_ops_atomic,
    pub(crate) collective: &'static fi_ops_collective,
}

#[repr(C)]
pub(crate) struct fi_ops {
    pub(crate) size: usize,
    pub(crate) close: function!((Fid) -> c_int),
    pub(crate) bind: function!((Fid, Fid, u64) -> c_int),
    pub(crate) control: function!((Fid, c_int, *mut c_void) -> c_int),
    pub(crate) ops_open: Unsupported,
    pub(crate) tostr: Unsupported,
    pub(crate) ops_set: Unsupported,
}

#[repr(C)]
pub(crate) struct fi_ops_fabric {
    pub(crate) size: usize,
    pub(crate) domain: function!((Fid, Option<&fi_info>, Out<Fid>, Context) -> c_int),
    pub(crate) passive_ep: Unsupported,
    pub(crate) eq_open: function!((Fid, Option<&fi_eq_attr>, Out<Fid>, Context) -> c_int),
    pub(crate) wait_open: Unsupported,
    pub(crate) trywait: Unsupported,
    pub(crate) domain2: Unsupported,
}

#[repr(C)]
pub(crate) struct fi_ops_domain {
    pub(crate) size: usize,
    pub(crate) av_open: function!((Fid, Option<&mut fi_av_attr>, Out<Fid>, Context) -> c_int),
    pub(crate) cq_open: function!((Fid, Option<&mut fi_cq_attr>, Out<Fid>, Context) -> c_int),
    pub(crate) endpoint: function!((Fid, Option<&fi_info>, Out<Fid>, Context) -> c_int),
    pub(crate) scalable_ep: Unsupported,
    pub(crate) cntr_open: function!((Fid, Option<&fi_cntr_attr>, Out<Fid>, Context) -> c_int),
    pub(crate) poll_open: Unsupported,
    pub(crate) stx_ctx: Unsupported,
    pub(crate) srx_ctx: Unsupported,
    pub(crate) query_atomic: function!((Fid, c_int, c_int, Out<fi_atomic_attr>, u64) -> c_int),
    pub(crate) query_collective: Unsupported,
    pub(crate) endpoint2: Unsupported,
}

#[repr(C)]
pub(crate) struct fi_ops_mr {
    pub(crate) size: usize,
    pub(crate) reg: function!((Fid, *mut c_void, usize, u64, u64, u64, u64, Out<Fid>, Context) -> c_int),
    pub(crate) regv: function!((Fid, *const iovec, usize, u64, u64, u64, u64, Out<Fid>, Context) -> c_int),
    pub(crate) regattr: function!((Fid, Option<&fi_mr_attr>, u64, Out<Fid>) -> c_int),
}

#[repr(C)]
pub(crate) struct fi_ops_av {
    pub(crate) size: usize,
    pub(crate) insert: function!((Fid, *const RawAddress, usize, *mut u64, u64, *mut c_int) -> c_int),
    pub(crate) insertsvc: Unsupported,
    pub(crate) insertsym: Unsupported,
    pub(crate) remove: function!((Fid, *const u64, usize, u64) -> c_int),
    pub(crate) lookup: function!((Fid, u64, *mut u8, Option<&mut usize>) -> c_int),
    pub(crate) straddr: function!((Fid, Option<&RawAddress>, *mut c_char, Option<&mut usize>) -> *const c_char),
    pub(crate) av_set: Unsupported,
}

#[repr(C)]
pub(crate) struct fi_ops_eq {
    pub(crate) size: usize,
    pub(crate) read: extern "C" fn() -> isize,
    pub(crate) readerr: extern "C" fn() -> isize,
    pub(crate) write: Unsupported,
    pub(crate) sread: function!((Fid, *mut u32, *mut u8, usize, c_int, u64) -> isize),
    pub(crate) strerror: function!((Fid, c_int, *const c_void, *mut c_char, usize) -> *const c_char),
}

#[repr(C)]
pub(crate) struct fi_ops_cq {
    pub(crate) size: usize,
    pub(crate) read: function!((Fid, *mut u8, usize) -> isize),
    pub(crate) readfrom: function!((Fid, *mut u8, usize, *mut u64) -> isize),
    pub(crate) readerr: function!((Fid, Option<&mut fi_cq_err_entry>, u64) -> isize),
    pub(crate) sread: function!((Fid, *mut u8, usize, *const c_void, c_int) -> isize),
    pub(crate) sreadfrom: function!((Fid, *mut u8, usize, *mut u64, *const c_void, c_int) -> isize),
    pub(crate) signal: function!((Fid) -> c_int),
    pub(crate) strerror: function!((Fid, c_int, *const c_void, *mut c_char, usize) -> *const c_char),
}

#[repr(C)]
pub(crate) struct fi_ops_cntr {
    pub(crate) size: usize,
    pub(crate) read: function!((Fid) -> u64),
    pub(crate) readerr: function!((Fid) -> u64),
    pub(crate) add: function!((Fid, u64) -> c_int),
    pub(crate) set: function!((Fid, u64) -> c_int),
    pub(crate) wait: function!((Fid, u64, c_int) -> c_int),
    pub(crate) adderr: function!((Fid, u64) -> c_int),
    pub(crate) seterr: function!((Fid, u64) -> c_int),
}

#[repr(C)]
pub(crate) struct fi_ops_ep {
    pub(crate) size: usize,
    pub(crate) cancel: function!((Fid, Context) -> isize),
    pub(crate) getopt: function!((Fid, c_int, c_int, *mut usize, Option<&mut usize>) -> c_int),
    pub(crate) setopt: function!((Fid, c_int, c_int, *const usize, usize) -> c_int),
    pub(crate) tx_ctx: Unsupported,
    pub(crate) rx_ctx: Unsupported,
    pub(crate) rx_size_left: Unsupported,
    pub(crate) tx_size_left: Unsupported,
}

#[repr(C)]
pub(crate) struct fi_ops_cm {
    pub(crate) size: usize,
    pub(crate) setname: Unsupported,
    pub(crate) getname: function!((Fid, *mut u8, Option<&mut usize>) -> c_int),
    pub(crate) getpeer: Unsupported,
    pub(crate) connect: Unsupported,
    pub(crate) listen: Unsupported,
    pub(crate) accept: Unsupported,
    pub(crate) reject: Unsupported,
    pub(crate) shutdown: Unsupported,
    pub(crate) join: Unsupported,
}

/// A transfer's buffer.
pub(crate) type Buf = *mut c_void;

#[repr(C)]
pub(crate) struct fi_ops_msg {
    pub(crate) size: usize,
    pub(crate) recv: function!((Fid, Buf, usize, Desc, u64, Context) -> isize),
    pub(crate) recvv: function!((Fid, *const iovec, Desc, usize, u64, Context) -> isize),
    pub(crate) recvmsg: function!((Fid, Option<&fi_msg>, u64) -> isize),
    pub(crate) send: function!((Fid, Buf, usize, Desc, u64, Context) -> isize),
    pub(crate) sendv: function!((Fid, *const iovec, Desc, usize, u64, Context) -> isize),
    pub(crate) sendmsg: function!((Fid, Option<&fi_msg>, u64) -> isize),
    pub(crate) inject: function!((Fid, Buf, usize, u64) -> isize),
    pub(crate) senddata: function!((Fid, Buf, usize, Desc, u64, u64, Context) -> isize),
    pub(crate) injectdata: function!((Fid, Buf, usize, u64, u64) -> isize),
}

#[repr(C)]
pub(crate) struct fi_ops_tagged {
    pub(crate) size: usize,
    pub(crate) recv: function!((Fid, Buf, usize, Desc, u64, u64, u64, Context) -> isize),
    pub(crate) recvv: function!((Fid, *const iovec, Desc, usize, u64, u64, u64, Context) -> isize),
    pub(crate) recvmsg: function!((Fid, Option<&fi_msg_tagged>, u64) -> isize),
    pub(crate) send: function!((Fid, Buf, usize, Desc, u64, u64, Context) -> isize),
    pub(crate) sendv: function!((Fid, *const iovec, Desc, usize, u64, u64, Context) -> isize),
    pub(crate) sendmsg: function!((Fid, Option<&fi_msg_tagged>, u64) -> isize),
    pub(crate) inject: function!((Fid, Buf, usize, u64, u64) -> isize),
    pub(crate) senddata: function!((Fid, Buf, usize, Desc, u64, u64, u64, Context) -> isize),
    pub(crate) injectdata: function!((Fid, Buf, usize, u64, u64, u64) -> isize),
}

#[repr(C)]
pub(crate) struct fi_ops_rma {
    pub(crate) size: usize,
    pub(crate) read: function!((Fid, Buf, usize, Desc, u64, u64, u64, Context) -> isize),
    pub(crate) readv: function!((Fid, *const iovec, Desc, usize, u64, u64, u64, Context) -> isize),
    pub(crate) readmsg: function!((Fid, Option<&fi_msg_rma>, u64) -> isize),
    pub(crate) write: function!((Fid, Buf, usize, Desc, u64, u64, u64, Context) -> isize),
    pub(crate) writev: function!((Fid, *const iovec, Desc, usize, u64, u64, u64, Context) -> isize),
    pub(crate) writemsg: function!((Fid, Option<&fi_msg_rma>, u64) -> isize),
    pub(crate) inject: function!((Fid, Buf, usize, u64, u64, u64) -> isize),
    pub(crate) writedata: function!((Fid, Buf, usize, Desc, u64, u64, u64, u64, Context) -> isize),
    pub(crate) injectdata: function!((Fid, Buf, usize, u64, u64, u64, u64) -> isize),
}

/// An array of an atomic operation's buffers.
pub(crate) type Ioc = *const fi_ioc;

#[repr(C)]
pub(crate) struct fi_ops_atomic {
    pub(crate) size: usize,
    pub(crate) write: function!((Fid, Buf, usize, Desc, u64, u64, u64, c_int, c_int, Context) -> isize),
    pub(crate) writev: function!((Fid, Ioc, Desc, usize, u64, u64, u64, c_int, c_int, Context) -> isize),
    pub(crate) writemsg: function!((Fid, Option<&fi_msg_atomic>, u64) -> isize),
    pub(crate) inject: function!((Fid, Buf, usize, u64, u64, u64, c_int, c_int) -> isize),
    pub(crate) readwrite: function!((Fid, Buf, usize, Desc, Buf, Desc, u64, u64, u64, c_int, c_int, Context) -> isize),
    pub(crate) readwritev: function!((Fid, Ioc, Desc, usize, Ioc, Desc, usize, u64, u64, u64, c_int, c_int, Context) -> isize),
    pub(crate) readwritemsg: function!((Fid, Option<&fi_msg_atomic>, Ioc, Desc, usize, u64) -> isize),
    pub(crate) compwrite: function!((Fid, Buf, usize, Desc, Buf, Desc, Buf, Desc, u64, u64, u64, c_int, c_int, Context) -> isize),
    pub(crate) compwritev: function!((Fid, Ioc, Desc, usize, Ioc, Desc, usize, Ioc, Desc, usize, u64, u64, u64, c_int, c_int, Context) -> isize),
    pub(crate) compwritemsg: function!((Fid, Option<&fi_msg_atomic>, Ioc, Desc, usize, Ioc, Desc, usize, u64) -> isize),
    pub(crate) writevalid: function!((Fid, c_int, c_int, Out<usize>) -> c_int),
    pub(crate) readwritevalid: function!((Fid, c_int, c_int, Out<usize>) -> c_int),
    pub(crate) compwritevalid: function!((Fid, c_int, c_int, Out<usize>) -> c_int),
}

#[repr(C)]
pub(crate) struct fi_ops_collective {
    pub(crate) size: usize,
    pub(crate) slots: [Unsupported; 11],
}
