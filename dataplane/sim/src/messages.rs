//! Applications that send numbered messages on a schedule, and time and check each that arrives.

use std::collections::HashSet;
use std::time::Duration;

use senic_transport::Instant;
use senic_wire::{Offset, PREFIX_LEN};

use crate::app::PATTERN;
use crate::memory::SharedState;

/// The bytes of a message's header, which holds its number and the time at which it was due.
const HEADER_LEN: usize = 16;

/// A schedule of `count` messages, one every `interval`.
#[derive(Clone, Copy, Debug)]
pub struct Messages {
    pub count: u64,
    /// The bytes in each message: 16 to 50,000, and a quarter of the window at most.
    pub size: usize,
    pub interval: Duration,
}

/// One application's record of the messages that it has sent or received.
#[derive(Default)]
pub(crate) struct MessageLog {
    /// When the first message was due; `None` before that.
    start: Option<Instant>,
    /// How many messages have been written.
    sent: u64,
    /// The numbers of the messages that have arrived.
    seen: HashSet<u64>,
    /// How long after it was due each message arrived, in the order of arrival.
    pub(crate) delays: Vec<Duration>,
}

/// The bytes that follow the header in the message with this number and total size.
fn body(number: u64, size: usize) -> &'static [u8] {
    &PATTERN[number as usize % 50_000..][..size - HEADER_LEN]
}

impl MessageLog {
    /// Writes the messages that are due and fit in the send ring. Returns whether all are written.
    pub(crate) fn write(
        &mut self,
        now: Instant,
        shared: &mut SharedState,
        messages: Messages,
    ) -> bool {
        let (Messages { count, size, interval }, window) = (messages, shared.send.len());
        while self.sent < count
            && shared.written + PREFIX_LEN + size <= shared.progress.freed + window
        {
            let due = *self.start.get_or_insert(now) + interval * self.sent as u32;
            if due > now {
                break;
            }
            let (prefix, header) =
                ((size as u32).to_be_bytes(), [self.sent, due.0].map(u64::to_be_bytes));
            for &byte in
                [&prefix, header.as_flattened(), body(self.sent, size)].into_iter().flatten()
            {
                shared.send[shared.written.0 as usize % window] = byte;
                shared.written += 1;
            }
            self.sent += 1;
        }
        self.sent == count
    }

    /// Reads every whole message, and checks its bytes, that it is no duplicate and, on a reliable
    /// channel, its order.
    pub(crate) fn read(&mut self, now: Instant, shared: &mut SharedState, unreliable: bool) {
        let bytes = |at: Offset, len: usize| -> Vec<u8> {
            (at.0 as usize..)
                .take(len)
                .map(|at| shared.receive[at % shared.receive.len()])
                .collect()
        };
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (mut at, filled) = (shared.state.consumed, shared.progress.filled);
        while filled - at >= PREFIX_LEN {
            let size = number(&bytes(at, PREFIX_LEN)) as usize;
            if filled - at < PREFIX_LEN + size {
                break;
            }
            let message = bytes(at + PREFIX_LEN, size);
            let (index, due) = (number(&message[..8]), Instant(number(&message[8..HEADER_LEN])));
            assert!(
                message[HEADER_LEN..] == *body(index, size),
                "message {index} has a wrong byte"
            );
            assert!(
                unreliable || index == self.seen.len() as u64,
                "message {index} is out of order"
            );
            assert!(self.seen.insert(index), "message {index} came twice");
            self.delays.push(now - due);
            at += PREFIX_LEN + size;
        }
        assert!(!unreliable || at == filled, "a part of a message was delivered");
        shared.state.consumed = at;
    }
}
