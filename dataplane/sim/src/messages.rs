//! Applications that send numbered messages on a schedule, and time and check each that arrives.

use std::collections::HashSet;
use std::time::Duration;

use senic_transport::Instant;
use senic_wire::{Offset, PREFIX_LEN};

use crate::app::PATTERN;
use crate::memory::Inner;

/// A message starts with its number, and the time at which it was due.
const STAMP: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Messages {
    pub count: u64,
    /// Bytes in each: 16 to 50,000, and a quarter of the window at most.
    pub size: usize,
    pub interval: Duration,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    start: Option<Instant>,
    sent: u64,
    seen: HashSet<u64>,
    pub(crate) delays: Vec<Duration>,
}

fn body(number: u64, size: usize) -> &'static [u8] {
    &PATTERN[number as usize % 50_000..][..size - STAMP]
}

impl Mailbox {
    /// Writes those that are due and fit. Returns whether that was the last.
    pub(crate) fn write(&mut self, now: Instant, inner: &mut Inner, messages: Messages) -> bool {
        let (Messages { count, size, interval }, window) = (messages, inner.send.len());
        while self.sent < count
            && inner.written + PREFIX_LEN + size <= inner.progress.freed + window
        {
            let due = *self.start.get_or_insert(now) + interval * self.sent as u32;
            if due > now {
                break;
            }
            let (prefix, stamp) =
                ((size as u32).to_be_bytes(), [self.sent, due.0].map(u64::to_be_bytes));
            for &byte in
                [&prefix, stamp.as_flattened(), body(self.sent, size)].into_iter().flatten()
            {
                inner.send[inner.written.0 as usize % window] = byte;
                inner.written += 1;
            }
            self.sent += 1;
        }
        self.sent == count
    }

    pub(crate) fn read(&mut self, now: Instant, inner: &mut Inner, unreliable: bool) {
        let bytes = |at: Offset, len: usize| -> Vec<u8> {
            (at.0 as usize..).take(len).map(|at| inner.receive[at % inner.receive.len()]).collect()
        };
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (mut at, filled) = (inner.state.consumed, inner.progress.filled);
        while filled - at >= PREFIX_LEN {
            let size = number(&bytes(at, PREFIX_LEN)) as usize;
            if filled - at < PREFIX_LEN + size {
                break;
            }
            let message = bytes(at + PREFIX_LEN, size);
            let (index, due) = (number(&message[..8]), Instant(number(&message[8..STAMP])));
            assert!(message[STAMP..] == *body(index, size), "message {index} has a wrong byte");
            assert!(
                unreliable || index == self.seen.len() as u64,
                "message {index} is out of order"
            );
            assert!(self.seen.insert(index), "message {index} came twice");
            self.delays.push(now - due);
            at += PREFIX_LEN + size;
        }
        assert!(!unreliable || at == filled, "a part of a message was delivered");
        inner.state.consumed = at;
    }
}
