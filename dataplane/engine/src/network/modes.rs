//! Which of XDP's modes have failed on a NIC, and so which one to try next. It has no I/O.

use super::proof::{Fault, Verdict};

#[derive(Default)]
pub(super) struct Modes {
    zero_copy: ZeroCopy,
    /// Why the NIC is not to have XDP at all.
    xdp_failure: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ZeroCopy {
    #[default]
    Trusted,
    /// Copy mode is tried, to see whether the fault goes away.
    Suspected(Fault),
    /// Copy mode had the same fault, so the network is to blame.
    Cleared,
    Failed(Fault),
}

impl Modes {
    /// Why the NIC is not to use zero-copy mode.
    pub(super) fn zero_copy_failure(&self) -> Option<String> {
        let (ZeroCopy::Suspected(fault) | ZeroCopy::Failed(fault)) = self.zero_copy else {
            return None;
        };
        Some(format!("in zero-copy mode, {fault}"))
    }

    pub(super) fn xdp_failure(&self) -> Option<&str> {
        self.xdp_failure.as_deref()
    }

    pub(super) fn give_up(&mut self, reason: String) {
        self.xdp_failure = Some(reason);
    }

    /// Takes a verdict on the mode that is in use. Returns whether the rail must be opened anew.
    pub(super) fn on_verdict(&mut self, is_zero_copy: bool, verdict: Verdict) -> bool {
        match (is_zero_copy, self.zero_copy, verdict) {
            (true, _, Verdict::Failed(fault)) => self.zero_copy = ZeroCopy::Failed(fault),
            (false, _, Verdict::Failed(fault)) => self.give_up(format!("in copy mode, {fault}")),
            (true, ZeroCopy::Trusted, Verdict::Suspect(fault)) => {
                self.zero_copy = ZeroCopy::Suspected(fault)
            }
            (false, ZeroCopy::Suspected(_), Verdict::Suspect(_)) => {
                self.zero_copy = ZeroCopy::Cleared
            }
            (false, ZeroCopy::Suspected(fault), Verdict::Passed) => {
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

    const SUSPECT: Verdict = Verdict::Suspect(Fault::Silence);
    const FAILED: Verdict = Verdict::Failed(Fault::Transmit);

    /// The mode that a NIC with zero-copy is in after each of these verdicts.
    fn modes_after(verdicts: &[Verdict]) -> Vec<&'static str> {
        let (mut modes, mut mode) = (Modes::default(), "zero-copy");
        let next = |&verdict| {
            if modes.on_verdict(mode == "zero-copy", verdict) {
                mode = match (modes.xdp_failure(), modes.zero_copy_failure()) {
                    (Some(_), _) => "udp",
                    (None, Some(_)) => "copy",
                    (None, None) => "zero-copy",
                };
            }
            mode
        };
        verdicts.iter().map(next).collect()
    }

    #[test]
    fn each_failure_steps_down_once() {
        assert_eq!(
            modes_after(&[Verdict::Open, FAILED, SUSPECT, FAILED]),
            ["zero-copy", "copy", "copy", "udp"]
        );
    }

    #[test]
    fn a_suspicion_stands_if_copy_mode_works() {
        assert_eq!(modes_after(&[SUSPECT, Verdict::Passed, SUSPECT]), ["copy"; 3]);
    }

    #[test]
    fn a_suspicion_is_dropped_for_good_if_copy_mode_is_no_better() {
        assert_eq!(
            modes_after(&[SUSPECT, SUSPECT, SUSPECT, FAILED]),
            ["copy", "zero-copy", "zero-copy", "copy"]
        );
    }
}
