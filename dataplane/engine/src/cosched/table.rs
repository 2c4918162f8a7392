//! The registered processes, and the boosts that they are owed.
//!
//! A process is registered while it has a channel. A boost goes to the thread that last waited to
//! receive on one, and only after the kernel has confirmed that it is that process's.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_host::{Boost, Process, Thread};
use senic_ipc::Half;
use senic_ipc::jobs::Job;
use senic_transport::{Instant, PeerId};
use senic_wire::ChannelId;

use super::policy::{Policy, Row};
use crate::rings::{ArrivalTrigger, ClientMemory};
use crate::waker::Waker;

/// Time enough to take a message and answer it.
const BOOST: Duration = Duration::from_micros(400);

/// A core has one boost in each such time, and its processes have equal shares of them. So all
/// boosts together move at most 4% of a core.
const BOOST_EVERY: Duration = Duration::from_millis(10);

/// Unread messages that are counted for a process, for a policy and for a report.
const COUNTED: (usize, usize) = (64, 1000);

/// How soon a thread's id is looked up anew. That may go through all of a process's threads.
const LOOK_UP_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Table {
    members: BTreeMap<Process, Member>,
    owners: HashMap<ChannelId, Process>,
    /// By core: when it may have its next boost.
    cores: HashMap<usize, Instant>,
    /// Each with its end. They do not depend on their members, which may leave meanwhile.
    boosts: Vec<(Process, Boost, Instant)>,
}

struct Member {
    user: u32,
    channels: HashMap<ChannelId, (PeerId, Arc<ClientMemory>)>,
    trigger: Arc<ArrivalTrigger>,
    /// With the id that the process gave, and when another may be looked up.
    thread: (Option<Thread>, u32, Instant),
    core: Option<usize>,

    boosts: u64,
    last_boost: Instant,
    /// It is not considered before this.
    rests_until: Instant,
    armed_at: Instant,
    /// In channels that have closed.
    waits: [Duration; 2],
}

impl Table {
    pub(super) fn add(
        &mut self,
        (process, user): (Process, u32),
        channel: ChannelId,
        (peer, memory): (PeerId, Arc<ClientMemory>),
        waker: &Arc<Waker>,
    ) {
        let member = self.members.entry(process).or_insert_with(|| {
            let trigger = Arc::new(ArrivalTrigger { armed: true.into(), waker: waker.clone() });
            let (channels, thread, core, boosts, last_boost, rests_until, armed_at, waits) =
                Default::default();
            Member {
                user,
                channels,
                trigger,
                thread,
                core,
                boosts,
                last_boost,
                rests_until,
                armed_at,
                waits,
            }
        });
        memory.trigger.get_or_init(|| member.trigger.clone());
        member.channels.insert(channel, (peer, memory));
        self.owners.insert(channel, process);
    }

    pub(super) fn remove(&mut self, channel: ChannelId) {
        let Some(process) = self.owners.remove(&channel) else { return };
        let Some(member) = self.members.get_mut(&process) else { return };
        let gone = member.channels.remove(&channel);
        member.waits = gone.iter().fold(member.waits, |sum, (_, memory)| add_waits(sum, memory));
        if member.channels.is_empty() {
            self.members.remove(&process);
        }
    }

    pub(super) fn memories(&self) -> impl Iterator<Item = &(PeerId, Arc<ClientMemory>)> {
        self.members.values().flat_map(|member| member.channels.values())
    }

    /// Ends the boosts that are over, and returns when the next is.
    pub(super) fn end_boosts(&mut self, now: Instant) -> Instant {
        self.boosts.retain(|&(.., end)| end > now);
        self.boosts.iter().map(|&(.., end)| end).min().unwrap_or(Instant::NEVER)
    }

    /// Gives each core's boost to whom the policy prefers, and returns when to come again. Before
    /// that time no tripwire is armed but those of processes that could be boosted at once.
    pub(super) fn boost(&mut self, now: Instant, policy: &dyn Policy) -> Instant {
        let (mut candidates, mut crowds) = (Vec::new(), HashMap::<_, u32>::new());
        for (&process, member) in &mut self.members {
            *crowds.entry(member.core).or_default() += 1;
            let free_at = member.core.and_then(|core| self.cores.get(&core));
            member.rests_until =
                free_at.map_or(member.rests_until, |&at| at.max(member.rests_until));
            // One whose wire is still armed has had no arrival.
            if now >= member.rests_until && !member.trigger.armed.load(Relaxed) {
                let row = member.row(COUNTED.0);
                if row.unread > 0 && row.last_arrival > member.last_boost {
                    candidates.push((policy.score(&row), process));
                } else if now > member.armed_at + BOOST_EVERY {
                    member.armed_at = now;
                    member.trigger.armed.store(true, Relaxed);
                }
                member.rests_until = if member.armed_at == now { now } else { now + BOOST_EVERY };
            }
        }
        candidates.sort_unstable_by_key(|&(score, _)| Reverse(score));
        for (_, process) in candidates {
            let Some(member) = self.members.get_mut(&process) else { continue };
            let is_free = |core| self.cores.get(&core).is_none_or(|&at| at <= now);
            if !member.core.is_none_or(is_free) {
                continue;
            }
            let Some((thread, core)) = member.locate(now, process) else {
                // It is looked at again when more arrives.
                member.last_boost = now;
                continue;
            };
            // A second boost would take the first's values for the thread's own.
            if is_free(core) && self.boosts.iter().all(|&(other, ..)| other != process) {
                let crowd = crowds.get(&Some(core)).copied().unwrap_or(1);
                (member.last_boost, member.rests_until) = (now, now + BOOST_EVERY * crowd);
                if let Ok(Some(boost)) = Boost::new(thread) {
                    self.boosts.push((process, boost, now + BOOST));
                    self.cores.insert(core, now + BOOST_EVERY);
                    member.boosts += 1;
                }
            }
        }
        let resting = self.members.values().filter(|member| !member.trigger.armed.load(Relaxed));
        resting.map(|member| member.rests_until).min().unwrap_or(Instant::NEVER)
    }

    /// Those of one user, or else all. Their commands are left to the caller, as they are slow to get.
    pub(super) fn jobs(&self, now: Instant, user: Option<u32>) -> Vec<(Process, Job)> {
        let shown =
            self.members.iter().filter(|(_, member)| user.is_none_or(|user| user == member.user));
        let job = |(process, member): (&Process, &Member)| {
            let row = member.row(COUNTED.1);
            let [spun, slept] = member.memories().fold(member.waits, add_waits);
            let spin = member
                .memories()
                .map(|memory| memory.region.hints().of(Half::Reader).wait_policy().spin)
                .max();
            let job = Job {
                pid: process.id,
                uid: member.user,
                command: String::new(),
                channels: member.channels.len(),
                unread: row.unread,
                asleep: row.asleep,
                last_arrival_s_ago: (row.last_arrival.0 > 0)
                    .then(|| (now - row.last_arrival).as_secs_f64()),
                spin_us: spin.flatten().map(|spin| spin.as_secs_f64() * 1e6),
                spun_s: spun.as_secs_f64(),
                slept_s: slept.as_secs_f64(),
                boosts: member.boosts,
            };
            (*process, job)
        };
        shown.map(job).collect()
    }
}

impl Member {
    fn memories(&self) -> impl Iterator<Item = &ClientMemory> {
        self.channels.values().map(|(_, memory)| &**memory)
    }

    fn row(&self, most: usize) -> Row {
        let add = |row: Row, memory: &ClientMemory| Row {
            unread: row.unread + memory.unread(most - row.unread),
            asleep: row.asleep || memory.region.hints().of(Half::Reader).is_asleep(),
            last_arrival: row.last_arrival.max(Instant(memory.last_arrival.load(Relaxed))),
            ..row
        };
        self.memories().fold(Row { last_boost: self.last_boost, ..Row::default() }, add)
    }

    /// The reader of the channel with the latest arrival, and its core.
    fn locate(&mut self, now: Instant, process: Process) -> Option<(Thread, usize)> {
        let latest = self.memories().max_by_key(|memory| memory.last_arrival.load(Relaxed))?;
        let claimed = latest.region.hints().of(Half::Reader).thread()?;
        if claimed != self.thread.1 && now >= self.thread.2 {
            self.thread = (process.thread(claimed), claimed, now + LOOK_UP_EVERY);
        }
        let thread = self.thread.0.filter(|_| claimed == self.thread.1)?;
        self.core = thread.core();
        Some((thread, self.core?))
    }
}

/// Whatever the application claims, the sum does not overflow.
fn add_waits(sum: [Duration; 2], memory: &ClientMemory) -> [Duration; 2] {
    let halves = [Half::Reader, Half::Writer].map(|half| memory.region.hints().of(half).waits());
    [0, 1].map(|kind| halves.iter().fold(sum[kind], |sum, half| sum.saturating_add(half[kind])))
}
