//! Which of XDP's modes have failed on a NIC, and so which one to try next. The order is zero-copy
//! mode, copy mode, and then no XDP. This module has no I/O.

use super::validation::{ModeFault, Outcome};

/// What validation has found out about the modes of one NIC at one MTU.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct ModeHistory {
    zero_copy: ZeroCopy,
    /// Why the NIC is not to use XDP at all. `None` while XDP may be tried.
    xdp_failure: Option<String>,
}

/// What is known of a NIC's zero-copy mode.
#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
enum ZeroCopy {
    /// No fault has been seen.
    #[default]
    NoFault,
    /// Validation was inconclusive, so copy mode is being tried to see whether the fault goes away.
    Comparing(ModeFault),
    /// Copy mode was no better, so the network is to blame and zero-copy mode is used again.
    NetworkAtFault,
    /// Zero-copy mode is at fault. It is not tried again at this MTU, unless a reload finds the rail
    /// absent.
    Failed(ModeFault),
}

impl ModeHistory {
    /// Why the NIC is not to use zero-copy mode.
    pub(super) fn zero_copy_failure(&self) -> Option<String> {
        let (ZeroCopy::Comparing(fault) | ZeroCopy::Failed(fault)) = self.zero_copy else {
            return None;
        };
        Some(format!("in zero-copy mode, {fault}"))
    }

    pub(super) fn xdp_failure(&self) -> Option<&str> {
        self.xdp_failure.as_deref()
    }

    /// Rules out XDP in any mode.
    pub(super) fn rule_out_xdp(&mut self, reason: String) {
        self.xdp_failure = Some(reason);
    }

    /// Records the outcome of validating the mode that is in use. Returns whether the rail must be
    /// reopened in another mode.
    pub(super) fn on_outcome(&mut self, is_zero_copy: bool, outcome: Outcome) -> bool {
        match (is_zero_copy, self.zero_copy, outcome) {
            (true, _, Outcome::Failed(fault)) => self.zero_copy = ZeroCopy::Failed(fault),
            (false, _, Outcome::Failed(fault)) => {
                self.rule_out_xdp(format!("in copy mode, {fault}"))
            }
            (true, ZeroCopy::NoFault, Outcome::Inconclusive(fault)) => {
                self.zero_copy = ZeroCopy::Comparing(fault)
            }
            (false, ZeroCopy::Comparing(_), Outcome::Inconclusive(_)) => {
                self.zero_copy = ZeroCopy::NetworkAtFault
            }
            (false, ZeroCopy::Comparing(fault), Outcome::Passed) => {
                self.zero_copy = ZeroCopy::Failed(fault);
                return false;
            }
            _ => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INCONCLUSIVE: Outcome = Outcome::Inconclusive(ModeFault::Silence);
    const FAILED: Outcome = Outcome::Failed(ModeFault::Transmit);

    /// The mode that a NIC with zero-copy support is in after each of these outcomes.
    fn modes_after(outcomes: &[Outcome]) -> Vec<&'static str> {
        let (mut modes, mut mode) = (ModeHistory::default(), "zero-copy");
        let next = |&outcome| {
            if modes.on_outcome(mode == "zero-copy", outcome) {
                mode = match (modes.xdp_failure(), modes.zero_copy_failure()) {
                    (Some(_), _) => "udp",
                    (None, Some(_)) => "copy",
                    (None, None) => "zero-copy",
                };
            }
            mode
        };
        outcomes.iter().map(next).collect()
    }

    #[test]
    fn each_failure_falls_back_by_one_mode() {
        assert_eq!(
            modes_after(&[Outcome::Pending, FAILED, INCONCLUSIVE, FAILED]),
            ["zero-copy", "copy", "copy", "udp"]
        );
    }

    #[test]
    fn inconclusive_zero_copy_stays_off_if_copy_mode_works() {
        assert_eq!(modes_after(&[INCONCLUSIVE, Outcome::Passed, INCONCLUSIVE]), ["copy"; 3]);
    }

    #[test]
    fn inconclusive_zero_copy_is_restored_if_copy_mode_is_no_better() {
        assert_eq!(
            modes_after(&[INCONCLUSIVE, INCONCLUSIVE, INCONCLUSIVE, FAILED]),
            ["copy", "zero-copy", "zero-copy", "copy"]
        );
    }
}
