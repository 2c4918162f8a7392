//! One NIC: what the kernel says of it, and what follows for a rail.

use ipnet::IpNet;
use senic_config::Backend;
use senic_host::{Link, Netlink, Queues, XdpFeatures};

use super::Verdict::{Failure, Warning};
use super::{Finding, shell_word};

const LEAST_MTU: usize = 1280;
const MOST_QUEUES: u32 = 256;

/// The largest MTU that each takes with XDP, unless it has multi-buffer support.
const SINGLE_BUFFER_MTU: [(&str, usize); 6] = [
    ("mlx5_core", 3498),
    ("ena", 3498),
    ("ice", 3046),
    ("i40e", 3046),
    ("ixgbe", 3046),
    ("gve", 2032),
];

/// These keep half of their queues for XDP's own sending.
const HALVING: [&str; 2] = ["ena", "gve"];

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
    driver: String,
    /// None if the kernel does not tell, like the next.
    features: Option<XdpFeatures>,
    queues: Option<Queues>,
    /// Those of its NUMA node.
    cores: Vec<usize>,
}

impl Nic {
    pub(super) fn read(netlink: &Netlink, name: &str) -> Option<Self> {
        let link = netlink.link(name).ok()?;
        Some(Self {
            subnets: netlink.subnets(link.index).unwrap_or_default(),
            driver: senic_host::driver(name).unwrap_or("none".into()),
            features: senic_host::xdp_features(link.index).ok(),
            queues: senic_host::receive_queues(name).ok(),
            cores: senic_host::cores_near(name),
            link,
        })
    }

    pub(super) fn examine(&self, wanted: &Wanted) -> Vec<Finding> {
        let (name, mtu) = (&shell_word(&wanted.name), self.link.mtu);
        let mut findings =
            vec![Finding::fine(format!("driver {}, MTU {mtu}", self.driver.escape_debug()))];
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
        findings.extend(self.numa(wanted));
        findings
    }

    fn xdp(&self, wanted: &Wanted, name: &str) -> Vec<Finding> {
        // `auto` falls back to `udp`.
        let verdict = if wanted.backend == Backend::Xdp { Failure } else { Warning };
        let mut findings = Vec::from_iter(match self.features {
            _ if self.link.is_bond => Some(verdict.because(
                "it is a bond; make each member a rail",
                format!("ip link show master {name}"),
            )),
            Some(XdpFeatures { native: false, .. }) => Some(Warning.because(
                "its driver has no XDP, so it is slow; a newer one may",
                format!("ethtool -i {name}"),
            )),
            Some(features) => Some(Finding::fine(format!(
                "XDP in {} mode",
                if features.zero_copy { "zero-copy" } else { "copy" }
            ))),
            None => None,
        });
        let limit = SINGLE_BUFFER_MTU
            .iter()
            .find(|(driver, _)| *driver == self.driver)
            .map_or(1500, |&(_, mtu)| mtu);
        if self.link.mtu > limit
            && self.features.is_some_and(|features| features.native && !features.multi_buffer)
        {
            findings.push(verdict.because(
                "its driver has no XDP for jumbo frames",
                format!("ip link set dev {name} mtu {limit}"),
            ));
        }
        if let Some(id) = self.link.xdp_program {
            let text = format!(
                "XDP program {id} is attached, which must go unless it is a running senicd's"
            );
            findings.push(Warning.because(text, format!("ip link set dev {name} xdp off")));
        }
        if let Some(Queues { used, most, kind }) = self.queues {
            let allowed = if HALVING.contains(&&*self.driver) { most / 2 } else { most }
                .clamp(1, MOST_QUEUES);
            let (workers, set) =
                (wanted.workers as u32, |count| format!("ethtool -L {name} {kind} {count}"));
            findings.push(match used {
                _ if used > allowed => verdict.because(
                    format!("XDP works with {allowed} queues, and {used} are in use"),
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
            driver: "ena".into(),
            features: Some(XdpFeatures { native: true, zero_copy: false, multi_buffer: false }),
            queues: Some(Queues { used: 8, most: 8, kind: "combined" }),
            cores: vec![4, 5],
        };
        let findings = nic.examine(&Wanted {
            name: "a;b".into(),
            backend: Backend::Xdp,
            workers: 1,
            cores: vec![0],
        });
        let fixes = Vec::from_iter(
            findings.iter().filter_map(|finding| Some((finding.verdict, finding.fix.as_deref()?))),
        );
        assert_eq!(
            fixes,
            [
                (Failure, "ip link set dev 'a;b' mtu 3498"),
                (Failure, "ethtool -L 'a;b' combined 4"),
                (Warning, "cat '/sys/class/net/a;b/device/local_cpulist'"),
            ]
        );
    }
}
