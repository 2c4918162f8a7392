//! Moves an interface's receive work from interrupts to kernel threads, which can be pinned.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::thread::{CpuSet, Pid, sched_setaffinity};

use crate::Link;

/// Dropping it puts the interface back as it was.
pub struct NapiThreads {
    /// By queue.
    threads: Vec<Pid>,
    switch: Option<PathBuf>,
}

impl NapiThreads {
    /// If the interface has such threads already, they are somebody else's to pin.
    pub fn start(interface: &str, link: &Link) -> io::Result<Self> {
        let folder = Path::new("/sys/class/net").join(interface);
        let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
        let mac = link.mac.unwrap_or_default().map(|byte| format!("{byte:02x}")).join(":");
        if read("ifindex").trim() != link.index.to_string() || read("address").trim() != mac {
            return Err(io::Error::other("/sys shows another network namespace"));
        }
        let switch = (read("threaded").trim() == "0").then(|| folder.join("threaded"));
        let before = threads(interface)?;
        switch.iter().try_for_each(|switch| fs::write(switch, "1"))?;
        let mut started = Self { threads: Vec::new(), switch };
        let new = &threads(interface)? - &before;
        started.threads.extend(new.into_iter().filter_map(|(_, thread)| Pid::from_raw(thread)));
        Ok(started)
    }

    /// Deals the queues out to these cores in turn.
    pub fn pin(&self, cores: &[usize]) -> io::Result<()> {
        self.threads.iter().zip(cores.iter().cycle()).try_for_each(|(&thread, &core)| {
            let mut set = CpuSet::new();
            set.set(core.min(CpuSet::MAX_CPU - 1));
            Ok(sched_setaffinity(Some(thread), &set)?)
        })
    }

    /// Leaves the threads running for good, and returns their ids.
    pub fn keep(mut self) -> Vec<i32> {
        self.switch = None;
        self.threads.iter().map(|thread| thread.as_raw_nonzero().get()).collect()
    }
}

impl Drop for NapiThreads {
    fn drop(&mut self) {
        self.switch.iter().for_each(|switch| _ = fs::write(switch, "0"));
    }
}

/// Those of any interface with this name, each after its NAPI id, which grows with the queue.
fn threads(interface: &str) -> io::Result<BTreeSet<(u32, i32)>> {
    let prefix = format!("napi/{interface}-");
    let thread = |entry: fs::DirEntry| {
        let thread = entry.file_name().to_str()?.parse().ok()?;
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        Some((name.strip_prefix(&prefix)?.trim().parse().ok()?, thread))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(thread).collect())
}
