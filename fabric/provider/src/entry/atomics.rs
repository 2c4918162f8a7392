//! The calls for atomic operations on a partner's registered memory (`fi_atomic`).

use std::ffi::c_int;
use std::mem::MaybeUninit;

use senic_messaging::{Atomic, Datatype, Operation};

use super::rma::{Target, target};
use super::{Fid, Memory, array, required, started, status};
use crate::abi::*;
use crate::error::{Errno, Result};
use crate::transmit::{self, Call};

pub(super) static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write,
    writev,
    writemsg,
    inject,
    readwrite,
    readwritev,
    readwritemsg,
    compwrite,
    compwritev,
    compwritemsg,
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
};

/// One of an operation's local arrays: a pointer to its pieces, and their number.
type Pieces = (Ioc, usize);

/// The local arrays of an operation. Which of them it has tells the three families of calls apart.
enum Arrays {
    Plain { operands: Pieces },
    Fetch { operands: Pieces, result: Pieces },
    Compare { operands: Pieces, compare: Pieces, result: Pieces },
}

/// The longest operation with these codes, if the calls of `family` support it. A family is named
/// by its flag for `fi_query_atomic`.
fn longest(family: u64, datatype: c_int, op: c_int) -> Result<Atomic> {
    let datatype = *Datatype::ALL.get(datatype as usize).ok_or(Errno::OPNOTSUPP)?;
    let operation = *Operation::ALL.get(op as usize).ok_or(Errno::OPNOTSUPP)?;
    let is_in_family = match family {
        0 => !operation.compares() && operation != Operation::Read,
        FI_FETCH_ATOMIC => !operation.compares(),
        FI_COMPARE_ATOMIC => operation.compares(),
        _ => return Err(Errno::BADFLAGS),
    };
    let atomic = Atomic { operation, datatype, count: Atomic::MAX_LEN / datatype.size() };
    Errno::OPNOTSUPP.unless(is_in_family && atomic.is_valid()).map(|()| atomic)
}

pub(super) extern "C" fn query(
    _: Fid,
    datatype: c_int,
    op: c_int,
    out: Out<fi_atomic_attr>,
    flags: u64,
) -> c_int {
    status(|| {
        let Atomic { count, datatype, .. } = longest(flags, datatype, op)?;
        if let Some(out) = out {
            out.write(fi_atomic_attr { count, size: datatype.size() });
        }
        Ok(())
    })
}

extern "C" fn valid<const FAMILY: u64>(
    _: Fid,
    datatype: c_int,
    op: c_int,
    count: Out<usize>,
) -> c_int {
    status(|| {
        *required(count)? = MaybeUninit::new(longest(FAMILY, datatype, op)?.count);
        Ok(())
    })
}

/// # Safety
/// The contract holds for the arrays. A read has no operands, and may have anything in their place.
unsafe fn start(
    ep: Fid,
    call: Call,
    to: Target,
    (datatype, op): (c_int, c_int),
    arrays: Arrays,
) -> isize {
    started(|| {
        let (family, operands, compare, result) = match arrays {
            Arrays::Plain { operands } => (0, operands, None, None),
            Arrays::Fetch { operands, result } => (FI_FETCH_ATOMIC, operands, None, Some(result)),
            Arrays::Compare { operands, compare, result } => {
                (FI_COMPARE_ATOMIC, operands, Some(compare), Some(result))
            }
        };
        let Atomic { operation, datatype, .. } = longest(family, datatype, op)?;
        // SAFETY: the caller's promise.
        let view = |(ioc, count): Pieces| unsafe { Memory::from_ioc(ioc, count, datatype.size()) };
        let operands = (operation != Operation::Read).then(|| view(operands)).transpose()?;
        let inputs = [operands, compare.map(view).transpose()?];
        let result = result.map(view).transpose()?;
        transmit::atomic(ep.key(FI_CLASS_EP)?, call, to, (operation, datatype), inputs, result)
    })
}

/// Like [`start`], for a `msg` call. `arrays` gets the operands.
unsafe fn start_msg(
    ep: Fid,
    msg: Option<&fi_msg_atomic>,
    flags: u64,
    arrays: impl FnOnce(Pieces) -> Arrays,
) -> isize {
    // SAFETY: the caller's promise.
    let remote = msg.map(|msg| unsafe { array(msg.rma_iov, msg.rma_iov_count) });
    let (Some(msg), Some(Ok([remote]))) = (msg, remote) else {
        return started(|| Err(Errno::INVAL));
    };
    // The target of an atomic operation gets no completion that could carry the data.
    if flags & FI_REMOTE_CQ_DATA != 0 {
        return started(|| Err(Errno::BADFLAGS));
    }
    let (call, to) = (Call::Flags(msg.context, flags), target(msg.addr, remote.addr, remote.key));
    // SAFETY: the caller's promise.
    unsafe { start(ep, call, to, (msg.datatype, msg.op), arrays((msg.msg_iov, msg.iov_count))) }
}

unsafe extern "C" fn write(
    ep: Fid,
    buf: Buf,
    count: usize,
    _: Desc,
    partner: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Context,
) -> isize {
    let operands = fi_ioc { addr: buf, count };
    let arrays = Arrays::Plain { operands: (&operands, 1) };
    // SAFETY: the contract.
    unsafe {
        start(ep, Call::Plain(context), target(partner, address, key), (datatype, op), arrays)
    }
}

unsafe extern "C" fn writev(
    ep: Fid,
    iov: Ioc,
    _: Desc,
    count: usize,
    partner: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Context,
) -> isize {
    let arrays = Arrays::Plain { operands: (iov, count) };
    // SAFETY: the contract.
    unsafe {
        start(ep, Call::Plain(context), target(partner, address, key), (datatype, op), arrays)
    }
}

unsafe extern "C" fn writemsg(ep: Fid, msg: Option<&fi_msg_atomic>, flags: u64) -> isize {
    // SAFETY: the contract.
    unsafe { start_msg(ep, msg, flags, |operands| Arrays::Plain { operands }) }
}

unsafe extern "C" fn inject(
    ep: Fid,
    buf: Buf,
    count: usize,
    partner: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
) -> isize {
    let operands = fi_ioc { addr: buf, count };
    let arrays = Arrays::Plain { operands: (&operands, 1) };
    // SAFETY: the contract.
    unsafe { start(ep, Call::Inject, target(partner, address, key), (datatype, op), arrays) }
}

unsafe extern "C" fn readwrite(
    ep: Fid,
    buf: Buf,
    count: usize,
    _: Desc,
    result: Buf,
    _: Desc,
    partner: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Context,
) -> isize {
    let [operands, result] = [buf, result].map(|addr| fi_ioc { addr, count });
    let arrays = Arrays::Fetch { operands: (&operands, 1), result: (&result, 1) };
    // SAFETY: the contract.
    unsafe {
        start(ep, Call::Plain(context), target(partner, address, key), (datatype, op), arrays)
    }
}

unsafe extern "C" fn readwritev(
    ep: Fid,
    iov: Ioc,
    _: Desc,
    count: usize,
    resultv: Ioc,
    _: Desc,
    result_count: usize,
    partner: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Context,
) -> isize {
    let arrays = Arrays::Fetch { operands: (iov, count), result: (resultv, result_count) };
    // SAFETY: the contract.
    unsafe {
        start(ep, Call::Plain(context), target(partner, address, key), (datatype, op), arrays)
    }
}

unsafe extern "C" fn readwritemsg(
    ep: Fid,
    msg: Option<&fi_msg_atomic>,
    resultv: Ioc,
    _: Desc,
    result_count: usize,
    flags: u64,
) -> isize {
    let result = (resultv, result_count);
    // SAFETY: the contract.
    unsafe { start_msg(ep, msg, flags, |operands| Arrays::Fetch { operands, result }) }
}

unsafe extern "C" fn compwrite(
    ep: Fid,
    buf: Buf,
    count: usize,
    _: Desc,
    compare: Buf,
    _: Desc,
    result: Buf,
    _: Desc,
    partner: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Context,
) -> isize {
    let [operands, compare, result] = [buf, compare, result].map(|addr| fi_ioc { addr, count });
    let arrays =
        Arrays::Compare { operands: (&operands, 1), compare: (&compare, 1), result: (&result, 1) };
    // SAFETY: the contract.
    unsafe {
        start(ep, Call::Plain(context), target(partner, address, key), (datatype, op), arrays)
    }
}

unsafe extern "C" fn compwritev(
    ep: Fid,
    iov: Ioc,
    _: Desc,
    count: usize,
    comparev: Ioc,
    _: Desc,
    compare_count: usize,
    resultv: Ioc,
    _: Desc,
    result_count: usize,
    partner: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Context,
) -> isize {
    let (compare, result) = ((comparev, compare_count), (resultv, result_count));
    let arrays = Arrays::Compare { operands: (iov, count), compare, result };
    // SAFETY: the contract.
    unsafe {
        start(ep, Call::Plain(context), target(partner, address, key), (datatype, op), arrays)
    }
}

unsafe extern "C" fn compwritemsg(
    ep: Fid,
    msg: Option<&fi_msg_atomic>,
    comparev: Ioc,
    _: Desc,
    compare_count: usize,
    resultv: Ioc,
    _: Desc,
    result_count: usize,
    flags: u64,
) -> isize {
    let (compare, result) = ((comparev, compare_count), (resultv, result_count));
    // SAFETY: the contract.
    unsafe { start_msg(ep, msg, flags, |operands| Arrays::Compare { operands, compare, result }) }
}
