//! Chooses paths that keep every NIC on both sides busy, with none that could be left out.
//!
//! Four NICs facing four on one switch could make sixteen paths. Four paths fill them, and each
//! further path would only add a queue and keepalives.

/// The two NICs that a path joins, as numbers that only serve to tell one side's NICs apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NicPair {
    pub(super) local: usize,
    pub(super) remote: usize,
}

impl NicPair {
    pub(super) fn shares_a_nic(&self, other: &Self) -> bool {
        self.local == other.local || self.remote == other.remote
    }
}

/// Whether each of the two NICs in `pair` is used by at least one of `paths`.
pub(super) fn is_covered(pair: NicPair, mut paths: impl Iterator<Item = NicPair> + Clone) -> bool {
    paths.clone().any(|path| path.local == pair.local)
        && paths.any(|path| path.remote == pair.remote)
}

/// Chooses candidates of which no two share a NIC, preferring earlier ones. Returns their indexes.
pub(super) fn choose_disjoint(candidates: &[NicPair]) -> Vec<usize> {
    let mut chosen = Vec::<usize>::new();
    for (index, pair) in candidates.iter().enumerate() {
        if !chosen.iter().any(|&other| candidates[other].shares_a_nic(pair)) {
            chosen.push(index);
        }
    }
    chosen
}

/// Chooses candidates that together use every NIC in `candidates`, and of which none could be left
/// out. Earlier ones are preferred. Returns their indexes.
pub(super) fn choose(candidates: &[NicPair]) -> Vec<usize> {
    let mut chosen = choose_disjoint(candidates);
    let is_unneeded = |index: usize, chosen: &[usize]| {
        let others = chosen.iter().filter(|&&other| other != index);
        is_covered(candidates[index], others.map(|&other| candidates[other]))
    };
    for index in 0..candidates.len() {
        if !chosen.contains(&index) && !is_unneeded(index, &chosen) {
            chosen.push(index);
        }
    }
    while let Some(position) = chosen.iter().position(|&index| is_unneeded(index, &chosen)) {
        chosen.remove(position);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(pairs: &[(usize, usize)]) -> Vec<(usize, usize)> {
        let candidates: Vec<_> =
            pairs.iter().map(|&(local, remote)| NicPair { local, remote }).collect();
        choose(&candidates).into_iter().map(|index| pairs[index]).collect()
    }

    #[test]
    fn every_nic_is_used_and_every_path_is_needed() {
        assert_eq!(chosen(&[(0, 0), (0, 1), (1, 0), (1, 1)]), [(0, 0), (1, 1)]);
        assert_eq!(chosen(&[(0, 0), (1, 0), (2, 0)]), [(0, 0), (1, 0), (2, 0)]);
        assert_eq!(chosen(&[(1, 1), (0, 1), (1, 0)]), [(0, 1), (1, 0)]);
        assert_eq!(chosen(&[(0, 0), (0, 0)]), [(0, 0)]);
    }
}
