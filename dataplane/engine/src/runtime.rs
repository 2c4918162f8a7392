//! What an engine's threads share: their message queues, and the means to wake each other.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::mpsc::Sender;
use std::sync::{Arc, RwLock};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;
use rustix::event::epoll;
use senic_ipc::control::Connection;
use senic_transport::{ControlToWorker, Instant, TRUNK_OWNER, Wakeups};
use senic_wire::WorkerId;

use crate::caller::Identifier;
use crate::clock::Clock;
use crate::messages::{ToControl, ToMux, ToWorker};
use crate::rings::SharedRings;
use crate::waker::Waker;

/// Packets to send are dropped for a worker that is this many messages behind.
const LONGEST_BACKLOG: usize = 1 << 14;

pub(crate) struct Runtime {
    pub(crate) clock: Clock,
    pub(crate) workers: Vec<WorkerHandle>,
    pub(crate) control_waker: Waker,
    to_control: Sender<ToControl>,
    identifier: Identifier,
    /// A thread holds this for reading while it accepts a connection, and a hand-over for writing.
    pub(crate) accept_lock: Arc<RwLock<()>>,
    /// The control thread has ended, and the workers are to follow.
    pub(crate) stopping: AtomicBool,
}

/// What other threads hold of one worker.
pub(crate) struct WorkerHandle {
    pub(crate) waker: Waker,
    /// An epoll set of the doorbells of the worker's channels and endpoints. The key is a
    /// channel's id or an endpoint's number.
    pub(crate) doorbells: OwnedFd,
    pub(crate) inbox: SegQueue<ToWorker>,
    /// How long the worker has spent so far in turns that had work.
    pub(crate) busy_nanos: CachePadded<AtomicU64>,
    sleeping: AtomicBool,
}

impl Runtime {
    pub(crate) fn new(workers: usize, to_control: Sender<ToControl>) -> io::Result<Self> {
        let handle = |_| {
            Ok(WorkerHandle {
                waker: Waker::new()?,
                doorbells: epoll::create(epoll::CreateFlags::CLOEXEC)?,
                inbox: SegQueue::new(),
                busy_nanos: CachePadded::default(),
                sleeping: false.into(),
            })
        };
        Ok(Self {
            clock: Clock::start(),
            workers: (0..workers).map(handle).collect::<io::Result<_>>()?,
            control_waker: Waker::new()?,
            to_control,
            identifier: Identifier::default(),
            accept_lock: Arc::default(),
            stopping: false.into(),
        })
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.clock.now()
    }

    #[inline]
    pub(crate) fn wake(&self, wakeups: Wakeups) {
        wakeups.workers().for_each(|worker| self.workers[worker.0].wake());
        if wakeups.control {
            self.control_waker.wake();
        }
    }

    pub(crate) fn send_to_worker(&self, worker: WorkerId, message: ToWorker) {
        self.workers[worker.0].inbox.push(message);
        self.workers[worker.0].wake();
    }

    pub(crate) fn send_to_mux(&self, message: ToMux) {
        self.send_to_worker(TRUNK_OWNER, ToWorker::Mux(message));
    }

    pub(crate) fn send_to_all_workers(&self, message: impl Fn() -> ToWorker) {
        (0..self.workers.len()).for_each(|worker| self.send_to_worker(WorkerId(worker), message()));
    }

    /// Queues a batch of the transport's messages, and then wakes their workers.
    pub(crate) fn forward(
        &self,
        messages: impl Iterator<Item = (WorkerId, ControlToWorker<SharedRings>)>,
    ) {
        for (worker, message) in messages {
            let inbox = &self.workers[worker.0].inbox;
            if !matches!(message, ControlToWorker::Send(..)) || inbox.len() < LONGEST_BACKLOG {
                inbox.push(ToWorker::Transport(message));
            }
        }
        self.workers.iter().filter(|worker| !worker.inbox.is_empty()).for_each(WorkerHandle::wake);
    }

    /// Finds out who a client is, and hands it to the control thread.
    pub(crate) fn serve(&self, connection: Connection) -> io::Result<()> {
        let caller = self.identifier.caller_of(self.now(), &connection)?;
        self.send_to_control([ToControl::Client(connection, caller)]);
        Ok(())
    }

    /// After the control thread has ended, the messages are dropped, and any client with them.
    #[inline]
    pub(crate) fn send_to_control(&self, messages: impl IntoIterator<Item = ToControl>) {
        if messages.into_iter().filter_map(|message| self.to_control.send(message).ok()).count() > 0
        {
            self.control_waker.wake();
        }
    }
}

/// These use the same two fences as a channel's control block. The worker says that it sleeps and then
/// looks for work, and a waker leaves work and then looks whether the worker sleeps.
impl WorkerHandle {
    pub(crate) fn wake(&self) {
        fence(SeqCst);
        if self.sleeping.load(Relaxed) && self.sleeping.swap(false, Relaxed) {
            self.waker.wake();
        }
    }

    pub(crate) fn set_sleeping(&self, sleeping: bool) {
        self.sleeping.swap(sleeping, Relaxed);
        fence(SeqCst);
    }
}
