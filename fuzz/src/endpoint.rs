//! The target `endpoint`: a faulty partner, and what it can do to the multiplexer and to an endpoint.

use senic_messaging::{Envelope, Event, Filter, RemoteMemory, SendOptions};
use senic_sim::{HeapBuffer, LoneNode};
use senic_wire::{Cause, Record, RecordKind, Segment, SegmentFrame, Throttle};

use crate::{records, serialize};

const VICTIM: usize = 0;
const FAULTY: usize = 1;
const BYSTANDER: usize = 2;

/// Sends each record to an endpoint that has operations of every kind under way: most as a frame behind
/// valid headers, some as they are, and some from another node. Afterwards the endpoint must still get another partner's message.
pub fn endpoint(input: &[u8]) {
    let (mut node, buffer) = (LoneNode::new(&[0; 3]), |len| HeapBuffer::new(vec![0; len]));
    let [victim, faulty, bystander] = [VICTIM, FAULTY, BYSTANDER].map(LoneNode::address);
    let (endpoint, memory) =
        (&mut node.endpoints[VICTIM], (faulty, RemoteMemory { key: 0, address: 0 }));
    let started = [
        endpoint.send(faulty, Envelope::default(), buffer(100_000), SendOptions::default(), 0),
        endpoint.read(memory, buffer(150), 0),
        endpoint.write(memory, buffer(10), None, false, 0),
    ];
    endpoint.receive_many(Filter { source: Some(faulty), tag: None }, buffer(300), 20, 0);
    assert_eq!(started, [Ok(()); 3]);
    node.run(&[VICTIM]);

    let mut sequence = 0;
    for crate::Record { mut selector, bytes } in records(input) {
        let frame = SegmentFrame::Ack;
        let (throttle, ack) = (
            [Throttle::Open, Throttle::Paused][selector.choose(2)],
            150 * selector.choose(2) as u64,
        );
        let header =
            Segment { sequence, ack, window: 1 << 20, backlog: 0, throttle, ack_now: true, frame };
        let mut segment = serialize::<{ Segment::MAX_HEAD_LEN }>(|writer| header.write(writer));
        segment.pop();
        segment.extend(bytes);
        let record = Record::with_partner(RecordKind::Data, victim, segment.len());
        if Segment::parse(&segment).is_ok_and(|(segment, _)| segment.frame.costs_credit()) {
            sequence += record.total_len() as u64;
        }
        match selector.choose(32) {
            1 => node.write_raw(FAULTY, bytes),
            2 => node.write_from_peer(bytes),
            3 => {
                let kind = [
                    RecordKind::Open { uid: 0 },
                    RecordKind::Accept,
                    RecordKind::Close(Cause::Died),
                ][bytes.len() % 3];
                let header =
                    |kind, len| Record { kind, address: [0, VICTIM as u64], len }.to_bytes();
                node.write_from_peer(
                    &[&header(kind, 0)[..], &header(RecordKind::Data, segment.len()), &segment]
                        .concat(),
                )
            }
            _ => node.write_raw(FAULTY, &[&record.to_bytes()[..], &segment].concat()),
        }
        node.run(&[VICTIM]);
    }

    let filter = Filter { source: Some(bystander), tag: None };
    node.endpoints[VICTIM].receive(filter, buffer(3), 1);
    let message = HeapBuffer::new(vec![7; 3]);
    assert_eq!(
        node.endpoints[BYSTANDER].send(
            victim,
            Envelope::default(),
            message,
            SendOptions::default(),
            0
        ),
        Ok(())
    );
    node.run(&[VICTIM, BYSTANDER]);
    let is_it = |event| matches!(event, Event::Received { context: 1, buffer, .. } if HeapBuffer::to_vec(&buffer) == [7; 3]);
    assert!(node.events(VICTIM).into_iter().any(is_it));
}
