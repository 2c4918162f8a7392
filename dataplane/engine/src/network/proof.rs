//! Decides whether frames flow in the mode that an `xdp` rail has opened. It has no I/O.
//!
//! A peer that is down looks just like a driver that drops everything, so silence alone proves
//! nothing. Each [`Fault`] is a contrast: something gets through, and something like it does not.

use std::time::Duration;

use senic_nic::Probe;

/// The pause between rounds of probes while a verdict is near, and otherwise.
const FAST: Duration = Duration::from_millis(100);
const SLOW: Duration = Duration::from_secs(1);

/// Rounds that are fast in any case.
const FIRST_ROUNDS: u32 = 20;

/// Rounds in which a contrast must hold, in zero-copy mode and in copy mode. The second is longer
/// because the host that answers may have the same fault, and be stepping down itself.
const ENOUGH: (u32, u32) = (30, 100);

/// Rounds of silence that no switch explains: spanning tree blocks a port for 30 s after a reset.
const LONG_SILENCE: u32 = 450;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Fault {
    #[error("no frame has come in, although a neighbour answered just before")]
    Silence,
    #[error("small pings are answered and full-size ones are not")]
    LargeFrames,
    #[error("pings that the kernel sends are answered and those that AF_XDP sends are not")]
    Transmit,
    #[error("frames that the XDP program sends to AF_XDP do not arrive there")]
    Redirect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Open,
    /// The mode or the network is at fault. Only another mode would tell which.
    Suspect(Fault),
    Failed(Fault),
    /// Full-size frames have gone both ways, and workers get theirs.
    Passed,
}

/// What is known at the start of a round, beyond the answers to probes.
#[derive(Clone, Copy, Default)]
pub(super) struct Evidence {
    /// The XDP program has seen any frame.
    pub(super) program_received: bool,
    /// The XDP program has sent a frame to an AF_XDP socket.
    pub(super) program_redirected: bool,
    /// A worker has had a frame from an AF_XDP socket.
    pub(super) worker_received: bool,
    /// One of the rail's paths is up, with packets as large as both of its ends take.
    pub(super) has_full_path: bool,
}

/// Rounds count only while the link is up. They stand in for time, so that a process which was
/// stopped for a while does not take that for silence.
pub(super) struct Proof {
    /// A neighbour answered a full-size ping just before the XDP program was attached.
    has_baseline: bool,
    enough: u32,
    rounds: u32,
    /// By [`Probe`].
    answers: [u32; 4],
    /// Rounds in which frames had been redirected and none had arrived.
    undelivered: u32,
    is_proven: bool,
}

impl Proof {
    pub(super) fn new(is_zero_copy: bool, has_baseline: bool) -> Self {
        let enough = if is_zero_copy { ENOUGH.0 } else { ENOUGH.1 };
        Self { has_baseline, enough, rounds: 0, answers: [0; 4], undelivered: 0, is_proven: false }
    }

    /// Whether full-size frames have gone both ways.
    pub(super) fn is_proven(&self) -> bool {
        self.is_proven
    }

    pub(super) fn on_answer(&mut self, probe: Probe) {
        self.answers[probe as usize] = self.answers[probe as usize].saturating_add(1);
    }

    pub(super) fn next_round(&mut self, evidence: Evidence) -> Verdict {
        let Evidence { program_received, program_redirected, worker_received, has_full_path } =
            evidence;
        let [small, full, xdp_small, xdp_full] = self.answers;
        self.rounds = self.rounds.saturating_add(1);
        self.undelivered += u32::from(program_redirected && !worker_received);
        self.is_proven |= xdp_full > 0 || has_full_path && worker_received;
        let is_silent = self.has_baseline && !program_received;
        let lacks = |control: u32, test: u32| control >= self.enough && test == 0;
        match () {
            () if self.undelivered >= self.enough => Verdict::Failed(Fault::Redirect),
            () if self.is_proven && worker_received => Verdict::Passed,
            () if self.is_proven => Verdict::Open,
            () if lacks(small, xdp_small) || lacks(full, xdp_full) => {
                Verdict::Failed(Fault::Transmit)
            }
            () if lacks(small, full) && self.has_baseline => Verdict::Failed(Fault::LargeFrames),
            () if lacks(small, full) => Verdict::Suspect(Fault::LargeFrames),
            () if is_silent && self.rounds >= LONG_SILENCE => Verdict::Failed(Fault::Silence),
            () if is_silent && self.rounds >= self.enough => Verdict::Suspect(Fault::Silence),
            () => Verdict::Open,
        }
    }

    /// The probes to send in this round.
    pub(super) fn probes(&self) -> &'static [Probe] {
        match self.answers[Probe::KernelSmall as usize] {
            // More answers would tell nothing new.
            small if self.is_proven || small > 2 * self.enough => &[],
            0 if !self.has_baseline => &[Probe::KernelSmall],
            _ => &Probe::ALL,
        }
    }

    /// The pause until the next round.
    pub(super) fn pause(&self) -> Duration {
        let is_near = self.probes().len() > 1 && self.rounds < LONG_SILENCE || self.undelivered > 0;
        if is_near || self.rounds < FIRST_ROUNDS { FAST } else { SLOW }
    }
}

#[cfg(test)]
mod tests {
    use Probe::{KernelFull, KernelSmall, XdpFull, XdpSmall};

    use super::*;

    const HEARD: Evidence = Evidence {
        program_received: true,
        program_redirected: false,
        worker_received: false,
        has_full_path: false,
    };

    /// Runs a proof of zero-copy mode on a network that answers these probes, and returns each
    /// change of verdict with its round.
    fn run(
        has_baseline: bool,
        answered: &[Probe],
        evidence: Evidence,
    ) -> (Proof, Vec<(u32, Verdict)>) {
        let (mut proof, mut changes) = (Proof::new(true, has_baseline), Vec::new());
        for round in 1..=1000 {
            let verdict = proof.next_round(evidence);
            if verdict != changes.last().map_or(Verdict::Open, |&(_, last)| last) {
                changes.push((round, verdict));
            }
            proof
                .probes()
                .iter()
                .filter(|probe| answered.contains(probe))
                .for_each(|&probe| proof.on_answer(probe));
        }
        (proof, changes)
    }

    #[test]
    fn one_full_size_answer_through_af_xdp_is_proof_and_ends_the_probes() {
        let (proof, changes) = run(true, &[XdpFull], HEARD);
        assert!(proof.is_proven() && proof.probes().is_empty() && changes.is_empty());
        let delivered = Evidence { program_redirected: true, worker_received: true, ..HEARD };
        assert_eq!(run(true, &[XdpFull], delivered).1, [(2, Verdict::Passed)]);
    }

    #[test]
    fn a_full_path_is_proof_where_pings_are_blocked() {
        let evidence = Evidence { worker_received: true, has_full_path: true, ..HEARD };
        assert_eq!(run(true, &[], evidence).1, [(1, Verdict::Passed)]);
    }

    #[test]
    fn neighbours_that_are_down_or_block_pings_are_no_fault() {
        for (has_baseline, evidence) in [(false, Evidence::default()), (true, HEARD)] {
            let (proof, changes) = run(has_baseline, &[], evidence);
            assert!(!proof.is_proven() && changes.is_empty() && proof.pause() == SLOW);
        }
    }

    #[test]
    fn lost_large_frames_are_a_fault_if_they_got_through_before_and_else_a_suspicion() {
        let small = [KernelSmall, XdpSmall];
        assert_eq!(run(true, &small, HEARD).1, [(31, Verdict::Failed(Fault::LargeFrames))]);
        let (proof, changes) = run(false, &small, HEARD);
        assert_eq!(changes, [(31, Verdict::Suspect(Fault::LargeFrames))]);
        assert!(proof.probes().is_empty());
    }

    #[test]
    fn frames_of_either_size_that_only_af_xdp_loses_are_a_fault() {
        for answered in [&[KernelSmall][..], &[KernelSmall, KernelFull, XdpSmall]] {
            let changes = run(false, answered, HEARD).1;
            assert!(
                matches!(changes[..], [(31 | 32, Verdict::Failed(Fault::Transmit))]),
                "{changes:?}"
            );
        }
    }

    #[test]
    fn silence_is_a_fault_only_once_spanning_tree_cannot_explain_it() {
        assert_eq!(
            run(true, &[], Evidence::default()).1,
            [(30, Verdict::Suspect(Fault::Silence)), (450, Verdict::Failed(Fault::Silence))]
        );
    }

    #[test]
    fn redirected_frames_that_never_arrive_are_a_fault_although_pings_work() {
        let evidence = Evidence { program_redirected: true, ..HEARD };
        assert_eq!(run(true, &Probe::ALL, evidence).1, [(30, Verdict::Failed(Fault::Redirect))]);
    }
}
