//! `libsenic_fi.so`: the libfabric provider `senic`. One binary loads into libfabric 1.17 and 2.x,
//! and exports one symbol, `fi_prov_ini`.
//!
//! The provider has reliable unconnected endpoints (`FI_EP_RDM`) with manual progress. Each is a
//! [`senic_messaging::Endpoint`] on rings that it shares with senicd.
//!
//! - [`abi`] declares libfabric's structs, and [`entry`] fills its tables of functions. Only
//!   `entry` has `unsafe` code: it checks the arguments, and turns pointers into keys and buffers.
//! - [`offer`] answers `fi_getinfo`.
//! - [`objects`] holds all that the application has opened, under one lock, which makes every
//!   threading level safe.
//! - [`transmit`] and [`receive`] start operations, [`progress`] runs them, and [`reporting`] turns
//!   their outcomes into the completions that [`reading`] hands out.
//! - [`waiting`] spins, yields or sleeps when there is nothing to read, as [`pacing`] decides.

mod abi;
mod address_vector;
mod completions;
mod daemon;
mod endpoint;
mod entry;
mod error;
mod objects;
mod offer;
mod pacing;
mod progress;
mod reading;
mod receive;
mod regions;
mod reporting;
mod sleep;
mod transmit;
mod waiting;
