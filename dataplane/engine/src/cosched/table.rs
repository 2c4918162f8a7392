//! The processes that are coscheduled, and the choice of which to boost.
//!
//! A process is registered while it has a channel, and here an endpoint counts as one. A boost goes to the thread that last waited to
//! receive on one of those channels. The application reports that thread's id, so the thread is
//! boosted only after the kernel has confirmed that it belongs to the process.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_host::{Boost, BoostGuard, Process, Thread};
use senic_ipc::Half;
use senic_ipc::jobs::Job;
use senic_transport::{Instant, PeerId};

use super::policy::{Policy, ProcessState};
use crate::hand_over::format::JobCounters;
use crate::rings::{ArrivalTrigger, ClientMemory, RegionId};
use crate::waker::Waker;

/// How long a boost lasts: time enough to take a message and answer it.
const BOOST_DURATION: Duration = Duration::from_micros(400);

/// A core gets at most one boost in this interval, and its processes have equal shares of the
/// boosts. So all boosts together redistribute at most 4% of a core.
const BOOST_EVERY: Duration = Duration::from_millis(10);

/// How many of a process's unread messages are counted, at most, for a policy's score.
const MAX_UNREAD_FOR_POLICY: usize = 64;

/// How many of a process's unread messages are counted, at most, for `senicctl jobs`.
const MAX_UNREAD_FOR_REPORT: usize = 1000;

/// The shortest time between two look-ups of a process's reader thread. A look-up may go through
/// all of the process's threads.
const LOOK_UP_EVERY: Duration = Duration::from_millis(100);

/// The registered processes, and the boosts that are in progress.
#[derive(Default)]
pub(super) struct ProcessTable {
    processes: BTreeMap<Process, ProcessEntry>,
    /// The process that each registered channel belongs to.
    owners: HashMap<RegionId, Process>,
    /// The earliest time of each core's next boost, by core number.
    core_free_at: HashMap<usize, Instant>,
    /// The boosts in progress, each with its end time. Dropping a `Boost` ends it. They are kept
    /// apart from `processes`, since a process may close its last channel during a boost.
    boosts: Vec<(Process, Boost, Instant)>,
}

/// The table's record of one registered process.
struct ProcessEntry {
    /// The uid of the process.
    user: u32,
    /// The process's channels, each with its peer and its memory.
    channels: HashMap<RegionId, (Option<PeerId>, Arc<ClientMemory>)>,
    /// Wakes the coscheduler when data arrives on any of those channels.
    trigger: Arc<ArrivalTrigger>,
    reader: ReaderThread,
    /// The core on which the reader thread was last seen. `None` if that is unknown.
    core: Option<usize>,

    /// How many boosts the process has had.
    boost_count: u64,
    /// When the process was last chosen for a boost, even if the boost then failed.
    last_boost: Instant,
    /// The process is not considered for a boost before this time.
    eligible_at: Instant,
    /// When `trigger` was last armed again.
    armed_at: Instant,
    /// The time spent spinning, and the time spent asleep, on channels that have since closed.
    closed_waits: [Duration; 2],
}

/// The cached look-up of the thread that a process has named as its reader.
#[derive(Default)]
struct ReaderThread {
    /// The thread, or `None` if the process has no thread with the id `claimed_id`.
    thread: Option<Thread>,
    /// The thread id that the process gave. Zero before the first look-up.
    claimed_id: u32,
    /// The earliest time at which another id is looked up.
    next_look_up: Instant,
}

impl ProcessTable {
    /// Registers a channel, and its process if this is the first. `waker` wakes the coscheduler.
    pub(super) fn add(
        &mut self,
        (process, user): (Process, u32),
        channel: RegionId,
        (peer, memory): (Option<PeerId>, Arc<ClientMemory>),
        waker: &Arc<Waker>,
    ) {
        let entry = self.processes.entry(process).or_insert_with(|| {
            let trigger = Arc::new(ArrivalTrigger { armed: true.into(), waker: waker.clone() });
            let (
                channels,
                reader,
                core,
                boost_count,
                last_boost,
                eligible_at,
                armed_at,
                closed_waits,
            ) = Default::default();
            ProcessEntry {
                user,
                channels,
                trigger,
                reader,
                core,
                boost_count,
                last_boost,
                eligible_at,
                armed_at,
                closed_waits,
            }
        });
        memory.trigger.get_or_init(|| entry.trigger.clone());
        entry.channels.insert(channel, (peer, memory));
        self.owners.insert(channel, process);
    }

    /// Unregisters a channel, and its process if this was the last.
    pub(super) fn remove(&mut self, channel: RegionId) {
        let Some(process) = self.owners.remove(&channel) else { return };
        let Some(entry) = self.processes.get_mut(&process) else { return };
        let removed = entry.channels.remove(&channel);
        entry.closed_waits =
            removed.iter().fold(entry.closed_waits, |sum, (_, memory)| add_waits(sum, memory));
        if entry.channels.is_empty() {
            self.processes.remove(&process);
        }
    }

    pub(super) fn process_of(&self, channel: RegionId) -> Option<Process> {
        self.owners.get(&channel).copied()
    }

    pub(super) fn counters(&self) -> Vec<JobCounters> {
        let counters = |(&process, entry): (_, &ProcessEntry)| JobCounters {
            process,
            boosts: entry.boost_count,
            closed_waits: entry.closed_waits,
        };
        self.processes.iter().map(counters).collect()
    }

    pub(super) fn inherit_counters(&mut self, counters: Vec<JobCounters>) {
        for JobCounters { process, boosts, closed_waits } in counters {
            if let Some(entry) = self.processes.get_mut(&process) {
                (entry.boost_count, entry.closed_waits) = (boosts, closed_waits);
            }
        }
    }

    pub(super) fn memories(&self) -> impl Iterator<Item = &(Option<PeerId>, Arc<ClientMemory>)> {
        self.processes.values().flat_map(|entry| entry.channels.values())
    }

    /// Ends the boosts whose time is over, and returns when the next one ends.
    pub(super) fn end_boosts(&mut self, now: Instant) -> Instant {
        self.boosts.retain(|&(.., end)| end > now);
        self.boosts.iter().map(|&(.., end)| end).min().unwrap_or(Instant::NEVER)
    }

    /// Gives each core's boost to the process that the policy scores highest, and returns when to
    /// call this again. Until then, only processes that could be boosted at once have their arrival
    /// triggers armed.
    pub(super) fn boost(
        &mut self,
        now: Instant,
        policy: &dyn Policy,
        guard: &BoostGuard,
    ) -> Instant {
        let (mut candidates, mut processes_per_core) = (Vec::new(), HashMap::<_, u32>::new());
        for (&process, entry) in &mut self.processes {
            *processes_per_core.entry(entry.core).or_default() += 1;
            let free_at = entry.core.and_then(|core| self.core_free_at.get(&core));
            entry.eligible_at = free_at.map_or(entry.eligible_at, |&at| at.max(entry.eligible_at));
            // A process whose trigger is still armed has had no arrival.
            if now >= entry.eligible_at && !entry.trigger.armed.load(Relaxed) {
                let state = entry.state(MAX_UNREAD_FOR_POLICY);
                if state.unread > 0 && state.last_arrival > entry.last_boost {
                    candidates.push((policy.score(&state), process));
                } else if now > entry.armed_at + BOOST_EVERY {
                    entry.armed_at = now;
                    entry.trigger.armed.store(true, Relaxed);
                }
                entry.eligible_at = if entry.armed_at == now { now } else { now + BOOST_EVERY };
            }
        }
        candidates.sort_unstable_by_key(|&(score, _)| Reverse(score));
        for (_, process) in candidates {
            let Some(entry) = self.processes.get_mut(&process) else { continue };
            let is_free = |core| self.core_free_at.get(&core).is_none_or(|&at| at <= now);
            if !entry.core.is_none_or(is_free) {
                continue;
            }
            let Some((thread, core)) = entry.find_reader(now, process) else {
                // The process becomes a candidate again when more data arrives.
                entry.last_boost = now;
                continue;
            };
            // A process gets one boost at a time: a second would save the boosted priority as the
            // thread's own, and restore that.
            if is_free(core) && self.boosts.iter().all(|&(other, ..)| other != process) {
                let processes_on_core = processes_per_core.get(&Some(core)).copied().unwrap_or(1);
                (entry.last_boost, entry.eligible_at) =
                    (now, now + BOOST_EVERY * processes_on_core);
                if let Ok(Some(boost)) = Boost::new(thread, Some(guard.record(core))) {
                    self.boosts.push((process, boost, now + BOOST_DURATION));
                    self.core_free_at.insert(core, now + BOOST_EVERY);
                    entry.boost_count += 1;
                }
            }
        }
        let unarmed = self.processes.values().filter(|entry| !entry.trigger.armed.load(Relaxed));
        unarmed.map(|entry| entry.eligible_at).min().unwrap_or(Instant::NEVER)
    }

    /// Describes the processes of the uid `user`, or all for `None`. The caller fills in each
    /// `command`, which is slow to read.
    pub(super) fn jobs(&self, now: Instant, user: Option<u32>) -> Vec<(Process, Job)> {
        let shown =
            self.processes.iter().filter(|(_, entry)| user.is_none_or(|user| user == entry.user));
        let job = |(process, entry): (&Process, &ProcessEntry)| {
            let state = entry.state(MAX_UNREAD_FOR_REPORT);
            let [spun, slept] = entry.memories().fold(entry.closed_waits, add_waits);
            let spin = entry
                .memories()
                .map(|memory| memory.region.hints().of(Half::Reader).wait_policy().spin)
                .max();
            let endpoints =
                entry.channels.keys().filter(|id| matches!(id, RegionId::Endpoint(_))).count();
            let job = Job {
                pid: process.id,
                uid: entry.user,
                command: String::new(),
                channels: entry.channels.len() - endpoints,
                endpoints,
                unread: state.unread,
                asleep: state.asleep,
                last_arrival_s_ago: (state.last_arrival.0 > 0)
                    .then(|| (now - state.last_arrival).as_secs_f64()),
                spin_us: spin.flatten().map(|spin| spin.as_secs_f64() * 1e6),
                spun_s: spun.as_secs_f64(),
                slept_s: slept.as_secs_f64(),
                boosts: entry.boost_count,
            };
            (*process, job)
        };
        shown.map(job).collect()
    }
}

impl ProcessEntry {
    fn memories(&self) -> impl Iterator<Item = &ClientMemory> {
        self.channels.values().map(|(_, memory)| &**memory)
    }

    /// Sums up the process's channels for a policy, counting at most `max_unread` messages.
    fn state(&self, max_unread: usize) -> ProcessState {
        let add = |state: ProcessState, memory: &ClientMemory| ProcessState {
            unread: state.unread + memory.unread(max_unread - state.unread),
            asleep: state.asleep || memory.region.hints().of(Half::Reader).is_asleep(),
            last_arrival: state.last_arrival.max(Instant(memory.last_arrival.load(Relaxed))),
            ..state
        };
        self.memories()
            .fold(ProcessState { last_boost: self.last_boost, ..ProcessState::default() }, add)
    }

    /// Finds the thread that reads the channel with the latest arrival, and that thread's core.
    fn find_reader(&mut self, now: Instant, process: Process) -> Option<(Thread, usize)> {
        let latest = self.memories().max_by_key(|memory| memory.last_arrival.load(Relaxed))?;
        let claimed = latest.region.hints().of(Half::Reader).thread()?;
        if claimed != self.reader.claimed_id && now >= self.reader.next_look_up {
            self.reader = ReaderThread {
                thread: process.thread(claimed),
                claimed_id: claimed,
                next_look_up: now + LOOK_UP_EVERY,
            };
        }
        let thread = self.reader.thread.filter(|_| claimed == self.reader.claimed_id)?;
        self.core = thread.core();
        Some((thread, self.core?))
    }
}

/// Adds the times that both halves of a channel have spun and slept to `sum`. The application
/// reports those times and may lie, so the addition saturates.
fn add_waits(sum: [Duration; 2], memory: &ClientMemory) -> [Duration; 2] {
    let halves = [Half::Reader, Half::Writer].map(|half| memory.region.hints().of(half).waits());
    [0, 1].map(|kind| halves.iter().fold(sum[kind], |sum, half| sum.saturating_add(half[kind])))
}
