//! Borrows the bytes of any contiguous Python buffer, whatever the type of its items, as `socket` does.

#![expect(unsafe_code, reason = "calls Python's buffer protocol")]

use std::ffi::c_int;

use pyo3::ffi::{self, PyBUF_SIMPLE, PyBUF_WRITABLE};
use pyo3::prelude::*;

/// Calls `job` with the bytes of `object`.
pub(crate) fn read<T>(
    object: &Bound<PyAny>,
    job: impl FnOnce(&[u8]) -> PyResult<T>,
) -> PyResult<T> {
    // SAFETY: the bytes stay in place during the call. As with a socket, the program must not change them
    // meanwhile. If it does, only their copy is affected, since they are not interpreted.
    with_view(object, PyBUF_SIMPLE, |bytes| job(unsafe { &*bytes }))
}

/// Calls `job` with the bytes of `object`, which must be writable.
pub(crate) fn write<T>(
    object: &Bound<PyAny>,
    job: impl FnOnce(&mut [u8]) -> PyResult<T>,
) -> PyResult<T> {
    // SAFETY: as in `read`, and the object has granted writing.
    with_view(object, PyBUF_WRITABLE, |bytes| job(unsafe { &mut *bytes }))
}

/// The object can neither move nor free its bytes until `job` returns.
fn with_view<T>(
    object: &Bound<PyAny>,
    flags: c_int,
    job: impl FnOnce(*mut [u8]) -> PyResult<T>,
) -> PyResult<T> {
    let mut view = ffi::Py_buffer::new();
    // SAFETY: a `Bound` proves that this thread is attached, and `view` does not move until it is released.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut view, flags) } != 0 {
        return Err(PyErr::fetch(object.py()));
    }
    // The pointer of an empty buffer may be null.
    let start = if view.len == 0 { std::ptr::dangling_mut() } else { view.buf.cast() };
    let outcome = job(std::ptr::slice_from_raw_parts_mut(start, view.len.cast_unsigned()));
    // SAFETY: the view was filled above, and the thread is attached again.
    unsafe { ffi::PyBuffer_Release(&raw mut view) };
    outcome
}
