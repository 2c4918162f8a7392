//! Descriptors: the C structs that stand for objects, and the calls that every class has.

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, offset_of};

use super::{required, status, unsupported};
use crate::abi::*;
use crate::error::{Errno, Result};
use crate::objects::{self, lock};

/// A pointer to a descriptor. Only C can make one from anything but [`Fid::new`], so by the
/// contract it is null, or points to an open descriptor of some provider.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Fid(*mut fid);

/// The allocation behind one of this provider's descriptors. The application has a pointer to
/// `descriptor`, and what precedes that is the same for every class.
#[repr(C)]
struct Allocation<T> {
    /// The object's key in its class's table.
    key: usize,
    /// Frees the allocation, whose type only this function knows.
    free: unsafe fn(*mut Allocation<()>),
    descriptor: fid_with<T>,
}

static OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close,
    bind,
    control,
    ops_open: unsupported,
    tostr: unsupported,
    ops_set: unsupported,
};

impl Fid {
    /// Makes the descriptor of the object that has `key`. `fields` follow the common ones.
    pub(super) fn new<T>(fclass: usize, key: usize, context: Context, fields: T) -> Self {
        const { assert!(align_of::<T>() <= align_of::<fid>()) };
        let free = |allocation: *mut Allocation<()>| {
            // SAFETY: `close` calls this once, with the pointer that `into_raw` returns below.
            drop(unsafe { Box::from_raw(allocation.cast::<Allocation<T>>()) });
        };
        let descriptor = fid_with { fid: fid { fclass, context, ops: &OPS }, fields };
        let allocation = Box::into_raw(Box::new(Allocation { key, free, descriptor }));
        Self(allocation.wrapping_byte_add(offset_of!(Allocation<T>, descriptor)).cast())
    }

    #[inline]
    fn allocation(self) -> *mut Allocation<()> {
        self.0.wrapping_byte_sub(offset_of!(Allocation<()>, descriptor)).cast()
    }

    /// The object's class and key. Fails unless the descriptor is one of this provider's.
    #[inline]
    fn object(self) -> Result<(usize, usize)> {
        // SAFETY: the pointer is null, or points to a descriptor.
        let fid { fclass, ops, .. } = required(unsafe { self.0.as_ref() })?;
        Errno::INVAL.unless(std::ptr::eq(*ops, &OPS))?;
        // SAFETY: only `new` makes descriptors with this table, each inside an allocation.
        Ok((*fclass, unsafe { (*self.allocation()).key }))
    }

    /// The object's key. Fails unless it is one of this provider's, and of this class.
    #[inline]
    pub(super) fn key(self, class: usize) -> Result<usize> {
        let (actual, key) = self.object()?;
        Errno::INVAL.unless(actual == class).map(|()| key)
    }
}

/// Opens an object, and hands its descriptor to the application.
pub(super) fn open(out: Out<Fid>, body: impl FnOnce() -> Result<Fid>) -> c_int {
    status(|| {
        let out = required(out)?;
        *out = MaybeUninit::new(body()?);
        Ok(())
    })
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    status(|| {
        let (class, key) = fid.object()?;
        objects::close(class, key)?;
        // SAFETY: `object` has shown that the descriptor is ours, and by the contract it is not
        // used again.
        unsafe { ((*fid.allocation()).free)(fid.allocation()) };
        Ok(())
    })
}

extern "C" fn bind(fid: Fid, to: Fid, flags: u64) -> c_int {
    status(|| match (fid.object()?, to.object()?) {
        ((FI_CLASS_EP, endpoint), (class, key)) => lock().bind(endpoint, class, key, flags),
        // A region serves all endpoints of its domain.
        ((FI_CLASS_MR, _), (FI_CLASS_EP, _)) => Ok(()),
        // With `FI_REG_MR`, registrations would have to end in events.
        ((FI_CLASS_DOMAIN, _), (FI_CLASS_EQ, _)) => Errno::NOSYS.unless(flags == 0),
        _ => Err(Errno::NOSYS),
    })
}

unsafe extern "C" fn control(fid: Fid, command: c_int, argument: *mut c_void) -> c_int {
    status(|| match (fid.object()?, command) {
        ((FI_CLASS_EP, key), FI_ENABLE) => lock().enable(key),
        ((FI_CLASS_MR, _), FI_ENABLE) => Ok(()),
        ((FI_CLASS_EP, key), FI_GETOPSFLAG | FI_SETOPSFLAG) => {
            // SAFETY: by the contract, the argument of these commands is a `uint64_t`.
            let flags = required(unsafe { argument.cast::<u64>().as_mut() })?;
            let mut objects = lock();
            let (defaults, allowed) = objects.endpoints[key].op_flags(*flags)?;
            if command == FI_GETOPSFLAG {
                *flags = *defaults;
            } else {
                Errno::BADFLAGS.unless(*flags & !(allowed | FI_SEND | FI_RECV) == 0)?;
                *defaults = *flags & allowed;
            }
            Ok(())
        }
        _ => Err(Errno::NOSYS),
    })
}
