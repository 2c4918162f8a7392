//! Reads one NIC's properties from the kernel, and checks them against what its rail needs.

use std::net::IpAddr;

use ipnet::IpNet;
use senic_config::{Backend, shell_word};
use senic_host::{Link, Netlink, Obstacle, Queues, XdpFeatures, XdpNic};

use super::Finding;
use super::Severity::{Failure, Warning};

/// The smallest MTU that a rail may have.
const MIN_MTU: usize = 1280;
/// The most receive queues that the `xdp` backend supports on one NIC.
const MAX_QUEUES: u32 = 256;

/// The settings of one rail that the checks depend on.
pub(super) struct RailConfig {
    /// The name of the rail's interface.
    pub(super) name: String,
    pub(super) address: Option<IpAddr>,
    pub(super) backend: Backend,
    /// The backend with which the running daemon has the rail open, if it has.
    pub(super) running: Option<String>,
    pub(super) workers: usize,
    /// The node's `cores` setting; empty if the configuration names no cores.
    pub(super) cores: Vec<usize>,
}

impl RailConfig {
    pub(super) fn may_use_xdp(&self) -> bool {
        matches!(self.backend, Backend::Auto | Backend::Xdp)
    }
}

/// What the kernel reports about one network interface.
pub(super) struct Nic {
    pub(super) link: Link,
    /// The interface's addresses, each with its prefix length.
    pub(super) subnets: Vec<IpNet>,
    /// The driver's properties that decide whether XDP works.
    pub(super) xdp: XdpNic,
    /// Descriptors in each receive ring; `None` if the driver does not tell.
    pub(super) receive_ring: Option<u32>,
    /// The flow types, as `ethtool -N` names them, whose receive hash leaves the ports out.
    unhashed_flows: Vec<&'static str>,
    /// The cores of the NIC's NUMA node; empty for a virtual interface.
    cores: Vec<usize>,
}

impl Nic {
    /// Returns `None` if there is no such interface.
    pub(super) fn read(netlink: &Netlink, name: &str) -> Option<Self> {
        let link = netlink.link(name).ok()?;
        let subnets = netlink.subnets(link.index).unwrap_or_default();
        let is_unhashed = |&(_, ipv6): &(_, bool)| {
            subnets.iter().any(|subnet| subnet.addr().is_ipv6() == ipv6)
                && senic_host::hashes_udp_ports(name, ipv6) == Some(false)
        };
        let flows = [("udp4", false), ("udp6", true)].into_iter().filter(is_unhashed);
        Some(Self {
            unhashed_flows: flows.map(|(flow, _)| flow).collect(),
            subnets,
            xdp: XdpNic::read(name, &link),
            receive_ring: senic_host::receive_ring(name),
            cores: senic_host::cores_near(name),
            link,
        })
    }

    pub(super) fn check(&self, config: &RailConfig) -> Vec<Finding> {
        let (name, mtu) = (&shell_word(&config.name), self.link.mtu);
        let mut findings =
            vec![Finding::pass(format!("driver {}, MTU {mtu}", self.xdp.driver.escape_debug()))];
        if !self.link.running {
            findings.push(
                Failure.with_fix(
                    "it is down, or has no carrier",
                    format!("ip link set dev {name} up"),
                ),
            );
        }
        if self.subnets.is_empty() {
            findings.push(Failure.with_fix(
                "it has no IP address",
                format!("ip address add ADDRESS/LENGTH dev {name}"),
            ));
        }
        if mtu < MIN_MTU {
            findings.push(Failure.with_fix(
                format!("senic needs an MTU of {MIN_MTU}"),
                format!("ip link set dev {name} mtu 1500"),
            ));
        }
        if config.may_use_xdp() {
            findings.extend(self.xdp(config, name));
        }
        findings.extend(self.receive_hash(config, name));
        findings.extend(self.numa(config));
        findings
    }

    /// Checks what the `xdp` backend needs. `name` is the interface's name, quoted for a shell.
    fn xdp(&self, config: &RailConfig, name: &str) -> Vec<Finding> {
        // An obstacle to XDP is only a warning with the backend `auto`, which falls back to `udp`.
        let severity = if config.backend == Backend::Xdp { Failure } else { Warning };
        let mut findings = Vec::from_iter(match self.xdp.features {
            _ if self.link.is_bond => Some(severity.with_fix(
                "it is a bond; make each member a rail",
                format!("ip link show master {name}"),
            )),
            Some(XdpFeatures { native: false, .. }) => Some(Warning.with_fix(
                "its driver has no XDP, and so no zero-copy mode; a newer one may",
                format!("ethtool -i {name}"),
            )),
            Some(XdpFeatures { zero_copy: true, .. }) => {
                Some(Finding::pass("its driver offers XDP in zero-copy mode"))
            }
            Some(_) => Some(Finding::pass(
                "its driver offers XDP in copy mode, to which `auto` prefers kernel sockets",
            )),
            None => Some(Finding::pass(
                "this kernel does not tell the driver's XDP modes; `status` will",
            )),
        });
        let obstacles = self.xdp.obstacles(name).into_iter();
        findings.extend(obstacles.map(|Obstacle { cause, fix }| severity.with_fix(cause, fix)));
        if let Some(id) = self.link.xdp_program {
            findings.push(match config.running.as_deref() {
                Some("xdp") => Finding::pass(format!("XDP program {id} is the running senicd's")),
                _ => Warning.with_fix(
                    format!(
                        "XDP program {id} is attached, which must go unless it is another senicd's"
                    ),
                    format!("ip link set dev {name} xdp off"),
                ),
            });
        }
        if let Some((Queues { used, kind, .. }, most)) = self.xdp.queues.zip(self.xdp.max_queues())
        {
            let allowed = most.min(MAX_QUEUES);
            let (workers, set) =
                (config.workers as u32, |count| format!("ethtool -L {name} {kind} {count}"));
            findings.push(match used {
                _ if used > MAX_QUEUES => severity.with_fix(
                    format!("senic works with {MAX_QUEUES} queues, and {used} are in use"),
                    set(allowed),
                ),
                _ if used < workers => severity.with_fix(
                    format!("its {workers} workers need a queue each; it can have {allowed}"),
                    set(workers.min(allowed)),
                ),
                _ => Finding::pass(format!("receive queues: {used}")),
            });
        }
        findings
    }

    /// Checks that the NIC's receive hash (RSS) covers UDP ports. The packets of a rail's workers
    /// differ only in their ports, so no other hash spreads them over the queues.
    fn receive_hash(&self, config: &RailConfig, name: &str) -> Vec<Finding> {
        let finding = |flow| {
            let text = format!("the receive hash for {flow} leaves the ports out");
            if config.workers > 1 && config.backend != Backend::Tcp {
                let text = format!("{text}, so one queue gets all of a peer's packets");
                Warning.with_fix(text, format!("ethtool -N {name} rx-flow-hash {flow} sdfn"))
            } else {
                Finding::pass(format!("{text}, which matters only with several workers"))
            }
        };
        self.unhashed_flows.iter().map(finding).collect()
    }

    /// Checks that a worker may run on the NIC's NUMA node. Returns `None` if the NIC has no node.
    fn numa(&self, config: &RailConfig) -> Option<Finding> {
        let local_core = self.cores.last()?;
        Some(
            if config.cores.is_empty() || config.cores.iter().any(|core| self.cores.contains(core))
            {
                Finding::pass("a worker can run on its NUMA node")
            } else {
                Warning.with_fix(
                    format!("none of `cores` is on its NUMA node, as {local_core} is"),
                    format!(
                        "cat {}",
                        shell_word(&format!("/sys/class/net/{}/device/local_cpulist", config.name))
                    ),
                )
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn problems_that_veth_cannot_have_get_their_fixes() {
        let nic = Nic {
            link: Link { mtu: 9001, running: true, ..Link::default() },
            subnets: vec!["10.0.0.1/24".parse().unwrap()],
            xdp: XdpNic {
                driver: "ena".into(),
                mtu: 9001,
                features: Some(XdpFeatures { native: true, zero_copy: false, multi_buffer: false }),
                queues: Some(Queues { used: 8, most: 8, transmit: 8, kind: "combined" }),
                has_lro: true,
                virtual_functions: 0,
            },
            receive_ring: None,
            unhashed_flows: vec!["udp4"],
            cores: vec![4, 5],
        };
        let findings = nic.check(&RailConfig {
            name: "a;b".into(),
            address: None,
            backend: Backend::Xdp,
            running: None,
            workers: 2,
            cores: vec![0],
        });
        let fixes = Vec::from_iter(
            findings.iter().filter_map(|finding| Some((finding.severity, finding.fix.as_deref()?))),
        );
        assert_eq!(
            fixes,
            [
                (Failure, "ip link set dev 'a;b' mtu 3498"),
                (Failure, "ethtool -K 'a;b' lro off"),
                (Failure, "ethtool -L 'a;b' combined 4"),
                (Warning, "ethtool -N 'a;b' rx-flow-hash udp4 sdfn"),
                (Warning, "cat '/sys/class/net/a;b/device/local_cpulist'"),
            ]
        );
    }
}
