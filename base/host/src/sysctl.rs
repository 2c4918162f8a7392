//! Reads the kernel's settings under `/proc/sys`.

/// Reads a numeric sysctl. Returns `None` if it cannot be read: some sysctls are visible only in
/// the host's initial network namespace.
pub fn read_sysctl(key: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{key}")).ok()?.trim().parse().ok()
}

/// Whether the interface answers ARP only for its own addresses, and names only those in its
/// requests. By default Linux does both for any of the host's addresses.
pub fn has_strict_arp(interface: &str) -> bool {
    let value = |what: &str| {
        let read = |scope| read_sysctl(&format!("net/ipv4/conf/{scope}/arp_{what}"));
        read(interface).max(read("all"))
    };
    value("ignore") >= Some(1) && value("announce") >= Some(2)
}

/// Whether the kernel drops an IPv4 packet on this interface unless the answer would leave by it too.
pub fn has_strict_rp_filter(interface: &str) -> bool {
    let read = |scope| read_sysctl(&format!("net/ipv4/conf/{scope}/rp_filter"));
    read(interface).max(read("all")) == Some(1)
}
