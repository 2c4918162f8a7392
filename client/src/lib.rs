//! Encrypted channels to other nodes, over all of their NICs at once.
//!
//! A [`Channel`] is reliable and ordered in both directions, like a TCP connection. Its bytes
//! travel through memory shared with the local `senicd`, with no system call while both are busy.
//!
//! ```no_run
//! use std::io::{Read, Write};
//!
//! # fn main() -> std::io::Result<()> {
//! // On node b:
//! let mut channel = senic::Client::default().listen(9000)?.accept()?;
//! let mut greeting = String::new();
//! channel.read_to_string(&mut greeting)?;
//!
//! // On node a:
//! let mut channel = senic::Client::default().connect("b", 9000)?;
//! channel.write_all(b"hello")?;
//! channel.finish()?;
//! # Ok(())
//! # }
//! ```
//!
//! A stream ends cleanly only by [`Channel::shutdown`] or [`Channel::finish`]. If its writer is
//! dropped or dies before that, the reader gets what was written and then an error. So a stream
//! that was cut off is never mistaken for a whole one.

#![warn(missing_docs)]

mod channel;
mod client;
mod driver;
mod endpoint;
mod reader;
mod writer;

pub use channel::Channel;
pub use client::{Class, Client, Listener, Options, Protection};
#[doc(hidden)]
pub use driver::Driver;
pub use reader::Reader;
pub use writer::Writer;
