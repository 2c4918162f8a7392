//! A cluster that is run from any one node: `senicctl cluster`, and the mistakes of its operators.

mod faults;
mod membership;
mod mistakes;

use std::fs;

use senic_ipc::status::{Peer, State};
use senic_lab::Layout;

use crate::{Cluster, switched};

impl Cluster {
    /// Builds a network of `nodes`, and starts the first `members` with the files of `cluster init`.
    fn initialized(nodes: usize, members: usize) -> Option<Self> {
        let mut cluster = Self::wired(Layout { nodes, ..switched() })?;
        cluster.lab.pin_neighbours().unwrap();
        let needs = cluster.with_hosts(0, "init", 0..members).unwrap();
        cluster.daemons = (0..members).map(|node| cluster.install(node, &needs)).collect();
        cluster.wait_for_all_paths();
        Some(cluster)
    }

    /// Runs `senicctl cluster COMMAND` on a node, with a host list of these `members`.
    fn with_hosts(
        &self,
        node: usize,
        command: &str,
        members: impl IntoIterator<Item = usize>,
    ) -> anyhow::Result<String> {
        let line = |member: usize| {
            let senic_lab::Node { name, addresses, .. } = &self.lab.nodes[member];
            format!("{name} {} {}\n", addresses[0], addresses[1])
        };
        let [hosts, out] = ["hosts", "out"].map(|name| self.lab.file(name));
        fs::write(&hosts, String::from_iter(members.into_iter().map(line))).unwrap();
        self.lab.nodes[node].run(&format!(
            "cluster {command} {} --out {}",
            hosts.display(),
            out.display()
        ))
    }

    /// Copies the files that a node's line in `needs` names to a folder of its own, and starts its daemon.
    fn install(&self, node: usize, needs: &str) -> senic_lab::Daemon {
        let name = &self.lab.nodes[node].name;
        let line =
            needs.lines().find_map(|line| line.strip_prefix(&format!("{name} needs "))).unwrap();
        fs::create_dir_all(self.lab.file(name)).unwrap();
        for file in line.split(' ') {
            fs::copy(self.lab.file("out").join(file), self.lab.file(name).join(file)).unwrap();
        }
        let config = fs::read_to_string(self.lab.file(name).join(format!("{name}.toml"))).unwrap();
        let config = format!("socket = \"{name}.sock\"\ncluster_file = \"cluster.pub\"\n{config}");
        self.lab.start(node, &config.replace("_file = \"", &format!("_file = \"{name}/"))).unwrap()
    }

    fn restart(&mut self, node: usize) {
        self.daemons[node].kill().unwrap();
        self.daemons[node] = self.lab.start(node, &self.config(node)).unwrap();
    }

    /// Waits until each daemon has two paths to each peer, which are up and have full-size packets.
    fn wait_for_all_paths(&self) {
        let is_whole = |peer: &Peer| {
            let mut paths = peer.paths.iter();
            paths.len() == 2
                && paths.all(|path| path.state == State::Up && path.packet_size == 1472)
        };
        for daemon in &self.daemons {
            daemon.wait_for("all paths", |status| status.peers.iter().all(is_whole)).unwrap();
        }
    }

    /// Runs `work` while each of these nodes sends a checked stream to the next.
    fn during_streams(&self, nodes: &[usize], work: &mut dyn FnMut()) {
        match *nodes {
            [from, to, ..] => {
                self.during_a_stream([from, to], 10_000, || self.during_streams(&nodes[1..], work))
            }
            _ => work(),
        }
    }

    fn peer_names(&self, node: usize) -> String {
        self.status(node).peers.into_iter().map(|peer| peer.name).collect()
    }

    #[track_caller]
    fn wait_for_event(&self, node: usize, words: &str) {
        self.daemons[node].wait_for(words, |_| self.ctl(node, "events").contains(words)).unwrap();
    }
}
