//! The test networks: two nodes, each with a core of its own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result};
use senic_lab::{Lab, Layout};

/// Makes the kernel send the frames that a wire would carry.
const WIRE_SIZE: &str = "tso off tx-udp-segmentation off gro on";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Wiring {
    pub(crate) mtu: usize,
    /// The kernel's 64 KB packets cross the veth whole. Otherwise it sends wire-size frames.
    pub(crate) offload: bool,
    pub(crate) threaded_napi: bool,
}

/// Keeps each network, since removing one costs CPU time that would fall into the next trial.
pub(crate) struct Testbed {
    pub(crate) cores: [usize; 2],
    labs: HashMap<Wiring, Lab>,
    shaped: HashMap<&'static [u32], Lab>,
}

impl Testbed {
    pub(crate) fn new() -> Result<Self> {
        let cores = *senic_host::allowed_cores()?.last_chunk().context("it needs two cores")?;
        Ok(Self { cores, labs: HashMap::new(), shaped: HashMap::new() })
    }

    /// Through a switch, with a rail of each rate in Mb/s, and MPTCP set up to use them all.
    pub(crate) fn shaped(&mut self, rates: &'static [u32]) -> Result<&Lab> {
        if !self.shaped.contains_key(rates) {
            let layout = Layout { rails: rates.len(), switched: true, ..Layout::default() };
            let lab = Lab::wired(layout)?;
            for (rail, &rate) in rates.iter().enumerate() {
                lab.switch()?.shape(rail, rate)?;
                for node in &lab.nodes {
                    let limits = "ip mptcp limits set subflows 8 add_addr_accepted 8";
                    node.namespace()?.sh(&format!("ethtool -K r{rail} {WIRE_SIZE}; {limits}"))?;
                }
                if rail > 0 {
                    let endpoint = format!("{} dev r{rail} signal", layout.address(1, rail));
                    lab.nodes[1].namespace()?.sh(&format!("ip mptcp endpoint add {endpoint}"))?;
                }
            }
            self.shaped.insert(rates, lab);
        }
        Ok(&self.shaped[rates])
    }

    /// Back to back, on one rail.
    pub(crate) fn lab(&mut self, wiring: Wiring) -> Result<&Lab> {
        let place = match self.labs.entry(wiring) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let lab = Lab::wired(Layout { rails: 1, mtu: wiring.mtu, ..Layout::default() })?;
        for (node, core) in lab.nodes.iter().zip(self.cores) {
            let namespace = node.namespace()?;
            if !wiring.offload {
                namespace.sh(&format!("ethtool -K r0 {WIRE_SIZE}"))?;
            }
            if wiring.threaded_napi {
                namespace.thread_napi("r0", core)?;
            }
        }
        Ok(place.insert(lab))
    }
}
