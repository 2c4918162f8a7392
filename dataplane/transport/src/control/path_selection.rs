//! The fewest paths that keep every NIC on both sides busy.
//!
//! Four NICs facing four on one switch could make sixteen paths. Four fill them, and each more
//! would only add a queue and keepalives.

/// The two NICs that a path joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ends {
    pub(super) near: usize,
    pub(super) far: usize,
}

impl Ends {
    pub(super) fn shares_a_nic(&self, other: &Self) -> bool {
        self.near == other.near || self.far == other.far
    }
}

/// Whether each of `ends`' NICs is in one of `paths`.
pub(super) fn is_covered(ends: Ends, mut paths: impl Iterator<Item = Ends> + Clone) -> bool {
    paths.clone().any(|path| path.near == ends.near) && paths.any(|path| path.far == ends.far)
}

/// Chooses paths of which no two share a NIC. Earlier ones are preferred. Returns their places.
pub(super) fn pair_off(candidates: &[Ends]) -> Vec<usize> {
    let mut chosen = Vec::<usize>::new();
    for (place, ends) in candidates.iter().enumerate() {
        if !chosen.iter().any(|&one| candidates[one].shares_a_nic(ends)) {
            chosen.push(place);
        }
    }
    chosen
}

/// The same for paths that use all NICs which `candidates` do, none of them spare.
pub(super) fn choose(candidates: &[Ends]) -> Vec<usize> {
    let mut chosen = pair_off(candidates);
    let is_spare = |place: usize, chosen: &[usize]| {
        let others = chosen.iter().filter(|&&other| other != place);
        is_covered(candidates[place], others.map(|&other| candidates[other]))
    };
    for place in 0..candidates.len() {
        if !chosen.contains(&place) && !is_spare(place, &chosen) {
            chosen.push(place);
        }
    }
    while let Some(spare) = chosen.iter().position(|&place| is_spare(place, &chosen)) {
        chosen.remove(spare);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(pairs: &[(usize, usize)]) -> Vec<(usize, usize)> {
        let candidates: Vec<_> = pairs.iter().map(|&(near, far)| Ends { near, far }).collect();
        choose(&candidates).into_iter().map(|place| pairs[place]).collect()
    }

    #[test]
    fn every_nic_is_used_and_no_path_is_spare() {
        assert_eq!(chosen(&[(0, 0), (0, 1), (1, 0), (1, 1)]), [(0, 0), (1, 1)]);
        assert_eq!(chosen(&[(0, 0), (1, 0), (2, 0)]), [(0, 0), (1, 0), (2, 0)]);
        assert_eq!(chosen(&[(1, 1), (0, 1), (1, 0)]), [(0, 1), (1, 0)]);
        assert_eq!(chosen(&[(0, 0), (0, 0)]), [(0, 0)]);
    }
}
