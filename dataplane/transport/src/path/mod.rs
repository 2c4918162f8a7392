//! One way to a peer, with its own keys, packet numbers, round-trip time and window.
//!
//! A path belongs to one worker. It knows nothing of channels but their ids: it carries their
//! cargo, and reports what became of it.

mod acks;
mod congestion;
mod flight;
mod health;
mod load;
mod min_rtt;
mod mtu;
mod pacer;
mod rtt;
mod send;
mod shallow_buffer;
mod stats;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) use acks::Urgency;
pub use load::Load;
use senic_keymgr::{KeyPair, Keyring};
use senic_wire::{Ack, ChannelId, DropReason, Header, Kind, PacketNumber};
pub use stats::{Count, Counts, PathState, PathStats};

use self::acks::Acks;
use self::congestion::Congestion;
use self::flight::Flight;
use self::health::Health;
use self::mtu::MtuDiscovery;
use self::pacer::Pacer;
use self::rtt::Rtt;
use crate::association::Association;
use crate::channel::{Outcome, SentFrames};
use crate::metrics::{Condition, PathIndex};
use crate::{Instant, PeerId, Route};

/// How long the keys before a change still open packets.
const KEY_OVERLAP: Duration = Duration::from_secs(3);

/// Probes that a path which is down still takes an answer to.
const REMEMBERED_PROBES: usize = 8;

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

pub(crate) struct PathSetup {
    pub(crate) association: Arc<Association>,
    pub(crate) path_index: PathIndex,
    pub(crate) route: Route,
    pub(crate) max_packet: usize,
    /// The kernel controls congestion, and holds the path back by giving no room.
    pub(crate) kernel_paced: bool,
    pub(crate) keepalive: Duration,
    pub(crate) key_limit: u64,
    pub(crate) stats: Arc<PathStats>,
}

pub struct Path {
    pub(crate) association: Arc<Association>,
    pub(crate) route: Route,
    pub(crate) path_index: PathIndex,
    pub(crate) kernel_paced: bool,
    size: MtuDiscovery,
    stats: Arc<PathStats>,
    /// Received since its last turn.
    unreported_bytes: usize,
    keys: Keyring,
    /// The control side learns it when they come into use.
    newest_keys_expire: Instant,
    forget_keys_at: Instant,
    rekey_requested: bool,
    acks: Acks,
    flight: Flight,
    rtt: Rtt,
    congestion: Congestion,
    /// The peer's count of ECN marks, as last heard.
    marks: u32,
    pacer: Pacer,
    /// When to have another turn at cargo that had to wait.
    resume_at: Instant,
    health: Health,
    /// When a ping was asked for that has no answer yet.
    pinged_at: Instant,
    /// When its last turn ended, and under which count the time since then goes.
    held: Option<(Instant, Count)>,
    load: Load,
    /// It is about to be dropped, and takes no more cargo.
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
            size: MtuDiscovery::new(setup.max_packet),
            kernel_paced: setup.kernel_paced,
            path_index: setup.path_index,
            stats: setup.stats,
            unreported_bytes: 0,
            keys: Keyring::new(Kind::Data, first, setup.key_limit),
            newest_keys_expire: now,
            forget_keys_at: Instant::NEVER,
            rekey_requested: false,
            acks: Acks::new(),
            flight: Flight::new(),
            rtt: Rtt::default(),
            congestion: Congestion::new(now, setup.max_packet),
            marks: 0,
            pacer: Pacer::new(),
            resume_at: Instant::NEVER,
            health: Health::new(now, setup.keepalive),
            pinged_at: Instant::NEVER,
            held: None,
            load: Load::default(),
            draining: false,
        })
    }

    pub(crate) fn adopt_keys(&mut self, now: Instant, keys: Box<KeyPair>, expiry: Instant) {
        self.keys.adopt(keys);
        self.newest_keys_expire = expiry;
        self.on_new_keys(now);
    }

    pub(crate) fn offer_keys(&mut self, keys: Box<KeyPair>, expiry: Instant) {
        self.keys.offer(keys);
        self.newest_keys_expire = expiry;
    }

    fn on_new_keys(&mut self, now: Instant) {
        self.forget_keys_at = now + KEY_OVERLAP;
        self.stats.set_key_expiry(self.newest_keys_expire);
        self.rekey_requested = false;
        self.health.probe_due = true;
    }

    pub(crate) fn set_keepalive(&mut self, interval: Duration) {
        self.health.keepalive = interval;
    }

    pub(crate) fn ping(&mut self, now: Instant) {
        (self.pinged_at, self.health.probe_due) = (now, true);
    }

    pub(crate) fn load(&mut self, load: Load) {
        self.load = load;
    }

    /// It goes on receiving, and waits for what it has in flight.
    pub(crate) fn drain(&mut self, out: &mut impl PathOutput) {
        self.draining = true;
        self.association.metrics.set(self.path_index, self.route.rail, Condition::Down);
        if self.health.condition != Condition::Up {
            self.abandon(out);
        }
    }

    #[inline]
    pub(crate) fn rtt(&self) -> Duration {
        self.rtt.smoothed()
    }

    /// Opens a packet in place, and returns its frames.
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

    /// The packet's frames are all in safe hands, so it may be acknowledged.
    #[inline]
    pub(crate) fn accept(
        &mut self,
        now: Instant,
        number: PacketNumber,
        urgency: Urgency,
        marked: bool,
    ) {
        self.acks.record(now, number, urgency, marked);
    }

    pub(crate) fn on_ack(&mut self, now: Instant, ack: &Ack, out: &mut impl PathOutput) {
        self.size.on_ack(now, ack);
        let Some(acked) =
            self.flight.on_ack(ack, |id, frames, outcome| out.outcome(id, frames, outcome))
        else {
            return;
        };
        let before = self.health.condition;
        self.health.on_ack(now);
        self.on_condition(now, before, out);
        self.association.hear(now);

        // The delay is that of the newest packet received, which may have been a bare
        // acknowledgement. Ours then waited longer still, by a time that nobody knows.
        let elapsed = now - acked.newest.at;
        let rtt = elapsed.checked_sub(ack.delay).filter(|rtt| !rtt.is_zero()).unwrap_or(elapsed);
        self.rtt.sample(rtt, acked.newest.frames.is_none() && self.flight.bytes() == 0);
        self.stats.record_rtt(rtt);
        if acked.newest.at >= self.pinged_at {
            self.pinged_at = Instant::NEVER;
            out.event(self.association.peer, PathEvent::Pong(self.route, rtt));
        }

        if ack.marks.wrapping_sub(self.marks).cast_signed() > 0 {
            self.marks = ack.marks;
            self.congestion.on_mark();
        }
        self.size.on_delivery(acked.largest);
        self.detect_loss(now, out);
        let metrics = &self.association.metrics;
        self.congestion.on_ack(now, acked.bytes, &acked.newest, rtt, || metrics.is_hurried(now));
        self.stats.add(Count::AckedBytes, acked.bytes);
        self.stats.set_sizes(
            self.size.get(),
            if self.kernel_paced { 0 } else { self.congestion.window() },
        );

        // What a lost packet costs: it is noticed, and then sent again.
        let loss = self.congestion.loss().min(0.9);
        let delay = self.rtt().as_secs_f64()
            + 2.0 * self.rtt.probe_timeout().as_secs_f64() * loss / (1.0 - loss);
        metrics.measure(self.path_index, delay, self.congestion.rate(self.rtt()));
    }

    fn detect_loss(&mut self, now: Instant, out: &mut impl PathOutput) {
        let report = |id, frames, outcome| out.outcome(id, frames, outcome);
        let lost = self.flight.detect_loss(now, self.rtt.loss_delay(), report);
        self.congestion.on_loss(lost.bytes);
        self.stats.add(Count::LostBytes, lost.bytes);
        self.size.on_loss(now, &lost);
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Instant {
        let oldest = self.flight.oldest().map(|sent| sent.at);
        let ack_due = if self.keys.can_seal() { self.acks.due } else { Instant::NEVER };
        (self.health.deadline(oldest, self.rtt.probe_timeout()))
            .min(self.flight.loss_time(self.rtt.loss_delay()))
            .min(ack_due)
            .min(self.resume_at)
            .min(self.forget_keys_at)
    }

    pub(crate) fn on_timeout(&mut self, now: Instant, out: &mut impl PathOutput) {
        if self.forget_keys_at <= now {
            self.forget_keys_at = Instant::NEVER;
            self.keys.forget_previous();
        }
        self.flight.shrink_if_idle(now);
        self.detect_loss(now, out);
        let before = self.health.condition;
        self.health.on_timeout(
            now,
            self.flight.oldest().map(|sent| sent.at),
            self.rtt.probe_timeout(),
        );
        self.on_condition(now, before, out);
        if self.health.condition == Condition::Down {
            self.flight.abandon(REMEMBERED_PROBES, |_, _, _| {});
        }
    }

    #[inline]
    fn on_condition(&mut self, now: Instant, before: Condition, out: &mut impl PathOutput) {
        let condition = self.health.condition;
        if condition == before {
            return;
        }
        if self.draining {
            return self.drain(out);
        }
        self.association.metrics.set(self.path_index, self.route.rail, condition);
        match condition {
            Condition::Up if before == Condition::Down => {
                // It may be another network now, and the old probes say nothing about this one.
                self.flight.abandon(0, |_, _, _| {});
                (self.congestion, self.rtt) =
                    (Congestion::new(now, self.size.ceiling()), Rtt::default());
            }
            Condition::Up => return,
            Condition::Suspect => {
                let report = |id, frames, outcome| out.outcome(id, frames, outcome);
                return self.flight.reinject(Outcome::Reinject(self.path_index), report);
            }
            Condition::Down => self.abandon(out),
        }
        self.stats.up.store(condition == Condition::Up, Relaxed);
        out.event(self.association.peer, PathEvent::StateChanged);
    }

    /// Call it before dropping a path whose association goes on.
    pub(crate) fn retire(&mut self, out: &mut impl PathOutput) {
        self.association.metrics.set(self.path_index, self.route.rail, Condition::Down);
        self.abandon(out);
    }

    /// Reports all cargo in flight as lost.
    fn abandon(&mut self, out: &mut impl PathOutput) {
        self.flight.abandon(0, |id, frames, outcome| out.outcome(id, frames, outcome));
    }
}
