//! Validates the mode, zero-copy or copy, in which an `xdp` rail has opened: decides whether frames
//! really flow. This module has no I/O.
//!
//! Validation goes in rounds, each of which may ping a neighbour. A peer that is down looks just
//! like a driver that drops everything, so silence alone proves nothing. Each [`ModeFault`]
//! therefore rests on a comparison: one kind of frame gets through, and a similar kind does not.

use std::time::Duration;

use senic_nic::Probe;

/// The pause between rounds at the start, and while an outcome is likely to come soon.
const FAST_INTERVAL: Duration = Duration::from_millis(100);
/// The pause between rounds at other times.
const SLOW_INTERVAL: Duration = Duration::from_secs(1);

/// How many rounds at the start are fast in any case.
const INITIAL_FAST_ROUNDS: u32 = 20;

/// The number of rounds in which a fault must show before it is reported, in zero-copy mode.
const ZERO_COPY_FAULT_ROUNDS: u32 = 30;

/// The number of rounds in which a fault must show in copy mode. This is larger because the
/// neighbour may have the same fault, and be falling back from zero-copy mode itself.
const COPY_FAULT_ROUNDS: u32 = 100;

/// After this many rounds, a switch no longer explains silence. Spanning tree blocks a port for 30
/// s after a link reset.
const LONG_SILENCE_ROUNDS: u32 = 450;

/// The symptom by which a mode fails its validation.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
pub(super) enum ModeFault {
    #[error("no frame has come in, although a neighbour answered just before")]
    Silence,
    #[error("small pings are answered and full-size ones are not")]
    LargeFrames,
    #[error("pings that the kernel sends are answered and those that AF_XDP sends are not")]
    Transmit,
    #[error("frames that the XDP program sends to AF_XDP do not arrive there")]
    Redirect,
}

/// The state of a validation after a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// Nothing is decided yet.
    Pending,
    /// Either the mode or the network is at fault. Only trying another mode would tell which.
    Inconclusive(ModeFault),
    /// The mode is at fault.
    Failed(ModeFault),
    /// Full-size frames have gone both ways, and the workers receive frames through AF_XDP.
    Passed,
}

/// What is known at the start of a round, beyond the answers to probes.
#[derive(Clone, Copy, Default)]
pub(super) struct Observations {
    /// The XDP program has seen any frame.
    pub(super) program_received: bool,
    /// The XDP program has sent a frame to an AF_XDP socket.
    pub(super) program_redirected: bool,
    /// A worker has had a frame from an AF_XDP socket.
    pub(super) worker_received: bool,
    /// One of the rail's paths is up, with packets as large as both of its ends take.
    pub(super) has_full_size_path: bool,
}

/// The validation of one mode on one rail.
///
/// Time is counted in rounds, and rounds run only while the link is up. So a daemon that was
/// stopped for a while does not mistake that time for silence.
pub(super) struct ModeValidation {
    /// A neighbour answered a full-size ping just before the XDP program was attached.
    has_baseline: bool,
    /// The number of rounds in which a fault must show before it is reported.
    fault_rounds: u32,
    /// How many rounds have run.
    rounds: u32,
    /// How many answers each kind of ping has had, indexed by [`Probe`].
    answers: [u32; 4],
    /// How many rounds found that the XDP program had redirected frames and no worker had got any.
    undelivered_rounds: u32,
    /// Full-size frames have gone both ways.
    is_proven: bool,
}

impl ModeValidation {
    pub(super) fn new(is_zero_copy: bool, has_baseline: bool) -> Self {
        let fault_rounds = if is_zero_copy { ZERO_COPY_FAULT_ROUNDS } else { COPY_FAULT_ROUNDS };
        Self {
            has_baseline,
            fault_rounds,
            rounds: 0,
            answers: [0; 4],
            undelivered_rounds: 0,
            is_proven: false,
        }
    }

    /// Whether full-size frames have gone both ways.
    pub(super) fn is_proven(&self) -> bool {
        self.is_proven
    }

    pub(super) fn on_answer(&mut self, probe: Probe) {
        self.answers[probe as usize] = self.answers[probe as usize].saturating_add(1);
    }

    /// Counts a round, and judges the mode by everything that has been seen so far.
    pub(super) fn next_round(&mut self, observations: Observations) -> Outcome {
        let Observations {
            program_received,
            program_redirected,
            worker_received,
            has_full_size_path,
        } = observations;
        let [small, full, xdp_small, xdp_full] = self.answers;
        self.rounds = self.rounds.saturating_add(1);
        self.undelivered_rounds += u32::from(program_redirected && !worker_received);
        self.is_proven |= xdp_full > 0 || has_full_size_path && worker_received;
        let is_silent = self.has_baseline && !program_received;
        // Whether one kind of ping is answered steadily, and the kind under test never.
        let only_first_answered =
            |reference: u32, test: u32| reference >= self.fault_rounds && test == 0;
        match () {
            () if self.undelivered_rounds >= self.fault_rounds => {
                Outcome::Failed(ModeFault::Redirect)
            }
            () if self.is_proven && worker_received => Outcome::Passed,
            () if self.is_proven => Outcome::Pending,
            () if only_first_answered(small, xdp_small) || only_first_answered(full, xdp_full) => {
                Outcome::Failed(ModeFault::Transmit)
            }
            () if only_first_answered(small, full) && self.has_baseline => {
                Outcome::Failed(ModeFault::LargeFrames)
            }
            () if only_first_answered(small, full) => Outcome::Inconclusive(ModeFault::LargeFrames),
            () if is_silent && self.rounds >= LONG_SILENCE_ROUNDS => {
                Outcome::Failed(ModeFault::Silence)
            }
            () if is_silent && self.rounds >= self.fault_rounds => {
                Outcome::Inconclusive(ModeFault::Silence)
            }
            () => Outcome::Pending,
        }
    }

    /// The probes to send in this round.
    pub(super) fn probes(&self) -> &'static [Probe] {
        match self.answers[Probe::KernelSmall as usize] {
            // More answers would tell nothing new.
            small if self.is_proven || small > 2 * self.fault_rounds => &[],
            0 if !self.has_baseline => &[Probe::KernelSmall],
            _ => &Probe::ALL,
        }
    }

    /// The pause until the next round.
    pub(super) fn pause(&self) -> Duration {
        let expects_outcome = self.probes().len() > 1 && self.rounds < LONG_SILENCE_ROUNDS
            || self.undelivered_rounds > 0;
        if expects_outcome || self.rounds < INITIAL_FAST_ROUNDS {
            FAST_INTERVAL
        } else {
            SLOW_INTERVAL
        }
    }
}

#[cfg(test)]
mod tests {
    use Probe::{KernelFull, KernelSmall, XdpFull, XdpSmall};

    use super::*;

    const PROGRAM_RECEIVED: Observations = Observations {
        program_received: true,
        program_redirected: false,
        worker_received: false,
        has_full_size_path: false,
    };

    /// Validates zero-copy mode on a network that answers only the `answered` probes. Returns the
    /// final state, and each change of outcome with its round.
    fn run(
        has_baseline: bool,
        answered: &[Probe],
        observations: Observations,
    ) -> (ModeValidation, Vec<(u32, Outcome)>) {
        let (mut validation, mut changes) = (ModeValidation::new(true, has_baseline), Vec::new());
        for round in 1..=1000 {
            let outcome = validation.next_round(observations);
            if outcome != changes.last().map_or(Outcome::Pending, |&(_, last)| last) {
                changes.push((round, outcome));
            }
            validation
                .probes()
                .iter()
                .filter(|probe| answered.contains(probe))
                .for_each(|&probe| validation.on_answer(probe));
        }
        (validation, changes)
    }

    #[test]
    fn one_full_size_answer_through_af_xdp_proves_the_mode_and_ends_the_probes() {
        let (validation, changes) = run(true, &[XdpFull], PROGRAM_RECEIVED);
        assert!(validation.is_proven() && validation.probes().is_empty() && changes.is_empty());
        let delivered =
            Observations { program_redirected: true, worker_received: true, ..PROGRAM_RECEIVED };
        assert_eq!(run(true, &[XdpFull], delivered).1, [(2, Outcome::Passed)]);
    }

    #[test]
    fn a_full_size_path_proves_the_mode_where_pings_are_blocked() {
        let observations =
            Observations { worker_received: true, has_full_size_path: true, ..PROGRAM_RECEIVED };
        assert_eq!(run(true, &[], observations).1, [(1, Outcome::Passed)]);
    }

    #[test]
    fn neighbours_that_are_down_or_block_pings_are_no_fault() {
        for (has_baseline, observations) in
            [(false, Observations::default()), (true, PROGRAM_RECEIVED)]
        {
            let (validation, changes) = run(has_baseline, &[], observations);
            assert!(
                !validation.is_proven()
                    && changes.is_empty()
                    && validation.pause() == SLOW_INTERVAL
            );
        }
    }

    #[test]
    fn lost_large_frames_are_a_fault_if_they_got_through_before_and_else_inconclusive() {
        let small = [KernelSmall, XdpSmall];
        assert_eq!(
            run(true, &small, PROGRAM_RECEIVED).1,
            [(31, Outcome::Failed(ModeFault::LargeFrames))]
        );
        let (validation, changes) = run(false, &small, PROGRAM_RECEIVED);
        assert_eq!(changes, [(31, Outcome::Inconclusive(ModeFault::LargeFrames))]);
        assert!(validation.probes().is_empty());
    }

    #[test]
    fn frames_of_either_size_that_only_af_xdp_loses_are_a_fault() {
        for answered in [&[KernelSmall][..], &[KernelSmall, KernelFull, XdpSmall]] {
            let changes = run(false, answered, PROGRAM_RECEIVED).1;
            assert!(
                matches!(changes[..], [(31 | 32, Outcome::Failed(ModeFault::Transmit))]),
                "{changes:?}"
            );
        }
    }

    #[test]
    fn silence_is_a_fault_only_once_spanning_tree_cannot_explain_it() {
        assert_eq!(
            run(true, &[], Observations::default()).1,
            [
                (30, Outcome::Inconclusive(ModeFault::Silence)),
                (450, Outcome::Failed(ModeFault::Silence))
            ]
        );
    }

    #[test]
    fn redirected_frames_that_never_arrive_are_a_fault_although_pings_work() {
        let observations = Observations { program_redirected: true, ..PROGRAM_RECEIVED };
        assert_eq!(
            run(true, &Probe::ALL, observations).1,
            [(30, Outcome::Failed(ModeFault::Redirect))]
        );
    }
}
