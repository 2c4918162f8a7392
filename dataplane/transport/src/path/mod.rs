//! A path: one route to a peer that is in use, with its own keys, packet numbers, round-trip time
//! and congestion window.
//!
//! A path belongs to one worker. It knows nothing of channels but their ids: it carries their
//! frames, and reports whether those were acknowledged or lost.

mod acks;
mod competition;
mod congestion;
mod flight;
mod health;
mod load;
mod min_rtt;
mod mtu;
mod pacer;
mod queue_limit;
mod round;
mod rtt;
mod send;
mod shallow_buffer;
mod stats;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) use acks::AckUrgency;
pub use load::Load;
pub(crate) use send::Sealing;
use senic_keymgr::{KeyPair, Keyring};
use senic_wire::{Ack, ChannelId, DropReason, Header, Kind, PacketNumber};
pub use stats::{Count, Counts, PathState, PathStats};

use self::acks::AckTracker;
use self::congestion::CongestionController;
use self::flight::InFlight;
use self::health::Health;
use self::mtu::MtuDiscovery;
use self::pacer::Pacer;
use self::rtt::Rtt;
use crate::association::Association;
use crate::channel::{Outcome, SentFrames};
use crate::metrics::{HealthState, PathIndex};
use crate::{Instant, PeerId, Route};

/// How long after a key change the previous keys still open packets.
const KEY_OVERLAP: Duration = Duration::from_secs(3);

/// How many of its latest probes a path that is down keeps in flight. An acknowledgement of any of
/// them brings the path up.
const MAX_PROBES_IN_FLIGHT: usize = 8;

/// Where a path reports what it finds out.
pub(crate) trait PathOutput {
    /// Tells a channel's owner what became of frames that the path sent for it.
    fn outcome(&mut self, channel: ChannelId, frames: SentFrames, outcome: Outcome);
    /// Tells the control side of something that concerns this peer.
    fn event(&mut self, peer: PeerId, event: PathEvent);
}

/// What the control side has to know of a path.
pub enum PathEvent {
    /// The path has come up or gone down.
    StateChanged,
    /// The path's key has sealed so many bytes that it needs a successor soon.
    RekeyDue,
    /// The path on this route has answered a ping, after this round-trip time.
    Pong(Route, Duration),
}

/// What the control side chooses for a new path.
pub(crate) struct PathSetup {
    pub(crate) association: Arc<Association>,
    pub(crate) path_index: PathIndex,
    pub(crate) route: Route,
    /// The most bytes of UDP payload that the rails at both ends take.
    pub(crate) max_packet: usize,
    /// The kernel controls congestion, as on the `tcp` backend. It holds the path back by leaving
    /// no room in the [`Nic`](crate::Nic).
    pub(crate) kernel_paced: bool,
    /// How long the path may be idle before it is probed.
    pub(crate) keepalive: Duration,
    /// How many bytes one key may seal.
    pub(crate) key_limit: u64,
    pub(crate) stats: Arc<PathStats>,
}

/// A worker's state for one path. The control side makes it, and sends it to the worker.
pub struct Path {
    pub(crate) association: Arc<Association>,
    pub(crate) route: Route,
    pub(crate) path_index: PathIndex,
    /// The kernel controls congestion, so the path ignores its own window and pacer.
    pub(crate) kernel_paced: bool,
    mtu: MtuDiscovery,
    stats: Arc<PathStats>,
    /// Bytes received since the path's last turn at sending, which are not in `stats` yet.
    unreported_bytes: usize,
    keys: Keyring,
    /// When the newest keys expire. The time is published in `stats`, for the control side, only
    /// when those keys come into use.
    newest_keys_expiry: Instant,
    /// When to wipe the previous keys; [`Instant::NEVER`] if there are none.
    forget_keys_at: Instant,
    /// [`PathEvent::RekeyDue`] has been reported for the keys in use.
    rekey_requested: bool,
    /// The peer's packets that this side has to acknowledge.
    acks: AckTracker,
    /// This side's packets that the peer has not acknowledged.
    in_flight: InFlight,
    rtt: Rtt,
    congestion: CongestionController,
    /// The count of ECN marks in the peer's latest acknowledgement.
    peer_ecn_marks: u32,
    pacer: Pacer,
    /// When the path wants another turn, for data that had to wait; [`Instant::NEVER`] if none did.
    resume_at: Instant,
    health: Health,
    /// When an unanswered ping was asked for; [`Instant::NEVER`] if there is none.
    pinged_at: Instant,
    /// If the last turn left data waiting: when that was, and the counter that the wait is added
    /// to.
    waiting_since: Option<(Instant, Count)>,
    load: Load,
    /// The path is about to be removed, and takes no more channel frames.
    draining: bool,
}

impl Path {
    pub(crate) fn new(now: Instant, setup: PathSetup) -> Box<Self> {
        // Nobody sends a packet per nanosecond. So a path that is made again starts above its
        // old numbers, and passes the replay window that the peer may have kept.
        let first = PacketNumber(now.0);
        Box::new(Self {
            association: setup.association,
            route: setup.route,
            mtu: MtuDiscovery::new(setup.max_packet),
            kernel_paced: setup.kernel_paced,
            path_index: setup.path_index,
            stats: setup.stats,
            unreported_bytes: 0,
            keys: Keyring::new(Kind::Data, first, setup.key_limit),
            newest_keys_expiry: now,
            forget_keys_at: Instant::NEVER,
            rekey_requested: false,
            acks: AckTracker::new(),
            in_flight: InFlight::new(),
            rtt: Rtt::default(),
            congestion: CongestionController::new(now, setup.max_packet),
            peer_ecn_marks: 0,
            pacer: Pacer::new(),
            resume_at: Instant::NEVER,
            health: Health::new(now, setup.keepalive),
            pinged_at: Instant::NEVER,
            waiting_since: None,
            load: Load::default(),
            draining: false,
        })
    }

    /// Starts to use keys that the peer is known to hold.
    pub(crate) fn adopt_keys(&mut self, now: Instant, keys: Box<KeyPair>, expiry: Instant) {
        self.keys.adopt(keys);
        self.newest_keys_expiry = expiry;
        self.on_new_keys(now);
    }

    /// Installs keys that come into use when the first packet under them arrives from the peer.
    pub(crate) fn offer_keys(&mut self, keys: Box<KeyPair>, expiry: Instant) {
        self.keys.offer(keys);
        self.newest_keys_expiry = expiry;
    }

    fn on_new_keys(&mut self, now: Instant) {
        self.forget_keys_at = now + KEY_OVERLAP;
        self.stats.set_key_expiry(self.newest_keys_expiry);
        self.rekey_requested = false;
        self.health.probe_due = true;
    }

    pub(crate) fn set_keepalive(&mut self, interval: Duration) {
        self.health.keepalive = interval;
    }

    /// Asks for a probe. Its acknowledgement is reported as a [`PathEvent::Pong`].
    pub(crate) fn ping(&mut self, now: Instant) {
        (self.pinged_at, self.health.probe_due) = (now, true);
    }

    pub(crate) fn load(&mut self, load: Load) {
        self.load = load;
    }

    /// Stops new data on the path. The path goes on receiving. If it is up, it also waits for the
    /// acknowledgements of what it has in flight.
    pub(crate) fn drain(&mut self, out: &mut impl PathOutput) {
        self.draining = true;
        self.association.metrics.set_health(self.path_index, self.route.rail, HealthState::Down);
        if self.health.state != HealthState::Up {
            self.abandon(out);
        }
    }

    #[inline]
    pub(crate) fn rtt(&self) -> Duration {
        self.rtt.smoothed()
    }

    /// Authenticates and decrypts a packet in place, and returns the bytes of its frames.
    #[inline]
    pub(crate) fn open<'a>(
        &mut self,
        now: Instant,
        header: Header,
        packet: &'a mut [u8],
    ) -> Result<&'a [u8], DropReason> {
        let size = packet.len();
        let opened = self.keys.open(header, packet)?;
        self.unreported_bytes += size;
        if opened.changed_keys {
            self.on_new_keys(now);
        }
        Ok(opened.body)
    }

    /// Schedules a packet's acknowledgement. Call it only when all of the packet's frames have been
    /// delivered to their channels' owners, or queued for them.
    #[inline]
    pub(crate) fn accept(
        &mut self,
        now: Instant,
        number: PacketNumber,
        urgency: AckUrgency,
        marked: bool,
    ) {
        self.acks.record(now, number, urgency, marked);
    }

    /// Handles an acknowledgement from the peer: updates the path's health, RTT, MTU and window,
    /// detects losses, and publishes the path's metrics.
    pub(crate) fn on_ack(&mut self, now: Instant, ack: &Ack, out: &mut impl PathOutput) {
        self.mtu.on_ack(now, ack);
        let Some(acked) =
            self.in_flight.on_ack(ack, |id, frames, outcome| out.outcome(id, frames, outcome))
        else {
            return;
        };
        let before = self.health.state;
        self.health.on_ack(now);
        self.on_health_change(now, before, out);
        self.association.mark_heard(now);

        // `ack.delay` is that of the newest packet that the peer received, which may have held only
        // an acknowledgement. In that case `acked.newest` waited longer still, by an unknown time.
        let elapsed = now - acked.newest.at;
        let rtt = elapsed.checked_sub(ack.delay).filter(|rtt| !rtt.is_zero()).unwrap_or(elapsed);
        self.rtt.sample(rtt, acked.newest.frames.is_none() && self.in_flight.bytes() == 0);
        self.stats.record_rtt(rtt);
        if acked.newest.at >= self.pinged_at {
            self.pinged_at = Instant::NEVER;
            out.event(self.association.peer, PathEvent::Pong(self.route, rtt));
        }

        if ack.marks.wrapping_sub(self.peer_ecn_marks).cast_signed() > 0 {
            self.peer_ecn_marks = ack.marks;
            self.congestion.on_ecn_mark();
        }
        self.mtu.on_delivery(acked.largest);
        self.detect_loss(now, out);
        let metrics = &self.association.metrics;
        self.congestion
            .on_ack(now, acked.bytes, &acked.newest, rtt, || metrics.has_latency_traffic(now));
        self.stats.add(Count::AckedBytes, acked.bytes);
        self.stats.set_sizes(
            self.mtu.get(),
            if self.kernel_paced { 0 } else { self.congestion.window() },
        );

        // The expected delay includes loss, which costs one timeout to notice and one to resend.
        let loss = self.congestion.loss().min(0.9);
        let delay = self.rtt().as_secs_f64()
            + 2.0 * self.rtt.probe_timeout().as_secs_f64() * loss / (1.0 - loss);
        metrics.set_estimates(self.path_index, delay, self.congestion.rate(self.rtt()));
    }

    fn detect_loss(&mut self, now: Instant, out: &mut impl PathOutput) {
        let report = |id, frames, outcome| out.outcome(id, frames, outcome);
        let lost = self.in_flight.detect_loss(now, self.rtt.loss_delay(), report);
        self.congestion.on_loss(lost.bytes);
        self.stats.add(Count::LostBytes, lost.bytes);
        self.mtu.on_loss(now, &lost);
    }

    /// When the path next needs [`on_timeout`](Self::on_timeout) and a turn at sending.
    #[inline]
    pub(crate) fn deadline(&self) -> Instant {
        let oldest = self.in_flight.oldest().map(|sent| sent.at);
        let ack_due = if self.keys.can_seal() { self.acks.due } else { Instant::NEVER };
        (self.health.deadline(oldest, self.rtt.probe_timeout()))
            .min(self.in_flight.loss_time(self.rtt.loss_delay()))
            .min(ack_due)
            .min(self.resume_at)
            .min(self.forget_keys_at)
    }

    pub(crate) fn on_timeout(&mut self, now: Instant, out: &mut impl PathOutput) {
        if self.forget_keys_at <= now {
            self.forget_keys_at = Instant::NEVER;
            self.keys.forget_previous();
        }
        self.in_flight.shrink_if_idle(now);
        self.detect_loss(now, out);
        let before = self.health.state;
        self.health.on_timeout(
            now,
            self.in_flight.oldest().map(|sent| sent.at),
            self.rtt.probe_timeout(),
        );
        self.on_health_change(now, before, out);
        if self.health.state == HealthState::Down {
            self.in_flight.abandon(MAX_PROBES_IN_FLIGHT, |_, _, _| {});
        }
    }

    /// Acts on a change of the path's health, if the state differs from `before`.
    #[inline]
    fn on_health_change(&mut self, now: Instant, before: HealthState, out: &mut impl PathOutput) {
        let health_state = self.health.state;
        if health_state == before {
            return;
        }
        if self.draining {
            return self.drain(out);
        }
        self.association.metrics.set_health(self.path_index, self.route.rail, health_state);
        match health_state {
            HealthState::Up if before == HealthState::Down => {
                // The path may cross another network now, so the old probes and measurements say
                // nothing about it.
                self.in_flight.abandon(0, |_, _, _| {});
                (self.congestion, self.rtt) =
                    (CongestionController::new(now, self.mtu.max_size()), Rtt::default());
            }
            HealthState::Up => return,
            HealthState::Suspect => {
                let report = |id, frames, outcome| out.outcome(id, frames, outcome);
                return self.in_flight.reinject(Outcome::Reinject(self.path_index), report);
            }
            HealthState::Down => self.abandon(out),
        }
        self.stats.up.store(health_state == HealthState::Up, Relaxed);
        out.event(self.association.peer, PathEvent::StateChanged);
    }

    /// Marks the path as down and reports its frames in flight as lost. Call it before dropping a
    /// path whose association goes on.
    pub(crate) fn retire(&mut self, out: &mut impl PathOutput) {
        self.association.metrics.set_health(self.path_index, self.route.rail, HealthState::Down);
        self.abandon(out);
    }

    /// Reports all frames in flight as lost.
    fn abandon(&mut self, out: &mut impl PathOutput) {
        self.in_flight.abandon(0, |id, frames, outcome| out.outcome(id, frames, outcome));
    }
}
