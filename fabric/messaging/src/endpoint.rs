//! An endpoint's state, its progress loop, and what it does when a partner is lost.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use senic_wire::{Cause, EndpointAddress, Offset};

use crate::credit::Pool;
use crate::matching::Matching;
use crate::partner::{Destination, Incoming, Partner, Request, Sink, Then};
use crate::{Error, Event, Filter, Host, Regions, Rings};

/// How many bytes one call of `progress` reads before it returns credit, so that the sender of a long
/// message need not wait for a whole window to be read.
const RECEIVE_BATCH: usize = 256 << 10;

/// How many lost partners an endpoint remembers. An older one is a new partner if it is named again.
const REMEMBERED_LOSSES: usize = 1 << 16;

/// One process's end of its conversations with any number of partners.
pub struct Endpoint<H: Host> {
    pub(crate) address: EndpointAddress,
    pub(crate) rings: H::Rings,
    /// How far the send ring is written.
    pub(crate) written: Offset,
    /// How far the receive ring is read.
    pub(crate) consumed: Offset,
    /// Those two offsets, as the daemon knows them.
    published: (Offset, Offset),
    pub(crate) events: VecDeque<Event<H::Context, H::Buffer>>,

    /// The partners, lost ones too.
    pub(crate) partners: Vec<Partner<H>>,
    indexes: FxHashMap<EndpointAddress, usize>,
    /// The indexes of the lost partners, oldest first.
    lost: VecDeque<usize>,
    /// How many partners are not lost, apart from the endpoint itself.
    live_partners: usize,
    /// The partners that may have something to send, in the order of their turns.
    pub(crate) active: VecDeque<usize>,
    pub(crate) pool: Pool,
    /// The replies that wait to be pulled, by partner and id.
    pub(crate) announced: BTreeMap<(usize, u64), Request<H>>,
    pub(crate) next_id: u64,

    pub(crate) matching: Matching<H>,
    /// Bytes of memory in unexpected messages.
    pub(crate) unexpected_bytes: usize,

    /// The last partner that was lost without closing its endpoint, until wildcard receives fail for it.
    last_death: Option<Error>,
    /// A loss that fails the next wildcard receive, because no operation has reported it.
    pub(crate) unreported_loss: Option<Error>,
    /// Why the whole endpoint has failed.
    failure: Option<Cause>,
}

impl<H: Host> Endpoint<H> {
    /// Takes over the rings of an endpoint that the daemon has just opened.
    pub fn new(address: EndpointAddress, rings: H::Rings) -> Self {
        Self {
            address,
            pool: Pool::new(rings.capacity()),
            rings,
            written: Offset(0),
            consumed: Offset(0),
            published: Default::default(),
            events: VecDeque::new(),
            partners: Vec::new(),
            indexes: FxHashMap::default(),
            lost: VecDeque::new(),
            live_partners: 0,
            active: VecDeque::new(),
            announced: BTreeMap::new(),
            next_id: 0,
            matching: Matching::new(),
            unexpected_bytes: 0,
            last_death: None,
            unreported_loss: None,
            failure: None,
        }
    }

    pub fn address(&self) -> EndpointAddress {
        self.address
    }

    #[inline]
    pub fn rings(&self) -> &H::Rings {
        &self.rings
    }

    /// Reads some of what has arrived, and sends what can be sent. Returns whether it did either. After
    /// it has returned false, nothing more happens until the rings reach [`wake_at`](Self::wake_at).
    #[inline]
    pub fn progress(&mut self, regions: &impl Regions<H::Buffer>) -> bool {
        let filled = self.rings.filled();
        let end = filled.min(self.consumed + RECEIVE_BATCH);
        let events = self.events.len();
        while self.consumed < end
            && self.failure.is_none()
            && self.read_record(filled, self.events.len() > events, regions)
        {}
        self.transmit(regions);
        self.publish()
    }

    /// The next event, in the order in which they happened.
    #[inline]
    pub fn take_event(&mut self) -> Option<Event<H::Context, H::Buffer>> {
        self.events.pop_front()
    }

    /// The values of [`Rings::filled`] and [`Rings::freed`] at which there is more to do. The second is
    /// `None` unless something waits for room in the send ring.
    #[inline]
    pub fn wake_at(&self) -> (Offset, Option<Offset>) {
        let half_free = Offset(self.written.0.saturating_sub(self.rings.capacity() as u64 / 2));
        (self.consumed + 1, (!self.active.is_empty()).then_some(half_free))
    }

    /// Whether the daemon has everything that the endpoint has to send, apart from the bodies of
    /// messages that no receive has matched.
    pub fn is_flushed(&self) -> bool {
        self.active.is_empty() && self.partners.iter().all(|partner| partner.backlog == 0)
    }

    /// Fails all operations, now and later, because the daemon has gone. Call
    /// [`progress`](Self::progress) until it returns false first, so that nothing that has arrived is lost.
    pub fn fail(&mut self, cause: Cause) {
        self.failure.get_or_insert(cause);
        (0..self.partners.len()).for_each(|index| self.lose(index, cause));
        self.fail_posted(|_| true, Error::Lost(self.address, cause));
        self.active.clear();
    }

    /// Tells the daemon of the rings' offsets. Returns whether they had changed.
    #[inline]
    pub(crate) fn publish(&mut self) -> bool {
        let offsets = (self.written, self.consumed);
        let has_changed = std::mem::replace(&mut self.published, offsets) != offsets;
        if has_changed {
            self.rings.publish(self.written, self.consumed);
        }
        has_changed
    }

    /// Finds a partner, or adds it.
    #[inline]
    pub(crate) fn partner_index(&mut self, address: EndpointAddress) -> usize {
        if let Some(&index) = self.indexes.get(&address) {
            return index;
        }
        let partner = Partner { lost: self.failure, ..Partner::new(address) };
        let index = self.forget_a_loss().unwrap_or(self.partners.len());
        match self.partners.get_mut(index) {
            Some(forgotten) => *forgotten = partner,
            None => self.partners.push(partner),
        }
        self.indexes.insert(address, index);
        self.live_partners += usize::from(address != self.address);
        self.pool.set_partners(self.live_partners);
        index
    }

    /// Forgets the oldest lost partner, if there are too many and nothing refers to it. Returns its index.
    fn forget_a_loss(&mut self) -> Option<usize> {
        let index = (self.lost.len() > REMEMBERED_LOSSES).then(|| self.lost.pop_front())??;
        let Partner { address, is_active, unexpected, .. } = self.partners[index];
        if is_active || unexpected > 0 {
            self.lost.push_back(index);
            return None;
        }
        self.indexes.remove(&address)
    }

    /// The error that a receive with this filter gets if no message is there for it. A receive from a
    /// new partner asks the daemon for that partner, so that its death is reported.
    #[inline]
    pub(crate) fn loss_for(&mut self, filter: &Filter) -> Option<Error> {
        let Some(source) = filter.source else {
            let failure = self.failure.map(|cause| Error::Lost(self.address, cause));
            return failure.or(self.unreported_loss.take());
        };
        let index = self.partner_index(source);
        let error = self.report_loss(index);
        if error.is_none() && self.partners[index].owed_record.is_some() {
            self.transmit_requests(index);
        }
        error
    }

    /// The error for an operation that needs this partner, if it is lost.
    #[inline]
    pub(crate) fn report_loss(&mut self, index: usize) -> Option<Error> {
        let error = Error::Lost(self.partners[index].address, self.partners[index].lost?);
        self.unreported_loss.take_if(|&mut unreported| unreported == error);
        Some(error)
    }

    /// Gives a partner up, and fails every operation that needs it. Its unexpected messages stay.
    pub(crate) fn lose(&mut self, index: usize, cause: Cause) {
        let partner = &mut self.partners[index];
        if partner.lost.is_some() {
            return;
        }
        partner.credit.release(&mut self.pool);
        let (address, is_active) = (partner.address, partner.is_active);
        let unexpected = partner.unexpected;
        let empty = Partner { is_active, unexpected, owed_record: None, ..Partner::new(address) };
        let old = std::mem::replace(partner, Partner { lost: Some(cause), ..empty });
        self.live_partners -= usize::from(address != self.address);
        self.pool.set_partners(self.live_partners);
        self.lost.push_back(index);
        self.events.push_back(Event::Lost(address, cause));

        let (error, events_before) = (Error::Lost(address, cause), self.events.len());
        self.events
            .extend(old.unacked.into_iter().map(|(_, context)| Event::Done(context, Err(error))));
        let announced = self.announced.extract_if((index, 0)..=(index, u64::MAX), |_, _| true);
        let announced = Vec::from_iter(announced.map(|(_, request)| request));
        let queued = [old.pulls, old.replies, old.requests].into_iter().flatten();
        let awaiting = old.awaiting.into_iter().map(Then::AwaitReply);
        for then in awaiting.chain(announced.into_iter().chain(queued).map(|request| request.then))
        {
            self.fail_then(then, error);
        }
        if let Some(Incoming { destination: Destination::Receive(receive), .. }) = old.incoming {
            self.events.push_back(receive.finish(Err(error)));
        }
        self.fail_posted(|filter| filter.source == Some(address), error);

        // A server's wildcard receives outlive one client's death. They fail when nobody is left to
        // send, and when a node is lost, since no launcher there can report that.
        if old.is_accepted && cause != Cause::Closed {
            self.last_death = Some(error);
        }
        if (self.live_partners == 0 || old.is_accepted && cause == Cause::NodeLost)
            && let Some(death) = self.last_death.take()
        {
            self.fail_posted(|filter| filter.source.is_none(), death);
            self.unreported_loss = (self.events.len() == events_before).then_some(death);
        }
    }

    fn fail_posted(&mut self, are_affected: impl Fn(&Filter) -> bool, error: Error) {
        let affected = self.matching.take_all_posted(are_affected);
        self.events.extend(affected.into_iter().map(|posted| posted.fail(error)));
    }

    /// Fails the operation that a request belongs to.
    pub(crate) fn fail_then(&mut self, then: Then<H>, error: Error) {
        match then {
            Then::Done(context, _) => self.events.push_back(Event::Done(context, Err(error))),
            Then::AwaitReply(sink) => self.finish_reply(sink, Err(error)),
            Then::FetchServed => {}
        }
    }

    pub(crate) fn finish_reply(&mut self, sink: Sink<H>, result: Result<(), Error>) {
        self.events.push_back(match sink {
            Sink::Receive(receive) => receive.finish(result),
            Sink::Fetch(_, context) => Event::Done(context, result),
        });
    }
}
