//! Checks of the host as a whole: the kernel's version, capabilities, resource limits and sysctls.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use senic_config::{Backend, shell_word};
use senic_host::read_sysctl;

use super::Finding;
use super::Severity::{Failure, Warning};
use super::nic::{Nic, RailConfig};

/// The oldest Linux that senic runs on, as (major, minor).
const OLDEST_KERNEL: (u32, u32) = (5, 10);
/// The first Linux whose AF_XDP supports jumbo frames, as (major, minor).
const JUMBO_KERNEL: (u32, u32) = (6, 6);

/// The largest MTU whose frames fit one AF_XDP buffer.
const SINGLE_BUFFER_MTU: usize = 3814;

/// Bytes of packet memory that a worker takes on a rail with up to 16 queues, beyond the buffers
/// that zero-copy mode keeps in the NIC's rings.
const WORKER_PACKET_MEMORY: u64 = 36 << 20;
/// The size of one AF_XDP packet buffer.
const XDP_BUFFER_BYTES: u64 = 4096;

/// The socket buffer size that a `udp` rail needs for full speed.
const SOCKET_BUFFER_BYTES: u64 = 4 << 20;

/// File descriptors for as many channels as one user may have by default, and as many listeners.
const MIN_DESCRIPTORS: u64 = 8192;

/// Runs all host checks. A rail's `Nic` is `None` if its interface does not exist. `neighbours` is
/// how many addresses all peers have together.
pub(super) fn check(rails: &[(Option<Nic>, RailConfig)], neighbours: usize) -> Vec<Finding> {
    let on_xdp = Vec::from_iter(
        rails.iter().map(|(_, config)| config).filter(|config| config.may_use_xdp()),
    );
    let effective = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let xdp_nics = rails.iter().filter(|(_, config)| config.may_use_xdp()).flat_map(|(nic, _)| nic);
    let has_jumbo_frames = xdp_nics.clone().any(|nic| nic.link.mtu > SINGLE_BUFFER_MTU);
    let system = rustix::system::uname();
    let mut findings =
        vec![kernel(&system.release().to_string_lossy(), has_jumbo_frames), descriptors()];
    findings.extend((!on_xdp.is_empty()).then(|| privileges(effective, &on_xdp)));
    if !effective.contains(CapabilitySet::IPC_LOCK) {
        let in_rings = |nic: &Nic| {
            let queues =
                nic.xdp.queues.filter(|_| nic.xdp.features.is_none_or(|has| has.zero_copy))?;
            Some(u64::from(queues.used) * u64::from(nic.receive_ring?) * XDP_BUFFER_BYTES)
        };
        let own: u64 =
            on_xdp.iter().map(|config| config.workers as u64 * WORKER_PACKET_MEMORY).sum();
        findings.push(locked_memory(own + xdp_nics.filter_map(in_rings).sum::<u64>()));
    }
    if !effective.contains(CapabilitySet::NET_ADMIN) {
        let small = ["net/core/rmem_max", "net/core/wmem_max"]
            .into_iter()
            .filter(|key| read_sysctl(key).is_some_and(|size| size < SOCKET_BUFFER_BYTES));
        findings.extend(small.map(|key| {
            Warning.with_fix(
                "small socket buffers slow `udp` rails",
                format!("sysctl {key}={SOCKET_BUFFER_BYTES}"),
            )
        }));
    }
    findings.extend(
        ["ipv4", "ipv6"]
            .into_iter()
            .filter_map(|family| neighbour_table(family, neighbours as u64)),
    );
    let nics = Vec::from_iter(
        rails.iter().filter_map(|(nic, config)| Some((nic.as_ref()?, &*config.name))),
    );
    findings.extend(nics.iter().filter_map(|&(nic, name)| arp(nic, name, &nics)));
    findings
}

fn kernel(release: &str, has_jumbo_frames: bool) -> Finding {
    let mut numbers = release.split(|one: char| !one.is_ascii_digit()).flat_map(str::parse);
    let version = numbers.next().zip(numbers.next());
    let (severity, (major, minor), purpose) = if version < Some(OLDEST_KERNEL) {
        (Failure, OLDEST_KERNEL, "senic needs")
    } else if version < Some(JUMBO_KERNEL) && has_jumbo_frames {
        (Warning, JUMBO_KERNEL, "brought jumbo frames to AF_XDP")
    } else {
        return Finding::pass(format!("Linux {release}"));
    };
    let text = format!("Linux {release} is older than {major}.{minor}, which {purpose}");
    severity.with_fix(text, "apt search '^linux-image'")
}

/// Checks for the capabilities that AF_XDP needs. Lacking them is only a warning if every rail may
/// fall back to `udp`.
fn privileges(effective: CapabilitySet, on_xdp: &[&RailConfig]) -> Finding {
    let needed = CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::BPF
        | CapabilitySet::PERFMON;
    if effective.contains(needed) {
        return Finding::pass("this user may use AF_XDP");
    }
    let severity =
        if on_xdp.iter().any(|config| config.backend == Backend::Xdp) { Failure } else { Warning };
    let fix =
        "setcap cap_net_admin,cap_net_raw,cap_bpf,cap_perfmon,cap_ipc_lock=ep $(command -v senicd)";
    severity.with_fix(
        "this user may not use AF_XDP; run senicd as root, or give it the capabilities",
        fix,
    )
}

/// Checks that `needed` bytes of memory may be locked.
fn locked_memory(needed: u64) -> Finding {
    match getrlimit(Resource::Memlock).current.filter(|&limit| limit < needed) {
        Some(limit) => Warning.with_fix(
            format!("{} KiB of locked memory may not hold the packets", limit >> 10),
            format!("ulimit -l {}", needed >> 10),
        ),
        None => Finding::pass("enough memory may be locked"),
    }
}

/// Checks the hard limit on open files, since the daemon raises its soft limit to that.
fn descriptors() -> Finding {
    match getrlimit(Resource::Nofile).maximum.filter(|&limit| limit < MIN_DESCRIPTORS) {
        Some(limit) => Warning
            .with_fix(format!("{limit} descriptors allow few channels"), "ulimit -H -n 524288"),
        None => Finding::pass("enough files may be open"),
    }
}

/// Checks that the kernel's neighbour table for an IP family can hold `needed` entries.
fn neighbour_table(family: &str, needed: u64) -> Option<Finding> {
    let key = |number| format!("net/{family}/neigh/default/gc_thresh{number}");
    // Above `gc_thresh2`, the kernel evicts entries that are in use.
    let (soft, suggested) = (read_sysctl(&key(2))?, (2 * needed).next_power_of_two());
    Some(if soft > needed {
        Finding::pass(format!("the {family} neighbour table holds {soft}"))
    } else {
        Warning.with_fix(
            format!(
                "the {family} neighbour table holds {soft}, and the peers have {needed} addresses"
            ),
            format!("sysctl {}={suggested} {}={}", key(2), key(3), 2 * suggested),
        )
    })
}

/// Checks that a NIC answers ARP only for its own addresses. Returns `None` unless the NIC shares
/// an IPv4 subnet with another rail's NIC.
fn arp(nic: &Nic, name: &str, all: &[(&Nic, &str)]) -> Option<Finding> {
    let shares = |other: &Nic| {
        nic.subnets.iter().any(|own| {
            own.addr().is_ipv4() && other.subnets.iter().any(|theirs| own.contains(&theirs.addr()))
        })
    };
    all.iter().find(|(other, _)| other.link.index != nic.link.index && shares(other))?;
    let shown = name.escape_debug();
    if senic_host::has_strict_arp(name) {
        return Some(Finding::pass(format!("{shown} answers ARP only for itself")));
    }
    let [ignore, announce] = [("ignore", 1), ("announce", 2)]
        .map(|(what, value)| shell_word(&format!("net/ipv4/conf/{name}/arp_{what}={value}")));
    Some(Warning.with_fix(
        format!("{shown} shares a subnet with another rail, and answers ARP for it"),
        format!("sysctl {ignore} {announce}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::super::Severity::Pass;
    use super::*;

    #[test]
    fn a_kernel_is_judged_by_what_the_rails_need_of_it() {
        for (release, has_jumbo_frames, severity) in [
            ("5.4.0-200-generic", false, Failure),
            ("5.10.0-32-amd64", false, Pass),
            ("5.15.0-130-generic", true, Warning),
            ("6.12.95+deb12-amd64", true, Pass),
        ] {
            assert_eq!(kernel(release, has_jumbo_frames).severity, severity, "{release}");
        }
    }
}
