//! Finds slow, lossy and narrow rails with short load tests, since an idle rail shows none of that.
//!
//! Each node loads all of its paths to the next at once, which tests every NIC in both directions. A path
//! that looks bad is tested again, and each of its ends with other nodes, to find which end is at fault.

use std::collections::BTreeSet;
use std::time::Duration;

use senic::Client;
use senic_ipc::cluster::{BadPath, LoadTest, Symptom};
use senic_ipc::comparison::Measured;
use senic_ipc::status::Path;

use super::in_parallel;
use super::survey::{Finding, Survey};
use crate::perf;
use crate::units::{percent, rate};

/// How long each path is loaded at first, and how long in a further test.
const FIRST_LOAD: Duration = Duration::from_millis(100);
const FURTHER_LOAD: Duration = Duration::from_millis(200);

/// The first tests run in this many turns, however many nodes there are.
const TURNS: usize = 8;

/// How many pairs of nodes are tested further.
const MAX_SUSPECTS: usize = 8;

/// The longest time between packets in a test for loss. It leaves enough of them to count.
const MAX_GAP: Duration = Duration::from_millis(2);

struct Prober<'a> {
    client: &'a Client,
    survey: &'a Survey,
    nodes: Vec<&'a str>,
}

pub(super) fn test_rails(client: &Client, survey: &mut Survey) {
    let nodes = Vec::from_iter(survey.reports.keys().map(String::as_str));
    let findings = Prober { client, survey, nodes }.run();
    (survey.findings, survey.is_tested) = (findings, true);
}

impl Prober<'_> {
    fn run(&self) -> Vec<Finding> {
        let next = self.nodes.iter().cycle().skip(1);
        let ring = Vec::from_iter(self.nodes.iter().zip(next).filter(|(from, to)| from != to));
        let first_test = |&(from, to): &(&&str, &&str)| {
            let paths = self.load(from, to, FIRST_LOAD, 0);
            self.judge(from, to, &paths, &paths)
        };
        let tested = in_parallel(&ring, ring.len().div_ceil(TURNS).max(1), first_test);
        let marked = self
            .survey
            .bad_paths()
            .filter(|it| matches!(it.path.symptom, Symptom::Slow | Symptom::Lossy));
        let mut suspects = Vec::from_iter(tested.into_iter().flatten());
        // A faulty NIC is in two of the first tests, and mere noise is in one.
        let mentions = |suspect: &Finding| {
            let nics = self.nics(suspect);
            suspects
                .iter()
                .filter(|other| self.nics(other).iter().any(|nic| nics.contains(nic)))
                .count()
        };
        let mut order = Vec::from_iter(suspects.iter().map(mentions).zip(suspects.clone()));
        order.sort_by_key(|(mentions, _)| std::cmp::Reverse(*mentions));
        suspects = order.into_iter().map(|(_, suspect)| suspect).chain(marked).collect();

        let (mut findings, mut pairs) = (Vec::<Finding>::new(), BTreeSet::new());
        for suspect in suspects {
            let is_known = |found: &Finding| {
                self.nics(found).iter().any(|nic| self.nics(&suspect).contains(nic))
            };
            if !findings.iter().any(is_known)
                && pairs.len() < MAX_SUSPECTS
                && pairs.insert((suspect.from.clone(), suspect.path.peer.clone()))
            {
                findings.extend(self.confirm(&suspect.from, &suspect.path.peer));
            }
        }
        findings
    }

    /// Tests a pair of nodes again. Returns its bad paths if they stay bad, with those of other pairs that
    /// show which end is at fault.
    fn confirm(&self, from: &str, to: &str) -> Vec<Finding> {
        let mut confirmed = Vec::new();
        for found in self.examine(from, to) {
            let [sender, receiver] = self.nics(&found);
            let again = |from, to, nic: &(String, String)| {
                self.examine(from, to).into_iter().find(|other| self.nics(other).contains(nic))
            };
            let others =
                self.nodes.iter().cycle().skip_while(|&&node| node != from).take(self.nodes.len());
            let others = Vec::from_iter(others.filter(|&&node| node != from && node != to).take(2));
            let all_of = |tests: &mut dyn Iterator<Item = Option<Finding>>| {
                tests.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
            };
            let more = all_of(&mut others.iter().map(|other| again(from, other, &sender)))
                .or_else(|| all_of(&mut others.iter().map(|other| again(other, to, &receiver))))
                .or_else(|| all_of(&mut (0..3).map(|_| again(from, to, &sender))));
            confirmed
                .extend(more.into_iter().flat_map(|more| more.into_iter().chain([found.clone()])));
        }
        confirmed
    }

    /// Loads the paths fully. If one loses packets, loads them again at half of the lowest rate, at which
    /// a full queue loses none.
    fn examine(&self, from: &str, to: &str) -> Vec<Finding> {
        let full = self.load(from, to, FURTHER_LOAD, 0);
        let found = self.judge(from, to, &full, &full);
        if found.iter().all(|found| found.path.symptom != Symptom::Lossy) {
            return found;
        }
        let gap = full.iter().map(perf::gap_at_half_rate).max().unwrap_or_default().min(MAX_GAP);
        std::thread::sleep(full.iter().map(perf::drain_time).max().unwrap_or_default());
        self.judge(from, to, &full, &self.load(from, to, 2 * FURTHER_LOAD, gap.as_nanos() as u64))
    }

    /// Returns no path if the test cannot run. The reports say why.
    fn load(&self, from: &str, to: &str, lasts: Duration, gap_ns: u64) -> Vec<Path> {
        let test =
            LoadTest { peer: to.into(), path: None, lasts_ms: lasts.as_millis() as u64, gap_ns };
        perf::load_from(self.client, from, test).unwrap_or_default()
    }

    /// The bad paths, by their rates in `full` and by their losses and packet sizes in `later`.
    fn judge(&self, from: &str, to: &str, full: &[Path], later: &[Path]) -> Vec<Finding> {
        let measured = |path: &Path| {
            let own = self.survey.rails(from).iter().find(|rail| rail.name == path.rail);
            let ends = own.into_iter().chain(self.survey.rail_at(to, path.address));
            Measured {
                rail: path.rail.clone(),
                address: path.address,
                mbit_s: path.traffic.recent.tx_mbit_s,
                loss: path.traffic.recent.loss,
                // A port that has negotiated a lower speed than the other end's is slow.
                link_mbit_s: ends.filter_map(|rail| rail.speed_mbit_s).max(),
            }
        };
        let [rates, losses] = [full, later].map(|paths| Vec::from_iter(paths.iter().map(measured)));
        let judge = |(path, loss): (&Path, &Measured)| {
            let loaded =
                rates.iter().find(|it| (&it.rail, it.address) == (&path.rail, path.address))?;
            let (symptom, figure) = if loss.is_lossy(&losses) {
                (Symptom::Lossy, percent(loss.loss))
            } else if path.packet_size < path.max_packet_size {
                (
                    Symptom::SmallPackets,
                    format!("{} bytes, not {}", path.packet_size, path.max_packet_size),
                )
            } else {
                let faster = loaded.faster_rate(&rates)?;
                (
                    Symptom::Slow,
                    format!("{}b/s, and {}b/s on another rail", rate(loaded.mbit_s), rate(faster)),
                )
            };
            let path = BadPath {
                peer: to.into(),
                rail: path.rail.clone(),
                address: path.address,
                symptom,
                is_missing: false,
            };
            Some(Finding { from: from.into(), path, figure })
        };
        let mut found = Vec::from_iter(later.iter().zip(&losses).filter_map(judge));
        // A rail with several workers has a path for each.
        found.dedup_by_key(|found| (found.path.rail.clone(), found.path.address));
        found
    }

    /// The node and the rail at each end of a path.
    fn nics(&self, Finding { from, path, .. }: &Finding) -> [(String, String); 2] {
        let remote = self.survey.rail_at(&path.peer, path.address);
        let remote = remote.map_or_else(|| path.address.to_string(), |rail| rail.name.clone());
        [(from.clone(), path.rail.clone()), (path.peer.clone(), remote)]
    }
}
