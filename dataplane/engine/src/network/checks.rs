//! Checks the open rails for faults and changes that their drivers do not report, and closes a rail
//! where reopening it helps.

use std::time::Duration;

use senic_config::Config;
use senic_transport::{Count, Counts, Instant};
use senic_wire::RailId;
use tracing::warn;

use super::Network;
use super::follow::Retry;
use super::offload::Totals;
use super::prober::Prober;
use super::rail::{BackendState, RailKey, RailState, SEGMENTATION_FAULT};
use super::validation::{Observations, Outcome};
use super::xdp::{OpenContext, XdpUnavailable, restore};
use crate::messages::ToWorker;

/// How often to poll for the changes that netlink does not announce: a change to a NIC's queues, a
/// DPDK device's reset, or a BPF program that has been detached.
const POLL_EVERY: Duration = Duration::from_millis(500);

/// What the checks need to know of a rail's paths.
pub(crate) trait RailPaths {
    /// The sum of the counters of every path that the rail has had since the engine started.
    fn totals(&self, rail: &RailKey) -> Counts;
    /// Whether one of the rail's paths is up, with packets as large as both of its ends take.
    fn has_full_size_path(&self, rail: &RailKey) -> bool;
}

impl Network {
    /// Runs the checks that are due. Returns whether they have closed a rail, which
    /// [`open_absent`](Self::open_absent) then reopens.
    pub(crate) fn check_rails(
        &mut self,
        now: Instant,
        config: &Config,
        paths: &impl RailPaths,
    ) -> bool {
        let is_poll_due = self.poll_at <= now;
        if is_poll_due {
            self.poll_at = now + POLL_EVERY;
        }
        let mut closed = is_poll_due && self.restore_tc() | self.restore_xdp();
        let was_taking_over = self.is_taking_over();
        for id in Vec::from_iter(self.ids()) {
            self.check_offload(now, id, paths);
            let needs_reopening =
                is_poll_due && self.rails[id.0].as_ref().is_some_and(RailState::needs_reopening);
            if needs_reopening || self.check_mode(now, id, paths) {
                self.close(id);
                closed = true;
            } else if self.check_fallback(now, id, config) {
                // The transport never sees the rail closed, so its paths go on.
                self.close(id);
                self.open_absent(now, config);
                closed = true;
            }
        }
        if was_taking_over {
            self.release_unwanted_xdp(config);
            self.release_unwanted_tc(config);
        }
        closed
    }

    /// Attaches the XDP program again where somebody has detached it. If that fails, the rail is closed
    /// and its device dropped, so that it reopens as a new one would. Returns whether any was closed.
    fn restore_xdp(&mut self) -> bool {
        let mut closed = false;
        for id in Vec::from_iter(self.ids()) {
            if let (Some(RailState { backend: BackendState::Xdp(xdp), interface, .. }), Ok(program)) =
                (&mut self.rails[id.0], self.filter.program())
                && !restore(
                    &mut xdp.control.device,
                    (&interface.interface, interface.link.index),
                    &self.netlink,
                    program,
                )
            {
                self.close(id);
                closed = true;
            }
        }
        self.filter
            .program()
            .into_iter()
            .for_each(|program| self.xdp.restore_idle(&self.netlink, program));
        closed
    }

    /// When to call [`check_rails`](Self::check_rails) next.
    pub(crate) fn check_at(&self) -> Instant {
        let due = |state: &RailState| match &state.backend {
            BackendState::Xdp(xdp) => {
                xdp.prober.as_ref().map_or(Instant::NEVER, |prober| prober.due)
            }
            BackendState::Udp(udp) => {
                udp.retry.map_or(Instant::NEVER, |retry| retry.at).min(udp.offload.due)
            }
            BackendState::Dpdk(_) | BackendState::Tcp => Instant::NEVER,
        };
        self.rails.iter().flatten().map(due).fold(self.poll_at, Instant::min)
    }

    /// Runs the next round of an `xdp` rail's mode validation, if that is due. Returns whether the
    /// rail must be reopened in another mode.
    fn check_mode(&mut self, now: Instant, id: RailId, paths: &impl RailPaths) -> bool {
        let Some(state) = &mut self.rails[id.0] else { return false };
        let key = state.key();
        let RailState { backend: BackendState::Xdp(xdp), interface, setup, hop_macs, .. } = state
        else {
            return false;
        };
        let is_zero_copy = xdp.control.is_zero_copy();
        // Validation starts over when the link goes down, since the driver then sets its queues up
        // again. It also starts over when its baseline has expired.
        if xdp.prober.as_ref().map_or(!interface.link.running, |prober| prober.is_outdated(now)) {
            xdp.prober = Some(Prober::new(now, is_zero_copy, None));
        }
        let Some(prober) = xdp.prober.as_mut().filter(|prober| prober.due <= now) else {
            return false;
        };
        prober.due = now + prober.validation.pause();
        let (true, Ok(program)) = (interface.link.running, self.filter.program()) else {
            return false;
        };

        prober.read_answers();
        let activity = program.activity(interface.link.index);
        let outcome = prober.validation.next_round(Observations {
            program_received: activity.has_received,
            program_redirected: activity.has_redirected,
            worker_received: xdp.control.has_received(),
            has_full_size_path: paths.has_full_size_path(&key),
        });
        if self.xdp.modes(interface).on_outcome(is_zero_copy, outcome) {
            return true;
        }
        if outcome == Outcome::Passed {
            xdp.prober = None;
        } else if !prober.validation.probes().is_empty() {
            for frame in prober.probe(interface, hop_macs).into_iter().flatten() {
                self.runtime.send_to_worker(setup.workers[0], ToWorker::SendFrame(id, frame));
            }
        }
        false
    }

    /// Tries XDP again, if that is due, for a rail that fell back to UDP because its NIC was in
    /// use. Returns whether the NIC is free now, so that the rail should be reopened.
    fn check_fallback(&mut self, now: Instant, id: RailId, config: &Config) -> bool {
        let Some(RailState { backend: BackendState::Udp(udp), entry, interface, .. }) =
            &mut self.rails[id.0]
        else {
            return false;
        };
        let (Some(retry), Ok(program)) =
            (udp.retry.take_if(|retry| retry.at <= now), self.filter.program())
        else {
            return false;
        };
        let context =
            OpenContext { now, entry, interface, config, netlink: &self.netlink, is_retry: true };
        match self.xdp.prepare(context, program) {
            Ok(()) => return true,
            Err(XdpUnavailable::NoZeroCopy) => (udp.fallback, udp.awaits_xdp) = (None, false),
            Err(unavailable) => {
                if udp.awaits_xdp && !(unavailable.is_temporary() && retry.is_early()) {
                    warn!("rail {}: using udp and not xdp: {unavailable}", interface.interface);
                    udp.awaits_xdp = false;
                }
                udp.retry = unavailable.is_temporary().then(|| Retry::after(now, Some(retry)));
                udp.fallback = Some(unavailable.to_string());
            }
        }
        false
    }

    /// Updates a `udp` rail's check of its segmentation offload, if that is due, and switches the
    /// offload on or off as the check says.
    fn check_offload(&mut self, now: Instant, id: RailId, paths: &impl RailPaths) {
        let Some(state) = &mut self.rails[id.0] else { return };
        let key = state.key();
        let BackendState::Udp(udp) = &mut state.backend else { return };
        if udp.offload.due > now {
            return;
        }
        let (counts, segmented) = (paths.totals(&key), udp.segmentation.bytes());
        udp.offload.update(
            now,
            Totals { acked: counts[Count::AckedBytes], lost: counts[Count::LostBytes], segmented },
        );
        udp.segmentation.set_enabled(udp.offload.is_enabled());
        if udp.offload.has_failed() {
            warn!("rail {}: {SEGMENTATION_FAULT}", key.0);
        }
    }
}
