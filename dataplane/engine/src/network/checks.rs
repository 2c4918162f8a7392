//! Watches the open rails for what their drivers do not report, and opens them anew where that helps.

use std::collections::HashMap;
use std::time::Duration;

use senic_config::Config;
use senic_transport::{Count, Counts, Instant};
use senic_wire::RailId;
use tracing::warn;

use super::Network;
use super::follow::Retry;
use super::offload::Totals;
use super::prober::Prober;
use super::proof::{Evidence, Verdict};
use super::rail::{Driver, RailKey, RailState, SEGMENTATION_FAULT};
use super::xdp::{Opening, Refusal};
use crate::messages::ToWorker;

/// How often to look for changes that come with no notice: of a NIC's queues, or a DPDK device's reset.
const POLL_EVERY: Duration = Duration::from_secs(1);

/// What the checks need to know of a rail's paths.
pub(crate) trait RailPaths {
    /// Since the start, of all the paths that the rail has had.
    fn totals(&self, rail: &RailKey) -> Counts;
    /// Whether a path is up, with packets as large as both of its ends take.
    fn has_full_path(&self, rail: &RailKey) -> bool;
}

impl Network {
    /// Runs the checks that are due. Returns whether that has closed a rail, which
    /// [`open_absent`](Self::open_absent) then opens anew.
    pub(crate) fn check_rails(
        &mut self,
        now: Instant,
        config: &Config,
        paths: &impl RailPaths,
    ) -> bool {
        let polls = self.poll_at <= now;
        if polls {
            self.poll_at = now + POLL_EVERY;
        }
        let mut closed = false;
        for id in Vec::from_iter(self.ids()) {
            self.check_offload(now, id, paths);
            let is_stale = polls && self.rails[id.0].as_ref().is_some_and(RailState::is_stale);
            if is_stale || self.check_mode(now, id, paths) || self.check_fallback(now, id, config) {
                self.close(id);
                closed = true;
            }
        }
        closed
    }

    /// When to call that again.
    pub(crate) fn check_at(&self) -> Instant {
        let due = |state: &RailState| match &state.driver {
            Driver::Xdp(xdp) => xdp.prober.as_ref().map_or(Instant::NEVER, |prober| prober.due),
            Driver::Udp(udp) => {
                udp.retry.map_or(Instant::NEVER, |retry| retry.at).min(udp.offload.due)
            }
            Driver::Dpdk(_) | Driver::Tcp => Instant::NEVER,
        };
        self.rails.iter().flatten().map(due).fold(self.poll_at, Instant::min)
    }

    /// Takes an `xdp` rail's proof one round further. Returns whether the rail needs another mode.
    fn check_mode(&mut self, now: Instant, id: RailId, paths: &impl RailPaths) -> bool {
        let Some(state) = &mut self.rails[id.0] else { return false };
        let place = state.place();
        let RailState { driver: Driver::Xdp(xdp), site, setup, hops, macs, .. } = state else {
            return false;
        };
        let is_zero_copy = xdp.control.is_zero_copy();
        // A driver sets its queues up anew with the link, so the proof starts over.
        if xdp.prober.as_ref().map_or(!site.link.running, |prober| prober.is_outdated(now)) {
            xdp.prober = Some(Prober::new(now, is_zero_copy, None));
        }
        let Some(prober) = xdp.prober.as_mut().filter(|prober| prober.due <= now) else {
            return false;
        };
        prober.due = now + prober.proof.pause();
        let (true, Ok(program)) = (site.link.running, self.filter.program()) else { return false };

        prober.read_answers();
        let activity = program.activity(site.link.index);
        let verdict = prober.proof.next_round(Evidence {
            program_received: activity.has_received,
            program_redirected: activity.has_redirected,
            worker_received: xdp.control.has_received(),
            has_full_path: paths.has_full_path(&place),
        });
        if self.xdp.modes(site).on_verdict(is_zero_copy, verdict) {
            return true;
        }
        if verdict == Verdict::Passed {
            xdp.prober = None;
        } else if !prober.proof.probes().is_empty() {
            let known = macs.iter().flat_map(|(_, macs)| macs);
            let neighbours =
                HashMap::from_iter(known.filter_map(|(to, &mac)| Some((*hops.get(to)?, mac))));
            for frame in prober.probe(site, &neighbours).into_iter().flatten() {
                self.runtime.send_to_worker(setup.workers[0], ToWorker::SendFrame(id, frame));
            }
        }
        false
    }

    /// Tries XDP again for a rail that has found its NIC taken. Returns whether the NIC is free now.
    fn check_fallback(&mut self, now: Instant, id: RailId, config: &Config) -> bool {
        let Some(RailState { driver: Driver::Udp(udp), entry, site, .. }) = &mut self.rails[id.0]
        else {
            return false;
        };
        let (Some(retry), Ok(program)) =
            (udp.retry.take_if(|retry| retry.at <= now), self.filter.program())
        else {
            return false;
        };
        let opening = Opening { now, entry, site, config, netlink: &self.netlink, is_retry: true };
        match self.xdp.prepare(opening, program) {
            Ok(()) => return true,
            Err(refusal) => {
                udp.retry = (!matches!(refusal, Refusal::Lasting(_)))
                    .then(|| Retry::after(now, Some(retry)));
                udp.fallback = Some(refusal.to_string());
            }
        }
        false
    }

    fn check_offload(&mut self, now: Instant, id: RailId, paths: &impl RailPaths) {
        let Some(state) = &mut self.rails[id.0] else { return };
        let place = state.place();
        let Driver::Udp(udp) = &mut state.driver else { return };
        if udp.offload.due > now {
            return;
        }
        let (counts, segmented) = (paths.totals(&place), udp.segmentation.bytes());
        udp.offload.look(
            now,
            Totals { acked: counts[Count::AckedBytes], lost: counts[Count::LostBytes], segmented },
        );
        udp.segmentation.set_enabled(udp.offload.is_enabled());
        if udp.offload.has_failed() {
            warn!("rail {}: {SEGMENTATION_FAULT}", place.0);
        }
    }
}
