//! Address vectors.

use std::ffi::{c_char, c_int};

use super::descriptor::open;
use super::{Fid, array, copy_out, copy_text, count, required, status, unsupported};
use crate::abi::*;
use crate::address_vector::{AddressVector, RawAddress, decode, encode};
use crate::error::Errno;
use crate::objects::lock;

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert,
    insertsvc: unsupported,
    insertsym: unsupported,
    remove,
    lookup,
    straddr,
    av_set: unsupported,
};

pub(super) extern "C" fn open_vector(
    domain: Fid,
    attr: Option<&mut fi_av_attr>,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    open(out, || {
        let (domain, attr) = (domain.key(FI_CLASS_DOMAIN)?, required(attr)?);
        // A name asks for a vector that processes share, and the other flags for that or for
        // events.
        Errno::NOSYS.unless(attr.name.is_null() && attr.flags & !FI_SYMMETRIC == 0)?;
        if attr.r#type == 0 {
            attr.r#type = FI_AV_TABLE;
        }
        Errno::INVAL.unless([FI_AV_MAP, FI_AV_TABLE].contains(&attr.r#type))?;
        let key = lock().bindable.vectors.insert(AddressVector::new(domain));
        Ok(Fid::new(FI_CLASS_AV, key, context, &OPS))
    })
}

/// Returns how many addresses were inserted. With `FI_SYNC_ERR`, `errors` gets each one's outcome.
unsafe extern "C" fn insert(
    vector: Fid,
    addresses: *const RawAddress,
    len: usize,
    indices: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> c_int {
    count(|| {
        let key = vector.key(FI_CLASS_AV)?;
        Errno::BADFLAGS.unless(flags & !(FI_MORE | FI_SYNC_ERR) == 0)?;
        Errno::INVAL.unless(c_int::try_from(len).is_ok())?;
        let (mut objects, mut inserted) = (lock(), 0);
        // SAFETY: the contract.
        for (position, &address) in unsafe { array(addresses, len) }?.iter().enumerate() {
            let index =
                decode(address).map(|address| objects.bindable.vectors[key].insert(address));
            inserted += usize::from(index.is_ok());
            // SAFETY: by the contract, each array is null or has an element for each address.
            unsafe {
                if !indices.is_null() {
                    indices.add(position).write(index.unwrap_or(FI_ADDR_UNSPEC));
                }
                if flags & FI_SYNC_ERR != 0 && !errors.is_null() {
                    errors.add(position).write(index.err().map_or(0, |errno| errno.0));
                }
            }
        }
        Ok(inserted)
    }) as c_int
}

unsafe extern "C" fn remove(vector: Fid, indices: *const u64, len: usize, flags: u64) -> c_int {
    status(|| {
        Errno::BADFLAGS.unless(flags == 0)?;
        // SAFETY: the contract.
        let (key, indices) = (vector.key(FI_CLASS_AV)?, unsafe { array(indices, len) }?);
        let mut objects = lock();
        indices.iter().try_for_each(|&index| objects.bindable.vectors[key].remove(index))
    })
}

unsafe extern "C" fn lookup(
    vector: Fid,
    index: u64,
    into: *mut u8,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        let address = encode(lock().bindable.vectors[vector.key(FI_CLASS_AV)?].lookup(index)?);
        let room = std::mem::replace(required(len)?, size_of::<RawAddress>());
        // SAFETY: the contract.
        unsafe { copy_out(address.as_flattened(), into, room) };
        Ok(())
    })
}

unsafe extern "C" fn straddr(
    _: Fid,
    address: Option<&RawAddress>,
    into: *mut c_char,
    len: Option<&mut usize>,
) -> *const c_char {
    let (Some(Ok(address)), Some(len)) = (address.copied().map(decode), len) else {
        return std::ptr::null();
    };
    let text = format!("senic://{address}");
    // SAFETY: the contract.
    unsafe { copy_text(&text, into, std::mem::replace(len, text.len() + 1)) };
    into
}
