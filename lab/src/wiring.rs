//! Veth pairs between namespaces: back to back, or through a switch that can shape and drop
//! traffic.
//!
//! AF_XDP bypasses a node's own qdiscs and packet capture, so shaping, dropping and capture are all
//! done in the switch.

use std::fmt::Write;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use senic_host::{Mac, NapiThreads, Netlink};

use crate::Namespace;

/// The topology of a test network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The number of nodes. More than two need a switch.
    pub nodes: usize,
    /// The number of interfaces on each node. They are named `r0`, `r1` and so on, and each rail is
    /// a subnet of its own.
    pub rails: usize,
    /// The MTU of every interface, in bytes.
    pub mtu: usize,
    /// The number of receive queues, and of transmit queues, on each interface.
    pub queues: usize,
    /// Whether the rails have IPv6 addresses in place of IPv4 ones.
    pub ipv6: bool,
    /// Whether the nodes are joined through a [`Switch`]. Otherwise they are back to back.
    pub switched: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self { nodes: 2, rails: 2, mtu: 1500, queues: 1, ipv6: false, switched: false }
    }
}

impl Layout {
    /// The IP address of a node's interface on a rail. Both indexes count from 0.
    pub fn address(&self, node: usize, rail: usize) -> IpAddr {
        if self.ipv6 {
            Ipv6Addr::new(0xfd77, rail as u16, 0, 0, 0, 0, 0, node as u16 + 1).into()
        } else {
            Ipv4Addr::new(10, 77, rail as u8, node as u8 + 1).into()
        }
    }

    /// Returns commands for `ip -batch` that give a node's interfaces their addresses and MTU, and
    /// bring them up.
    pub(crate) fn address_commands(&self, node: usize) -> String {
        let (mtu, prefix_length) = (self.mtu, if self.ipv6 { "64 nodad" } else { "24" });
        let rail = |rail| {
            let address = self.address(node, rail);
            format!(
                "address add {address}/{prefix_length} dev r{rail}\nlink set r{rail} mtu {mtu} up\n"
            )
        };
        String::from("link set lo up\n") + &String::from_iter((0..self.rails).map(rail))
    }

    /// Creates the network. Returns a namespace for each node from index `first` on, and the switch
    /// if the layout has one. The nodes before `first` are emulated machines, which the caller
    /// attaches.
    pub(crate) fn build(&self, first: usize) -> Result<(Vec<Namespace>, Option<Switch>)> {
        let is_pair = self.nodes == 2 && first == 0;
        ensure!(self.switched || is_pair, "only two namespaces can be back to back");
        let nodes = (first..self.nodes).map(|_| Namespace::new()).collect::<Result<Vec<_>>>()?;
        let switch = self.switched.then(Namespace::new).transpose()?;
        // Duplicate address detection would delay the kernel's neighbour solicitations by a second
        // or two.
        let disable_dad = || Ok(fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0")?);
        nodes.iter().try_for_each(|node| node.run(disable_dad))?;
        let Self { mtu, queues, .. } = self;
        let options = format!("mtu {mtu} numtxqueues {queues} numrxqueues {queues}");
        let veth = |name: &str, peer_name: &str, peer_namespace: &Namespace| {
            format!(
                "link add {name} {options} type veth peer name {peer_name} {options} netns {}\n",
                peer_namespace.path()
            )
        };
        let mut batch = String::new();
        for rail in 0..self.rails {
            let name = format!("r{rail}");
            if !self.switched {
                batch += &veth(&name, &name, &nodes[1]);
                continue;
            }
            writeln!(batch, "link add br{rail} up type bridge mcast_snooping 0")?;
            for (node, peer_namespace) in (first..).zip(&nodes) {
                batch += &veth(&port(node, rail), &name, peer_namespace);
                writeln!(batch, "link set {} master br{rail} up", port(node, rail))?;
            }
        }
        ip(switch.as_ref().unwrap_or(&nodes[0]), &batch)?;
        if let Some(switch) = &switch {
            // If the `br_netfilter` module is loaded, it sends every bridged packet through the IP
            // firewall, unless these flags are off.
            switch.sh("for flag in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $flag ] || echo 0 > $flag; done")?;
        }
        for (node, namespace) in (first..).zip(&nodes) {
            ip(namespace, &self.address_commands(node))?;
        }
        Ok((nodes, switch.map(|namespace| Switch { namespace, nodes: self.nodes })))
    }
}

pub(crate) fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// Runs `ip -batch` in a namespace, with one command on each line of `batch`.
pub(crate) fn ip(namespace: &Namespace, batch: &str) -> Result<()> {
    namespace.sh(&format!("ip -batch - <<END\n{batch}END")).map(drop)
}

/// The name of the switch's interface that faces a node's rail.
pub(crate) fn port(node: usize, rail: usize) -> String {
    format!("n{node}r{rail}")
}

/// A namespace with one Linux bridge for each rail, named `br0`, `br1` and so on.
pub struct Switch {
    pub namespace: Namespace,
    /// The number of nodes, and so of ports on each bridge.
    nodes: usize,
}

impl Switch {
    /// Limits each direction of a rail to `megabits` per second, with a queue of 2 ms.
    pub fn shape(&self, rail: usize, megabits: u32) -> Result<()> {
        self.shape_with_queue(rail, megabits, 2)
    }

    /// Like [`Switch::shape`], with a drop-tail queue of `queue_ms` milliseconds.
    pub fn shape_with_queue(&self, rail: usize, megabits: u32, queue_ms: u32) -> Result<()> {
        // The token bucket holds 1 ms of traffic, which covers a late timer, and at least one jumbo
        // frame.
        let burst = (megabits * 125).max(10_000);
        (0..self.nodes).try_for_each(|node| {
            let tbf = format!("tbf rate {megabits}mbit burst {burst} limit {}", queue_ms * burst);
            self.namespace
                .sh(&format!("tc qdisc replace dev {} root {tbf}", port(node, rail)))
                .map(drop)
        })
    }

    /// Forwards copies of the TCP packets for `node`, in place of any rule set by [`Switch::filter`].
    ///
    /// On veth a queued packet still counts against its sender's socket, and Linux lets TCP have only
    /// a few such packets. A copy does not count, so TCP fills the queue as it would a real switch's.
    pub fn copy_tcp_to(&self, node: usize, rail: usize) -> Result<()> {
        let rule = format!("meta l4proto tcp dup to {} drop", port(node, rail));
        self.filter(rail, (0..self.nodes).filter(|&other| other != node), &rule)
    }

    /// How many packets the shaper in front of a node's rail has forwarded, and how many it has
    /// dropped.
    pub fn forwarded_and_dropped(&self, node: usize, rail: usize) -> Result<[u64; 2]> {
        let json = self.namespace.sh(&format!("tc -s -j qdisc show dev {}", port(node, rail)))?;
        let qdiscs: serde_json::Value = serde_json::from_str(&json)?;
        let count = |name| qdiscs[0][name].as_u64().context("the rail is not shaped");
        Ok([count("packets")?, count("drops")?])
    }

    /// Uses RPS to forward and shape a rail's packets on `core`. With `None`, each packet is
    /// handled on its sender's core.
    pub fn set_core(&self, rail: usize, core: Option<usize>) -> Result<()> {
        let mask = core.map_or("0".into(), |core| {
            format!("{:x}{}", 1u32 << (core % 32), ",00000000".repeat(core / 32))
        });
        (0..self.nodes).try_for_each(|node| {
            let queues = format!("/sys/class/net/{}/queues", port(node, rail));
            self.namespace.sh(&format!("echo {mask} | tee {queues}/rx-*/rps_cpus")).map(drop)
        })
    }

    /// Silently drops a random `share` of a rail's packets, from 0 to 1, in each direction. This
    /// replaces any rule set by [`Switch::filter`].
    pub fn set_loss(&self, rail: usize, share: f64) -> Result<()> {
        let rule = match (share * 10_000.0).round() as u32 {
            0 => String::new(),
            10_000.. => "drop".into(),
            parts => format!("numgen random mod 10000 < {parts} drop"),
        };
        self.filter(rail, 0..self.nodes, &rule)
    }

    /// Applies an nftables rule to what these nodes send on a rail, in place of their previous
    /// rule. An empty `rule` only removes the previous one.
    pub fn filter(
        &self,
        rail: usize,
        nodes: impl IntoIterator<Item = usize>,
        rule: &str,
    ) -> Result<()> {
        let mut script = String::from("add table netdev lab\n");
        for port in nodes.into_iter().map(|node| port(node, rail)) {
            let chain = format!("netdev lab {port}");
            writeln!(
                script,
                "add chain {chain} {{ type filter hook ingress device {port} priority 0; }}"
            )?;
            writeln!(script, "flush chain {chain}")?;
            if !rule.is_empty() {
                writeln!(script, "add rule {chain} {rule}")?;
            }
        }
        self.namespace.sh(&format!("nft -f - <<END\n{script}END")).map(drop)
    }
}

impl Namespace {
    /// Moves an interface's receive work to NAPI kernel threads on `core`, and returns the ids of
    /// the threads. By default veth does that work on the sender's core, one packet at a time.
    ///
    /// Only one caller may do this at a time, because the threads are identified by listing them
    /// before and after.
    pub fn thread_napi(&self, interface: &str, core: usize) -> Result<Vec<i32>> {
        self.sh(&format!("ethtool -K {interface} gro on"))?;
        self.run(|| {
            let threads = NapiThreads::start(interface, &Netlink::new()?.link(interface)?)?;
            threads.pin(&[core])?;
            let threads = threads.keep();
            ensure!(!threads.is_empty(), "the NAPI thread of {interface} cannot be seen from here");
            Ok(threads)
        })
    }
}
