//! A worker's loop: poll while there is work, spin briefly, then sleep.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use senic_nic::{MAX_QUEUES, Rail};
use senic_transport::{Instant, Nic, Route, Worker};
use senic_wire::limits::MAX_RAILS;
use senic_wire::{ChannelId, RailId, WorkerId};

use crate::crew::{Crew, Delivery, Order};
use crate::rings::{GIVE_WAY, NOW, SharedRings};
use crate::tunnel::Tunnel;

/// How often a worker that is awake spends system calls on what seldom has news: the bells of
/// parked channels, and the kernel sockets of `xdp` rails.
const THOROUGH_EVERY: Duration = Duration::from_micros(50);

/// After a pause this long, acknowledgements may be waiting behind other packets. The rails are
/// then emptied before any timer fires, up to so many batches.
const LONG_PAUSE: Duration = Duration::from_micros(200);
const CATCH_UP_BATCHES: usize = 32;

/// Turns that an embedded engine takes beyond what its caller waits for, while there is more to send.
const EXTRA_TURNS: usize = 2;

/// Fewer packets than any backend's full batch.
const SHORT_BATCH: usize = 8;

/// How soon to flush again a rail that has not taken everything: at first, and at the latest. A
/// link that is down never does.
const FLUSH_RETRY: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(100));

/// How long a worker sleeps if a rail cannot wake it: when it has just become idle, and at most.
const NAP: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));

/// How often a worker yields, unless that has just let another thread bring it work.
const YIELD_EVERY: Duration = Duration::from_micros(20);

/// A yield that takes longer than this has let another thread run.
const VAIN_YIELD: Duration = Duration::from_micros(3);

/// A yield that takes this long has met a thread that keeps the core. For a while the worker
/// then sleeps in place of spinning, and has a short slice: a packet can wake such a sleeper at once,
/// but not a thread that waits for its turn.
const SLOW_YIELD: Duration = Duration::from_micros(500);
const CROWDED_FOR: Duration = Duration::from_millis(20);

/// Each rail's AF_XDP and kernel sockets, the alarm, the bells and the tunnel.
const DESCRIPTORS: usize = MAX_RAILS * (MAX_QUEUES + 2) + 3;

pub(crate) struct Runner {
    id: WorkerId,
    worker: Worker<SharedRings>,
    rails: Rails,
    tunnel: Option<Box<Tunnel>>,
    crew: Arc<Crew>,
    spin: Duration,
    /// When the last turn read the clock.
    now: Instant,
    thorough_at: Instant,
    /// Since when a rail has had packets that it could not send.
    stuck_since: Option<Instant>,
    /// An application or the tunnel may have an answer to send, for which chores wait a while.
    hurried: bool,
    /// Another thread has run in the last yield.
    was_relieved: bool,
    yield_at: Instant,
    crowded_until: Instant,
    was_crowded: bool,
    /// The thread is its own, and no application's.
    pub(crate) is_pinned: bool,
}

/// By [`RailId`]. Those of other workers are absent.
struct Rails(Vec<Option<Rail>>);

impl Runner {
    pub(crate) fn new(id: WorkerId, worker: Worker<SharedRings>, crew: Arc<Crew>) -> Self {
        let [now, thorough_at, yield_at, crowded_until] = Default::default();
        Self {
            id,
            worker,
            rails: Rails(Vec::new()),
            tunnel: None,
            crew,
            spin: Duration::ZERO,
            now,
            thorough_at,
            stuck_since: None,
            hurried: false,
            was_relieved: false,
            yield_at,
            crowded_until,
            was_crowded: false,
            is_pinned: false,
        }
    }

    /// Runs until the engine stops, and then sends the control thread's last words.
    pub(crate) fn run_to_the_end(mut self) {
        self.run_until(Instant::NEVER, || false);
        let deadline = self.crew.now() + Duration::from_secs(1);
        while self.turn().1 && self.now < deadline {}
    }

    /// Runs one turn, and on until that time, `done` or the engine stops. If another thread makes
    /// `done` true, it must wake this worker.
    pub(crate) fn run_until(&mut self, until: Instant, mut done: impl FnMut() -> bool) {
        let (mut idle_since, mut busy_since, mut overtime) = (None, None, 0..EXTRA_TURNS);
        self.hurried = true;
        loop {
            let (began, busy) = self.turn();
            let worked = busy_since.map_or(0, |since: Instant| began.0.saturating_sub(since.0));
            let count = &self.crew.workers[self.id.0].busy_nanos;
            count.store(count.load(Relaxed) + worked, Relaxed);
            busy_since = busy.then_some(began);
            if std::mem::take(&mut self.was_relieved) && busy {
                self.yield_at = self.now;
            }
            // What has just been written is still in the cache.
            if done() && (!self.worker.has_more() || overtime.next().is_none())
                || self.now >= until
                || self.crew.stopping.load(Relaxed)
            {
                return;
            }
            idle_since = idle_since.or(Some(self.now)).filter(|_| !busy);
            if GIVE_WAY.take() {
                self.give_way();
                (self.hurried, self.was_relieved) = (true, false);
                continue;
            }

            let crowded = self.now < self.crowded_until && self.spin != Duration::MAX;
            if self.is_pinned && crowded != std::mem::replace(&mut self.was_crowded, crowded) {
                let _ = senic_host::set_short_slice(crowded);
            }
            if let Some(idle) = idle_since
                .map(|since| self.now - since)
                .filter(|&idle| crowded || idle >= self.spin)
            {
                let is_polled = self.rails.0.iter().flatten().any(Rail::needs_polling);
                let look_at = is_polled.then(|| self.now + (idle / 8).clamp(NAP.0, NAP.1));
                self.sleep(until.min(look_at.unwrap_or(until)), &mut done);
            } else if !crowded && !self.hurried && self.now >= self.yield_at {
                // The kernel's receive thread may be waiting, with acknowledgements in hand.
                self.give_way();
            }
        }
    }

    /// Makes the next turn look at the bells.
    pub(crate) fn expect_bell(&mut self) {
        self.thorough_at = Instant(0);
    }

    /// Returns when it began, and whether there was work.
    #[inline]
    fn turn(&mut self) -> (Instant, bool) {
        let began = self.crew.now();
        let before = std::mem::replace(&mut self.now, began);
        let thorough = self.now >= self.thorough_at + THOROUGH_EVERY * u32::from(self.hurried);
        if thorough {
            self.thorough_at = self.now + THOROUGH_EVERY;
            self.take_deliveries();
            self.answer_bells();
        }
        // A path's new keys are here before another worker tells the peer of them.
        let obeyed = self.worker.obey(self.now, &mut self.rails);
        let received = self.receive(thorough);
        if received >= SHORT_BATCH {
            let more = if self.now - before > LONG_PAUSE { CATCH_UP_BATCHES } else { 0 };
            for batch in 0..=more {
                // Opening a batch takes long enough to pass for delay in the network.
                self.now = self.crew.now();
                if batch == more || self.receive(false) < SHORT_BATCH {
                    break;
                }
            }
        }
        let mut busy = self
            .tunnel
            .as_mut()
            .is_some_and(|tunnel| tunnel.read(self.now, thorough, &mut self.worker, &self.crew));
        NOW.set(self.now);
        busy |= self.worker.poll(self.now, &mut self.rails);
        let mut flushed = true;
        self.rails.0.iter_mut().flatten().for_each(|rail| flushed &= rail.flush());
        self.stuck_since =
            (!flushed).then(|| self.stuck_since.filter(|_| received == 0).unwrap_or(self.now));
        self.crew.wake(self.worker.take_wakes());
        // Last, since the kernel does all its work on a packet within that call.
        let wrote =
            self.tunnel.as_mut().is_some_and(|tunnel| tunnel.write(self.now, &mut self.worker));
        self.hurried = wrote && !self.hurried && received < SHORT_BATCH;
        (began, wrote || busy || obeyed || received > 0)
    }

    #[inline]
    fn receive(&mut self, thorough: bool) -> usize {
        let mut packets = 0;
        for (id, rail) in self.rails.0.iter_mut().enumerate() {
            let Some(rail) = rail else { continue };
            packets += rail.receive(thorough, |address, marked, packet| {
                self.worker.receive(self.now, Route::new(RailId(id), address), marked, packet);
            });
        }
        packets
    }

    fn take_deliveries(&mut self) {
        let (deliveries, rails) = (&self.crew.workers[self.id.0].deliveries, &mut self.rails.0);
        while let Some(delivery) = deliveries.pop() {
            match delivery {
                Delivery::Rail(id, rail) => {
                    rails.resize_with(rails.len().max(id.0 + 1), || None);
                    rails[id.0] = Some(rail);
                }
                Delivery::Recall(id, back) => _ = rails[id.0].take().map(|rail| back.send(rail)),
                Delivery::Guard(id, shard, guard) => {
                    rails[id.0]
                        .as_mut()
                        .map(|rail| rail.set_guard(shard, guard))
                        .into_iter()
                        .for_each(|old| self.crew.order(Order::Dispose(old)));
                }
                Delivery::Frame(id, frame) => {
                    if let Some(Some(Rail::Xdp(rail))) = rails.get_mut(id.0) {
                        rail.send_frame(&frame);
                    }
                }
                Delivery::Spin(spin) => self.spin = spin,
                Delivery::Tunnel(tunnel) => self.tunnel = Some(tunnel),
                Delivery::TunnelPlan(plan) => {
                    if let Some(tunnel) = &mut self.tunnel {
                        let old = std::mem::replace(&mut tunnel.plan, plan);
                        self.crew.order(Order::Dispose(old));
                    }
                }
            }
        }
    }

    fn answer_bells(&mut self) {
        let mut events = [MaybeUninit::uninit(); 64];
        let bells = &self.crew.workers[self.id.0].bells;
        let Ok((events, _)) = epoll::wait(bells, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            if let Some(rings) = self.worker.rouse(ChannelId(data.u64())) {
                rings.answer_bell(
                    flags.intersects(epoll::EventFlags::HUP | epoll::EventFlags::RDHUP),
                );
            }
        }
    }

    fn give_way(&mut self) {
        let before = self.crew.now();
        std::thread::yield_now();
        let after = self.crew.now();
        (self.yield_at, self.was_relieved) = (after + YIELD_EVERY, after - before > VAIN_YIELD);
        if after - before > SLOW_YIELD {
            self.crowded_until = after + CROWDED_FOR;
        }
    }

    fn sleep(&mut self, until: Instant, done: &mut impl FnMut() -> bool) {
        let berth = &self.crew.workers[self.id.0];
        berth.set_sleeping(true);
        if self.worker.park()
            && berth.deliveries.is_empty()
            && !done()
            && !self.crew.stopping.load(Relaxed)
        {
            let mut watched = ArrayVec::<PollFd, DESCRIPTORS>::new();
            let mut watch = |fd| watched.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
            [berth.alarm.0.as_fd(), berth.bells.as_fd()].into_iter().for_each(&mut watch);
            self.rails.0.iter().flatten().for_each(|rail| rail.rare_descriptors(&mut watch));
            let rare = watched.len();
            let mut watch = |fd| watched.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
            self.rails.0.iter().flatten().for_each(|rail| rail.descriptors(&mut watch));
            self.tunnel
                .iter()
                .filter(|tunnel| !tunnel.is_deleted)
                .for_each(|tunnel| watch(tunnel.descriptor()));
            let left = self.worker.deadline().min(until) - self.crew.now();
            let retry = |since| (self.now - since).clamp(FLUSH_RETRY.0, FLUSH_RETRY.1);
            let limit =
                Timespec::try_from(self.stuck_since.map_or(left, |since| left.min(retry(since))));
            let _ = poll(&mut watched, limit.as_ref().ok());
            let has_news = |fd: &PollFd| !fd.revents().is_empty();
            if has_news(&watched[0]) {
                berth.alarm.reset();
            }
            // What has woken it should not wait for system calls that would find nothing.
            let (now, last) = (self.crew.now(), watched.last().is_some_and(has_news));
            self.thorough_at =
                if watched[..rare].iter().any(has_news) { now } else { now + THOROUGH_EVERY };
            self.yield_at = now + YIELD_EVERY;
            drop(watched);
            self.tunnel.iter_mut().filter(|_| last).for_each(|tunnel| tunnel.expect(now));
        }
        berth.set_sleeping(false);
    }
}

impl Nic for Rails {
    #[inline]
    fn room(&mut self, route: Route, size: usize) -> usize {
        self.0
            .get_mut(route.rail.0)
            .and_then(Option::as_mut)
            .map_or(0, |rail| rail.room(route.destination(), size))
    }

    #[inline]
    fn send(&mut self, route: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        if let Some(Some(rail)) = self.0.get_mut(route.rail.0) {
            rail.send(route.destination(), size, fill);
        }
    }
}
