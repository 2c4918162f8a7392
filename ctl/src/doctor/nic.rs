//! One NIC: what the kernel says of it, and what follows for a rail.

use ipnet::IpNet;
use senic_config::{Backend, shell_word};
use senic_host::{Link, Netlink, Obstacle, Queues, XdpFeatures, XdpNic};

use super::Finding;
use super::Verdict::{Failure, Warning};

const LEAST_MTU: usize = 1280;
const MOST_QUEUES: u32 = 256;

pub(super) struct Wanted {
    pub(super) name: String,
    pub(super) backend: Backend,
    pub(super) workers: usize,
    /// The node's, if it names any.
    pub(super) cores: Vec<usize>,
}

impl Wanted {
    pub(super) fn may_use_xdp(&self) -> bool {
        matches!(self.backend, Backend::Auto | Backend::Xdp)
    }
}

pub(super) struct Nic {
    pub(super) link: Link,
    pub(super) subnets: Vec<IpNet>,
    pub(super) xdp: XdpNic,
    /// Descriptors in each receive ring.
    pub(super) receive_ring: Option<u32>,
    /// The flow types, as `ethtool -N` names them, whose receive hash leaves the ports out.
    unhashed_flows: Vec<&'static str>,
    /// Those of its NUMA node.
    cores: Vec<usize>,
}

impl Nic {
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

    pub(super) fn examine(&self, wanted: &Wanted) -> Vec<Finding> {
        let (name, mtu) = (&shell_word(&wanted.name), self.link.mtu);
        let mut findings =
            vec![Finding::fine(format!("driver {}, MTU {mtu}", self.xdp.driver.escape_debug()))];
        if !self.link.running {
            findings.push(
                Failure
                    .because("it is down, or has no carrier", format!("ip link set dev {name} up")),
            );
        }
        if self.subnets.is_empty() {
            findings.push(Failure.because(
                "it has no IP address",
                format!("ip address add ADDRESS/LENGTH dev {name}"),
            ));
        }
        if mtu < LEAST_MTU {
            findings.push(Failure.because(
                format!("senic needs an MTU of {LEAST_MTU}"),
                format!("ip link set dev {name} mtu 1500"),
            ));
        }
        if wanted.may_use_xdp() {
            findings.extend(self.xdp(wanted, name));
        }
        findings.extend(self.receive_hash(wanted, name));
        findings.extend(self.numa(wanted));
        findings
    }

    fn xdp(&self, wanted: &Wanted, name: &str) -> Vec<Finding> {
        // `auto` falls back to `udp`.
        let verdict = if wanted.backend == Backend::Xdp { Failure } else { Warning };
        let mut findings = Vec::from_iter(match self.xdp.features {
            _ if self.link.is_bond => Some(verdict.because(
                "it is a bond; make each member a rail",
                format!("ip link show master {name}"),
            )),
            Some(XdpFeatures { native: false, .. }) => Some(Warning.because(
                "its driver has no XDP, so it is slow; a newer one may",
                format!("ethtool -i {name}"),
            )),
            Some(features) => Some(Finding::fine(format!(
                "its driver offers XDP in {} mode",
                if features.zero_copy { "zero-copy" } else { "copy" }
            ))),
            None => Some(Finding::fine(
                "this kernel does not tell the driver's XDP modes; `status` will",
            )),
        });
        let obstacles = self.xdp.obstacles(name).into_iter();
        findings.extend(obstacles.map(|Obstacle { cause, fix }| verdict.because(cause, fix)));
        if let Some(id) = self.link.xdp_program {
            let text = format!(
                "XDP program {id} is attached, which must go unless it is a running senicd's"
            );
            findings.push(Warning.because(text, format!("ip link set dev {name} xdp off")));
        }
        if let Some((Queues { used, kind, .. }, most)) = self.xdp.queues.zip(self.xdp.most_queues())
        {
            let allowed = most.min(MOST_QUEUES);
            let (workers, set) =
                (wanted.workers as u32, |count| format!("ethtool -L {name} {kind} {count}"));
            findings.push(match used {
                _ if used > MOST_QUEUES => verdict.because(
                    format!("senic works with {MOST_QUEUES} queues, and {used} are in use"),
                    set(allowed),
                ),
                _ if used < workers => verdict.because(
                    format!("its {workers} workers need a queue each; it can have {allowed}"),
                    set(workers.min(allowed)),
                ),
                _ => Finding::fine(format!("receive queues: {used}")),
            });
        }
        findings
    }

    /// Workers differ only in their ports, so the hash must cover those to spread them over the queues.
    fn receive_hash(&self, wanted: &Wanted, name: &str) -> Vec<Finding> {
        let finding = |flow| {
            let text = format!("the receive hash for {flow} leaves the ports out");
            if wanted.workers > 1 && wanted.backend != Backend::Tcp {
                let text = format!("{text}, so one queue gets all of a peer's packets");
                Warning.because(text, format!("ethtool -N {name} rx-flow-hash {flow} sdfn"))
            } else {
                Finding::fine(format!("{text}, which matters only with several workers"))
            }
        };
        self.unhashed_flows.iter().map(finding).collect()
    }

    fn numa(&self, wanted: &Wanted) -> Option<Finding> {
        let near = self.cores.last()?;
        Some(
            if wanted.cores.is_empty() || wanted.cores.iter().any(|core| self.cores.contains(core))
            {
                Finding::fine("a worker can run on its NUMA node")
            } else {
                Warning.because(
                    format!("none of `cores` is on its NUMA node, as {near} is"),
                    format!(
                        "cat {}",
                        shell_word(&format!("/sys/class/net/{}/device/local_cpulist", wanted.name))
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
    fn what_veth_cannot_show_gets_its_fix_too() {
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
        let findings = nic.examine(&Wanted {
            name: "a;b".into(),
            backend: Backend::Xdp,
            workers: 2,
            cores: vec![0],
        });
        let fixes = Vec::from_iter(
            findings.iter().filter_map(|finding| Some((finding.verdict, finding.fix.as_deref()?))),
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
