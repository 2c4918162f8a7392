//! Finds the few nodes or rails that many faults between two ends have in common.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::fmt;

/// A node, or one of its rails.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End {
    pub(super) node: String,
    pub(super) rail: Option<String>,
}

/// A fault that the first end has seen with the second.
pub(super) struct Edge<T> {
    pub(super) ends: [End; 2],
    pub(super) about: T,
}

/// An end, with the faults that are put down to it.
pub(super) struct Blamed<T> {
    pub(super) end: End,
    /// The other ends of `edges`, one for each node.
    pub(super) partners: Vec<End>,
    /// Never empty.
    pub(super) edges: Vec<Edge<T>>,
}

impl End {
    pub(super) fn node(node: &str) -> Self {
        Self { node: node.into(), rail: None }
    }

    pub(super) fn rail(node: &str, rail: &str) -> Self {
        Self { node: node.into(), rail: Some(rail.into()) }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.node)?;
        self.rail.iter().try_for_each(|rail| write!(f, " rail {rail}"))
    }
}

impl<T> Edge<T> {
    pub(super) fn new(ends: [End; 2], about: T) -> Self {
        Self { ends, about }
    }
}

/// Blames the end that is in the most faults, and goes on with the faults that it is not in.
pub(super) fn blame<T>(edges: Vec<Edge<T>>) -> Vec<Blamed<T>> {
    let mut by_end = BTreeMap::<End, Vec<usize>>::new();
    for (index, edge) in edges.iter().enumerate() {
        edge.ends.iter().for_each(|end| by_end.entry(end.clone()).or_default().push(index));
    }
    let mut left = Vec::from_iter(edges.into_iter().map(Some));
    // An end's count in here may be too high, and is corrected when the end comes to the top.
    let mut queue =
        BinaryHeap::from_iter(by_end.iter().map(|(end, all)| (all.len(), Reverse(end))));
    let mut blamed = Vec::new();
    while let Some((counted, Reverse(end))) = queue.pop() {
        let count = by_end[end].iter().filter(|&&index| left[index].is_some()).count();
        if count < counted {
            queue.extend((count > 0).then_some((count, Reverse(end))));
            continue;
        }
        let edges = Vec::from_iter(by_end[end].iter().filter_map(|&index| left[index].take()));
        let others = edges.iter().flat_map(|edge| &edge.ends).filter(|other| *other != end);
        let mut partners = Vec::from_iter(BTreeSet::from_iter(others.cloned()));
        partners.dedup_by(|one, other| one.node == other.node);
        blamed.push(Blamed { end: end.clone(), partners, edges });
    }
    blamed
}
