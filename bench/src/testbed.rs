//! The test networks. Most have two nodes, each with a core of its own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result};
use senic_lab::{Daemon, Lab, Layout, Setup};

/// The `ethtool -K` settings that make the kernel send MTU-sized frames, as on a real wire.
const WIRE_SIZE_FEATURES: &str = "tso off tx-udp-segmentation off gro on";

/// The settings of a veth link between the two nodes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct LinkConfig {
    pub(crate) mtu: usize,
    /// Whether the link goes through a bridge in a third namespace.
    pub(crate) bridged: bool,
    /// Whether the kernel's 64 KB packets cross the veth whole, instead of as MTU-sized frames.
    pub(crate) offload: bool,
    /// Whether each node's receive work runs in a NAPI thread on that node's core.
    pub(crate) threaded_napi: bool,
}

impl LinkConfig {
    /// A veth pair as the kernel makes it.
    pub(crate) const UNTUNED: Self =
        Self { mtu: 1500, bridged: false, offload: true, threaded_napi: false };
}

/// The settings of a network whose nodes are joined by rate-limited rails, through a switch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Shaping {
    pub(crate) nodes: usize,
    /// Each rail's rate, in Mb/s.
    pub(crate) rates: &'static [u32],
    /// The length of the switch's queue in front of each node, in milliseconds.
    pub(crate) queue_ms: u32,
}

impl Shaping {
    /// Two nodes, and the short queue of a switch in a rack.
    pub(crate) const fn new(rates: &'static [u32]) -> Self {
        Self { nodes: 2, rates, queue_ms: 2 }
    }
}

/// Builds test networks on demand. Each network is kept to the end, since removing one costs CPU
/// time that would be counted in the next trial.
pub(crate) struct Testbed {
    /// Each node's core, indexed by node number.
    pub(crate) cores: [usize; 2],
    /// The unshaped networks, by their link's settings.
    labs: HashMap<LinkConfig, Lab>,
    shaped: HashMap<Shaping, Lab>,
}

impl Testbed {
    pub(crate) fn new() -> Result<Self> {
        let cores = *senic_host::allowed_cores()?.last_chunk().context("it needs two cores")?;
        Ok(Self { cores, labs: HashMap::new(), shaped: HashMap::new() })
    }

    /// Returns a shaped network. MPTCP is set up to use all the rails.
    pub(crate) fn shaped(&mut self, shaping: Shaping) -> Result<&Lab> {
        let entry = match self.shaped.entry(shaping) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let Shaping { nodes, rates, queue_ms } = shaping;
        let layout = Layout { nodes, rails: rates.len(), switched: true, ..Layout::default() };
        let lab = Lab::wired(layout)?;
        for (rail, &rate) in rates.iter().enumerate() {
            lab.switch()?.shape_with_queue(rail, rate, queue_ms)?;
            for node in &lab.nodes {
                let limits = "ip mptcp limits set subflows 8 add_addr_accepted 8";
                node.namespace()?
                    .sh(&format!("ethtool -K r{rail} {WIRE_SIZE_FEATURES}; {limits}"))?;
            }
            if rail > 0 {
                let endpoint = format!("{} dev r{rail} signal", layout.address(1, rail));
                lab.nodes[1].namespace()?.sh(&format!("ip mptcp endpoint add {endpoint}"))?;
            }
        }
        Ok(entry.insert(lab))
    }

    /// Returns a network whose nodes are joined by one unshaped rail.
    pub(crate) fn lab(&mut self, link_config: LinkConfig) -> Result<&Lab> {
        let entry = match self.labs.entry(link_config) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let LinkConfig { mtu, bridged: switched, .. } = link_config;
        let lab = Lab::wired(Layout { rails: 1, mtu, switched, ..Layout::default() })?;
        for (node, core) in lab.nodes.iter().zip(self.cores) {
            let namespace = node.namespace()?;
            if !link_config.offload {
                namespace.sh(&format!("ethtool -K r0 {WIRE_SIZE_FEATURES}"))?;
            }
            if link_config.threaded_napi {
                namespace.thread_napi("r0", core)?;
            }
        }
        Ok(entry.insert(lab))
    }
}

/// Starts two nodes' daemons with these TOML lines at the top of their configuration, and confines
/// all threads of each to its node's core.
pub(crate) fn start_pinned(lab: &Lab, cores: [usize; 2], settings: &str) -> Result<Vec<Daemon>> {
    let setup = |node: usize| Setup::new("auto", format!("cores = [{}]\n{settings}", cores[node]));
    let daemons = lab.start_all(setup)?;
    for ((node, daemon), core) in lab.nodes.iter().zip(&daemons).zip(cores) {
        for pid in [daemon.process.0.id(), daemon.pid()?] {
            node.sh(&format!("taskset --all-tasks -p -c {core} {pid}"))?;
        }
    }
    Ok(daemons)
}
