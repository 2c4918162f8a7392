//! Runs the control block's sleep and wake protocol under loom, which explores the threads'
//! interleavings. A lost wake-up shows as a deadlock, which loom reports.

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;
use senic_wire::{ChannelState, End, Fault, Offset, Progress};

use crate::{ControlBlock, DoorbellWaiters, Half};

/// A model of the doorbell socket. Like the socket, it stays rung until a thread has listened.
#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    fn listen(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

/// A model of everything that a channel's worker and its two halves share.
#[derive(Default)]
struct Channel {
    control_block: ControlBlock,
    doorbell: Doorbell,
    /// A model of the reader's readiness fd, which every ring of the doorbell sets.
    readiness: Doorbell,
    waiters: DoorbellWaiters,
}

impl Channel {
    fn wait(&self, half: Half, at: u64, ready: impl Fn(Progress) -> bool) -> Progress {
        let ready = || ready(self.control_block.progress());
        while !ready() {
            self.waiters.sleep(&self.control_block, (half, Offset(at)), None, ready, || {
                self.doorbell.listen()
            });
        }
        self.control_block.progress()
    }

    fn publish(&self, filled: u64, freed: u64, fault: Option<Fault>) {
        let (filled, freed) = (Offset(filled), Offset(freed));
        if self.control_block.publish(Progress { filled, freed, fault, ..Progress::default() }) {
            self.doorbell.ring();
            self.readiness.ring();
        }
    }
}

/// Runs each of `threads` against one channel.
fn check<const N: usize>(threads: [fn(&Channel); N]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(if N > 2 { 2 } else { 3 });
    model.check(move || {
        let channel = Arc::new(Channel::default());
        let spawn = |run: &fn(&Channel)| {
            let (run, channel) = (*run, channel.clone());
            thread::spawn(move || run(&channel))
        };
        let others: Vec<_> = threads[1..].iter().map(spawn).collect();
        threads[0](&channel);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_parked_worker_is_woken_by_every_write_and_the_end() {
    check([
        |application| {
            let notify = || {
                application
                    .control_block
                    .take_worker_wake_request()
                    .then(|| application.doorbell.ring())
            };
            application.control_block.set_written(Offset(7));
            notify();
            let end = Some(End { at: Offset(0), complete: true });
            application.control_block.set_flags(ChannelState { end, ..ChannelState::default() });
            notify();
        },
        |worker| {
            let end = loop {
                worker.control_block.park();
                match worker.control_block.application().1.end {
                    Some(end) => break end,
                    None => worker.doorbell.listen(),
                }
                worker.control_block.unpark();
            };
            assert_eq!(end.at, Offset(7));
        },
    ]);
}

#[test]
fn a_sleeping_reader_is_woken_by_every_arrival() {
    check([
        |reader| {
            for at in [1, 2] {
                assert!(reader.wait(Half::Reader, at, |seen| seen.filled.0 >= at).filled.0 >= at);
            }
        },
        |worker| (1..=2).for_each(|filled| worker.publish(filled, 0, None)),
    ]);
}

#[test]
fn a_fault_wakes_a_writer_and_comes_with_the_final_offsets() {
    check([
        |writer| {
            let seen = writer.wait(Half::Writer, 100, |seen| seen.fault.is_some());
            assert_eq!((seen.filled, seen.freed), (Offset(3), Offset(4)));
        },
        |worker| worker.publish(3, 4, Some(Fault::PeerSilent)),
    ]);
}

#[test]
fn both_halves_wake_from_one_doorbell() {
    check([
        |reader| assert_eq!(reader.wait(Half::Reader, 1, |seen| seen.filled.0 == 1).filled.0, 1),
        |writer| assert_eq!(writer.wait(Half::Writer, 1, |seen| seen.freed.0 == 1).freed.0, 1),
        |worker| (0..=1).for_each(|freed| worker.publish(1, freed, None)),
    ]);
}

#[test]
fn a_flag_for_one_half_does_not_cost_the_other_its_wake_up() {
    check([
        |reader| assert!(reader.wait(Half::Reader, 1, |seen| seen.peer.read_all).peer.read_all),
        |writer| assert_eq!(writer.wait(Half::Writer, 1, |seen| seen.freed.0 == 1).freed.0, 1),
        |worker| {
            let peer = ChannelState { read_all: true, ..ChannelState::default() };
            for freed in [0, 1].map(Offset) {
                if worker.control_block.publish(Progress { freed, peer, ..Progress::default() }) {
                    worker.doorbell.ring();
                }
            }
        },
    ]);
}

#[test]
fn while_both_are_awake_neither_rings() {
    loom::model(|| {
        let control_block = ControlBlock::default();
        control_block.park();
        assert!(control_block.take_worker_wake_request());
        control_block.set_written(Offset(1));
        assert!(!control_block.take_worker_wake_request());
        assert!(!control_block.publish(Progress { filled: Offset(1), ..Progress::default() }));
    });
}

#[test]
fn a_half_that_polls_and_one_that_sleeps_take_no_wake_up_from_each_other() {
    check([
        |reader| {
            let drain = || *reader.doorbell.0.lock().unwrap() = false;
            reader.waiters.arm(&reader.control_block, (Half::Reader, Offset(1)), drain);
            while reader.control_block.progress().filled.0 == 0 {
                reader.readiness.listen();
                reader.waiters.arm(&reader.control_block, (Half::Reader, Offset(1)), drain);
            }
        },
        |writer| assert_eq!(writer.wait(Half::Writer, 1, |seen| seen.freed.0 == 1).freed.0, 1),
        |worker| (0..=1).for_each(|filled| worker.publish(filled, 1, None)),
    ]);
}
