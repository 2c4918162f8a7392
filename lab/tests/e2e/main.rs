//! End-to-end tests: the real binaries over real AF_XDP sockets, between network namespaces.
//!
//! This file holds [`Cluster`], the fixture that every module uses. Nodes are identified by index:
//! node 0 is named `a`, node 1 is `b`, and so on.

#![cfg(test)]

mod access;
mod channel_options;
mod cluster;
mod copy;
mod coscheduling;
mod deployment;
mod diagnosis;
#[cfg(feature = "dpdk")]
mod dpdk;
mod drivers;
mod failures;
mod filter;
mod host;
mod hostile;
mod kernel_sockets;
mod libfabric;
mod metrics;
mod modes;
mod mpi;
mod one_node;
mod operations;
mod outages;
#[cfg(feature = "dpdk")]
mod pci;
mod programs;
mod python;
mod releases;
mod routing;
mod scale;
mod streams;
mod systemd;
mod tuning;
mod tunnel;
mod upgrade;
mod wiring;

use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use senic_ipc::status::{Path, State, Status};
use senic_lab::{Daemon, Lab, Layout, Machine, Pattern, Process, Setup, Transfer};

const MIB: u64 = 1 << 20;

/// The timeout for something that should happen at once. The timeout is long because the machine
/// may be very busy.
const SOON: Duration = Duration::from_secs(5);

/// Makes the tests run one at a time, since their daemons' workers would otherwise starve each
/// other.
static TEST_MUTEX: Mutex<()> = Mutex::new(());

/// A test network and its daemons. Only one cluster exists at a time. Each constructor returns
/// `None` if the test must be skipped for lack of root.
struct Cluster {
    /// The running daemons, normally by node index.
    daemons: Vec<Daemon>,
    lab: Lab,
    /// Keeps other tests waiting. This field is last, so that the mutex is released only after the
    /// daemons and the network are gone.
    _exclusive: MutexGuard<'static, ()>,
}

impl Cluster {
    /// Builds a network of namespaces, and starts no daemon.
    fn wired(layout: Layout) -> Option<Self> {
        Self::with_lab(|| Lab::wired(layout))
    }

    /// Builds a network whose first node is an emulated machine, and starts no daemon.
    fn emulated(layout: Layout, machine: Machine) -> Option<Self> {
        Self::with_lab(|| Lab::emulated(layout, machine))
    }

    /// Waits until no other cluster exists, and then builds the lab.
    fn with_lab(build: impl FnOnce() -> anyhow::Result<Lab>) -> Option<Self> {
        let _exclusive = TEST_MUTEX.lock().unwrap_or_else(PoisonError::into_inner);
        (!senic_lab::skipped()).then(|| Self {
            daemons: Vec::new(),
            lab: build().unwrap(),
            _exclusive,
        })
    }

    /// Builds a network, and starts connected daemons on the `xdp` backend. `settings` are TOML
    /// lines for the top of each configuration file.
    fn running(layout: Layout, settings: &str) -> Option<Self> {
        Some(Self::wired(layout)?.start(|_| Setup::new("xdp", settings)))
    }

    /// Builds a network, and starts connected daemons on the `xdp` backend with the tunnel enabled.
    fn tunnelled(layout: Layout) -> Option<Self> {
        Some(Self::wired(layout)?.start(|_| Setup::new("xdp", "").with_tunnel()))
    }

    /// Starts every node's daemon, and waits until all paths are up.
    fn start(mut self, setup: impl Fn(usize) -> Setup) -> Self {
        self.daemons = self.lab.start_all(setup).unwrap();
        self
    }

    /// Starts, or restarts, two daemons on a network whose addresses the test has changed. Each
    /// `(old, new)` pair in `replacements` replaces an address in the configuration files. Waits
    /// until each node has `paths` paths up.
    fn start_readdressed(
        &mut self,
        backend: &'static str,
        replacements: &[(&str, &str)],
        paths: usize,
    ) {
        let start = |node| {
            let config = self.lab.config(node, &Setup::new(backend, ""));
            let replace = |text: String, (old, new): &(_, _)| {
                text.replace(&format!("{old}\""), &format!("{new}\""))
            };
            self.lab.start(node, &replacements.iter().fold(config, replace)).unwrap()
        };
        self.daemons.clear();
        self.daemons = (0..2).map(start).collect();
        self.wait_for_paths(paths);
    }

    /// Waits until each daemon has exactly `count` paths up to its first peer.
    fn wait_for_paths(&self, count: usize) {
        let paths_up = |status: &Status| {
            status.peers[0].paths.iter().filter(|path| path.state == State::Up).count()
        };
        self.daemons.iter().for_each(|daemon| {
            _ = daemon.wait_for("the paths", |status| paths_up(status) == count).unwrap()
        });
    }

    /// Sends 32 MiB from node 0 to node 1 with these flags of `senicctl send`, and returns how many
    /// MiB each of node 0's paths carried.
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

    /// Limits every rail to `megabits` per second in each direction.
    fn shape_all(&self, megabits: u32) {
        let rails = self.lab.nodes[0].addresses.len();
        (0..rails).for_each(|rail| self.lab.switch().unwrap().shape(rail, megabits).unwrap());
    }

    /// Starts `senicctl send` and `senicctl listen` between two nodes, with no data yet.
    fn transfer(&self, from: usize, to: usize, port: u16) -> Transfer {
        Transfer::start(&self.lab.nodes[from], &self.lab.nodes[to], &self.daemons[to], port, &[])
            .unwrap()
    }

    /// Sends `len` bytes from one node to another, and checks that they arrive intact.
    fn send(&self, from: usize, to: usize, len: u64) {
        self.transfer(from, to, 9000).run(len, |_| {}).unwrap();
    }

    fn send_both_ways(&self, len: u64) {
        self.send(0, 1, len);
        self.send(1, 0, len);
    }

    /// Runs `work` while a stream flows from node 0 to node 1, and checks that the whole stream
    /// arrives intact.
    fn under_load(&self, work: impl FnOnce()) {
        self.during_a_stream([0, 1], 10_000, work);
    }

    /// Runs `work` while a stream to port 1 flows between these nodes, in writes of `piece` bytes. Checks
    /// every byte.
    fn during_a_stream(&self, nodes: [usize; 2], piece: usize, work: impl FnOnce()) {
        let [from, to] = nodes.map(|node| &self.lab.nodes[node]);
        let listener = to.client().listen(1).unwrap();
        let (mut sender, receiver) =
            (from.client().connect(&to.name, 1).unwrap(), listener.accept().unwrap());
        // The writer keeps sending until `running` is dropped.
        let running = Arc::new(());
        let still_running = Arc::downgrade(&running);
        let reader = std::thread::spawn(|| Pattern::read(receiver, |_| {}));
        let writer = std::thread::spawn(move || {
            let mut sent = 0;
            while still_running.strong_count() > 0 {
                sender.write_all(Pattern::piece(sent, piece)).unwrap();
                sent += piece as u64;
            }
            sender.finish().map(|()| sent)
        });
        work();
        drop(running);
        assert_eq!(writer.join().unwrap().unwrap(), reader.join().unwrap().unwrap());
    }

    /// Runs `senicctl` on a node with these space-separated arguments, and returns what it printed.
    /// Panics if the program fails.
    #[track_caller]
    fn ctl(&self, node: usize, arguments: &str) -> String {
        self.lab.nodes[node].run(arguments).unwrap()
    }

    /// Asserts that `senicctl` fails with these arguments, and that its message contains `cause`.
    #[track_caller]
    fn assert_refused(&self, node: usize, arguments: &str, cause: &str) {
        let message = self.lab.nodes[node].run(arguments).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }

    /// Returns the current text of a node's configuration file.
    fn config(&self, node: usize) -> String {
        std::fs::read_to_string(self.lab.file(&format!("{}.toml", self.lab.nodes[node].name)))
            .unwrap()
    }

    /// Replaces the first occurrence of `old` in a node's configuration file, and reloads the
    /// daemon.
    #[track_caller]
    fn edit(&self, node: usize, old: &str, new: &str) {
        assert!(self.config(node).contains(old), "{old}");
        self.lab.save_config(node, &self.config(node).replacen(old, new, 1)).unwrap();
        self.ctl(node, "reload");
    }

    fn status(&self, node: usize) -> Status {
        self.daemons[node].status().unwrap()
    }

    /// Returns the paths from a node to its first peer.
    fn paths(&self, node: usize) -> Vec<Path> {
        self.daemons[node].status().unwrap().peers.remove(0).paths
    }

    /// Returns how many bytes a node has sent to its first peer, on all paths together.
    fn sent_bytes(&self, node: usize) -> u64 {
        self.paths(node).iter().map(|path| path.traffic.tx_bytes).sum()
    }

    /// Runs a shell script on a node, and returns its stdout. Panics if the script fails.
    fn sh(&self, node: usize, script: &str) -> String {
        self.lab.nodes[node].sh(script).unwrap()
    }
}

/// Returns the absolute path of a file, given its path from the root of the repository.
fn source(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The default layout of two nodes and two rails, with a switch between the nodes.
fn switched() -> Layout {
    Layout { switched: true, ..Layout::default() }
}

/// Asserts that a process exits with status 1 within `limit`, and that its stderr contains `cause`.
#[track_caller]
fn assert_fails(process: &mut Process, limit: Duration, cause: &str) {
    let (status, errors) = process.finish(limit).unwrap();
    assert!(status.code() == Some(1) && errors.contains(cause), "{status}: {errors}");
}
