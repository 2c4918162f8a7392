//! The C functions that open channels, listen and accept.

use std::ffi::{OsStr, c_char, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use super::channel::senic_channel;
use super::error::{return_count, status};
use super::{handle, null_pointer, output, parse_timeout, release, string};
use crate::{Class, Client, Listener, Options, Protection};

/// The channel is sent before bulk channels, and on the fastest path.
pub const SENIC_LATENCY: u32 = 1;
/// Every byte is sent on two paths.
pub const SENIC_REDUNDANT: u32 = 2;
/// Nothing is resent. A message arrives whole or not at all.
pub const SENIC_UNRELIABLE: u32 = 4;
/// The bytes are tamper-proof, but readable on the wire.
pub const SENIC_AUTHENTICATE: u32 = 8;
/// The opening, and every later wait on the channel, returns `SENIC_E_INTERRUPTED` when a signal's
/// handler runs on the waiting thread, even with `SA_RESTART`. That counts as a timeout does for what the
/// call has done. Such waits sleep without spinning first, which makes a round trip slower.
pub const SENIC_INTERRUPTIBLE: u32 = 16;

/// Options for one channel. Zero is the default for each, so start from `{0}`.
#[repr(C)]
pub struct senic_options {
    /// Bytes that can be in flight or unread in each direction.
    window: u64,
    /// The name of a group of rails in the configuration, or NULL for all rails.
    group: *const c_char,
    /// Any of `SENIC_LATENCY`, `SENIC_REDUNDANT`, `SENIC_UNRELIABLE`, `SENIC_AUTHENTICATE` and
    /// `SENIC_INTERRUPTIBLE`.
    flags: u32,
    /// How long to wait for a peer that does not answer. The default is 8 s.
    timeout_ms: u32,
    /// Must be zero.
    reserved: [u64; 4],
}

/// Listens on a port for incoming channels.
pub struct senic_listener(Listener);

pub(super) unsafe fn client(socket: *const c_char) -> Client {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { string(socket) }
        .map_or_else(Client::default, |path| Client::new(OsStr::from_bytes(path.to_bytes())))
}

unsafe fn options(given: &senic_options) -> io::Result<Options> {
    if given.flags >= 2 * SENIC_INTERRUPTIBLE || given.reserved != [0; 4] {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "the options have an unknown flag or field",
        ));
    }
    let has = |flag| given.flags & flag != 0;
    let mut options = Options::default()
        .class(if has(SENIC_LATENCY) { Class::Latency } else { Class::Bulk })
        .protection(if has(SENIC_AUTHENTICATE) {
            Protection::Authenticate
        } else {
            Protection::Encrypt
        })
        .interruptible(has(SENIC_INTERRUPTIBLE))
        .redundant(has(SENIC_REDUNDANT))
        .unreliable(has(SENIC_UNRELIABLE));
    if given.window > 0 {
        options = options.window(given.window);
    }
    if given.timeout_ms > 0 {
        options = options.timeout(Duration::from_millis(given.timeout_ms.into()));
    }
    // SAFETY: the C caller passes pointers that are null or valid.
    Ok(unsafe { string(given.group) }
        .into_iter()
        .fold(options, |options, group| options.group(&group.to_string_lossy())))
}

/// Opens a channel to a port on a peer, or on this node. `socket` is the path of the daemon's control socket; NULL
/// means `$SENIC_SOCKET`, or else the default path. `choices` may be NULL for the default options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_connect(
    socket: *const c_char,
    peer: *const c_char,
    port: u16,
    choices: *const senic_options,
    channel: *mut *mut senic_channel,
) -> c_int {
    status(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (client, peer, choices, channel) = unsafe {
            (
                client(socket),
                string(peer),
                choices.as_ref().map(|given| options(given)),
                output(channel)?,
            )
        };
        let peer = peer.ok_or_else(null_pointer)?.to_string_lossy();
        channel.write(senic_channel::new(client.connect_with(
            &peer,
            port,
            &choices.transpose()?.unwrap_or_default(),
        )?));
        Ok(())
    })
}

/// Listens on a port for channels from the peer named `from`, or from any peer if `from` is NULL.
/// `socket` is as for `senic_connect`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_listen(
    socket: *const c_char,
    port: u16,
    from: *const c_char,
    listener: *mut *mut senic_listener,
) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { listen(socket, Some(port), from, listener) }
}

/// Like `senic_listen`, on a free port that `senic_listener_port` then tells. To `senic_listen`, 0 is a
/// port like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_listen_any(
    socket: *const c_char,
    from: *const c_char,
    listener: *mut *mut senic_listener,
) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { listen(socket, None, from, listener) }
}

unsafe fn listen(
    socket: *const c_char,
    port: Option<u16>,
    from: *const c_char,
    listener: *mut *mut senic_listener,
) -> c_int {
    status(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (client, from, listener) = unsafe { (client(socket), string(from), output(listener)?) };
        let new = client.listen_with(port, from.map(|peer| vec![peer.to_string_lossy().into()]))?;
        listener.write(Box::into_raw(Box::new(senic_listener(new))));
        Ok(())
    })
}

/// Returns the listener's port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_listener_port(listener: *mut senic_listener) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    return_count(|| Ok(unsafe { handle(listener) }?.0.port().into())) as c_int
}

/// Accepts the next channel. As for `poll`, a timeout of -1 waits for ever, and 0 not at all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_accept(
    listener: *mut senic_listener,
    timeout_ms: c_int,
    channel: *mut *mut senic_channel,
) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { accept(listener, timeout_ms, false, channel) }
}

/// Like `senic_accept`, but the wait and the channel are as with `SENIC_INTERRUPTIBLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_accept_interruptible(
    listener: *mut senic_listener,
    timeout_ms: c_int,
    channel: *mut *mut senic_channel,
) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { accept(listener, timeout_ms, true, channel) }
}

unsafe fn accept(
    listener: *mut senic_listener,
    timeout_ms: c_int,
    interruptible: bool,
    channel: *mut *mut senic_channel,
) -> c_int {
    status(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (listener, channel) = unsafe { (handle(listener)?, output(channel)?) };
        let accepted = listener.0.accept_within(parse_timeout(timeout_ms), interruptible)?;
        channel.write(senic_channel::new(accepted));
        Ok(())
    })
}

/// Returns a descriptor that is readable while a channel waits to be accepted. Do not close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_listener_fd(listener: *mut senic_listener) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    return_count(|| Ok(unsafe { handle(listener) }?.0.as_fd().as_raw_fd() as usize)) as c_int
}

/// Frees the port and the listener, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_listener_close(listener: *mut senic_listener) {
    // SAFETY: the handle came from `Box::into_raw`, and is not used again.
    unsafe { release(listener) }
}
