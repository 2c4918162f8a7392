//! The calls that send and receive messages, untagged (`fi_msg`) and tagged (`fi_tagged`).

use libc::iovec;
use senic_messaging::{Envelope, TagFilter};

use super::{Fid, Memory, started};
use crate::abi::*;
use crate::error::{Errno, Result};
use crate::receive::{self, Receive};
use crate::transmit::{self, Call};

pub(super) static MSG_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

pub(super) static TAGGED_OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: trecv,
    recvv: trecvv,
    recvmsg: trecvmsg,
    send: tsend,
    sendv: tsendv,
    sendmsg: tsendmsg,
    inject: tinject,
    senddata: tsenddata,
    injectdata: tinjectdata,
};

#[inline]
fn post(ep: Fid, receive: Receive, buffer: Result<Memory>) -> isize {
    started(|| receive::receive(ep.key(FI_CLASS_EP)?, receive, buffer?))
}

#[inline]
fn start(ep: Fid, call: Call, to: u64, envelope: Envelope, buffer: Result<Memory>) -> isize {
    started(|| transmit::send(ep.key(FI_CLASS_EP)?, call, to, envelope, buffer?))
}

/// The `data` of a `msg` call counts only if its flags say so.
pub(super) fn data_if_flagged(data: u64, flags: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

unsafe extern "C" fn recv(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    source: u64,
    context: Context,
) -> isize {
    let receive = Receive { context, source, tag: None, flags: None };
    // SAFETY: the contract.
    post(ep, receive, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn recvv(
    ep: Fid,
    iov: *const iovec,
    _: Desc,
    count: usize,
    source: u64,
    context: Context,
) -> isize {
    let receive = Receive { context, source, tag: None, flags: None };
    // SAFETY: the contract.
    post(ep, receive, unsafe { Memory::from_iov(iov, count) })
}

unsafe extern "C" fn recvmsg(ep: Fid, msg: Option<&fi_msg>, flags: u64) -> isize {
    let Some(msg) = msg else { return started(|| Err(Errno::INVAL)) };
    let receive = Receive { context: msg.context, source: msg.addr, tag: None, flags: Some(flags) };
    // SAFETY: the contract.
    post(ep, receive, unsafe { Memory::from_iov(msg.msg_iov, msg.iov_count) })
}

unsafe extern "C" fn send(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    to: u64,
    context: Context,
) -> isize {
    let envelope = Envelope { tag: None, data: None };
    // SAFETY: the contract.
    start(ep, Call::Plain(context), to, envelope, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn sendv(
    ep: Fid,
    iov: *const iovec,
    _: Desc,
    count: usize,
    to: u64,
    context: Context,
) -> isize {
    let envelope = Envelope { tag: None, data: None };
    // SAFETY: the contract.
    start(ep, Call::Plain(context), to, envelope, unsafe { Memory::from_iov(iov, count) })
}

unsafe extern "C" fn sendmsg(ep: Fid, msg: Option<&fi_msg>, flags: u64) -> isize {
    let Some(msg) = msg else { return started(|| Err(Errno::INVAL)) };
    let envelope = Envelope { tag: None, data: data_if_flagged(msg.data, flags) };
    // SAFETY: the contract.
    let buffer = unsafe { Memory::from_iov(msg.msg_iov, msg.iov_count) };
    start(ep, Call::Flags(msg.context, flags), msg.addr, envelope, buffer)
}

unsafe extern "C" fn inject(ep: Fid, buf: Buf, len: usize, to: u64) -> isize {
    let envelope = Envelope { tag: None, data: None };
    // SAFETY: the contract.
    start(ep, Call::Inject, to, envelope, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn senddata(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    data: u64,
    to: u64,
    context: Context,
) -> isize {
    let envelope = Envelope { tag: None, data: Some(data) };
    // SAFETY: the contract.
    start(ep, Call::Plain(context), to, envelope, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn injectdata(ep: Fid, buf: Buf, len: usize, data: u64, to: u64) -> isize {
    let envelope = Envelope { tag: None, data: Some(data) };
    // SAFETY: the contract.
    start(ep, Call::Inject, to, envelope, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn trecv(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    source: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    let receive = Receive { context, source, tag: Some(TagFilter { tag, ignore }), flags: None };
    // SAFETY: the contract.
    post(ep, receive, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn trecvv(
    ep: Fid,
    iov: *const iovec,
    _: Desc,
    count: usize,
    source: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    let receive = Receive { context, source, tag: Some(TagFilter { tag, ignore }), flags: None };
    // SAFETY: the contract.
    post(ep, receive, unsafe { Memory::from_iov(iov, count) })
}

unsafe extern "C" fn trecvmsg(ep: Fid, msg: Option<&fi_msg_tagged>, flags: u64) -> isize {
    let Some(msg) = msg else { return started(|| Err(Errno::INVAL)) };
    let tag = Some(TagFilter { tag: msg.tag, ignore: msg.ignore });
    let receive = Receive { context: msg.context, source: msg.addr, tag, flags: Some(flags) };
    // These take no data, and applications leave their buffers undefined.
    if flags & (FI_PEEK | FI_DISCARD) != 0 {
        return post(ep, receive, Ok(Memory::EMPTY));
    }
    // SAFETY: the contract.
    post(ep, receive, unsafe { Memory::from_iov(msg.msg_iov, msg.iov_count) })
}

unsafe extern "C" fn tsend(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    let envelope = Envelope { tag: Some(tag), data: None };
    // SAFETY: the contract.
    start(ep, Call::Plain(context), to, envelope, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn tsendv(
    ep: Fid,
    iov: *const iovec,
    _: Desc,
    count: usize,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    let envelope = Envelope { tag: Some(tag), data: None };
    // SAFETY: the contract.
    start(ep, Call::Plain(context), to, envelope, unsafe { Memory::from_iov(iov, count) })
}

unsafe extern "C" fn tsendmsg(ep: Fid, msg: Option<&fi_msg_tagged>, flags: u64) -> isize {
    let Some(msg) = msg else { return started(|| Err(Errno::INVAL)) };
    let envelope = Envelope { tag: Some(msg.tag), data: data_if_flagged(msg.data, flags) };
    // SAFETY: the contract.
    let buffer = unsafe { Memory::from_iov(msg.msg_iov, msg.iov_count) };
    start(ep, Call::Flags(msg.context, flags), msg.addr, envelope, buffer)
}

unsafe extern "C" fn tinject(ep: Fid, buf: Buf, len: usize, to: u64, tag: u64) -> isize {
    let envelope = Envelope { tag: Some(tag), data: None };
    // SAFETY: the contract.
    start(ep, Call::Inject, to, envelope, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn tsenddata(
    ep: Fid,
    buf: Buf,
    len: usize,
    _: Desc,
    data: u64,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    let envelope = Envelope { tag: Some(tag), data: Some(data) };
    // SAFETY: the contract.
    start(ep, Call::Plain(context), to, envelope, unsafe { Memory::new(buf, len) })
}

unsafe extern "C" fn tinjectdata(
    ep: Fid,
    buf: Buf,
    len: usize,
    data: u64,
    to: u64,
    tag: u64,
) -> isize {
    let envelope = Envelope { tag: Some(tag), data: Some(data) };
    // SAFETY: the contract.
    start(ep, Call::Inject, to, envelope, unsafe { Memory::new(buf, len) })
}
