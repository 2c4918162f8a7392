//! What endpoints do for single calls: matching, limits, access and loss.

use senic_messaging::{Buffer, Cause, Envelope, Error, Event, Filter, RemoteMemory, SendOptions};
use senic_sim::{HeapBuffer, LoneNode};
use senic_wire::{
    EndpointAddress, NodeId, Record, RecordKind, Segment, SegmentFrame, Throttle, Writer,
};

const ALL: &[usize] = &[0, 1, 2];
const ANY: Filter = Filter { source: None, tag: None };

fn zeroes(len: usize) -> HeapBuffer {
    HeapBuffer::new(vec![0; len])
}

fn from(index: usize) -> Filter {
    Filter { source: Some(LoneNode::address(index)), tag: None }
}

fn lost(index: usize, cause: Cause) -> Result<(), Error> {
    Err(Error::Lost(LoneNode::address(index), cause))
}

/// Sends an untagged message to endpoint 0.
fn send(node: &mut LoneNode, from: usize, buffer: HeapBuffer) {
    let (to, options) = (LoneNode::address(0), SendOptions::default());
    node.endpoints[from].send(to, Envelope::default(), buffer, options, 0).unwrap();
}

/// The results of the endpoint's operations that have ended since the last call.
fn results(node: &mut LoneNode, index: usize) -> Vec<Result<(), Error>> {
    let result = |event| match event {
        Event::Done(_, result) => Some(result),
        Event::Received { .. } => Some(Ok(())),
        Event::ReceiveFailed { error, .. } => Some(Err(error)),
        Event::Written { .. } | Event::Lost(..) => None,
    };
    node.events(index).into_iter().filter_map(result).collect()
}

#[test]
fn a_multi_receive_is_released_by_the_message_that_finishes_last() {
    let mut node = LoneNode::new(&[0; 3]);
    node.endpoints[0].receive_many(ANY, zeroes(100_050), 10, 0);
    send(&mut node, 1, HeapBuffer::new(vec![1; 100_000]));
    send(&mut node, 1, HeapBuffer::new(vec![2; 80]));
    node.run(ALL);
    let describe = |event| match event {
        Event::Received { message, buffer, is_last, .. } => {
            (message.len, HeapBuffer::to_vec(&buffer), is_last)
        }
        other => panic!("{other:?}"),
    };
    let events = Vec::from_iter(node.events(0).into_iter().map(describe));
    assert!(events == [(80, vec![2; 50], false), (100_000, vec![1; 100_000], true)]);
}

#[test]
fn a_flood_of_unexpected_messages_is_bounded_and_holds_up_no_other_sender() {
    let (mut node, message) = (LoneNode::new(&[0; 3]), zeroes(64 << 10));
    (0..2000).for_each(|_| send(&mut node, 1, message.clone()));
    node.run(ALL);
    let bodies_held = results(&mut node, 1).len();
    assert!(
        (500..=530).contains(&bodies_held),
        "{bodies_held} of 64 KiB, where 32 MiB are allowed"
    );

    // Injected messages cannot leave their bodies at the sender, so those end in a pause.
    let (options, mut injected) = (SendOptions { inject: true, ..SendOptions::default() }, 0);
    let inject = |node: &mut LoneNode| {
        node.endpoints[1].send(
            LoneNode::address(0),
            Envelope::default(),
            message.part(0, 512),
            options,
            0,
        )
    };
    while inject(&mut node).is_ok() {
        injected += 1;
        assert!(injected < 64 << 10);
        node.run(ALL);
    }
    for _ in 0..3 {
        send(&mut node, 2, zeroes(8));
        node.run(ALL);
    }
    (0..3).for_each(|key| assert!(node.endpoints[0].claim(&from(2), key).unwrap().is_some()));

    (0..2000 + injected).for_each(|_| node.endpoints[0].receive(ANY, message.clone(), 0));
    node.run(ALL);
    assert_eq!(results(&mut node, 0), vec![Ok(()); 2000 + injected]);
    assert_eq!(inject(&mut node), Ok(()));
}

#[test]
fn memory_that_is_deregistered_during_a_read_or_a_write_is_not_touched_again() {
    for is_write in [false, true] {
        let (mut node, buffer) = (LoneNode::new(&[0; 3]), HeapBuffer::new(vec![1; 1 << 20]));
        let (endpoint, memory) =
            (&mut node.endpoints[1], (LoneNode::address(0), RemoteMemory { key: 0, address: 0 }));
        match is_write {
            true => endpoint.write(memory, buffer.clone(), None, false, 0).unwrap(),
            false => endpoint.read(memory, buffer.clone(), 0).unwrap(),
        }
        node.run(&[0]);
        let region = node.registered.take().unwrap();
        node.run(ALL);
        assert_eq!(results(&mut node, 1), [Err(Error::Refused)]);
        let ends =
            |buffer: &HeapBuffer| [0, (1 << 20) - 1].map(|at| buffer.part(at, 1).to_vec()[0]);
        assert_eq!(
            [&region, &buffer].map(ends),
            if is_write { [[1, 0], [1, 1]] } else { [[0, 0], [0, 1]] }
        );
    }
}

#[test]
fn other_users_get_through_only_while_the_configuration_lists_both() {
    let mut node = LoneNode::new(&[1000, 1001, 0]);
    node.set_user_sets(vec![vec![1000, 1001], vec![0, 1001]]);
    (1..3).for_each(|sender| send(&mut node, sender, zeroes(8)));
    node.run(ALL);
    assert_eq!(
        [1, 2].map(|sender| results(&mut node, sender)),
        [[Ok(())], [lost(0, Cause::Denied)]]
    );
    assert_eq!(node.endpoints[0].peek(&from(1)).unwrap().map(|message| message.len), Some(8));

    node.endpoints[1].receive(from(0), zeroes(8), 0);
    node.set_user_sets(Vec::new());
    node.run(ALL);
    assert_eq!(results(&mut node, 1), [lost(0, Cause::Denied)]);
}

#[test]
fn what_a_process_sent_before_its_death_arrives_and_wildcards_fail_with_the_last_partner() {
    let mut node = LoneNode::new(&[0; 3]);
    (0..3).for_each(|_| node.endpoints[0].receive(ANY, zeroes(8), 0));
    send(&mut node, 2, zeroes(8));
    node.run(&[0]);
    send(&mut node, 1, zeroes(8));
    node.kill(1);
    node.run(&[0]);
    assert_eq!(results(&mut node, 0), [Ok(()); 2]);
    assert_eq!(node.endpoints[0].peek(&from(1)).map(drop), lost(1, Cause::Died));
    node.kill(2);
    node.run(&[0]);
    assert_eq!(results(&mut node, 0), [lost(2, Cause::Died)]);
}

#[test]
fn an_address_that_leads_nowhere_gives_an_error_with_the_cause() {
    let mut node = LoneNode::new(&[0]);
    let elsewhere = EndpointAddress { node: NodeId(9), number: 0 };
    for (address, cause) in
        [(LoneNode::address(7), Cause::NoEndpoint), (elsewhere, Cause::UnknownNode)]
    {
        node.endpoints[0]
            .send(address, Envelope::default(), zeroes(1), SendOptions::default(), 0)
            .unwrap();
        node.run(&[0]);
        assert_eq!(results(&mut node, 0), [Err(Error::Lost(address, cause))]);
    }
}

#[test]
fn data_from_a_peer_is_dropped_until_an_open_has_been_accepted() {
    let mut node = LoneNode::new(&[0]);
    let source = Some(EndpointAddress { node: LoneNode::PEER, number: 7 });
    node.endpoints[0].receive(Filter { source, tag: None }, zeroes(8), 0);
    node.run(&[0]);

    let frame = SegmentFrame::Message { envelope: Envelope::default(), len: 0 };
    let (throttle, mut bytes) = (Throttle::Open, [0; Segment::MAX_HEAD_LEN]);
    let mut writer = Writer::new(&mut bytes);
    Segment { sequence: 0, ack: 0, window: 0, backlog: 0, throttle, ack_now: false, frame }
        .write(&mut writer);
    let (len, record) =
        (writer.written(), |kind, len| Record { kind, address: [7, 0], len }.to_bytes());
    for expected in [&[][..], &[Ok(())]] {
        node.write_from_peer(
            &[&record(RecordKind::Data, len)[..], &bytes[..len], &record(RecordKind::Accept, 0)]
                .concat(),
        );
        node.run(&[0]);
        assert_eq!(results(&mut node, 0), expected);
    }
}
