//! Coscheduling: gets a process running soon after a message has arrived for it.
//!
//! The mechanisms are the [`table`] of processes, a channel's doorbell to wake a process, and a
//! boost, which briefly raises a thread's priority. A [`policy`] says how processes wait, and which
//! of them to boost. Boosts are started and ended by a thread of their own, so that they end in
//! time whatever the control thread is doing.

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
use senic_host::{Boost, BoostGuard, Capabilities, Process, keep_capabilities};
use senic_ipc::Half;
use senic_ipc::jobs::{Job, Jobs};
use senic_transport::{Instant, PeerId};
use tracing::warn;

use self::policy::{BoostTiming, Policy};
use self::table::ProcessTable;
use crate::clock::Clock;
use crate::hand_over::format::JobCounters;
use crate::hand_over::memory::Owner;
use crate::rings::{ClientMemory, RegionId};
use crate::waker::Waker;

/// The upper limit of a computed spin time. An answer that takes longer is not worth spinning for,
/// since a wake-up adds little to its delay.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// How often spin times are brought into line with the round-trip times.
const RETUNE_EVERY: Duration = Duration::from_secs(1);

/// The reason that users are given when the policy falls back to `sb`.
const UNPRIVILEGED: &str = "boosting a process takes root or CAP_SYS_NICE";

/// The control thread's handle to the coscheduler's thread. Dropping the handle ends every boost.
pub(crate) struct Coscheduler {
    shared: Arc<Mutex<Shared>>,
    /// Wakes the coscheduler's thread.
    waker: Arc<Waker>,
    /// The coscheduler's thread. `None` once it has been joined.
    thread: Option<JoinHandle<()>>,
    /// The coscheduler's thread has the privilege to raise other threads' priority.
    may_boost: bool,
    /// How long it takes on this host to wake a sleeping thread, as measured at the start.
    wake_up_time: Duration,
    /// The policy that the configuration names. `None` before the first call of `configure`.
    configured_policy: Option<senic_config::Policy>,
    /// The spin time that the configuration sets. With `None` it is computed from the round-trip
    /// time.
    spin: Option<Duration>,
    /// When the spin times are next updated. `NEVER` while no channel is registered.
    retune_at: Instant,
}

/// The state that the control thread and the coscheduler's thread share.
struct Shared {
    table: ProcessTable,
    /// The policy in force.
    policy: &'static dyn Policy,
    /// No boost begins. A previous daemon's may still be in force, and a second one would take the
    /// boosted priority for the thread's own.
    holds_boosts: bool,
    /// Tells the coscheduler's thread to end every boost and exit.
    stopping: bool,
}

impl Coscheduler {
    /// Starts the coscheduler's thread. Call this before the capabilities are given up, so that the
    /// thread inherits `CAP_SYS_NICE`.
    pub(crate) fn start(clock: Clock) -> io::Result<Self> {
        let policy = policy::named(senic_config::Policy::Sb);
        let shared = Arc::new(Mutex::new(Shared {
            table: ProcessTable::default(),
            policy,
            holds_boosts: false,
            stopping: false,
        }));
        let (waker, (permitted_sender, permitted)) = (Arc::new(Waker::new()?), mpsc::channel());
        let (thread_shared, thread_waker) = (shared.clone(), waker.clone());
        let thread = crate::spawn("senic-cosched", move || {
            let _ = keep_capabilities(Capabilities::SYS_NICE);
            let _ = permitted_sender.send(Boost::prepare());
            run(&thread_shared, &thread_waker, clock);
        })?;
        let (may_boost, thread, retune_at) =
            (permitted.recv() == Ok(true), Some(thread), Instant::NEVER);
        Ok(Self {
            shared,
            waker,
            thread,
            may_boost,
            wake_up_time: wake_up::measure()?,
            configured_policy: None,
            spin: None,
            retune_at,
        })
    }

    pub(crate) fn configure(&mut self, now: Instant, config: &Config) {
        let is_new = self.configured_policy.replace(config.policy) != Some(config.policy);
        (self.spin, self.retune_at) = (config.application_spin, now);
        if is_new && self.falls_back() {
            warn!("coscheduling goes on as sb: {UNPRIVILEGED}");
        }
        lock(&self.shared).policy = self.policy();
        self.waker.wake();
    }

    /// Whether the configured policy needs boosts that the daemon may not give, so that `sb` is
    /// used.
    fn falls_back(&self) -> bool {
        !self.may_boost
            && self
                .configured_policy
                .is_some_and(|name| policy::named(name).boost_timing() != BoostTiming::Never)
    }

    /// The policy in force: the configured one, or `sb` as the fallback.
    fn policy(&self) -> &'static dyn Policy {
        policy::named(
            self.configured_policy
                .filter(|_| !self.falls_back())
                .unwrap_or(senic_config::Policy::Sb),
        )
    }

    /// Writes the wait policy for both halves into a channel's scheduling hints. `rtt` is the
    /// round-trip time to the channel's peer.
    pub(crate) fn write_wait_policy(&self, memory: &ClientMemory, rtt: Duration) {
        // Within this time an answer should have come, even if both sides had to be woken.
        let spin = self.spin.unwrap_or((2 * (rtt + self.wake_up_time)).min(LONGEST_SPIN));
        for half in [Half::Reader, Half::Writer] {
            let mut policy = self.policy().wait_policy(half, spin);
            policy.adapts &= self.spin.is_none();
            memory.region.hints().of(half).set_wait_policy(policy);
        }
    }

    /// Adds a channel with its peer, or an endpoint, to its owner's process. A process that is
    /// unknown is not coscheduled.
    pub(crate) fn register(
        &mut self,
        now: Instant,
        (uid, process): Owner,
        region: RegionId,
        entry: (Option<PeerId>, Arc<ClientMemory>),
    ) {
        if let Some(process) = process {
            lock(&self.shared).table.add((process, uid), region, entry, &self.waker);
            self.retune_at = self.retune_at.min(now + RETUNE_EVERY);
        }
    }

    pub(crate) fn process_of(&self, region: RegionId) -> Option<Process> {
        lock(&self.shared).table.process_of(region)
    }

    pub(crate) fn counters(&self) -> Vec<JobCounters> {
        lock(&self.shared).table.counters()
    }

    pub(crate) fn inherit_counters(&self, counters: Vec<JobCounters>) {
        lock(&self.shared).table.inherit_counters(counters);
    }

    pub(crate) fn hold_boosts(&self, hold: bool) {
        lock(&self.shared).holds_boosts = hold;
        self.waker.wake();
    }

    pub(crate) fn release(&self, region: RegionId) {
        lock(&self.shared).table.remove(region);
    }

    /// Updates every channel's wait policy from its peer's round-trip time, if that is due. Returns
    /// when the next update is due.
    pub(crate) fn retune(
        &mut self,
        now: Instant,
        rtt: impl Fn(Option<PeerId>) -> Duration,
    ) -> Instant {
        if now >= self.retune_at {
            let (channels, mut rtts) =
                (Vec::from_iter(lock(&self.shared).table.memories().cloned()), HashMap::new());
            for (peer, memory) in &channels {
                self.write_wait_policy(memory, *rtts.entry(peer).or_insert_with(|| rtt(*peer)));
            }
            self.retune_at = if channels.is_empty() { Instant::NEVER } else { now + RETUNE_EVERY };
        }
        self.retune_at
    }

    /// Builds the report for `senicctl jobs`: the processes of the uid `user`, or all for `None`.
    pub(crate) fn jobs(&self, now: Instant, user: Option<u32>) -> Jobs {
        let jobs = lock(&self.shared).table.jobs(now, user);
        Jobs {
            version: 1,
            policy: self.policy().name().into(),
            fallback: self.falls_back().then(|| UNPRIVILEGED.into()),
            wake_up_us: self.wake_up_time.as_secs_f64() * 1e6,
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

/// The loop of the coscheduler's thread. Only this thread may end a boost, since that takes
/// `CAP_SYS_NICE`.
fn run(shared: &Mutex<Shared>, waker: &Waker, clock: Clock) {
    let (mut tick_at, mut guard) = (Instant(0), None);
    loop {
        let (mut locked, now) = (lock(shared), clock.now());
        let Shared { table, policy, holds_boosts, stopping } = &mut *locked;
        if *stopping {
            table.end_boosts(Instant::NEVER);
            return;
        }
        table.end_boosts(now);
        let timing = if *holds_boosts { BoostTiming::Never } else { policy.boost_timing() };
        guard.take_if(|guard: &mut io::Result<_>| guard.as_mut().is_ok_and(BoostGuard::has_exited));
        if timing != BoostTiming::Never && guard.is_none() {
            let warn =
                |error: &_| warn!("no process is boosted, since the guard does not start: {error}");
            guard = Some(BoostGuard::start().inspect_err(warn));
        }
        let next_boost_at = match (timing, &guard) {
            (BoostTiming::Never, _) | (_, None | Some(Err(_))) => Instant::NEVER,
            (BoostTiming::OnArrival, Some(Ok(guard))) => table.boost(now, *policy, guard),
            (BoostTiming::Every(_), _) if now < tick_at => tick_at,
            (BoostTiming::Every(period), Some(Ok(guard))) => {
                tick_at = now + period;
                table.boost(now, *policy, guard).max(tick_at)
            }
        };
        let timeout = Timespec::try_from(next_boost_at.min(table.end_boosts(now)) - clock.now());
        drop(locked);
        let _ = poll(&mut [PollFd::new(waker, PollFlags::IN)], timeout.as_ref().ok());
        waker.reset();
    }
}
