//! The provider's dealings with senicd: two requests on the control socket, and the application's
//! side of an endpoint's shared memory.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use senic_ipc::control::{Connection, EndpointInfo, Reply, Request, socket_path};
use senic_ipc::{Doorbell, ForkGuard, Half, HalfHints, Region, Ring};
use senic_messaging::Rings;
use senic_wire::{ChannelState, End, Offset};

/// How long the daemon may take to answer. Every libfabric program on the node asks it, so a daemon
/// that is stuck must not hang them.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

fn ask(request: &Request) -> io::Result<(Reply, Vec<OwnedFd>)> {
    let connection = Connection::to_daemon(&socket_path(), request)?;
    connection.reply_within(REPLY_TIMEOUT).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => {
            io::Error::new(io::ErrorKind::TimedOut, "senicd does not answer")
        }
        _ => error,
    })
}

/// Succeeds if a daemon runs that has endpoints.
pub(crate) fn probe() -> io::Result<()> {
    ask(&Request::ProbeEndpoints).map(drop)
}

/// What one endpoint shares with the daemon. Dropping it closes the doorbell, and so the endpoint.
pub(crate) struct Attachment {
    pub(crate) info: EndpointInfo,
    pub(crate) region: Region,
    pub(crate) doorbell: Doorbell,
    pub(crate) fork_guard: ForkGuard,
}

impl Attachment {
    /// Asks the daemon for a new endpoint.
    pub(crate) fn open() -> io::Result<Self> {
        let (reply, files) = ask(&Request::OpenEndpoint)?;
        let (Reply::Endpoint(info), Ok([memory, doorbell])) = (reply, <[_; 2]>::try_from(files))
        else {
            return Err(io::Error::other(
                "senicd's answer lacks the endpoint's descriptors; check `ulimit -n`",
            ));
        };
        let (region, fork_guard) = (Region::open(&memory)?, ForkGuard::this_process()?);
        Ok(Self { info, region, doorbell: doorbell.into(), fork_guard })
    }

    /// The hints about the process's waits. They are all a reader's, whatever it waits for.
    #[inline]
    pub(crate) fn hints(&self) -> &HalfHints {
        self.region.hints().of(Half::Reader)
    }

    /// The value of `freed` from which half of the send ring is empty.
    pub(crate) fn half_free(&self) -> Offset {
        let (written, _) = self.region.control_block().application();
        Offset(written.0.saturating_sub(self.region.window().bytes() as u64 / 2))
    }

    /// Whether the send ring has records that the daemon has not taken.
    pub(crate) fn has_untaken_records(&self) -> bool {
        let control_block = self.region.control_block();
        control_block.progress().freed < control_block.application().0
    }

    /// Tells the daemon that the endpoint closes on purpose, so that partners do not hear of a
    /// death.
    pub(crate) fn end_stream(&self) {
        let end = Some(End { at: Offset(0), complete: true });
        self.region.control_block().set_flags(ChannelState { end, ..Default::default() });
        self.notify();
    }

    /// Rings the doorbell if the worker has parked the endpoint.
    #[inline]
    fn notify(&self) {
        if self.region.control_block().take_worker_wake_request() {
            self.doorbell.ring();
        }
    }
}

/// An endpoint's rings. A thread that sleeps on the doorbell shares the attachment meanwhile.
pub(crate) struct SharedRings(pub(crate) Arc<Attachment>);

impl Rings for SharedRings {
    #[inline]
    fn capacity(&self) -> usize {
        self.0.region.window().bytes()
    }

    #[inline]
    fn filled(&self) -> Offset {
        self.0.region.control_block().progress().filled
    }

    #[inline]
    fn freed(&self) -> Offset {
        self.0.region.control_block().progress().freed
    }

    #[inline]
    fn read(&self, at: Offset, into: &mut [u8]) {
        self.0.region.read(Ring::Receive, at, into);
    }

    #[inline]
    fn write(&self, at: Offset, bytes: &[u8]) {
        self.0.region.write(Ring::Send, at, bytes);
    }

    #[inline]
    fn publish(&self, written: Offset, consumed: Offset) {
        let control_block = self.0.region.control_block();
        control_block.set_written(written);
        control_block.set_consumed(consumed);
        self.0.hints().set_next_message(consumed);
        self.0.notify();
    }
}
