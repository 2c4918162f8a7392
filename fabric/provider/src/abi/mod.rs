//! The part of libfabric's binary interface that this provider uses, under libfabric's own names.
//!
//! The layouts are those of libfabric 1.17. Later releases only append fields and table slots, so a
//! struct here may be a prefix of the real one: it is read and written in place, and never
//! allocated for libfabric. A table says in its `size` how many slots it has.

mod attributes;
mod constants;
mod tables;
mod transfers;

pub(crate) use attributes::*;
pub(crate) use constants::*;
pub(crate) use tables::*;
pub(crate) use transfers::*;
