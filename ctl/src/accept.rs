//! Accepts channels, for the commands that listen.

use std::io;
use std::time::Duration;

use senic::{Channel, Client, Listener};

use crate::daemon::print_notice;

/// The pause after a failed accept, and between attempts to reach a daemon that has stopped.
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Listens on a port for the peers in `from`, or for all peers if `from` is empty.
pub(crate) fn listen(client: &Client, port: u16, from: &[String]) -> io::Result<Listener> {
    if from.is_empty() { client.listen(port) } else { client.listen_from(port, from) }
}

/// Like [`listen`], and yields the channels that come, also across a restart of the daemon.
pub(crate) fn for_ever(
    client: &Client,
    port: u16,
    from: &[String],
) -> io::Result<impl Iterator<Item = Channel>> {
    let (mut listener, mut pause) = (listen(client, port, from)?, pause_after_error());
    let attempt = move || {
        let accepted = listener.accept().map_err(&mut pause).ok();
        if accepted.is_none()
            && let Ok(new) = listen(client, port, from)
        {
            listener = new;
        }
        accepted
    };
    Ok(std::iter::repeat_with(attempt).flatten())
}

/// Returns a function that prints an error unless it is of the same kind as the previous one, and then
/// pauses.
pub(crate) fn pause_after_error() -> impl FnMut(io::Error) {
    let mut last_kind = None;
    move |error| {
        if last_kind.replace(error.kind()) != Some(error.kind()) {
            print_notice(error);
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}
