//! Carries out the steps of a wait that [`pacing`](crate::pacing) decides on, and keeps the
//! scheduling hints up to date. A wait covers all of the process's endpoints.

use std::time::Duration;

use senic_ipc::{Half, WaitPolicy};

use crate::objects::{Locked, Objects, lock};
use crate::pacing::{Caller, Poller, Step};
use crate::progress::now;
use crate::sleep::{Limit, sleep};

/// How a process without a running endpoint waits: only another thread can end its wait.
const SLEEP_AT_ONCE: WaitPolicy =
    WaitPolicy { spin: Some(Duration::ZERO), yields: false, adapts: false };

/// Must follow a poll that has found nothing. If the program is spinning, this takes one step of
/// its wait, and then progresses the endpoints. `poller` selects what was polled.
#[inline]
pub(crate) fn after_empty_poll(
    mut objects: Locked,
    poller: impl Fn(&mut Objects) -> &mut Poller,
) -> Locked {
    let now = now();
    objects.check_daemon_if_due(now);
    let mut polled = *poller(&mut objects);
    let gap = objects.waits.pacer.on_empty_poll(now, &mut polled);
    *poller(&mut objects) = polled;
    let Some(gap) = gap else { return objects };
    let has_other_sources = objects.waits.has_several_threads(now) || objects.bypasses_provider();
    let caller = if has_other_sources { Caller::PollsOtherSources } else { Caller::Polls };
    let limit = if objects.waits.pacer.is_amid_traffic() { Limit::Traffic } else { Limit::Brief };
    take_step(objects, caller, (now, gap), limit)
}

/// Progresses the endpoints and waits, until `outcome` has one or `timeout` has passed.
pub(crate) fn block_until<T>(
    mut objects: Locked,
    timeout: Option<Duration>,
    mut outcome: impl FnMut(&mut Objects) -> Option<T>,
) -> (Locked, Option<T>) {
    let (deadline, mut has_waited) = (timeout.map(|timeout| now() + timeout), false);
    loop {
        objects.waits.on_call();
        let now = now();
        objects.check_daemon_if_due(now);
        let has_changed = objects.progress_all();
        let left = deadline.map(|deadline| deadline.saturating_sub(now));
        let outcome = outcome(&mut objects);
        if outcome.is_some() || left == Some(Duration::ZERO) {
            return (objects, outcome);
        }
        if !has_changed {
            if !std::mem::replace(&mut has_waited, true) {
                objects.waits.pacer.on_blocking_call();
            }
            let gap = objects.waits.pacer.on_turn(now);
            objects = take_step(objects, Caller::Blocks, (now, gap), Limit::Timeout(left));
        } else {
            // Remote writes can keep this loop busy for as long as they come, so other threads get the lock.
            let has_several_threads = objects.waits.has_several_threads(now);
            objects = unlocked(
                objects,
                if has_several_threads { std::thread::yield_now } else { std::hint::spin_loop },
            );
        }
    }
}

/// Spins, yields, or sleeps for `max_sleep` at most. `gap` is the time that the thread has spun
/// since its last step. Other threads get the lock meanwhile, or when the poll returns.
fn take_step(
    mut objects: Locked,
    caller: Caller,
    (began, gap): (Duration, Duration),
    max_sleep: Limit,
) -> Locked {
    objects.publish_caller();
    let (core, first) = (rustix::thread::sched_getcpu(), objects.running().next());
    let policy = first.map_or(SLEEP_AT_ONCE, |first| first.attachment().hints().wait_policy());
    let is_on_worker_core =
        first.is_some_and(|first| first.attachment().info.worker_cores.contains(&core));
    let step = objects.waits.pacer.step(policy, is_on_worker_core, caller);
    if objects.running().any(|endpoint| endpoint.is_ready()) {
        objects.progress_all();
        return objects;
    }
    let mut objects = match step {
        Step::Spin if caller == Caller::Blocks => unlocked(objects, std::hint::spin_loop),
        Step::Spin => objects,
        Step::Yield => yield_core(objects, core),
        Step::Sleep => sleep(objects, max_sleep),
    };
    let took = if step == Step::Spin { Duration::ZERO } else { now() - began };
    // The hints have a total for each endpoint, and the daemon adds up a process's.
    if let Some(hints) = objects.running().next().map(|first| first.attachment().hints()) {
        hints.add_spin(if step == Step::Yield { gap + took } else { gap });
        hints.add_sleep(if step == Step::Sleep { took } else { Duration::ZERO });
    }
    if step != Step::Spin {
        objects.waits.pacer.on_step_end(began + took, step, took);
        if step == Step::Sleep && objects.running().any(|endpoint| endpoint.is_ready()) {
            objects.waits.pacer.on_wake_up();
        }
        if caller != Caller::Blocks {
            objects.progress_all();
        }
    }
    objects
}

/// Yields the core. A worker that runs on it yields it back as soon as it has something for one of
/// the endpoints, so neither side needs the doorbell.
fn yield_core(objects: Locked, core: usize) -> Locked {
    for endpoint in objects.running() {
        let hints = endpoint.attachment().region.hints();
        if hints.application_runs_on(core) {
            let [filled, freed] = endpoint.wake_at();
            hints.yield_until(Half::Reader, filled);
            hints.yield_until(Half::Writer, freed);
        }
    }
    let (mut objects, mut was_futile) = (unlocked(objects, std::thread::yield_now), false);
    for endpoint in objects.running() {
        let region = &endpoint.attachment().region;
        for half in [Half::Reader, Half::Writer] {
            region.hints().yield_until(half, None);
        }
        was_futile |=
            region.hints().application_runs_on(core) && endpoint.attachment().has_untaken_records();
    }
    if was_futile {
        objects.waits.pacer.on_futile_yield();
    }
    objects
}

fn unlocked(objects: Locked, pause: fn()) -> Locked {
    drop(objects);
    pause();
    lock()
}

impl Objects {
    /// Whether the program seems to reach processes on its own node through memory of its own, as
    /// MPICH does: it knows their addresses, and has never exchanged tagged messages with them.
    fn bypasses_provider(&self) -> bool {
        !self.waits.has_asked_for_local_comm
            && self.running().map(|endpoint| &endpoint.bindings).any(|bindings| {
                bindings.vector.is_some_and(|vector| {
                    let known = self.bindable.vectors[vector].count_on_node_of(bindings.address);
                    known > bindings.local_partners.len()
                })
            })
    }
}
