//! Finds slow, lossy and narrow rails with short load tests, since an idle rail shows none of that.
//!
//! Each node loads all of its paths to one other at once, which tests every NIC in both directions. A path
//! that looks bad is tested again, and each of its ends with other nodes, to find which end is at fault.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use senic::Client;
use senic_ipc::cluster::{BadPath, LoadTest, Symptom};
use senic_ipc::comparison::{Measured, SLOW_RATIO};
use senic_ipc::status::Path;

use super::survey::{Finding, Survey};
use crate::parallel;
use crate::perf;
use crate::units::{percent, rate};

/// How long each path is loaded at first, and how long in a further test.
const FIRST_LOAD: Duration = Duration::from_millis(80);
const FURTHER_LOAD: Duration = Duration::from_millis(200);

/// The first tests run in this many turns, however many nodes there are.
const TURNS: usize = 8;

/// How many pairs of nodes are tested further.
const MAX_SUSPECTS: usize = 8;

/// A rail is at fault if it is bad with this many other nodes too, and a single path if it is bad this
/// many more times. Congestion spoils up to a third of the tests on a saturated rail.
const OTHER_NODES: usize = 3;
const REPEATS: usize = 5;

/// The range of the time between packets in a test for loss. The longest leaves enough of them to count.
const MIN_GAP: Duration = Duration::from_micros(500);
const MAX_GAP: Duration = Duration::from_millis(2);

struct Prober<'a> {
    client: &'a Client,
    survey: &'a Survey,
    nodes: Vec<&'a str>,
}

pub(super) fn test_rails(client: &Client, survey: &Survey) -> Vec<Finding> {
    Prober { client, survey, nodes: survey.reports.keys().map(String::as_str).collect() }.run()
}

impl Prober<'_> {
    fn run(&self) -> Vec<Finding> {
        let (mut findings, mut tested) = (Vec::new(), BTreeSet::new());
        for suspect in self.suspects() {
            let (from, to) = (&suspect.from, &suspect.path.peer);
            if !findings.iter().any(|found| self.share_an_end(found, &suspect))
                && tested.len() < MAX_SUSPECTS
                && tested.insert((from.clone(), to.clone()))
            {
                let found = self.test(from, to, FURTHER_LOAD);
                findings.extend(found.into_iter().flat_map(|found| self.confirm(found)));
            }
        }
        findings
    }

    /// The paths that look bad in a first test, likeliest first, and then those that the nodes have marked.
    fn suspects(&self) -> Vec<Finding> {
        // A step at random covers other pairs each time, and seldom those of a job's own ring.
        let next = self.nodes.iter().cycle().skip(rand::random_range(1..self.nodes.len().max(2)));
        let ring = Vec::from_iter(self.nodes.iter().zip(next).filter(|(from, to)| from != to));
        let threads = ring.len().div_ceil(TURNS).max(1);
        let found =
            parallel::map(&ring, threads, |(from, to)| self.test(from, to, FIRST_LOAD)).concat();
        // A faulty NIC is often in two of these tests, and mere noise is in one.
        let mut mentions = BTreeMap::<_, usize>::new();
        found
            .iter()
            .flat_map(|it| self.survey.ends(it))
            .for_each(|end| *mentions.entry(end).or_default() += 1);
        let mut suspects = found;
        suspects.sort_by_cached_key(|it| {
            Reverse(self.survey.ends(it).iter().map(|end| mentions[end]).max())
        });
        let is_marked = |it: &Finding| matches!(it.path.symptom, Symptom::Slow | Symptom::Lossy);
        suspects.extend(self.survey.bad_paths().filter(is_marked));
        suspects
    }

    /// Returns a bad path with more that show the fault: those of its sender to other nodes, or those of
    /// other nodes to its receiver, or else the same path in several more tests. Returns none if there are
    /// no such paths.
    fn confirm(&self, found: Finding) -> Vec<Finding> {
        let (from, to) = (&*found.from, &*found.path.peer);
        let is_alike = |other: &Finding| {
            let is_far_faster = other.mbit_s > SLOW_RATIO * found.mbit_s;
            self.share_an_end(other, &found)
                && !(other.path.symptom == Symptom::Slow && is_far_faster)
        };
        let all_bad = |pairs: Vec<(&str, &str)>| {
            let again = |(from, to)| self.test(from, to, FURTHER_LOAD).into_iter().find(is_alike);
            pairs.into_iter().map(again).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
        };
        let later = self.nodes.iter().copied().cycle().skip_while(|&node| node != from);
        let others = later
            .take(self.nodes.len())
            .filter(|&node| node != from && node != to)
            .take(OTHER_NODES);
        let more = all_bad(others.clone().map(|other| (from, other)).collect())
            .or_else(|| all_bad(others.map(|other| (other, to)).collect()))
            .or_else(|| all_bad(vec![(from, to); REPEATS]));
        more.map(|more| [vec![found.clone()], more].concat()).unwrap_or_default()
    }

    /// Loads the paths fully, and then at half of the lowest rate or less. A full queue loses nothing then,
    /// and no offload merges the packets. Returns the bad paths.
    fn test(&self, from: &str, to: &str, lasts: Duration) -> Vec<Finding> {
        let full = self.load(from, to, lasts, Duration::ZERO);
        let gap = full.iter().map(perf::gap_at_half_rate).max().unwrap_or_default();
        std::thread::sleep(full.iter().map(perf::drain_time).max().unwrap_or_default());
        self.judge(from, to, &full, &self.load(from, to, lasts, gap.clamp(MIN_GAP, MAX_GAP)))
    }

    fn share_an_end(&self, one: &Finding, other: &Finding) -> bool {
        self.survey.ends(one).iter().any(|end| self.survey.ends(other).contains(end))
    }

    /// Returns no path if the test cannot run. The reports say why.
    fn load(&self, from: &str, to: &str, lasts: Duration, gap: Duration) -> Vec<Path> {
        let test = LoadTest {
            peer: to.into(),
            path: None,
            lasts_ms: lasts.as_millis() as u64,
            gap_ns: gap.as_nanos() as u64,
        };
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
            let is_same =
                |(it, _): &(&Path, _)| (&it.rail, it.address) == (&path.rail, path.address);
            let (first, loaded) = full.iter().zip(&rates).find(is_same)?;
            let (symptom, figure) = if path.packet_size < path.max_packet_size {
                (
                    Symptom::SmallPackets,
                    format!("{} bytes, not {}", path.packet_size, path.max_packet_size),
                )
            } else if loss.is_lossy(&losses) {
                (Symptom::Lossy, percent(loss.loss))
            } else {
                let faster = loaded.faster_rate(&rates).filter(|_| first.limit == "network")?;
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
            Some(Finding { from: from.into(), path, figure, mbit_s: loaded.mbit_s })
        };
        let mut found = Vec::from_iter(later.iter().zip(&losses).filter_map(judge));
        // A rail with several workers has a path for each.
        found.dedup_by_key(|found| (found.path.rail.clone(), found.path.address));
        found
    }
}
