//! Reads the kernel's settings under `/proc/sys`.

/// Reads a numeric sysctl. Returns `None` if it cannot be read: some sysctls are visible only in
/// the host's initial network namespace.
pub fn read_sysctl(key: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{key}")).ok()?.trim().parse().ok()
}

/// Whether the interface answers ARP only for its own addresses, and names only those in its
/// requests. By default Linux does both for any of the host's addresses.
pub fn has_strict_arp(interface: &str) -> bool {
    ipv4_setting(interface, "arp_ignore") >= Some(1)
        && ipv4_setting(interface, "arp_announce") >= Some(2)
}

/// Whether the kernel drops an IPv4 packet on this interface unless the answer would leave by it too.
pub fn has_strict_rp_filter(interface: &str) -> bool {
    ipv4_setting(interface, "rp_filter") == Some(1)
}

/// A setting for which the kernel takes the larger of the interface's value and that of `all`.
fn ipv4_setting(interface: &str, name: &str) -> Option<u64> {
    let read = |scope| read_sysctl(&format!("net/ipv4/conf/{scope}/{name}"));
    read(interface).max(read("all"))
}
