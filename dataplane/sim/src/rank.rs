//! An application on an endpoint: one rank of a job in which every rank talks to every rank, itself
//! included. What each sends follows from the job's seed, so the receiver can check every byte.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use rand::prelude::*;
use senic_messaging::{
    Access, Atomic, Busy, Cause, Datatype, DoneWhen, Endpoint, EndpointAddress, Envelope, Error,
    Event, Filter, MAX_INJECT, Operation, Regions, RemoteMemory, SendOptions, TagFilter,
};

use crate::buffer::{HeapBuffer, SimHost};
use crate::memory::MemoryRings;

/// How many receives a rank has posted at once. Further messages arrive unexpected.
const POSTED: usize = 4;

/// A key under which no rank has registered memory.
const WRONG_KEY: u64 = u64::MAX;

/// What the ranks of a job do.
#[derive(Clone, Debug)]
pub struct Job {
    pub seed: u64,
    /// The node of each rank.
    pub nodes: Vec<usize>,
    /// How many operations each rank starts towards each rank.
    pub operations: usize,
    /// The most bytes in one operation.
    pub max_len: usize,
    /// Besides messages there are writes, reads and atomic operations.
    pub has_rma: bool,
    /// Receives take messages from any rank. Such a job is for runs in which no rank is lost.
    pub has_wildcards: bool,
}

enum Step {
    Message(usize, SendOptions),
    /// Writes this many bytes, and reads them back without waiting in between.
    WriteAndRead(usize),
    /// Writes this many bytes under a wrong key.
    RefusedWrite(usize),
    FetchAndAdd,
}

impl Job {
    /// The operation with this index from one rank to another, and the seed of its bytes.
    fn step(&self, from: usize, to: usize, index: usize) -> (Step, u64) {
        let seed = self.seed ^ ((from as u64) << 48 | (to as u64) << 32 | index as u64);
        let rng = &mut SmallRng::seed_from_u64(seed);
        let len = rng.random_range(0..=self.max_len) >> [0, 0, 4, 10][rng.random_range(0..4)];
        let done_when =
            [DoneWhen::Sent, DoneWhen::Delivered, DoneWhen::Matched][rng.random_range(0..3)];
        let step = match rng.random_range(0..if self.has_rma { 8 } else { 4 }) {
            ..4 => Step::Message(
                len,
                SendOptions { done_when, inject: len <= MAX_INJECT && rng.random() },
            ),
            4 | 5 => Step::WriteAndRead(len),
            6 => Step::RefusedWrite(len),
            _ => Step::FetchAndAdd,
        };
        (step, seed)
    }
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(!seed).fill_bytes(&mut bytes);
    bytes
}

/// A rank's registered memory. Each key but the wrong one has a region, which starts as zeroes.
#[derive(Default)]
struct Memory(RefCell<BTreeMap<u64, HeapBuffer>>);

impl Regions<HeapBuffer> for Memory {
    fn find(
        &self,
        RemoteMemory { key, .. }: RemoteMemory,
        len: usize,
        _: Access,
    ) -> Option<HeapBuffer> {
        let zeroes = || HeapBuffer::new(vec![0; len]);
        (key != WRONG_KEY).then(|| self.0.borrow_mut().entry(key).or_insert_with(zeroes).clone())
    }
}

/// How an operation has to end, unless its partner is lost.
#[derive(Clone, Debug)]
pub(crate) enum Expected {
    Success,
    Refusal,
    /// The buffer holds these bytes.
    Bytes(HeapBuffer, Rc<[u8]>),
    /// A receive has the message with this index among its source's operations. `None` is for a wildcard.
    Message(Option<usize>),
}

pub struct Rank {
    job: Rc<(Job, Vec<EndpointAddress>)>,
    own: usize,
    pub(crate) endpoint: Endpoint<SimHost<Expected>>,
    memory: Memory,
    /// The next operation to start, and the next for which to post a receive. Both count through the
    /// ranks, and then through the operations.
    next_send: usize,
    next_receive: usize,
    /// The write of the next operation has been started, and its read has not.
    has_written: bool,
    /// How many additions this rank has sent to each rank.
    additions: Vec<u16>,
    posted: usize,
    /// How many operations and receives have not ended.
    pending: usize,
    /// The rank calls its endpoint.
    pub(crate) is_running: bool,
    /// The rank posts receives.
    pub(crate) is_receiving: bool,
    pub(crate) is_killed: bool,
    /// How many messages have arrived, by source.
    pub received: Vec<u32>,
    /// How many operations have failed, and the last cause.
    pub failures: Option<(usize, Cause)>,
}

impl Rank {
    pub(crate) fn new(
        job: Rc<(Job, Vec<EndpointAddress>)>,
        own: usize,
        rings: MemoryRings,
    ) -> Self {
        Self {
            endpoint: Endpoint::new(job.1[own], rings),
            additions: vec![0; job.1.len()],
            received: vec![0; job.1.len()],
            job,
            own,
            memory: Memory::default(),
            next_send: 0,
            next_receive: 0,
            has_written: false,
            posted: 0,
            pending: 0,
            is_running: true,
            is_receiving: true,
            is_killed: false,
            failures: None,
        }
    }

    /// Whether the rank is dead, or all of its operations have ended. It goes on serving the others.
    pub fn has_finished(&self) -> bool {
        self.is_killed || self.pending == 0 && self.next_send.min(self.next_receive) == self.total()
    }

    fn total(&self) -> usize {
        self.job.0.operations * self.job.1.len()
    }

    /// Runs until the rank has to wait for the daemon.
    pub(crate) fn run(&mut self) {
        while self.is_running && !self.is_killed {
            while self.next_send < self.total() && self.start_next().is_ok() {}
            while self.next_receive < self.total() && self.posted < POSTED && self.is_receiving {
                self.post_next();
            }
            let mut has_moved = self.endpoint.progress(&self.memory);
            while let Some(event) = self.endpoint.take_event() {
                self.check(event);
                has_moved = true;
            }
            if !has_moved {
                return;
            }
        }
    }

    fn start_next(&mut self) -> Result<(), Busy> {
        let (job, addresses) = &*self.job;
        let (to, index) = (self.next_send % addresses.len(), self.next_send / addresses.len());
        let ((step, seed), address) = (job.step(self.own, to, index), addresses[to]);
        let (bytes, place) = (
            |len| HeapBuffer::new(pattern(seed, len)),
            |key| (address, RemoteMemory { key, address: 0 }),
        );
        let region = (self.own as u64) << 32 | index as u64;
        let is_half_done = matches!(step, Step::WriteAndRead(_)) && !self.has_written;
        match step {
            Step::Message(len, options) => {
                let envelope = Envelope { tag: Some(index as u64), data: Some(self.own as u64) };
                self.endpoint.send(address, envelope, bytes(len), options, Expected::Success)
            }
            Step::WriteAndRead(len) if is_half_done => {
                self.endpoint.write(place(region), bytes(len), None, false, Expected::Success)
            }
            Step::WriteAndRead(len) => {
                let buffer = HeapBuffer::new(vec![0; len]);
                self.endpoint.read(
                    place(region),
                    buffer.clone(),
                    Expected::Bytes(buffer, pattern(seed, len).into()),
                )
            }
            Step::RefusedWrite(len) => {
                self.endpoint.write(place(WRONG_KEY), bytes(len), None, false, Expected::Refusal)
            }
            Step::FetchAndAdd => {
                let (old, sum) = (
                    HeapBuffer::new(vec![0; 2]),
                    Atomic { operation: Operation::Sum, datatype: Datatype::U16, count: 1 },
                );
                let expected =
                    Expected::Bytes(old.clone(), self.additions[to].to_le_bytes().into());
                let counter = place(region | u64::from(u32::MAX));
                let started =
                    self.endpoint.atomic(counter, (sum, vec![1, 0]), Some(old), false, expected);
                started.map(|()| self.additions[to] += 1)
            }
        }?;
        (self.has_written, self.pending) = (is_half_done, self.pending + 1);
        self.next_send += usize::from(!is_half_done);
        Ok(())
    }

    /// Posts a receive if the next operation towards this rank is a message. It takes any tag, so the tag
    /// that it gets shows whether messages are matched in order.
    fn post_next(&mut self) {
        let (job, addresses) = &*self.job;
        let (from, index) =
            (self.next_receive % addresses.len(), self.next_receive / addresses.len());
        self.next_receive += 1;
        if let (Step::Message(..), _) = job.step(from, self.own, index) {
            let (source, index) = (!job.has_wildcards).then_some((addresses[from], index)).unzip();
            let filter = Filter { source, tag: Some(TagFilter { tag: 0, ignore: u64::MAX }) };
            let buffer = HeapBuffer::new(vec![0; job.max_len]);
            self.endpoint.receive(filter, buffer, Expected::Message(index));
            (self.posted, self.pending) = (self.posted + 1, self.pending + 1);
        }
    }

    fn check(&mut self, event: Event<Expected, HeapBuffer>) {
        self.posted -=
            usize::from(matches!(event, Event::Received { .. } | Event::ReceiveFailed { .. }));
        match event {
            Event::Lost(..) => return,
            Event::Done(_, Err(Error::Lost(_, cause)))
            | Event::ReceiveFailed { error: Error::Lost(_, cause), .. } => {
                self.failures = Some((self.failures.map_or(0, |(count, _)| count) + 1, cause))
            }
            Event::Done(Expected::Success, Ok(()))
            | Event::Done(Expected::Refusal, Err(Error::Refused)) => {}
            Event::Done(Expected::Bytes(buffer, bytes), Ok(())) => {
                assert!(buffer.to_vec() == *bytes, "a wrong read")
            }
            Event::Received { context: Expected::Message(expected), message, buffer, .. } => {
                let (from, index) =
                    message.envelope.data.zip(message.envelope.tag).expect("an envelope");
                let (from, index) = (from as usize, index as usize);
                assert_eq!((message.source, index), (self.job.1[from], expected.unwrap_or(index)));
                let (step, seed) = self.job.0.step(from, self.own, index);
                let is_right =
                    matches!(step, Step::Message(len, _) if buffer.to_vec() == pattern(seed, len));
                assert!(is_right, "message {index} from rank {from} is wrong");
                self.received[from] += 1;
            }
            other => unreachable!("{:.300}", format!("{other:?}")),
        }
        self.pending -= 1;
    }
}
