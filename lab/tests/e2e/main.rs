//! The real binaries over real AF_XDP sockets, between network namespaces.

#![cfg(test)]

mod access;
mod coscheduling;
mod crowds;
mod deployment;
mod diagnosis;
#[cfg(feature = "dpdk")]
mod dpdk;
mod drivers;
mod failures;
mod filter;
mod host;
mod hostile;
mod metrics;
mod modes;
mod operations;
mod outages;
#[cfg(feature = "dpdk")]
mod pci;
mod programs;
mod releases;
mod streams;
mod styles;
mod systemd;
mod tuning;
mod tunnel;
mod wiring;

use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use senic_ipc::status::{Path, State, Status};
use senic_lab::{Daemon, Lab, Layout, Machine, Pattern, Process, Setup, Transfer};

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
        Self::of(|| Lab::wired(layout))
    }

    /// The same, with the first node in an emulated machine.
    fn emulated(layout: Layout, machine: Machine) -> Option<Self> {
        Self::of(|| Lab::emulated(layout, machine))
    }

    fn of(build: impl FnOnce() -> anyhow::Result<Lab>) -> Option<Self> {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        (!senic_lab::skipped()).then(|| Self { daemons: Vec::new(), lab: build().unwrap(), _turn })
    }

    /// With `xdp` daemons that are connected.
    fn running(layout: Layout, settings: &str) -> Option<Self> {
        Some(Self::wired(layout)?.start(|_| Setup::new("xdp", settings)))
    }

    /// The same with a tunnel.
    fn tunnelled(layout: Layout) -> Option<Self> {
        Some(Self::wired(layout)?.start(|_| Setup::new("xdp", "").with_tunnel()))
    }

    fn start(mut self, setup: impl Fn(usize) -> Setup) -> Self {
        self.daemons = self.lab.start_all(setup).unwrap();
        self
    }

    /// For a network that a test has rewired: each address in the files becomes its partner in
    /// `moved`. Waits for this many paths.
    fn start_moved(&mut self, backend: &'static str, moved: &[(&str, &str)], paths: usize) {
        let start = |node| {
            let config = self.lab.config(node, &Setup::new(backend, ""));
            let replace = |text: String, (old, new): &(_, _)| {
                text.replace(&format!("{old}\""), &format!("{new}\""))
            };
            self.lab.start(node, &moved.iter().fold(config, replace)).unwrap()
        };
        self.daemons.clear();
        self.daemons = (0..2).map(start).collect();
        self.wait_for_paths(paths);
    }

    /// Until each node has exactly this many that are up.
    fn wait_for_paths(&self, count: usize) {
        let up = |status: &Status| {
            status.peers[0].paths.iter().filter(|path| path.state == State::Up).count()
        };
        self.daemons.iter().for_each(|daemon| {
            _ = daemon.wait_for("the paths", |status| up(status) == count).unwrap()
        });
    }

    /// Sends 32 MiB from the first node, and returns the MiB that each of its paths took.
    fn split(&self, flags: &[&str]) -> Vec<u64> {
        let (nodes, before) = (&self.lab.nodes, self.paths(0));
        let transfer =
            Transfer::start(&nodes[0], &nodes[1], &self.daemons[1], 9000, flags).unwrap();
        transfer.run(32 * MIB, |_| {}).unwrap();
        self.paths(0)
            .iter()
            .zip(before)
            .map(|(after, before)| (after.traffic.tx_bytes - before.traffic.tx_bytes) / MIB)
            .collect()
    }

    fn shape_all(&self, megabits: u32) {
        let rails = self.lab.nodes[0].addresses.len();
        (0..rails).for_each(|rail| self.lab.switch().unwrap().shape(rail, megabits).unwrap());
    }

    fn transfer(&self, from: usize, to: usize, port: u16) -> Transfer {
        Transfer::start(&self.lab.nodes[from], &self.lab.nodes[to], &self.daemons[to], port, &[])
            .unwrap()
    }

    fn send(&self, from: usize, to: usize, len: u64) {
        self.transfer(from, to, 9000).run(len, |_| {}).unwrap();
    }

    fn send_both_ways(&self, len: u64) {
        self.send(0, 1, len);
        self.send(1, 0, len);
    }

    /// Does `work` while a stream flows from the first node to the second, and checks all of that.
    fn under_load(&self, work: impl FnOnce()) {
        let listener = self.lab.nodes[1].client().listen(1).unwrap();
        let (mut near, far) =
            (self.lab.nodes[0].client().connect("b", 1).unwrap(), listener.accept().unwrap());
        let stop = Arc::new(());
        let going = Arc::downgrade(&stop);
        let reader = std::thread::spawn(|| Pattern::read(far, |_| {}));
        let writer = std::thread::spawn(move || {
            let mut sent = 0;
            while going.strong_count() > 0 {
                near.write_all(Pattern::piece(sent, 10_000)).unwrap();
                sent += 10_000;
            }
            near.finish().map(|()| sent)
        });
        work();
        drop(stop);
        assert_eq!(writer.join().unwrap().unwrap(), reader.join().unwrap().unwrap());
    }

    /// What `senicctl` prints with these words, if it succeeds.
    #[track_caller]
    fn ctl(&self, node: usize, words: &str) -> String {
        self.lab.nodes[node].run(words).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, node: usize, words: &str, cause: &str) {
        let message = self.lab.nodes[node].run(words).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }

    fn config(&self, node: usize) -> String {
        std::fs::read_to_string(self.lab.file(&format!("{}.toml", self.lab.nodes[node].name)))
            .unwrap()
    }

    /// Replaces the first such text in the node's file, and reloads that.
    #[track_caller]
    fn edit(&self, node: usize, old: &str, new: &str) {
        assert!(self.config(node).contains(old), "{old}");
        self.lab.save_config(node, &self.config(node).replacen(old, new, 1)).unwrap();
        self.ctl(node, "reload");
    }

    fn status(&self, node: usize) -> Status {
        self.daemons[node].status().unwrap()
    }

    /// To the node's first peer.
    fn paths(&self, node: usize) -> Vec<Path> {
        self.daemons[node].status().unwrap().peers.remove(0).paths
    }

    fn sh(&self, node: usize, script: &str) -> String {
        self.lab.nodes[node].sh(script).unwrap()
    }
}

/// A file of the project's.
fn source(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

fn switched() -> Layout {
    Layout { switched: true, ..Layout::default() }
}

#[track_caller]
fn assert_fails(process: &mut Process, limit: Duration, cause: &str) {
    let (status, errors) = process.finish(limit).unwrap();
    assert!(status.code() == Some(1) && errors.contains(cause), "{status}: {errors}");
}
