//! Coscheduling: gets the process running that a message has come for.
//!
//! The mechanism is the [`table`], a channel's doorbell to wake a process, and a boost. A [`policy`]
//! says how processes wait, and whom to boost. That is done by a thread of its own, so that a boost
//! ends in time whatever the control thread is doing.

mod policy;
mod table;
mod wake_up;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use senic_config::Config;
use senic_host::{Boost, Capabilities, keep_capabilities};
use senic_ipc::Half;
use senic_ipc::jobs::{Job, Jobs};
use senic_transport::{Instant, PeerId};
use senic_wire::ChannelId;
use tracing::warn;

use self::policy::{Occasion, Policy};
use self::table::Table;
use crate::caller::Caller;
use crate::clock::Clock;
use crate::rings::ClientMemory;
use crate::waker::Waker;

/// An answer that takes longer is not worth spinning for: a wake-up adds little to it.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// How often spin times are brought into line with the round-trip times.
const RETUNE_EVERY: Duration = Duration::from_secs(1);

const UNPRIVILEGED: &str = "boosting a process takes root or CAP_SYS_NICE";

/// The control thread's handle. Dropping it ends every boost.
pub(crate) struct Coscheduler {
    shared: Arc<Mutex<Shared>>,
    waker: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
    may_boost: bool,
    wake_up: Duration,
    /// As configured, like the next. None until it has been.
    name: Option<senic_config::Policy>,
    spin: Option<Duration>,
    retune_at: Instant,
}

struct Shared {
    table: Table,
    policy: &'static dyn Policy,
    stopping: bool,
}

impl Coscheduler {
    /// Call it before the capabilities are given up.
    pub(crate) fn start(clock: Clock) -> io::Result<Self> {
        let policy = policy::named(senic_config::Policy::Sb);
        let shared =
            Arc::new(Mutex::new(Shared { table: Table::default(), policy, stopping: false }));
        let (waker, (report, permitted)) = (Arc::new(Waker::new()?), mpsc::channel());
        let theirs = (shared.clone(), waker.clone());
        let thread = crate::spawn("senic-cosched", move || {
            let _ = keep_capabilities(Capabilities::SYS_NICE);
            let _ = report.send(Boost::prepare());
            run(&theirs.0, &theirs.1, clock);
        })?;
        let (may_boost, thread, retune_at) =
            (permitted.recv() == Ok(true), Some(thread), Instant::NEVER);
        Ok(Self {
            shared,
            waker,
            thread,
            may_boost,
            wake_up: wake_up::measure()?,
            name: None,
            spin: None,
            retune_at,
        })
    }

    pub(crate) fn configure(&mut self, now: Instant, config: &Config) {
        let is_new = self.name.replace(config.policy) != Some(config.policy);
        (self.spin, self.retune_at) = (config.application_spin, now);
        if is_new && self.falls_back() {
            warn!("coscheduling goes on as sb: {UNPRIVILEGED}");
        }
        lock(&self.shared).policy = self.policy();
        self.waker.wake();
    }

    fn falls_back(&self) -> bool {
        !self.may_boost
            && self.name.is_some_and(|name| policy::named(name).occasion() != Occasion::Never)
    }

    fn policy(&self) -> &'static dyn Policy {
        policy::named(self.name.filter(|_| !self.falls_back()).unwrap_or(senic_config::Policy::Sb))
    }

    /// Tells the application how to wait. `rtt` is that of the channel's peer.
    pub(crate) fn instruct(&self, memory: &ClientMemory, rtt: Duration) {
        // By then an answer has had its time, and sleeping would have cost as much on both sides.
        let spin = self.spin.unwrap_or((2 * (rtt + self.wake_up)).min(LONGEST_SPIN));
        for half in [Half::Reader, Half::Writer] {
            memory.region.hints().of(half).set_wait_policy(self.policy().wait_policy(half, spin));
        }
    }

    pub(crate) fn register(
        &mut self,
        now: Instant,
        caller: &Caller,
        channel: ChannelId,
        entry: (PeerId, Arc<ClientMemory>),
    ) {
        if let Some(process) = caller.process {
            lock(&self.shared).table.add((process, caller.user.id), channel, entry, &self.waker);
            self.retune_at = self.retune_at.min(now + RETUNE_EVERY);
        }
    }

    pub(crate) fn release(&self, channel: ChannelId) {
        lock(&self.shared).table.remove(channel);
    }

    /// Returns when it is next due.
    pub(crate) fn retune(&mut self, now: Instant, rtt: impl Fn(PeerId) -> Duration) -> Instant {
        if now >= self.retune_at {
            let (all, mut rtts) =
                (Vec::from_iter(lock(&self.shared).table.memories().cloned()), HashMap::new());
            for (peer, memory) in &all {
                self.instruct(memory, *rtts.entry(peer).or_insert_with(|| rtt(*peer)));
            }
            self.retune_at = if all.is_empty() { Instant::NEVER } else { now + RETUNE_EVERY };
        }
        self.retune_at
    }

    /// With one user's processes, or else all.
    pub(crate) fn jobs(&self, now: Instant, user: Option<u32>) -> Jobs {
        let jobs = lock(&self.shared).table.jobs(now, user);
        Jobs {
            version: 1,
            policy: self.policy().name().into(),
            fallback: self.falls_back().then(|| UNPRIVILEGED.into()),
            wake_up_us: self.wake_up.as_secs_f64() * 1e6,
            jobs: jobs
                .into_iter()
                .map(|(process, job)| Job { command: process.command(), ..job })
                .collect(),
        }
    }
}

impl Drop for Coscheduler {
    fn drop(&mut self) {
        lock(&self.shared).stopping = true;
        self.waker.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Only this thread may end a boost, since that takes its capability.
fn run(shared: &Mutex<Shared>, waker: &Waker, clock: Clock) {
    let mut tick_at = Instant(0);
    loop {
        let (mut guard, now) = (lock(shared), clock.now());
        let Shared { table, policy, stopping } = &mut *guard;
        if *stopping {
            table.end_boosts(Instant::NEVER);
            return;
        }
        table.end_boosts(now);
        let again = match policy.occasion() {
            Occasion::Never => Instant::NEVER,
            Occasion::Arrival => table.boost(now, *policy),
            Occasion::Every(_) if now < tick_at => tick_at,
            Occasion::Every(period) => {
                tick_at = now + period;
                table.boost(now, *policy).max(tick_at)
            }
        };
        let limit = Timespec::try_from(again.min(table.end_boosts(now)) - clock.now());
        drop(guard);
        let _ = poll(&mut [PollFd::new(waker, PollFlags::IN)], limit.as_ref().ok());
        waker.reset();
    }
}
