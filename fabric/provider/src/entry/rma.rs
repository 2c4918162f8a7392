//! The calls that read and write a partner's registered memory (`fi_rma`).

use libc::iovec;
use senic_messaging::{Buffer, RemoteMemory};

use super::messages::data_if_flagged;
use super::{Fid, Memory, array, required, started};
use crate::abi::*;
use crate::error::{Errno, Result};
use crate::transmit::{self, Call};

pub(super) static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read,
    readv,
    readmsg,
    write,
    writev,
    writemsg,
    inject,
    writedata,
    injectdata,
};

/// A partner's index in the address vector, and a place in its memory.
pub(super) type Target = (u64, RemoteMemory);

pub(super) fn target(partner: u64, address: u64, key: u64) -> Target {
    (partner, RemoteMemory { key, address })
}

fn start_read(ep: Fid, context: Context, from: Target, buffer: Result<Memory>) -> isize {
    started(|| transmit::read(ep.key(FI_CLASS_EP)?, Call::Plain(context), from, buffer?))
}

fn start_write(
    ep: Fid,
    call: Call,
    to: Target,
    data: Option<u64>,
    buffer: Result<Memory>,
) -> isize {
    started(|| transmit::write(ep.key(FI_CLASS_EP)?, call, to, data, buffer?))
}

/// The remote and the local memory of a `msg` call. The remote range must hold all local bytes.
///
/// # Safety
/// The contract holds for the pointers in `msg`.
unsafe fn both_ends(msg: &fi_msg_rma) -> Result<(Target, Memory)> {
    // SAFETY: the caller's promise.
    let (remote, local) = unsafe {
        (array(msg.rma_iov, msg.rma_iov_count)?, Memory::from_iov(msg.msg_iov, msg.iov_count)?)
    };
    let [remote] = remote else { return Err(Errno::INVAL) };
    Errno::INVAL.unless(local.size() <= remote.len)?;
    Ok((target(msg.addr, remote.addr, remote.key), local))
}

unsafe extern "C" fn read(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    partner: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract.
    start_read(ep, context, target(partner, address, key), unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn readv(
    ep: Fid,
    iov: *const iovec,
    _: Desc,
    count: usize,
    partner: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract.
    start_read(ep, context, target(partner, address, key), unsafe { Memory::from_iov(iov, count) })
}

unsafe extern "C" fn readmsg(ep: Fid, msg: Option<&fi_msg_rma>, flags: u64) -> isize {
    started(|| {
        let msg = required(msg)?;
        // SAFETY: the contract.
        let (target, buffer) = unsafe { both_ends(msg) }?;
        transmit::read(ep.key(FI_CLASS_EP)?, Call::Flags(msg.context, flags), target, buffer)
    })
}

unsafe extern "C" fn write(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    partner: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let target = target(partner, address, key);
    // SAFETY: the contract.
    start_write(ep, Call::Plain(context), target, None, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn writev(
    ep: Fid,
    iov: *const iovec,
    _: Desc,
    count: usize,
    partner: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let target = target(partner, address, key);
    // SAFETY: the contract.
    start_write(ep, Call::Plain(context), target, None, unsafe { Memory::from_iov(iov, count) })
}

unsafe extern "C" fn writemsg(ep: Fid, msg: Option<&fi_msg_rma>, flags: u64) -> isize {
    started(|| {
        let msg = required(msg)?;
        // SAFETY: the contract.
        let (target, buffer) = unsafe { both_ends(msg) }?;
        let (call, data) = (Call::Flags(msg.context, flags), data_if_flagged(msg.data, flags));
        transmit::write(ep.key(FI_CLASS_EP)?, call, target, data, buffer)
    })
}

unsafe extern "C" fn inject(
    ep: Fid,
    buf: Buf,
    len: usize,
    partner: u64,
    address: u64,
    key: u64,
) -> isize {
    let target = target(partner, address, key);
    // SAFETY: the contract.
    start_write(ep, Call::Inject, target, None, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn writedata(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    data: u64,
    partner: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let target = target(partner, address, key);
    // SAFETY: the contract.
    start_write(ep, Call::Plain(context), target, Some(data), unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn injectdata(
    ep: Fid,
    buf: Buf,
    len: usize,
    data: u64,
    partner: u64,
    address: u64,
    key: u64,
) -> isize {
    let target = target(partner, address, key);
    // SAFETY: the contract.
    start_write(ep, Call::Inject, target, Some(data), unsafe { Memory::new(buf, len) })
}
