//! Works out the few causes behind the many faults that the nodes have reported.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use senic_config::name_some;
use senic_ipc::cluster::{NodeReport, Symptom};

use super::blame::{Blamed, Edge, End, blame};
use super::survey::{Finding, Survey};

/// More problems than this that differ only in their nodes become one.
const MAX_ALIKE: usize = 3;

#[derive(serde::Serialize)]
pub(super) struct Problem {
    node: String,
    rail: Option<String>,
    /// The whole line, which starts with the node and the rail.
    pub(super) text: String,
    /// All nodes that have the problem. `node` is the first.
    nodes: Vec<String>,
}

/// How bad a cause is, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    NodeDown,
    Rail(Symptom),
    PairDown,
    Path(Symptom),
    StaleList,
    Mistake,
    /// An administrator has asked for it.
    Intended,
}

struct Cause {
    rank: Rank,
    /// How many peers it affects.
    weight: usize,
    end: End,
    /// What is wrong, in words that fit any node.
    what: String,
    /// What follows `what` for this node.
    detail: String,
}

impl Cause {
    fn new(rank: Rank, end: End, what: impl Into<String>) -> Self {
        Self { rank, weight: usize::MAX, end, what: what.into(), detail: String::new() }
    }
}

pub(super) fn find(survey: &Survey) -> Vec<Problem> {
    let mut causes = unreachable_nodes(survey);
    causes.extend(bad_rails(survey));
    causes.extend(lists(survey));
    for (node, report) in &survey.reports {
        let mistakes = report.mistakes.iter();
        causes.extend(mistakes.map(|text| Cause::new(Rank::Mistake, End::node(node), text)));
    }
    causes.sort_by_key(|cause| (cause.rank, Reverse(cause.weight)));
    to_problems(&causes)
}

/// The nodes that do not answer, and the pairs of nodes that have no path.
fn unreachable_nodes(survey @ Survey { own, reports, silent, .. }: &Survey) -> Vec<Cause> {
    if reports.len() == 1 && silent.len() > 1 && survey.too_old.is_empty() {
        let why = silent.iter().next().map(|(peer, why)| format!("; {peer}: {why}"));
        let what = format!("reaches none of its {} peers{}", silent.len(), why.unwrap_or_default());
        return vec![Cause::new(Rank::NodeDown, End::node(own), what)];
    }
    let has_down =
        |report: &NodeReport, node: &str| report.down_peers.iter().any(|it| it.0 == node);
    let blocks = |report: &NodeReport, node: &String| report.blocked.contains(node);
    let others_reach = |node: &String| {
        let reaching = reports.values().filter(|it| !has_down(it, node) && !blocks(it, node));
        has_down(&reports[own], node) && 2 * reaching.count() >= reports.len()
    };
    let down = BTreeMap::from_iter(silent.iter().filter(|(node, _)| !others_reach(node)));
    let node_down = |(node, why): (&&String, &&String)| {
        Cause::new(Rank::NodeDown, End::node(node), format!("does not answer: {why}"))
    };
    let mut causes = Vec::from_iter(down.iter().map(node_down));

    let edges = reports.iter().flat_map(|(from, report)| {
        let is_unexplained = |(to, _): &&(String, String)| match reports.get(to) {
            Some(other) => !blocks(other, from),
            None => {
                silent.contains_key(to) && !down.contains_key(to) || survey.too_old.contains(to)
            }
        };
        let edge =
            |(to, why): &(String, String)| Edge::new([End::node(from), End::node(to)], why.clone());
        report.down_peers.iter().filter(is_unexplained).map(edge)
    });
    causes.extend(blame(edges.collect()).into_iter().map(|Blamed { end, partners, edges }| {
        let [from, _] = &edges[0].ends;
        let names = name_some(partners.iter().map(|partner| &partner.node));
        let what = format!("has no path to {names}; {} says: {}", from.node, edges[0].about);
        Cause { weight: partners.len(), ..Cause::new(Rank::PairDown, end, what) }
    }));
    for (node, report) in reports.iter().filter(|(_, report)| !report.blocked.is_empty()) {
        let what =
            format!("blocks {}, until `senicctl peer add` there", name_some(&report.blocked));
        causes.push(Cause::new(Rank::Intended, End::node(node), what));
    }
    causes
}

fn bad_rails(survey: &Survey) -> Vec<Cause> {
    let mut causes = Vec::new();
    for (node, report) in &survey.reports {
        for rail in &report.rails {
            let (rank, what) = match rail.outage.as_ref().or(rail.host_fault.as_ref()) {
                _ if rail.disabled => (Rank::Intended, "is disabled"),
                Some(fault) => (Rank::Rail(Symptom::Down), &**fault),
                None => continue,
            };
            causes.push(Cause::new(rank, End::rail(node, &rail.name), what));
        }
    }
    let findings =
        Vec::from_iter(survey.bad_paths().filter(|it| !survey.silent.contains_key(&it.path.peer)));
    causes.extend(wrong_addresses(survey, &findings, &causes));
    let edge = |finding: Finding| Edge::new(survey.ends(&finding), finding);
    let is_unexplained =
        |edge: &Edge<_>| causes.iter().all(|cause| !edge.ends.contains(&cause.end));
    let edges = findings.into_iter().map(edge).filter(is_unexplained).collect();
    causes.extend(blame(edges).into_iter().map(|blamed| describe(survey, blamed)));
    causes
}

/// The addresses that lists give for a node which lacks them. If only one of several nodes has such an
/// address in its list, the mistake is that node's.
fn wrong_addresses(survey: &Survey, findings: &[Finding], known: &[Cause]) -> Vec<Cause> {
    let mut listers = BTreeMap::<_, Vec<&Finding>>::new();
    for finding @ Finding { path, .. } in findings {
        if path.symptom == Symptom::Down && path.is_missing {
            listers.entry((&path.peer, path.address)).or_default().push(finding);
        }
    }
    let cause = |((peer, address), listers): ((&String, _), Vec<&Finding>)| {
        let [own, remote] = survey.ends(listers[0]);
        let rail = survey.rails(peer).iter().find(|rail| Some(&rail.name) == remote.rail.as_ref());
        let real = rail.map(|rail| format!(", but it has {}", name_some(&rail.addresses)));
        let real = real.unwrap_or(", but it has no such address".into());
        let (end, what) = match listers.len() {
            _ if known.iter().any(|cause| cause.end == remote) => return None,
            1 if survey.reports.len() > 2 => (own, format!("lists {peer} with {address}{real}")),
            _ => (remote, format!("is listed with {address}{real}")),
        };
        Some(Cause::new(Rank::Rail(Symptom::Down), end, what))
    };
    listers.into_iter().filter_map(cause).collect()
}

/// Describes a rail that is in the bad paths to several nodes, or a single bad path.
fn describe(survey: &Survey, Blamed { end, partners, edges }: Blamed<Finding>) -> Cause {
    let count = |symptom| edges.iter().filter(|edge| edge.about.path.symptom == symptom).count();
    // A rail that loses much also has some paths that are down, and some with small packets.
    let symptoms = edges.iter().map(|edge| edge.about.path.symptom);
    let symptom = BTreeSet::from_iter(symptoms).into_iter().min_by_key(|&it| Reverse(count(it)));
    let symptom = symptom.unwrap_or(Symptom::Other);
    let alike = Vec::from_iter(edges.iter().filter(|edge| edge.about.path.symptom == symptom));
    let mtu = |end: &End| {
        survey
            .rails(&end.node)
            .iter()
            .find(|it| Some(&it.name) == end.rail.as_ref())
            .map(|it| it.mtu)
    };
    let mtus = mtu(&end).zip(partners.first().and_then(mtu)).filter(|(own, other)| own != other);
    let what = match (symptom, mtus) {
        (Symptom::Down, _) => {
            "carries nothing; check its cable, its switch port and the firewalls".into()
        }
        (Symptom::Lossy, _) => "loses packets".into(),
        (Symptom::SmallPackets, Some((own, other))) => {
            format!("has the MTU {own}, and its peers {other}")
        }
        (Symptom::SmallPackets, None) => {
            "takes only small packets: an MTU on the way is smaller".into()
        }
        (Symptom::Slow, _) => "is slow".into(),
        (Symptom::Other, _) => "has a fault that this release cannot name".into(),
    };
    let figure = alike.iter().find(|edge| !edge.about.figure.is_empty()).map(|edge| {
        let direction = if edge.ends[0] == end { "sending" } else { "receiving" };
        format!("{direction}: {}; ", edge.about.figure)
    });
    let (rank, scope) = match &partners[..] {
        [other] => (Rank::Path(symptom), format!("only on the path to {other}")),
        _ => (Rank::Rail(symptom), format!("seen with {} peers", partners.len())),
    };
    let detail = format!(" ({}{scope})", figure.unwrap_or_default());
    Cause { rank, weight: partners.len(), end, what, detail }
}

/// The nodes that lack the newest signed list, and those whose own files list other peers.
fn lists(Survey { reports, .. }: &Survey) -> Vec<Cause> {
    let newest = reports.values().filter_map(|report| report.list.as_ref()).max();
    let stale = reports.iter().filter(|(_, report)| report.list.as_ref() != newest);
    let mut causes = Vec::from_iter(stale.map(|(node, report)| {
        let own = report.list.as_ref().map_or("none".into(), |list| list.serial.to_string());
        let newest = newest.map_or(0, |list| list.serial);
        Cause::new(
            Rank::StaleList,
            End::node(node),
            format!("lacks membership list {newest}, and has {own}"),
        )
    }));
    let is_comparable = |node: &&String| {
        reports
            .get(*node)
            .is_some_and(|report| report.blocked.is_empty() && report.list.as_ref() == newest)
    };
    let edges = reports.keys().filter(is_comparable).flat_map(|from| {
        let differing = reports[from].differing_peers.iter().filter(is_comparable);
        differing.map(|to| Edge::new([End::node(from), End::node(to)], ()))
    });
    causes.extend(blame(edges.collect()).into_iter().map(|Blamed { end, partners, .. }| {
        let names = name_some(partners.iter().map(|partner| &partner.node));
        let what = format!("has another list of peers than {names}; compare `senicctl peer list`");
        Cause { weight: partners.len(), ..Cause::new(Rank::StaleList, end, what) }
    }));
    causes
}

/// Makes a problem of each cause, but only one of many that are alike. The same fault on the same rail of
/// many nodes is their switch's.
fn to_problems(causes: &[Cause]) -> Vec<Problem> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for Cause { end, what, .. } in causes {
        groups.entry((&end.rail, what)).or_default().push(end.node.clone());
    }
    let mut merged = BTreeSet::new();
    let problem = |Cause { end, what, detail, .. }: &Cause| {
        let (End { node, rail }, alike) = (end.clone(), &groups[&(&end.rail, what)]);
        if alike.len() <= MAX_ALIKE {
            return Some(Problem {
                nodes: vec![node.clone()],
                node,
                rail,
                text: format!("{end}: {what}{detail}"),
            });
        }
        let all = End { node: name_some(alike), rail: rail.clone() };
        let text = format!("{all}: {what}; suspect what they share");
        merged.insert((rail.clone(), what.clone())).then(|| Problem {
            node,
            rail,
            text,
            nodes: alike.clone(),
        })
    };
    causes.iter().filter_map(problem).collect()
}
