//! The test networks: two nodes, back to back on one rail, each with a core of its own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result};
use senic_lab::{Lab, Layout};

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
}

impl Testbed {
    pub(crate) fn new() -> Result<Self> {
        let cores = *senic_host::allowed_cores()?.last_chunk().context("it needs two cores")?;
        Ok(Self { cores, labs: HashMap::new() })
    }

    pub(crate) fn lab(&mut self, wiring: Wiring) -> Result<&Lab> {
        let place = match self.labs.entry(wiring) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let lab = Lab::wired(Layout { rails: 1, mtu: wiring.mtu, ..Layout::default() })?;
        for (node, core) in lab.nodes.iter().zip(self.cores) {
            let namespace = node.namespace()?;
            if !wiring.offload {
                namespace.sh("ethtool -K r0 tso off tx-udp-segmentation off gro on")?;
            }
            if wiring.threaded_napi {
                namespace.thread_napi("r0", core)?;
            }
        }
        Ok(place.insert(lab))
    }
}
