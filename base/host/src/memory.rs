//! The host's memory: its huge pages, and how much a process may lock.

use std::{fs, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Bytes in one of the pages that `vm.nr_hugepages` counts.
pub fn huge_page_size() -> io::Result<usize> {
    let memory = fs::read_to_string("/proc/meminfo")?;
    let size =
        memory.lines().find_map(|line| line.strip_prefix("Hugepagesize:")?.strip_suffix("kB"));
    let kibibytes = size.and_then(|size| size.trim().parse::<usize>().ok());
    kibibytes.map(|size| size << 10).ok_or(io::ErrorKind::Unsupported.into())
}

/// Raises the process's limit on locked memory as far as it may. Before Linux 5.11 BPF maps count
/// against that limit, even for root.
pub fn lift_memlock_limit() {
    let set = |limit| setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    let _ = set(None).or_else(|_| set(getrlimit(Resource::Memlock).maximum));
}
