//! Takes a record to its destination, and keeps the endpoints' lists of partners.

use senic_wire::{Cause, EndpointAddress, Record, RecordKind};

use crate::link::Payload;
use crate::mux::Partnership;
use crate::{Driver, Mux, Rings};

impl<R: Rings> Mux<R> {
    /// Sends a record, of a kind and with a payload of a length, from the local endpoint `from`.
    #[inline]
    pub(crate) fn send(
        &mut self,
        from: u64,
        to: EndpointAddress,
        (kind, len): (RecordKind, usize),
        payload: Payload<R>,
        driver: &mut impl Driver<Rings = R>,
    ) {
        if to.node == self.node {
            let source = EndpointAddress { node: self.node, number: from };
            return self.arrive(
                to.number,
                Record::with_partner(kind, source, len),
                payload,
                driver,
            );
        }
        let record = Record { kind, address: [from, to.number], len };
        if let Err(cause) = self.send_on_trunk(to.node, &record, payload, driver) {
            self.notify_loss(from, to, cause);
        }
    }

    /// Takes a record for the local endpoint `number`. The record names its source.
    #[inline]
    pub(crate) fn arrive(
        &mut self,
        number: u64,
        record: Record,
        payload: Payload<R>,
        driver: &mut impl Driver<Rings = R>,
    ) {
        let (source, endpoint) = (record.partner(), self.endpoints.get_mut(&number));
        match (record.kind, endpoint) {
            (RecordKind::Open { uid }, Some(endpoint))
                if self.settings.may_talk(uid, endpoint.uid) =>
            {
                endpoint.partners.insert(source, Partnership::Admitted(uid));
                endpoint.link.push(&record, None);
                endpoint.activate(number, &mut self.polled);
                self.send(number, source, (RecordKind::Accept, 0), None, driver);
            }
            (RecordKind::Open { .. }, Some(_)) => self.part(number, source, Cause::Denied, driver),
            (RecordKind::Open { .. }, None) => self.part(number, source, Cause::NoEndpoint, driver),
            (RecordKind::Close(cause), _) => self.notify_loss(number, source, cause),
            (kind, Some(endpoint)) => {
                match (kind, endpoint.partners.get_mut(&source)) {
                    (RecordKind::Accept, Some(partnership @ Partnership::Requested)) => {
                        *partnership = Partnership::Accepted
                    }
                    (RecordKind::Data, Some(Partnership::Accepted | Partnership::Admitted(_))) => {}
                    _ => return,
                }
                endpoint.link.push(&record, payload);
                endpoint.activate(number, &mut self.polled);
            }
            // The source has been sent a `Close`.
            (_, None) => {}
        }
    }

    /// Tells a local endpoint and another one that they are not partners.
    pub(crate) fn part(
        &mut self,
        number: u64,
        partner: EndpointAddress,
        cause: Cause,
        driver: &mut impl Driver<Rings = R>,
    ) {
        self.notify_loss(number, partner, cause);
        self.send(number, partner, (RecordKind::Close(cause), 0), None, driver);
    }

    /// Takes a partner off a local endpoint's list, and tells that endpoint if it was there.
    pub(crate) fn notify_loss(&mut self, number: u64, partner: EndpointAddress, cause: Cause) {
        if let Some(endpoint) = self.endpoints.get_mut(&number)
            && endpoint.partners.remove(&partner).is_some()
        {
            endpoint.link.push(&Record::with_partner(RecordKind::Close(cause), partner, 0), None);
            endpoint.activate(number, &mut self.polled);
        }
    }
}
