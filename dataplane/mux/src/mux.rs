//! The table of endpoints, and the loop that polls them. Like a channel, an endpoint is either polled
//! or parked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use senic_wire::{Cause, EndpointAddress, NodeId, RecordKind};

use crate::link::{Link, RingState};
use crate::trunks::{Trunks, is_refusal};
use crate::{Driver, Rings, Settings};

/// An endpoint that has been quiet for this long is parked.
const PARK_AFTER: Duration = Duration::from_millis(1);

/// How many bytes of one endpoint's records a poll forwards before it turns to the next endpoint.
const QUANTUM: usize = 64 << 10;

/// The most bytes of heap that one user's endpoints may take, for their partners and for records that
/// their rings have no room for. The endpoint that passes it is closed. Endpoints that keep to their
/// flow control need about 3 KiB for each partner, and that only while they do not read.
const MEMORY_PER_USER: usize = 1 << 30;

/// Bytes of heap for one partner of one endpoint, rounded up.
const PARTNER_BYTES: usize = 64;

pub struct Mux<R> {
    pub(crate) node: NodeId,
    pub(crate) settings: Arc<Settings>,
    /// By number.
    pub(crate) endpoints: BTreeMap<u64, Endpoint<R>>,
    /// The numbers of the endpoints that are not parked.
    pub(crate) polled: Vec<u64>,
    pub(crate) trunks: BTreeMap<NodeId, Trunks<R>>,
    /// The nodes whose trunks the next poll has to look at.
    pub(crate) active_trunks: Vec<NodeId>,
    /// The bytes of heap that each uid's endpoints take.
    memory: BTreeMap<u32, usize>,
}

pub(crate) struct Endpoint<R> {
    pub(crate) link: Link<R>,
    pub(crate) uid: u32,
    pub(crate) partners: BTreeMap<EndpointAddress, Partnership>,
    is_polled: bool,
    /// The last poll that moved any of the endpoint's records.
    active_at: Duration,
    /// The rings' state when a poll last found nothing more to do.
    settled: Option<RingState>,
    /// This endpoint's part of [`Mux::memory`].
    charged: usize,
}

/// How an endpoint has come by a partner.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Partnership {
    /// The endpoint has sent an `Open`, which has no answer yet. No node has checked the two users, so
    /// the partner's data is dropped.
    Requested,
    /// The partner's node has accepted that `Open`.
    Accepted,
    /// This node has accepted an `Open` from the partner, whose user has this uid.
    Admitted(u32),
}

impl<R: Rings> Endpoint<R> {
    /// Makes an endpoint that is parked.
    pub(crate) fn new(
        uid: u32,
        link: Link<R>,
        partners: BTreeMap<EndpointAddress, Partnership>,
    ) -> Self {
        let (is_polled, active_at, settled, charged) = Default::default();
        Self { link, uid, partners, is_polled, active_at, settled, charged }
    }

    /// Has the next poll look at the endpoint.
    #[inline]
    pub(crate) fn activate(&mut self, number: u64, polled: &mut Vec<u64>) {
        self.settled = None;
        if !std::mem::replace(&mut self.is_polled, true) {
            self.link.rings.set_parked(false);
            polled.push(number);
        }
    }

    /// Parks the endpoint unless it turns out to have work. Returns whether it is parked.
    fn try_park(&mut self) -> bool {
        if self.settled.is_some() {
            self.link.rings.set_parked(true);
            self.is_polled = self.settled != Some(self.link.rings.state());
            if self.is_polled {
                self.link.rings.set_parked(false);
            }
        }
        !self.is_polled
    }
}

impl<R: Rings> Mux<R> {
    pub fn new(node: NodeId) -> Self {
        let (settings, endpoints, polled, trunks, active_trunks, memory) = Default::default();
        Self { node, settings, endpoints, polled, trunks, active_trunks, memory }
    }

    /// Applies new settings, and parts the endpoints whose users may not talk any more.
    pub fn configure(&mut self, settings: Arc<Settings>, driver: &mut impl Driver<Rings = R>) {
        let mut denied = Vec::new();
        for (&number, endpoint) in
            self.endpoints.iter().filter(|_| settings.user_sets != self.settings.user_sets)
        {
            let is_denied = |partnership| matches!(partnership, Partnership::Admitted(uid) if !settings.may_talk(uid, endpoint.uid));
            let partners =
                endpoint.partners.iter().filter(|&(_, &partnership)| is_denied(partnership));
            denied.extend(partners.map(|(&partner, _)| (number, partner)));
        }
        self.settings = settings;
        for (number, partner) in denied {
            self.part(number, partner, Cause::Denied, driver);
        }
    }

    /// Adds an endpoint of the user `uid`, under a number that no other has had.
    pub fn add_endpoint(&mut self, number: u64, uid: u32, rings: R) {
        self.endpoints.insert(number, Endpoint::new(uid, Link::new(rings), BTreeMap::new()));
        self.mark_active(number);
    }

    /// Has the next poll look at an endpoint that may be parked. Returns its rings if it is still open.
    pub fn mark_active(&mut self, number: u64) -> Option<&R> {
        let endpoint = self.endpoints.get_mut(&number)?;
        endpoint.activate(number, &mut self.polled);
        Some(&endpoint.link.rings)
    }

    /// Forwards records, and returns whether there were any. `now` may count from any fixed time.
    #[inline]
    pub fn poll(&mut self, now: Duration, driver: &mut impl Driver<Rings = R>) -> bool {
        if self.polled.is_empty() && self.active_trunks.is_empty() {
            return false;
        }
        let mut position = 0;
        while let Some(&node) = self.active_trunks.get(position) {
            self.read_trunk(node, driver);
            position += 1;
        }
        position = 0;
        while let Some(&number) = self.polled.get(position) {
            if let Err(cause) = self.service(number, driver) {
                self.close_endpoint(number, cause, driver);
            }
            position += 1;
        }
        let (mut is_busy, endpoints) = (false, &mut self.endpoints);
        self.polled.retain(|number| {
            let Some(endpoint) = endpoints.get_mut(number) else { return false };
            if endpoint.link.publish(driver) {
                (endpoint.active_at, is_busy) = (now, true);
            }
            now < endpoint.active_at + PARK_AFTER || !endpoint.try_park()
        });
        self.publish_trunks(driver) | is_busy
    }

    /// Parks every endpoint, before the thread sleeps. Returns false if there is work after all.
    pub fn park(&mut self) -> bool {
        let endpoints = &mut self.endpoints;
        self.polled.retain(|number| {
            endpoints.get_mut(number).is_some_and(|endpoint| !endpoint.try_park())
        });
        self.polled.is_empty() && self.active_trunks.is_empty()
    }

    /// Forwards some of an endpoint's records. Fails if the endpoint has to be closed. The records that
    /// a process has written before its end are all forwarded first.
    #[inline]
    fn service(&mut self, number: u64, driver: &mut impl Driver<Rings = R>) -> Result<(), Cause> {
        let Some(endpoint) = self.endpoints.get_mut(&number) else { return Ok(()) };
        let state = endpoint.link.rings.state();
        if endpoint.settled.replace(state) == Some(state) {
            return Ok(());
        }
        endpoint.link.flush();
        let cost = endpoint.link.overflow_bytes() + endpoint.partners.len() * PARTNER_BYTES;
        if cost != endpoint.charged {
            let (total, before) = (self.memory.entry(endpoint.uid).or_default(), endpoint.charged);
            (*total, endpoint.charged) = (*total - before + cost, cost);
            if cost > before && *total > MEMORY_PER_USER {
                return Err(Cause::Exhausted);
            }
        }
        let (rings, uid, end) =
            (endpoint.link.rings.clone(), endpoint.uid, endpoint.link.read + QUANTUM);
        while let Some(endpoint) = self.endpoints.get_mut(&number)
            && let Some(record) = endpoint.link.peek(state.input_end)?
        {
            let partner = record.partner();
            if endpoint.link.read >= end {
                endpoint.settled = None;
                return Ok(());
            }
            if self.trunks.get_mut(&partner.node).is_some_and(|trunks| trunks.makes_wait(number)) {
                return Ok(());
            }
            let payload = Some((&rings, endpoint.link.skip(&record)));
            let kind = match record.kind {
                RecordKind::Data if endpoint.partners.contains_key(&partner) => record.kind,
                RecordKind::Close(cause) if endpoint.partners.remove(&partner).is_some() => {
                    RecordKind::Close(if is_refusal(cause) { Cause::Closed } else { cause })
                }
                RecordKind::Open { .. } if !endpoint.partners.contains_key(&partner) => {
                    endpoint.partners.insert(partner, Partnership::Requested);
                    endpoint.settled = None;
                    RecordKind::Open { uid }
                }
                // The endpoint has yet to read the `Close` or the `Open` of this partner.
                RecordKind::Data | RecordKind::Close(_) | RecordKind::Open { .. } => continue,
                RecordKind::Accept => return Err(Cause::Misbehaved),
            };
            self.send(number, partner, (kind, record.len), payload, driver);
        }
        state.ended.map_or(Ok(()), Err)
    }

    fn close_endpoint(&mut self, number: u64, cause: Cause, driver: &mut impl Driver<Rings = R>) {
        let Some(endpoint) = self.endpoints.remove(&number) else { return };
        self.memory.entry(endpoint.uid).and_modify(|total| *total -= endpoint.charged);
        for partner in endpoint.partners.into_keys() {
            self.send(number, partner, (RecordKind::Close(cause), 0), None, driver);
        }
        driver.close(endpoint.link.rings);
    }
}
