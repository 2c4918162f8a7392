//! Collects the reports of all nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use senic::Client;
use senic_ipc::admin::Admin;
use senic_ipc::cluster::{BadPath, NodeReport, RailReport, Symptom};
use senic_ipc::control::Request;
use senic_ipc::status::{Peer, Status};

use super::blame::End;
use crate::daemon;
use crate::parallel;

/// How many nodes are asked at once.
const THREADS: usize = 64;

/// A fault counts only if it is still there after this time. A path that is just starting, or whose node
/// is just busy, has recovered by then.
const MIN_FAULT_TIME: Duration = Duration::from_secs(1);

pub(super) struct Survey {
    /// The name of the node that has asked.
    pub(super) own: String,
    pub(super) reports: BTreeMap<String, NodeReport>,
    /// The peers that have not answered, each with why.
    pub(super) silent: BTreeMap<String, String>,
    /// The peers whose release cannot answer.
    pub(super) too_old: Vec<String>,
    /// The faults that load tests have found, if any have run. They take the place of the reports' slow
    /// and lossy paths.
    pub(super) tested: Option<Vec<Finding>>,
}

/// A faulty path of the node `from`.
#[derive(Clone)]
pub(super) struct Finding {
    pub(super) from: String,
    pub(super) path: BadPath,
    /// What has been measured, in words; empty if nothing has.
    pub(super) figure: String,
    /// The rate under full load; zero if that has not been measured.
    pub(super) mbit_s: f64,
}

impl Survey {
    pub(super) fn take(client: &Client) -> anyhow::Result<Self> {
        let Status { name: own, peers, .. } = daemon::fetch(client, &Request::Status)?;
        let ask = |node: &String| -> anyhow::Result<NodeReport> {
            daemon::fetch(client, &Request::Admin(Admin::ReportOf { node: node.clone() }))
        };
        let (too_old, peers): (Vec<_>, Vec<_>) =
            peers.into_iter().partition(|peer| peer.trouble.is_none() && peer.protocol == Some(1));
        let (mut reports, mut silent) =
            (BTreeMap::from([(own.clone(), ask(&own)?)]), BTreeMap::new());
        let ask_peer = |Peer { name, trouble, .. }: &Peer| {
            let asked = || ask(name).map_err(|error| error.to_string());
            (name.clone(), trouble.clone().map_or_else(asked, Err))
        };
        for (name, answer) in parallel::map(&peers, THREADS, ask_peer) {
            match answer {
                Ok(report) => _ = reports.insert(name, report),
                Err(cause) => _ = silent.insert(name, cause),
            }
        }
        let too_old = too_old.into_iter().map(|peer| peer.name).collect();
        Ok(Self { own, reports, silent, too_old, tested: None })
    }

    /// If a node is silent or a path is faulty, asks again, and keeps only the faults that last.
    pub(super) fn keep_what_lasts(&mut self, client: &Client) -> anyhow::Result<()> {
        let is_clean = |report: &NodeReport| {
            report.down_peers.is_empty()
                && report.bad_paths.is_empty()
                && report.differing_peers.is_empty()
        };
        if self.silent.is_empty() && self.reports.values().all(is_clean) {
            return Ok(());
        }
        std::thread::sleep(MIN_FAULT_TIME);
        let Self { reports, mut silent, .. } = Self::take(client)?;
        for (node, mut new) in reports {
            let old = self.reports.remove(&node).unwrap_or_default();
            new.down_peers
                .retain(|(peer, _)| old.down_peers.iter().any(|(other, _)| other == peer));
            new.differing_peers.retain(|peer| old.differing_peers.contains(peer));
            new.bad_paths.retain(|path| old.bad_paths.iter().any(|it| it.address == path.address));
            self.reports.insert(node, new);
        }
        silent.retain(|node, _| self.silent.contains_key(node));
        self.silent = silent;
        Ok(())
    }

    /// All faulty paths of the nodes that have answered.
    pub(super) fn bad_paths(&self) -> impl Iterator<Item = Finding> {
        let reported = self.reports.iter().flat_map(|(from, report)| {
            let counts = |path: &&BadPath| {
                self.tested.is_none() || !matches!(path.symptom, Symptom::Slow | Symptom::Lossy)
            };
            let finding = |path: &BadPath| Finding {
                from: from.clone(),
                path: path.clone(),
                figure: String::new(),
                mbit_s: 0.0,
            };
            report.bad_paths.iter().filter(counts).map(finding)
        });
        reported.chain(self.tested.iter().flatten().cloned())
    }

    /// The rails at the two ends of a path. An address that the peer lacks was meant for a rail of the
    /// peer's that has trouble, and that the path's node does not know by its real address.
    pub(super) fn ends(&self, Finding { from, path, .. }: &Finding) -> [End; 2] {
        let paths = |from: &String, to: &String| {
            let to = to.clone();
            let all = self.reports.get(from).into_iter().flat_map(|report| &report.bad_paths);
            all.filter(move |path| path.peer == to && path.symptom == Symptom::Down)
        };
        let is_meant = |rail: &&RailReport| {
            (rail.outage.is_some() || paths(&path.peer, from).any(|back| back.rail == rail.name))
                && paths(from, &path.peer).all(|other| !rail.addresses.contains(&other.address))
        };
        let meant = || self.rails(&path.peer).iter().find(is_meant);
        let remote = self.rail_at(&path.peer, path.address).or_else(meant);
        let remote = remote.map_or_else(|| path.address.to_string(), |rail| rail.name.clone());
        [End::rail(from, &path.rail), End::rail(&path.peer, &remote)]
    }

    pub(super) fn rails(&self, node: &str) -> &[RailReport] {
        self.reports.get(node).map_or(&[], |report| &report.rails)
    }

    /// The node's rail that has this address.
    pub(super) fn rail_at(&self, node: &str, address: IpAddr) -> Option<&RailReport> {
        self.rails(node).iter().find(|rail| rail.addresses.contains(&address))
    }
}
