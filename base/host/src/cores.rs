//! Which cores a worker may run on, and which of them are close to a NIC.

use std::io;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The cores that the calling thread may run on, in ascending order.
pub fn allowed_cores() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
}

/// The cores of the interface's NUMA node. A virtual interface has none.
pub fn cores_near(interface: &str) -> Vec<usize> {
    let list = std::fs::read_to_string(format!("/sys/class/net/{interface}/device/local_cpulist"));
    list.map(|list| parse_list(&list)).unwrap_or_default()
}

/// Parses a kernel CPU list such as `0-2,8`.
fn parse_list(list: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn kernel_cpu_lists_parse() {
        assert_eq!(super::parse_list("0-2,8,16-17\n"), [0, 1, 2, 8, 16, 17]);
        assert_eq!(super::parse_list("\n"), []);
    }
}
