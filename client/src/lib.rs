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
//! let mut text = String::new();
//! channel.read_to_string(&mut text)?;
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
//!
//! Calls block, unless a [timeout](Reader::set_timeout) is set or they are made
//! [non-blocking](Reader::set_nonblocking). The feature `tokio` adds the module of that name.

#![warn(missing_docs)]

mod c;
mod channel;
mod client;
mod driver;
mod endpoint;
mod interrupt;
mod options;
mod reader;
#[cfg(feature = "tokio")]
pub mod tokio;
mod writer;

pub use channel::Channel;
pub use client::{Client, Connecting, Listener, Node};
#[doc(hidden)]
pub use driver::Driver;
pub use options::{Class, Options, Protection};
pub use reader::Reader;
pub use writer::Writer;
