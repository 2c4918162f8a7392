//! What does not belong to one NIC: the kernel, privileges, limits and settings.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use senic_config::{Backend, shell_word};

use super::Finding;
use super::Verdict::{Failure, Warning};
use super::nic::{Nic, Wanted};

/// The oldest Linux that senic runs on, and the first with jumbo frames for AF_XDP.
const OLDEST_KERNEL: (u32, u32) = (5, 10);
const JUMBO_KERNEL: (u32, u32) = (6, 6);

/// The largest MTU whose frames fit one AF_XDP buffer.
const SINGLE_BUFFER_MTU: usize = 3814;

/// Bytes of packet memory that a worker takes on a rail with up to 16 queues, beyond the buffers that
/// zero-copy mode keeps in the NIC's rings.
const PACKET_MEMORY: u64 = 36 << 20;
const BUFFER: u64 = 4096;

const SOCKET_BUFFER: u64 = 4 << 20;

/// As many as one user may have channels by default, and as many listeners.
const DESCRIPTORS: u64 = 8192;

/// `neighbours` is how many addresses the peers have.
pub(super) fn examine(rails: &[(Option<Nic>, Wanted)], neighbours: usize) -> Vec<Finding> {
    let on_xdp = Vec::from_iter(
        rails.iter().map(|(_, wanted)| wanted).filter(|wanted| wanted.may_use_xdp()),
    );
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let xdp_nics = rails.iter().filter(|(_, wanted)| wanted.may_use_xdp()).flat_map(|(nic, _)| nic);
    let has_jumbo_frames = xdp_nics.clone().any(|nic| nic.link.mtu > SINGLE_BUFFER_MTU);
    let system = rustix::system::uname();
    let mut findings =
        vec![kernel(&system.release().to_string_lossy(), has_jumbo_frames), descriptors()];
    findings.extend((!on_xdp.is_empty()).then(|| privileges(held, &on_xdp)));
    if !held.contains(CapabilitySet::IPC_LOCK) {
        let in_rings = |nic: &Nic| {
            let queues =
                nic.xdp.queues.filter(|_| nic.xdp.features.is_none_or(|has| has.zero_copy))?;
            Some(u64::from(queues.used) * u64::from(nic.receive_ring?) * BUFFER)
        };
        let own: u64 = on_xdp.iter().map(|wanted| wanted.workers as u64 * PACKET_MEMORY).sum();
        findings.push(locked_memory(own + xdp_nics.filter_map(in_rings).sum::<u64>()));
    }
    if !held.contains(CapabilitySet::NET_ADMIN) {
        let small = ["net/core/rmem_max", "net/core/wmem_max"]
            .into_iter()
            .filter(|key| setting(key).is_some_and(|size| size < SOCKET_BUFFER));
        findings.extend(small.map(|key| {
            Warning.because(
                "small socket buffers slow `udp` rails",
                format!("sysctl {key}={SOCKET_BUFFER}"),
            )
        }));
    }
    findings.extend(
        ["ipv4", "ipv6"]
            .into_iter()
            .filter_map(|family| neighbour_table(family, neighbours as u64)),
    );
    let nics = Vec::from_iter(
        rails.iter().filter_map(|(nic, wanted)| Some((nic.as_ref()?, &*wanted.name))),
    );
    findings.extend(nics.iter().filter_map(|&(nic, name)| arp(nic, name, &nics)));
    findings
}

/// Some are seen only from the host's first network namespace.
fn setting(key: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{key}")).ok()?.trim().parse().ok()
}

fn kernel(release: &str, has_jumbo_frames: bool) -> Finding {
    let mut numbers = release.split(|one: char| !one.is_ascii_digit()).flat_map(str::parse);
    let version = numbers.next().zip(numbers.next());
    let (verdict, (major, minor), purpose) = if version < Some(OLDEST_KERNEL) {
        (Failure, OLDEST_KERNEL, "senic needs")
    } else if version < Some(JUMBO_KERNEL) && has_jumbo_frames {
        (Warning, JUMBO_KERNEL, "brought jumbo frames to AF_XDP")
    } else {
        return Finding::fine(format!("Linux {release}"));
    };
    let text = format!("Linux {release} is older than {major}.{minor}, which {purpose}");
    verdict.because(text, "apt search '^linux-image'")
}

fn privileges(held: CapabilitySet, on_xdp: &[&Wanted]) -> Finding {
    let needed = CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::BPF
        | CapabilitySet::PERFMON;
    if held.contains(needed) {
        return Finding::fine("this user may use AF_XDP");
    }
    let verdict =
        if on_xdp.iter().any(|wanted| wanted.backend == Backend::Xdp) { Failure } else { Warning };
    let fix =
        "setcap cap_net_admin,cap_net_raw,cap_bpf,cap_perfmon,cap_ipc_lock=ep $(command -v senicd)";
    verdict.because(
        "this user may not use AF_XDP; run senicd as root, or give it the capabilities",
        fix,
    )
}

fn locked_memory(needed: u64) -> Finding {
    match getrlimit(Resource::Memlock).current.filter(|&limit| limit < needed) {
        Some(limit) => Warning.because(
            format!("{} KiB of locked memory may not hold the packets", limit >> 10),
            format!("ulimit -l {}", needed >> 10),
        ),
        None => Finding::fine("enough memory may be locked"),
    }
}

/// The daemon raises its own limit as far as it may.
fn descriptors() -> Finding {
    match getrlimit(Resource::Nofile).maximum.filter(|&limit| limit < DESCRIPTORS) {
        Some(limit) => Warning
            .because(format!("{limit} descriptors allow few channels"), "ulimit -H -n 524288"),
        None => Finding::fine("enough files may be open"),
    }
}

fn neighbour_table(family: &str, needed: u64) -> Option<Finding> {
    let key = |number| format!("net/{family}/neigh/default/gc_thresh{number}");
    // Above the second, the kernel throws out entries that are in use.
    let (soft, wanted) = (setting(&key(2))?, (2 * needed).next_power_of_two());
    Some(if soft > needed {
        Finding::fine(format!("the {family} neighbour table holds {soft}"))
    } else {
        Warning.because(
            format!(
                "the {family} neighbour table holds {soft}, and the peers have {needed} addresses"
            ),
            format!("sysctl {}={wanted} {}={}", key(2), key(3), 2 * wanted),
        )
    })
}

/// Only for a NIC that shares an IPv4 subnet with another.
fn arp(nic: &Nic, name: &str, all: &[(&Nic, &str)]) -> Option<Finding> {
    let shares = |other: &Nic| {
        nic.subnets.iter().any(|own| {
            own.addr().is_ipv4() && other.subnets.iter().any(|theirs| own.contains(&theirs.addr()))
        })
    };
    all.iter().find(|(other, _)| other.link.index != nic.link.index && shares(other))?;
    let key = |scope: &str, what: &str| format!("net/ipv4/conf/{scope}/arp_{what}");
    let value =
        |what| [name, "all"].into_iter().filter_map(|scope| setting(&key(scope, what))).max();
    let shown = name.escape_debug();
    if value("ignore") >= Some(1) && value("announce") >= Some(2) {
        return Some(Finding::fine(format!("{shown} answers ARP only for itself")));
    }
    let [ignore, announce] = [("ignore", 1), ("announce", 2)]
        .map(|(what, value)| shell_word(&format!("{}={value}", key(name, what))));
    Some(Warning.because(
        format!("{shown} shares a subnet with another rail, and answers ARP for it"),
        format!("sysctl {ignore} {announce}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::super::Verdict::Fine;
    use super::*;

    #[test]
    fn a_kernel_is_judged_by_what_the_rails_need_of_it() {
        for (release, has_jumbo_frames, verdict) in [
            ("5.4.0-200-generic", false, Failure),
            ("5.10.0-32-amd64", false, Fine),
            ("5.15.0-130-generic", true, Warning),
            ("6.12.95+deb12-amd64", true, Fine),
        ] {
            assert_eq!(kernel(release, has_jumbo_frames).verdict, verdict, "{release}");
        }
    }
}
