//! Coscheduling: the table that `senicctl jobs` shows, the wait policies, and priority boosts. The
//! test process itself is the job that the daemons schedule. `docs/coscheduling.md` describes the
//! policies `spin`, `dcs`, `pb`, `sb` and `cc`.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{
    CapabilitySet, CpuSet, remove_capability_from_bounding_set, sched_setaffinity,
};
use senic::Channel;
use senic_ipc::jobs::{Job, Jobs};
use senic_lab::{Layout, wait_until};

use crate::{Cluster, SOON};

impl Cluster {
    /// Builds a cluster of connected daemons that use this coscheduling policy.
    fn with_policy(policy: &str) -> Option<Self> {
        Self::running(Layout::default(), &format!("coscheduling.policy = {policy:?}"))
    }

    /// Opens a channel from node 0 to node 1, and returns its two ends in that order.
    fn channel(&self) -> (Channel, Channel) {
        let listener = self.lab.nodes[1].client().listen(1).unwrap();
        (self.lab.nodes[0].client().connect("b", 1).unwrap(), listener.accept().unwrap())
    }

    /// Returns what `senicctl jobs` reports on a node.
    pub(crate) fn jobs(&self, node: usize) -> Jobs {
        serde_json::from_str(&self.ctl(node, "jobs --json")).unwrap()
    }

    /// Waits until `wanted` accepts the last entry in a node's table of jobs, and returns the
    /// entry.
    fn wait_for_job(&self, node: usize, what: &str, wanted: impl Fn(&Job) -> bool) -> Job {
        wait_until(what, 2 * SOON, || self.jobs(node).jobs.pop().filter(&wanted)).unwrap()
    }
}

#[test]
fn the_table_follows_a_process_from_its_first_channel_to_its_last() {
    let Some(cluster) = Cluster::running(Layout::default(), "coscheduling.spin = \"30us\"") else {
        return;
    };
    let (mut sender, mut receiver) = cluster.channel();
    [0, 40, 100_000].into_iter().for_each(|len| sender.send(&vec![7; len]).unwrap());
    let job = cluster.wait_for_job(1, "three messages", |job| job.unread == 3);
    assert_eq!(
        (job.pid, job.channels, job.asleep, job.spin_us),
        (std::process::id(), 1, false, Some(30.0))
    );
    assert!(
        job.last_arrival_s_ago.is_some() && cluster.ctl(1, "jobs").contains(&job.pid.to_string())
    );
    receiver.recv(&mut Vec::new()).unwrap();
    assert_eq!(cluster.jobs(1).jobs[0].unread, 2);

    let reader = thread::spawn(move || while receiver.recv(&mut Vec::new()).unwrap() {});
    cluster.wait_for_job(1, "its sleep", |job| job.asleep && job.unread == 0);
    sender.finish().unwrap();
    drop((reader.join(), sender));
    wait_until("its leaving", SOON, || cluster.jobs(1).jobs.is_empty().then_some(())).unwrap();
}

#[test]
fn each_policy_spins_or_sleeps_where_it_should_and_honours_timeouts() {
    let (Some(cluster), mut previous_policy) = (Cluster::with_policy("cc"), "cc") else { return };
    // Each row gives a policy, and whether a blocked sender and a waiting receiver sleep under it.
    for (policy, sleeps) in [
        ("spin", [false; 2]),
        ("dcs", [false; 2]),
        ("pb", [false; 2]),
        ("sb", [true; 2]),
        ("cc", [true; 2]),
    ] {
        (0..2).for_each(|node| {
            cluster.edit(
                node,
                &format!("policy = {previous_policy:?}"),
                &format!("policy = {policy:?}"),
            )
        });
        previous_policy = policy;
        let ((mut sender, _receiver), (_idle, mut waiting)) =
            (cluster.channel(), cluster.channel());
        let timeout = Some(Duration::from_millis(100));
        sender.set_timeout(timeout);
        waiting.set_timeout(timeout);
        let before = [0, 1].map(|node| cluster.jobs(node).jobs[0].clone());
        while sender.write(&[0; 1 << 16]).is_ok() {}
        assert_eq!(waiting.recv(&mut Vec::new()).unwrap_err().kind(), std::io::ErrorKind::TimedOut);
        let slept = [0, 1].map(|node| cluster.jobs(node).jobs[0].slept_s > before[node].slept_s);
        assert_eq!((slept, &*cluster.jobs(0).policy), (sleeps, policy));
    }
}

#[test]
fn a_process_does_not_spin_on_the_core_of_any_worker() {
    let Some(cluster) = Cluster::running(Layout::default(), "coscheduling.spin = \"1s\"") else {
        return;
    };
    let (_sender, mut receiver) = cluster.channel();
    receiver.set_timeout(Some(Duration::from_millis(300)));
    for core in cluster.status(1).rails.iter().flat_map(|rail| rail.cores.clone()) {
        let (mut cpu_set, before) = (CpuSet::new(), cluster.jobs(1).jobs[0].slept_s);
        cpu_set.set(core);
        sched_setaffinity(None, &cpu_set).unwrap();
        receiver.recv(&mut Vec::new()).unwrap_err();
        assert!(cluster.jobs(1).jobs[0].slept_s > before, "on core {core}");
    }
}

#[test]
fn a_spinning_process_notices_the_daemons_death() {
    let Some(mut cluster) = Cluster::with_policy("spin") else { return };
    let (_sender, mut receiver) = cluster.channel();
    receiver.set_timeout(Some(SOON));
    drop(cluster.daemons.pop());
    assert_eq!(
        receiver.recv(&mut Vec::new()).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionAborted
    );
}

/// Floods a reader thread that has this nice value with messages, until `enough` accepts the job's
/// state and the elapsed time. Returns how many boosts the job got, and the reader's nice value
/// after the daemon has stopped.
fn flood(mut cluster: Cluster, nice: i32, enough: impl Fn(&Job, Duration) -> bool) -> (u64, i32) {
    let ((mut sender, mut receiver), stopped, start) =
        (cluster.channel(), AtomicBool::new(false), Instant::now());
    sender.set_timeout(Some(SOON));
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            setpriority_process(None, nice).unwrap();
            // Boosts go to the thread that last waited to receive. So this thread waits once, and
            // then lets the messages pile up.
            receiver.set_timeout(Some(Duration::from_millis(1)));
            while receiver.recv(&mut Vec::new()).is_ok() {}
            scope.spawn(|| {
                while sender.send(b"x").is_ok()
                    && !stopped.load(Relaxed)
                    && start.elapsed() < 4 * SOON
                {
                    thread::sleep(Duration::from_micros(200));
                }
            });
            wait_until("the stop", 4 * SOON, || stopped.load(Relaxed).then_some(())).unwrap();
            getpriority_process(None).unwrap()
        });
        let job = cluster.wait_for_job(1, "enough", |job| enough(job, start.elapsed()));
        assert!(u128::from(job.boosts) <= start.elapsed().as_millis() / 10 + 1, "{job:?}");
        cluster.daemons[1].stop().unwrap();
        stopped.store(true, Relaxed);
        (job.boosts, reader.join().unwrap())
    })
}

#[test]
fn boosts_are_rate_limited_and_undone_and_skip_a_thread_with_a_positive_nice_value() {
    for policy in ["dcs", "pb", "cc"] {
        let Some(cluster) = Cluster::with_policy(policy) else { return };
        assert_eq!(flood(cluster, -1, |job, _| job.boosts >= 20).1, -1, "{policy}");
    }
    let for_a_while = |job: &Job, time| job.unread > 0 && time > Duration::from_millis(300);
    assert_eq!(flood(Cluster::with_policy("cc").unwrap(), 3, for_a_while), (0, 3));
    assert_eq!(flood(Cluster::with_policy("sb").unwrap(), 0, for_a_while), (0, 0));
}

#[test]
fn a_boost_ends_when_the_daemon_is_killed() {
    let Some(cluster) = Cluster::with_policy("dcs") else { return };
    let ((mut sender, mut receiver), daemon) = (cluster.channel(), &cluster.daemons[1]);
    setpriority_process(None, 0).unwrap();
    receiver.set_timeout(Some(SOON));
    let (nice, start) = (|| getpriority_process(None).unwrap(), Instant::now());
    // Stop the daemon whenever this thread is boosted, until a boost is caught before its end.
    loop {
        assert!(start.elapsed() < 12 * SOON, "no boost was caught");
        sender.send(b"x").unwrap();
        let sent_at = Instant::now();
        while nice() == 0 && sent_at.elapsed() < Duration::from_millis(3) {}
        daemon.signal(Signal::SIGSTOP).unwrap();
        thread::sleep(Duration::from_millis(20));
        if nice() < 0 {
            break;
        }
        daemon.signal(Signal::SIGCONT).unwrap();
        receiver.recv(&mut Vec::new()).unwrap();
        receiver.set_timeout(Some(Duration::from_millis(1)));
        receiver.recv(&mut Vec::new()).unwrap_err();
        receiver.set_timeout(Some(SOON));
    }
    daemon.signal(Signal::SIGKILL).unwrap();
    wait_until("the boost's end", SOON, || (nice() == 0).then_some(())).unwrap();
}

#[test]
fn without_cap_sys_nice_the_daemon_says_so_and_falls_back_to_sb() {
    // The daemons that this thread starts will lack `CAP_SYS_NICE`.
    let _ = remove_capability_from_bounding_set(CapabilitySet::SYS_NICE);
    let Some(cluster) = Cluster::with_policy("dcs") else { return };
    assert!(
        cluster.daemons[0]
            .log()
            .contains("coscheduling goes on as sb: boosting a process takes root")
    );
    assert!(cluster.ctl(0, "jobs").starts_with("policy sb, since"));
    cluster.send(0, 1, crate::MIB);
}
