//! An endpoint: its messaging state, its settings, and what it waits for from the daemon.

use std::sync::Arc;

use senic_messaging::{Cause, Host, Rings};
use senic_wire::Offset;

use crate::abi::*;
use crate::daemon::{Attachment, SharedRings};
use crate::entry::Memory;
use crate::error::{Errno, Result};
use crate::offer::{Attributes, RX_OP_FLAGS, TX_OP_FLAGS};
use crate::regions::RegionTable;
use crate::reporting::{Bindings, Pending};

/// The default of `FI_OPT_MIN_MULTI_RECV`, in bytes. It is that of libfabric's `tcp` and `ofi_rxm`.
const MIN_MULTI_RECV: usize = 16 << 10;

/// The types with which the provider runs a messaging endpoint.
pub(crate) struct Provider;

impl Host for Provider {
    type Rings = SharedRings;
    type Buffer = Memory;
    type Context = Pending;
}

pub(crate) type Messaging = senic_messaging::Endpoint<Provider>;

pub(crate) struct Endpoint {
    pub(crate) domain: usize,
    pub(crate) messaging: Messaging,
    pub(crate) bindings: Bindings,
    pub(crate) is_enabled: bool,
    /// The flags of the calls that take none.
    pub(crate) tx_op_flags: u64,
    pub(crate) rx_op_flags: u64,
    pub(crate) min_multi_recv: usize,
    /// The value of `freed` at which an operation that found the send ring full can be tried again.
    pub(crate) retry_at: Option<Offset>,
    /// The daemon has gone, and every operation has failed.
    has_failed: bool,
}

impl Endpoint {
    pub(crate) fn new(domain: usize, attachment: Attachment, attributes: &Attributes) -> Self {
        let address = attachment.info.address;
        Self {
            domain,
            messaging: Messaging::new(address, SharedRings(attachment.into())),
            bindings: Bindings::new(address, attributes.caps | attributes.rx.caps),
            is_enabled: false,
            tx_op_flags: attributes.tx.op_flags & TX_OP_FLAGS,
            rx_op_flags: attributes.rx.op_flags & RX_OP_FLAGS,
            min_multi_recv: MIN_MULTI_RECV,
            retry_at: None,
            has_failed: false,
        }
    }

    #[inline]
    pub(crate) fn attachment(&self) -> &Arc<Attachment> {
        &self.messaging.rings().0
    }

    /// Whether operations may be started. The child of a `fork` has its parent's endpoints, and
    /// must keep off their rings.
    #[inline]
    pub(crate) fn is_usable(&self) -> bool {
        self.is_enabled && self.attachment().fork_guard.is_this_process()
    }

    /// Whether the daemon may still have something for the endpoint.
    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.is_usable() && !self.has_failed
    }

    /// The default flags for the direction that `flags` names, and their mask.
    pub(crate) fn op_flags(&mut self, flags: u64) -> Result<(&mut u64, u64)> {
        match flags & (FI_SEND | FI_RECV) {
            FI_SEND => Ok((&mut self.tx_op_flags, TX_OP_FLAGS)),
            FI_RECV => Ok((&mut self.rx_op_flags, RX_OP_FLAGS)),
            _ => Err(Errno::INVAL),
        }
    }

    /// Reads what has arrived and sends what can be sent. Returns whether anything has changed.
    #[inline]
    pub(crate) fn progress(&mut self, regions: &RegionTable) -> bool {
        if !self.is_running() {
            return false;
        }
        if self.attachment().region.control_block().progress().fault.is_some() {
            self.fail(regions);
            return true;
        }
        let may_retry = self.retry_at.take_if(|at| *at <= self.messaging.rings().freed());
        self.messaging.progress(regions) || may_retry.is_some()
    }

    /// Takes what the daemon has left in the receive ring, and then fails all operations.
    #[cold]
    pub(crate) fn fail(&mut self, regions: &RegionTable) {
        while self.messaging.progress(regions) {}
        self.messaging.fail(Cause::Stopped);
        self.has_failed = true;
    }

    /// The values of `filled` and `freed` at which there is more to do, in the order of
    /// [`Half`](senic_ipc::Half).
    #[inline]
    pub(crate) fn wake_at(&self) -> [Option<Offset>; 2] {
        let (filled, freed) = self.messaging.wake_at();
        [Some(filled), freed.into_iter().chain(self.retry_at).min()]
    }

    /// Whether [`progress`](Self::progress) has something to do.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        let progress = self.attachment().region.control_block().progress();
        let mut counters = self.wake_at().into_iter().zip([progress.filled, progress.freed]);
        progress.fault.is_some() || counters.any(|(at, now)| at.is_some_and(|at| at <= now))
    }
}
