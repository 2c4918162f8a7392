//! The real binaries over real AF_XDP sockets, between network namespaces.

#![cfg(test)]

mod failures;
mod streams;
mod wiring;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use senic_ipc::status::Path;
use senic_lab::{Daemon, Lab, Layout, Process, Setup, Transfer};

const MIB: u64 = 1 << 20;

/// For what should happen at once, on a machine that may be very busy.
const SOON: Duration = Duration::from_secs(5);

/// The tests take turns: their workers would otherwise starve each other.
static TURN: Mutex<()> = Mutex::new(());

struct Cluster {
    daemons: Vec<Daemon>,
    lab: Lab,
    _turn: MutexGuard<'static, ()>,
}

impl Cluster {
    /// With no daemon yet. Gives nothing if the test must be skipped.
    fn wired(layout: Layout) -> Option<Self> {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        (!senic_lab::skipped()).then(|| Self {
            daemons: Vec::new(),
            lab: Lab::wired(layout).unwrap(),
            _turn,
        })
    }

    /// With `xdp` daemons that are connected.
    fn running(layout: Layout, settings: &str) -> Option<Self> {
        Some(Self::wired(layout)?.start(|_| Setup::new("xdp", settings)))
    }

    fn start(mut self, setup: impl Fn(usize) -> Setup) -> Self {
        self.daemons = self.lab.start_all(setup).unwrap();
        self
    }

    fn transfer(&self, from: usize, to: usize, port: u16) -> Transfer {
        Transfer::start(&self.lab.nodes[from], &self.lab.nodes[to], &self.daemons[to], port, &[])
            .unwrap()
    }

    fn send(&self, from: usize, to: usize, len: u64) {
        self.transfer(from, to, 9000).run(len, |_| {}).unwrap();
    }

    /// To the node's first peer.
    fn paths(&self, node: usize) -> Vec<Path> {
        self.daemons[node].status().unwrap().peers.remove(0).paths
    }

    fn sh(&self, node: usize, script: &str) -> String {
        self.lab.nodes[node].namespace().unwrap().sh(script).unwrap()
    }
}

fn switched() -> Layout {
    Layout { switched: true, ..Layout::default() }
}

#[track_caller]
fn assert_fails(process: &mut Process, limit: Duration, cause: &str) {
    let (status, errors) = process.finish(limit).unwrap();
    assert!(status.code() == Some(1) && errors.contains(cause), "{status}: {errors}");
}
