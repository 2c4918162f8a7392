//! Moves an interface's receive work from interrupts to kernel threads, which can be pinned.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::thread::{CpuSet, Pid, sched_setaffinity};

use crate::Link;

/// Threaded NAPI on one interface. Dropping the value restores the interface's previous setting.
pub struct NapiThreads {
    /// The kernel threads that `start` created, in queue order.
    threads: Vec<Pid>,
    /// The interface's `threaded` file in sysfs, to be reset on drop; `None` to leave it as it is.
    sysfs_file: Option<PathBuf>,
}

impl NapiThreads {
    /// Turns on threaded NAPI. If the interface has NAPI threads already, someone else set them up,
    /// and [`Self::pin`] leaves them alone.
    pub fn start(interface: &str, link: &Link) -> io::Result<Self> {
        let folder = Path::new("/sys/class/net").join(interface);
        let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
        let mac = link.mac.unwrap_or_default().map(|byte| format!("{byte:02x}")).join(":");
        if read("ifindex").trim() != link.index.to_string() || read("address").trim() != mac {
            return Err(io::Error::other("/sys shows another network namespace"));
        }
        let sysfs_file = (read("threaded").trim() == "0").then(|| folder.join("threaded"));
        let before = threads(interface)?;
        sysfs_file.iter().try_for_each(|sysfs_file| fs::write(sysfs_file, "1"))?;
        let mut started = Self { threads: Vec::new(), sysfs_file };
        let new = &threads(interface)? - &before;
        started.threads.extend(new.into_iter().filter_map(|(_, thread)| Pid::from_raw(thread)));
        Ok(started)
    }

    /// Pins the threads to `cores`, round-robin.
    pub fn pin(&self, cores: &[usize]) -> io::Result<()> {
        self.threads.iter().zip(cores.iter().cycle()).try_for_each(|(&thread, &core)| {
            let mut set = CpuSet::new();
            set.set(core.min(CpuSet::MAX_CPU - 1));
            Ok(sched_setaffinity(Some(thread), &set)?)
        })
    }

    /// Leaves threaded NAPI on permanently, and returns the threads' ids.
    pub fn keep(mut self) -> Vec<i32> {
        self.sysfs_file = None;
        self.threads.iter().map(|thread| thread.as_raw_nonzero().get()).collect()
    }
}

impl Drop for NapiThreads {
    fn drop(&mut self) {
        self.sysfs_file.iter().for_each(|sysfs_file| _ = fs::write(sysfs_file, "0"));
    }
}

/// The NAPI id and thread id of each NAPI thread of any interface with this name, in any namespace.
/// NAPI ids grow with the queue index, so the set is in queue order.
fn threads(interface: &str) -> io::Result<BTreeSet<(u32, i32)>> {
    let prefix = format!("napi/{interface}-");
    let thread = |entry: fs::DirEntry| {
        let thread = entry.file_name().to_str()?.parse().ok()?;
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        Some((name.strip_prefix(&prefix)?.trim().parse().ok()?, thread))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(thread).collect())
}
