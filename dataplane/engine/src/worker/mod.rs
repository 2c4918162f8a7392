//! A worker's loop. Each turn takes messages and packets in, polls the transport, and sends. Between
//! turns the [`idle`] policy decides whether to go on, yield or sleep.

mod hand_over;
mod idle;
mod multiplexer;
mod rails;

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use senic_nic::{MAX_QUEUES, Rail};
use senic_transport::{Instant, Worker};
use senic_wire::limits::MAX_RAILS;
use senic_wire::{ChannelId, WorkerId};

use self::idle::{IdlePolicy, Step};
use self::multiplexer::Multiplexer;
use self::rails::Rails;
use crate::messages::{ToControl, ToWorker};
use crate::rings::SharedRings;
use crate::runtime::Runtime;
use crate::tunnel::Tunnel;

/// How often a worker that is awake spends system calls on the sources that seldom have anything:
/// the doorbells of parked channels, and kernel sockets whose packets normally come another way.
const POLL_ALL_EVERY: Duration = Duration::from_micros(50);

/// After a pause this long, acknowledgements may be waiting behind other packets. The rails are
/// then emptied before any timer fires, up to [`CATCH_UP_BATCHES`] batches.
const LONG_PAUSE: Duration = Duration::from_micros(200);
const CATCH_UP_BATCHES: usize = 32;

/// Turns that an embedded engine takes beyond what its caller waits for, while there is more to send.
const EXTRA_TURNS: usize = 2;

/// Fewer packets than any backend's full batch.
const SHORT_BATCH: usize = 8;

/// Messages that are read in one turn, so that a storm of them cannot keep a worker from its rails.
const MESSAGES_PER_TURN: usize = 64;

/// How long a worker sleeps if a rail cannot wake it: when it has just become idle, and at most.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Descriptors that a worker sleeps on, at most: each rail's AF_XDP and kernel sockets, the waker,
/// the doorbells and the tunnel.
const DESCRIPTORS: usize = MAX_RAILS * (MAX_QUEUES + 2) + 3;

pub(crate) struct WorkerLoop {
    id: WorkerId,
    pub(crate) worker: Worker<SharedRings>,
    rails: Rails,
    tunnel: Option<Box<Tunnel>>,
    /// Only the worker that owns the trunks has the multiplexer.
    mux: Option<Box<Multiplexer>>,
    runtime: Arc<Runtime>,
    idle: IdlePolicy,
    /// When the last turn read the clock.
    now: Instant,
    /// When a turn next polls the sources that seldom have anything.
    poll_all_at: Instant,
    /// An application or the tunnel has just been given data, and may answer at once. Yields and
    /// system calls that would delay the answer are put off.
    expects_reply: bool,
    /// The control thread waits to be sent this value.
    pause: Option<Sender<Self>>,
}

impl WorkerLoop {
    pub(crate) fn new(id: WorkerId, worker: Worker<SharedRings>, runtime: Arc<Runtime>) -> Self {
        let (rails, tunnel, mux, idle, now, poll_all_at, expects_reply, pause) = Default::default();
        Self {
            id,
            worker,
            rails,
            tunnel,
            mux,
            runtime,
            idle,
            now,
            poll_all_at,
            expects_reply,
            pause,
        }
    }

    /// Runs the worker that comes from `control` on a thread of its own, until the engine stops. The
    /// worker comes again after each pause.
    pub(crate) fn run_pinned(control: Receiver<Self>) {
        for mut worker_loop in control {
            worker_loop.idle.owns_thread = true;
            worker_loop.run_until(Instant::NEVER, || false);
            match worker_loop.pause.take() {
                Some(back) => _ = back.send(worker_loop),
                None => return worker_loop.send_goodbyes(),
            }
        }
    }

    /// Sends the control thread's last packets, after the engine has stopped.
    pub(crate) fn send_goodbyes(mut self) {
        let deadline = self.runtime.now() + Duration::from_secs(1);
        while self.turn(self.runtime.now()) && self.now < deadline {}
    }

    /// Runs one turn, and on until that time, `done` or the engine stops. If another thread makes
    /// `done` true, it must wake this worker.
    pub(crate) fn run_until(&mut self, until: Instant, mut done: impl FnMut() -> bool) {
        let (mut busy_since, mut extra_turns) = (None, 0..EXTRA_TURNS);
        self.expects_reply = true;
        self.idle.restart();
        loop {
            let began = self.runtime.now();
            let had_work = self.turn(began);
            let worked = busy_since.map_or(0, |since: Instant| began.0.saturating_sub(since.0));
            let total = &self.runtime.workers[self.id.0].busy_nanos;
            total.store(total.load(Relaxed) + worked, Relaxed);
            busy_since = had_work.then_some(began);
            self.idle.on_turn(self.now, had_work, self.worker.channel_active_at());
            // The extra turns send what has just been written while it is still in the cache.
            if done() && (!self.worker.has_more() || extra_turns.next().is_none())
                || self.now >= until
                || self.pause.is_some()
                || self.runtime.stopping.load(Relaxed)
            {
                return;
            }
            if let Some(request) = self.worker.follow_up().core_request.take() {
                self.idle.yield_to_application(self.runtime.clock, request);
                self.expects_reply = true;
                continue;
            }
            match self.idle.next_step(self.now, self.expects_reply) {
                Step::Poll => {}
                Step::Yield => self.idle.yield_core(self.runtime.clock),
                Step::Sleep(idle) if self.rails.iter().any(Rail::needs_polling) => {
                    let nap = (idle / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
                    self.sleep(until.min(self.now + nap), &mut done);
                }
                Step::Sleep(_) => self.sleep(until, &mut done),
            }
        }
    }

    /// Makes the next turn look at the doorbells.
    pub(crate) fn expect_doorbell(&mut self) {
        self.poll_all_at = Instant(0);
    }

    /// Returns whether there was work.
    #[inline]
    fn turn(&mut self, began: Instant) -> bool {
        let pause = began - std::mem::replace(&mut self.now, began);
        let poll_all = began >= self.poll_all_at + POLL_ALL_EVERY * u32::from(self.expects_reply);
        let mut had_work = self.read_inbox();
        if poll_all {
            self.poll_all_at = began + POLL_ALL_EVERY;
            self.answer_doorbells();
        }
        let received = self.receive(poll_all, pause);
        if let Some(tunnel) = &mut self.tunnel {
            let open = |channel| {
                self.runtime.send_to_control([ToControl::OpenTunnelChannel(self.id, channel)])
            };
            had_work |= tunnel.read(self.now, poll_all, &mut self.worker, open);
        }
        // Another worker's messages may name a path or channel that the inbox has only just brought.
        had_work |= self.read_inbox();
        had_work |= self.poll_mux();
        had_work |= self.worker.poll(self.now, &mut self.rails);
        if !self.worker.follow_up().trunk_progress.is_empty() {
            had_work |= self.poll_mux();
        }
        self.rails.flush(self.now, received > 0);
        self.runtime.send_to_control(self.worker.take_for_control().map(ToControl::Transport));
        self.runtime.wake(self.worker.take_wakeups());
        // This comes last, since the kernel does all its work on a packet within the write.
        let wrote =
            self.tunnel.as_mut().is_some_and(|tunnel| tunnel.write(self.now, &mut self.worker));
        self.expects_reply = wrote && !self.expects_reply && received < SHORT_BATCH;
        had_work || wrote || received > 0
    }

    #[inline]
    fn poll_mux(&mut self) -> bool {
        self.mux.as_mut().is_some_and(|mux| mux.poll(self.now, &mut self.worker, &self.runtime))
    }

    /// Returns how many packets the first batch had. `pause` is the time since the last turn.
    #[inline]
    fn receive(&mut self, poll_all: bool, pause: Duration) -> usize {
        let received = self.rails.receive(self.now, poll_all, &mut self.worker);
        if received >= SHORT_BATCH {
            let more = if pause > LONG_PAUSE { CATCH_UP_BATCHES } else { 0 };
            for batch in 0..=more {
                // Opening a batch takes long enough to pass for delay in the network.
                self.now = self.runtime.now();
                if batch == more
                    || self.rails.receive(self.now, false, &mut self.worker) < SHORT_BATCH
                {
                    break;
                }
            }
        }
        received
    }

    /// Returns whether there was any message.
    #[inline]
    fn read_inbox(&mut self) -> bool {
        // Looking first spares the fence that popping from an empty queue costs.
        if self.runtime.workers[self.id.0].inbox.is_empty() {
            return false;
        }
        for _ in 0..MESSAGES_PER_TURN {
            let Some(message) = self.runtime.workers[self.id.0].inbox.pop() else { break };
            self.on_message(message);
        }
        true
    }

    fn on_message(&mut self, message: ToWorker) {
        match message {
            ToWorker::Transport(message) => {
                self.worker.on_control_message(self.now, message, &mut self.rails)
            }
            ToWorker::AddRail(id, rail) => self.rails.add(id, rail),
            ToWorker::ReturnRail(id, back) => {
                if let Some(rail) = self.rails.remove(id) {
                    _ = back.send(rail);
                }
            }
            ToWorker::SetFilter { rail, shard, filter } => {
                let old = self.rails.set_filter(rail, shard, filter);
                self.runtime.send_to_control(old.map(|old| ToControl::Free(old)));
            }
            ToWorker::SendFrame(id, frame) => self.rails.send_frame(id, &frame),
            ToWorker::SetSpin(spin) => self.idle.spin = spin,
            ToWorker::AddTunnel(tunnel) => self.tunnel = Some(tunnel),
            ToWorker::ReplaceTunQueue(queue) => {
                _ = self.tunnel.as_mut().map(|tunnel| tunnel.replace_queue(queue))
            }
            ToWorker::AddMux(node) => self.mux = Some(Multiplexer::new(node)),
            ToWorker::Mux(message) => {
                if let Some(mux) = &mut self.mux {
                    mux.on_message(self.now, message, &mut self.worker, &self.runtime);
                }
            }
            ToWorker::Pause(back) => self.pause = Some(back),
            ToWorker::SetTunnelRoutes(routes) => {
                let old = self
                    .tunnel
                    .as_mut()
                    .map(|tunnel| std::mem::replace(&mut tunnel.routes, routes));
                self.runtime.send_to_control(old.map(|old| ToControl::Free(old)));
            }
        }
    }

    fn answer_doorbells(&mut self) {
        let mut events = [MaybeUninit::uninit(); 64];
        let doorbells = &self.runtime.workers[self.id.0].doorbells;
        let Ok((events, _)) = epoll::wait(doorbells, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            let hung_up = flags.intersects(epoll::EventFlags::HUP | epoll::EventFlags::RDHUP);
            if let Some(rings) = self.worker.mark_active(ChannelId(data.u64())) {
                rings.answer_doorbell(hung_up);
            } else if let Some(mux) = &mut self.mux {
                mux.answer_doorbell(data.u64(), hung_up);
            }
        }
    }

    /// Sleeps until `until`, a deadline of the worker's own, or any news, unless there is work already.
    fn sleep(&mut self, until: Instant, done: &mut impl FnMut() -> bool) {
        self.runtime.workers[self.id.0].set_sleeping(true);
        if self.worker.park(self.now)
            && self.mux.as_mut().is_none_or(|mux| mux.park(&mut self.worker))
            && self.runtime.workers[self.id.0].inbox.is_empty()
            && !done()
            && !self.runtime.stopping.load(Relaxed)
        {
            self.wait_for_descriptors(
                until.min(self.worker.deadline()).min(self.rails.flush_deadline(self.now)),
            );
        }
        self.runtime.workers[self.id.0].set_sleeping(false);
    }

    fn wait_for_descriptors(&mut self, deadline: Instant) {
        let handle = &self.runtime.workers[self.id.0];
        self.rails.iter().for_each(Rail::request_wake_up);
        let readable = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        // The waker comes first, then what only `poll_all` looks at, and the tunnel last.
        let mut watched = ArrayVec::<PollFd, DESCRIPTORS>::new();
        watched.extend([handle.waker.as_fd(), handle.doorbells.as_fd()].map(readable));
        self.rails
            .iter()
            .for_each(|rail| rail.poll_all_descriptors(|fd| watched.push(readable(fd))));
        let rare = watched.len();
        self.rails.iter().for_each(|rail| rail.descriptors(|fd| watched.push(readable(fd))));
        watched.extend(self.tunnel.as_ref().and_then(|tunnel| tunnel.descriptor()).map(readable));
        let _ = poll(&mut watched, Timespec::try_from(deadline - self.runtime.now()).as_ref().ok());

        let is_ready = |fd: &PollFd| !fd.revents().is_empty();
        if is_ready(&watched[0]) {
            handle.waker.reset();
        }
        // The packet that has woken the worker should not wait for system calls that would find nothing.
        let (now, last_is_ready) = (self.runtime.now(), watched.last().is_some_and(is_ready));
        self.poll_all_at =
            if watched[..rare].iter().any(is_ready) { now } else { now + POLL_ALL_EVERY };
        self.idle.on_wake_up(now);
        drop(watched);
        self.tunnel
            .iter_mut()
            .filter(|_| last_is_ready)
            .for_each(|tunnel| tunnel.expect_packet(now));
    }
}
