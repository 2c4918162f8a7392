//! The two trunks between this node and another.
//!
//! Each node opens the trunk that it sends on, so the two never race to open the same one. If either
//! trunk fails, records may have been lost. Both are then closed, and all endpoints lose their partners
//! on that node. The other node sees the trunks close, and does the same.

use std::collections::VecDeque;

use senic_wire::{Cause, EndpointAddress, NodeId, Record, RecordKind};

use crate::link::{Link, Payload};
use crate::{Driver, Mux, Rings};

/// With this many bytes waiting for room in a trunk's ring, an endpoint that has a record for the trunk
/// is not read any further.
const FULL_AT: usize = 4 << 20;

/// So it is with this many `Open` records unanswered. Their answers cannot be held back, and could
/// otherwise fill the other node's trunk without limit.
const MAX_UNANSWERED: usize = 1 << 16;

/// Only the multiplexer's own records go beyond that. With this many bytes waiting, the other node is
/// sending requests and not reading the answers.
const RESET_AT: usize = 64 << 20;

pub(crate) struct Trunks<R> {
    pub(crate) outbound: Option<Link<R>>,
    pub(crate) inbound: Option<Link<R>>,
    /// The node is in [`Mux::active_trunks`].
    is_active: bool,
    /// How many `Open` records on the outbound trunk have no answer yet.
    pub(crate) unanswered: usize,
    /// The endpoints that have found the outbound trunk full, in the order of their turns.
    waiting: VecDeque<u64>,
    /// The endpoint that has left `waiting` in this poll.
    turn: Option<u64>,
}

/// Whether a `Close` with this cause answers an `Open`. Only a multiplexer sends such a record.
pub(crate) fn is_refusal(cause: Cause) -> bool {
    matches!(cause, Cause::NoEndpoint | Cause::Denied)
}

impl<R: Rings> Trunks<R> {
    #[inline]
    fn is_full(&self) -> bool {
        self.outbound.as_ref().is_some_and(|link| link.overflow_bytes() >= FULL_AT)
            || self.unanswered >= MAX_UNANSWERED
    }

    /// Whether an endpoint that has a record for the node must wait. If so, it is made active in its turn.
    #[inline]
    pub(crate) fn makes_wait(&mut self, number: u64) -> bool {
        let must_wait = self.is_full() || !self.waiting.is_empty() && self.turn != Some(number);
        if must_wait && !self.waiting.contains(&number) {
            self.waiting.push_back(number);
        }
        must_wait
    }
}

impl<R: Rings> Mux<R> {
    /// Adds a trunk that the node has opened to this one.
    pub fn add_trunk(&mut self, node: NodeId, rings: R, driver: &mut impl Driver<Rings = R>) {
        if self.trunks.get(&node).is_some_and(|trunks| trunks.inbound.is_some()) {
            // The node has closed the earlier trunks, and that news is still on its way.
            let _ = self.read_records(node, driver);
            self.reset(node, Cause::NodeLost, driver);
        }
        self.activate_trunks(node).inbound = Some(Link::new(rings));
    }

    /// Has the next poll look at the trunks with a node, because the state of their rings has changed.
    #[inline]
    pub fn mark_trunks_active(&mut self, node: NodeId) {
        if self.trunks.contains_key(&node) {
            self.activate_trunks(node);
        }
    }

    #[inline]
    pub(crate) fn activate_trunks(&mut self, node: NodeId) -> &mut Trunks<R> {
        let trunks = self.trunks.entry(node).or_insert_with(|| Trunks {
            outbound: None,
            inbound: None,
            is_active: false,
            unanswered: 0,
            waiting: VecDeque::new(),
            turn: None,
        });
        if !std::mem::replace(&mut trunks.is_active, true) {
            self.active_trunks.push(node);
        }
        trunks
    }

    /// Appends a record to the trunk to a node, which is opened if there is none.
    #[inline]
    pub(crate) fn send_on_trunk(
        &mut self,
        node: NodeId,
        record: &Record,
        payload: Payload<R>,
        driver: &mut impl Driver<Rings = R>,
    ) -> Result<(), Cause> {
        if !self.trunks.contains_key(&node) && !self.settings.peers.contains(&node) {
            return Err(Cause::UnknownNode);
        }
        let Trunks { outbound, unanswered, .. } = self.activate_trunks(node);
        if outbound.is_none() {
            *outbound = driver.open_trunk(node).map(Link::new);
        }
        outbound.as_mut().ok_or(Cause::Exhausted)?.push(record, payload);
        *unanswered += usize::from(matches!(record.kind, RecordKind::Open { .. }));
        Ok(())
    }

    /// Delivers what has come from a node, and resets its trunks if one has failed.
    #[inline]
    pub(crate) fn read_trunk(&mut self, node: NodeId, driver: &mut impl Driver<Rings = R>) {
        let inbound_failure = self.read_records(node, driver).err();
        let Some(trunks) = self.trunks.get_mut(&node) else { return };
        let outbound_failure = match &mut trunks.outbound {
            Some(outbound) => {
                outbound.flush();
                let is_unread = outbound.overflow_bytes() > RESET_AT;
                outbound.rings.state().ended.or(is_unread.then_some(Cause::Misbehaved))
            }
            // The node has sent something that needs an answer, and there was no memory for a trunk.
            None => {
                trunks.inbound.as_ref().filter(|link| link.read.0 > 0).map(|_| Cause::Exhausted)
            }
        };
        if let Some(cause) = outbound_failure.or(inbound_failure) {
            self.reset(node, cause, driver);
        } else if !trunks.is_full() {
            trunks.turn = trunks.waiting.pop_front();
            trunks.turn.map(|number| self.mark_active(number));
        }
    }

    /// Delivers all whole records of the node's inbound trunk. Fails if that trunk has.
    #[inline]
    fn read_records(
        &mut self,
        node: NodeId,
        driver: &mut impl Driver<Rings = R>,
    ) -> Result<(), Cause> {
        let Some(Trunks { inbound: Some(link), .. }) = self.trunks.get(&node) else {
            return Ok(());
        };
        let (rings, state) = (link.rings.clone(), link.rings.state());
        while let Some(Trunks { inbound: Some(link), unanswered, .. }) = self.trunks.get_mut(&node)
            && let Some(record) = link.peek(state.input_end)?
        {
            let (payload, [source, number]) = (Some((&rings, link.skip(&record))), record.address);
            let source = EndpointAddress { node, number: source };
            if record.kind == RecordKind::Accept
                || matches!(record.kind, RecordKind::Close(cause) if is_refusal(cause))
            {
                *unanswered = unanswered.saturating_sub(1);
            }
            self.arrive(
                number,
                Record::with_partner(record.kind, source, record.len),
                payload,
                driver,
            );
        }
        state.ended.map_or(Ok(()), Err)
    }

    fn reset(&mut self, node: NodeId, cause: Cause, driver: &mut impl Driver<Rings = R>) {
        let Some(Trunks { outbound, inbound, waiting, .. }) = self.trunks.remove(&node) else {
            return;
        };
        outbound.into_iter().chain(inbound).for_each(|link| driver.close(link.rings));
        waiting.into_iter().for_each(|number| _ = self.mark_active(number));
        let on_node =
            EndpointAddress { node, number: 0 }..=EndpointAddress { node, number: u64::MAX };
        let mut lost = Vec::new();
        for (&number, endpoint) in &self.endpoints {
            lost.extend(
                endpoint.partners.range(on_node.clone()).map(|(&partner, _)| (number, partner)),
            );
        }
        lost.into_iter().for_each(|(number, partner)| self.notify_loss(number, partner, cause));
    }

    /// Ends a poll for the active trunks. Returns whether any of their records have moved.
    #[inline]
    pub(crate) fn publish_trunks(&mut self, driver: &mut impl Driver<Rings = R>) -> bool {
        let mut has_moved = false;
        self.active_trunks.retain(|node| {
            let Some(trunks) = self.trunks.get_mut(node) else { return false };
            for link in trunks.outbound.iter_mut().chain(&mut trunks.inbound) {
                has_moved |= link.publish(driver);
            }
            (trunks.is_active, trunks.turn) =
                (!trunks.waiting.is_empty() && !trunks.is_full(), None);
            trunks.is_active
        });
        has_moved
    }
}
