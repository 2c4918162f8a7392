//! A channel whose application is the tunnel. It carries packets from its opener.

use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use senic_ipc::{Region, Ring};
use senic_wire::tunnel::{HEAD_LEN, MAX_MESSAGE, Packet};
use senic_wire::{ChannelId, DropReason, Name, PREFIX_LEN, Progress, Window};

use super::Owners;

thread_local! {
    /// The ducts whose home this thread is, and that have news.
    pub(super) static ARRIVALS: RefCell<Vec<ChannelId>> = const { RefCell::new(Vec::new()) };
}

/// Only its home worker uses it, as both the application and the worker.
pub(crate) struct Duct {
    pub(crate) peer: Name,
    pub(crate) region: Region,
    /// Set before its home hears of it.
    pub(crate) id: OnceLock<ChannelId>,
    pub(crate) gone: AtomicBool,
}

impl Duct {
    pub(crate) fn new(peer: Name, window: Window) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            peer,
            region: Region::private(window)?,
            id: OnceLock::new(),
            gone: false.into(),
        }))
    }

    #[inline]
    pub(crate) fn on_progress(&self, progress: Progress) {
        let consumed = self.region.board().application().1.consumed;
        if progress.filled > consumed || progress.peer.gone {
            ARRIVALS.with_borrow_mut(|arrivals| arrivals.extend(self.id.get()));
        }
    }

    /// Gives the kernel the next packet, if that is whole.
    #[inline]
    pub(super) fn deliver(
        &self,
        tun: BorrowedFd,
        owners: &Owners,
    ) -> Option<Result<(), DropReason>> {
        let board = self.region.board();
        let (Progress { filled, peer, .. }, at) =
            (board.progress(), board.application().1.consumed);
        let mut bytes = [0; PREFIX_LEN + HEAD_LEN];
        let known = bytes.len().min(filled - at);
        self.region.read(Ring::Receive, at, &mut bytes[..known]);
        let (&prefix, head) = bytes.split_first_chunk()?;
        let len = u32::from_be_bytes(prefix) as usize;
        if known < PREFIX_LEN || len > MAX_MESSAGE || filled - at < PREFIX_LEN + len {
            self.gone.fetch_or(peer.gone || len > MAX_MESSAGE, Relaxed);
            return None;
        }
        let outcome = Packet::parse(&head[..len.min(HEAD_LEN)], len).and_then(|packet| {
            if owners.find(packet.source) != Some(&self.peer) {
                return Err(DropReason::TunnelWrongSource);
            }
            self.region
                .write_to(tun, Ring::Receive, at + PREFIX_LEN, len)
                .or(Err(DropReason::TunnelMalformed))
        });
        board.set_consumed(at + PREFIX_LEN + len);
        Some(outcome)
    }
}
