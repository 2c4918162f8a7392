//! What an engine's threads share: a clock, and the means to wake each other.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::mpsc::Sender;
use std::time::Duration;

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;
use rustix::event::{EventfdFlags, epoll, eventfd};
use senic_ipc::control::Connection;
use senic_nic::{Guard, Rail};
use senic_transport::{Instant, Wakes};
use senic_wire::{RailId, WorkerId};

use crate::caller::Caller;
use crate::tunnel::{Duct, Plan, Tunnel};

/// For the control thread.
pub(crate) enum Order {
    Serve(Connection, Caller),
    Reload,
    /// For the tunnel, with this home.
    Open(WorkerId, Arc<Duct>),
    /// A worker has finished with it, and must not spend time on freeing it.
    Dispose(#[expect(dead_code, reason = "it is only dropped")] Arc<dyn Send + Sync>),
    Stop,
}

/// For a worker.
pub(crate) enum Delivery {
    Rail(RailId, Rail),
    /// It is to give the rail back.
    Recall(RailId, Sender<Rail>),
    /// For that shard's port.
    Guard(RailId, usize, Arc<Guard>),
    /// An Ethernet frame to send on an `xdp` rail.
    Frame(RailId, Vec<u8>),
    Spin(Duration),
    Tunnel(Box<Tunnel>),
    TunnelPlan(Arc<Plan>),
}

pub(crate) struct Crew {
    epoch: std::time::Instant,
    pub(crate) workers: Vec<Berth>,
    pub(crate) control: Alarm,
    orders: Sender<Order>,
    /// The control thread has ended, and the workers are to follow.
    pub(crate) stopping: AtomicBool,
}

/// Where a worker sleeps.
pub(crate) struct Berth {
    pub(crate) alarm: Alarm,
    /// An epoll set of its channels' bells, keyed by channel id.
    pub(crate) bells: OwnedFd,
    pub(crate) deliveries: SegQueue<Delivery>,
    /// Its time so far in turns that had work.
    pub(crate) busy_nanos: CachePadded<AtomicU64>,
    sleeping: AtomicBool,
}

/// An eventfd.
pub(crate) struct Alarm(pub(crate) OwnedFd);

impl Crew {
    pub(crate) fn new(workers: usize, orders: Sender<Order>) -> io::Result<Self> {
        let berth = |_| {
            let bells = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            Ok(Berth {
                alarm: Alarm::new()?,
                bells,
                deliveries: SegQueue::new(),
                busy_nanos: CachePadded::default(),
                sleeping: false.into(),
            })
        };
        Ok(Self {
            epoch: std::time::Instant::now(),
            workers: (0..workers).map(berth).collect::<io::Result<_>>()?,
            control: Alarm::new()?,
            orders,
            stopping: false.into(),
        })
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        Instant(0) + self.epoch.elapsed()
    }

    #[inline]
    pub(crate) fn wake(&self, wakes: Wakes) {
        wakes.workers().for_each(|worker| self.workers[worker.0].wake());
        if wakes.control {
            self.control.sound();
        }
    }

    pub(crate) fn deliver(&self, worker: WorkerId, delivery: Delivery) {
        self.workers[worker.0].deliveries.push(delivery);
        self.workers[worker.0].wake();
    }

    pub(crate) fn serve(&self, connection: Connection) -> io::Result<()> {
        Caller::of(&connection).map(|caller| self.order(Order::Serve(connection, caller)))
    }

    /// After the control thread has ended, the order is dropped, and a client with it.
    pub(crate) fn order(&self, order: Order) {
        let _ = self.orders.send(order);
        self.control.sound();
    }
}

/// The same two fences as on a channel's board: the sleeper says so and then looks for work,
/// the waker leaves work and then looks for a sleeper.
impl Berth {
    pub(crate) fn wake(&self) {
        fence(SeqCst);
        if self.sleeping.load(Relaxed) && self.sleeping.swap(false, Relaxed) {
            self.alarm.sound();
        }
    }

    pub(crate) fn set_sleeping(&self, sleeping: bool) {
        self.sleeping.swap(sleeping, Relaxed);
        fence(SeqCst);
    }
}

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn sound(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub(crate) fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
