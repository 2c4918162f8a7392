//! The client library, through embedded engines on loopback. These tests need no privilege.

#![cfg(test)]
#![expect(unsafe_code, reason = "fork")]

use std::io::{BufRead, ErrorKind, Read, Write};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use senic::{Channel, Options};
use senic_engine::Engine;
use senic_lab::{Lab, Pattern, Setup};

/// Two embedded engines, the nodes `a` and `b`, that are each other's peer.
struct Pair {
    engines: Vec<Engine>,
    _lab: Lab,
}

impl Pair {
    /// `settings` are lines for the top of both configuration files.
    fn new(settings: &str) -> Self {
        let lab = Lab::loopback(2).unwrap();
        let config =
            |node| lab.save_config(node, &lab.config(node, &Setup::new("udp", settings))).unwrap();
        Self {
            engines: (0..2).map(|node| Engine::embed(config(node)).unwrap()).collect(),
            _lab: lab,
        }
    }

    /// Opens a channel from `a` to `b`, and returns its near end at `a` and its far end at `b`.
    fn channel(&self, window: u64) -> std::io::Result<(Channel, Channel)> {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(0);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        let listener = self.engines[1].client().listen(port)?;
        let near =
            self.engines[0].client().connect_with("b", port, &Options::default().window(window))?;
        Ok((near, listener.accept()?))
    }
}

/// Forks, runs `child` in the new process, and returns its result. `child` must take no lock
/// other than the allocator's, since another thread may have held that lock at the fork.
fn run_in_forked_child(child: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child at most allocates, which glibc allows, and leaves by `_exit`.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::_exit(child().into());
        }
        assert_eq!(libc::waitpid(pid, &raw mut status, 0), pid);
    }
    libc::WEXITSTATUS(status) == 1
}

#[test]
fn messages_keep_their_boundaries_at_every_size_around_the_window() {
    let pair = Pair::new("");
    let (mut near, mut far) = pair.channel(4096).unwrap();
    assert_eq!((near.peer(), far.peer()), ("b", "a"));
    let sizes = || [0, 1, 0, 100_000].into_iter().chain(4080..4100).chain(0..200);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sizes().for_each(|size| near.send(Pattern::piece(size as u64, size)).unwrap());
            near.finish().unwrap();
        });
        let mut message = vec![1];
        for size in sizes() {
            assert!(far.recv(&mut message).unwrap());
            assert!(message == Pattern::piece(size as u64, size), "size {size}");
        }
        assert!(!far.recv(&mut message).unwrap() && message.is_empty());
    });
}

#[test]
fn one_direction_stays_open_when_the_other_has_ended() {
    let pair = Pair::new("");
    let (mut near, mut far) = pair.channel(4096).unwrap();
    near.write_all(b"ques")
        .and_then(|()| near.send(b""))
        .and_then(|()| near.write_all(b"tion"))
        .unwrap();
    near.shutdown().unwrap();
    assert_eq!(near.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(std::io::read_to_string(&mut far).unwrap(), "question");
    far.write_all(b"answer").and_then(|()| far.shutdown()).unwrap();
    drop(far);
    assert_eq!(std::io::read_to_string(&mut near).unwrap(), "answer");
}

#[test]
fn a_dropped_writer_delivers_what_it_wrote_and_then_an_error() {
    let pair = Pair::new("");
    let (mut near, mut far) = pair.channel(4096).unwrap();
    near.write_all(b"so far").unwrap();
    drop(near);
    let mut arrived = Vec::new();
    assert_eq!(far.read_to_end(&mut arrived).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert_eq!(arrived, b"so far");
    assert_eq!(far.finish().unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn split_halves_echo_more_than_any_window_holds() {
    const LEN: u64 = 8 << 20;
    let pair = Pair::new("");
    let (near, far) = pair.channel(64 << 10).unwrap();
    let ((near_reader, mut near_writer), (mut far_reader, mut far_writer)) =
        (near.split(), far.split());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            Pattern::write(&mut near_writer, LEN).and_then(|()| near_writer.finish()).unwrap()
        });
        scope.spawn(|| {
            std::io::copy(&mut far_reader, &mut far_writer)
                .and_then(|_| far_writer.finish())
                .unwrap()
        });
        assert_eq!(Pattern::read(near_reader, |_| {}).unwrap(), LEN);
    });
}

#[test]
fn memory_is_charged_while_a_channel_is_open() {
    let pair = Pair::new("limits.memory_per_user = \"3MiB\"");
    let first = pair.channel(1 << 20).unwrap();
    assert_eq!(pair.channel(1 << 20).err().unwrap().kind(), ErrorKind::QuotaExceeded);
    drop(first);
    let timeout = Duration::from_secs(20);
    senic_lab::wait_until("the memory to be freed", timeout, || pair.channel(1 << 20).ok())
        .unwrap();
}

#[test]
fn a_stopped_engine_drains_closed_channels_and_fails_open_ones() {
    let mut pair = Pair::new("");
    let ((mut closed, mut reader), (mut open, _far)) =
        (pair.channel(1 << 20).unwrap(), pair.channel(4096).unwrap());
    Pattern::write(&mut closed, 50_000).and_then(|()| closed.shutdown()).unwrap();
    drop(closed);
    let client = pair.engines.remove(0).client();
    assert_eq!(Pattern::read(&mut reader, |_| {}).unwrap(), 50_000);
    assert_eq!(open.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionAborted);
    assert!(client.connect("b", 1).is_err());
}

#[test]
fn the_child_of_a_fork_can_neither_seal_nor_disturb_a_channel() {
    let pair = Pair::new("");
    let (near, mut far) = pair.channel(4096).unwrap();
    let mut near = Some(near);
    // The child takes its copy of the channel, and so drops it too.
    assert!(run_in_forked_child(|| {
        let mut near = near.take().unwrap();
        [near.send(b"child"), near.flush()].iter().all(Result::is_err)
    }));
    near.as_mut().unwrap().send(b"parent").unwrap();
    assert_eq!(far.read(&mut [0; 10]).unwrap(), 6);
}

#[test]
fn consume_in_the_child_of_a_fork_does_not_move_the_parents_stream() {
    // One packet carries this many bytes. Consuming half of them is enough to tell the worker.
    const LEN: usize = 1000;
    let pair = Pair::new("");
    let (mut near, mut far) = pair.channel(4096).unwrap();
    near.send(Pattern::piece(0, LEN)).unwrap();
    assert_eq!(far.fill_buf().unwrap().len(), LEN);
    assert!(run_in_forked_child(|| {
        far.consume(LEN);
        true
    }));

    // To send each reply, the worker reads the control block. Had the child moved the read offset
    // there, the parent's first read would move it back, and the worker would fail the channel.
    for offset in [0, LEN / 2] {
        far.send(b"reply").unwrap();
        assert!(near.recv(&mut Vec::new()).unwrap());
        let mut bytes = [0; LEN / 2];
        far.read_exact(&mut bytes).unwrap();
        Pattern::check(offset as u64, &bytes).unwrap();
    }
}

#[test]
fn an_unreliable_channel_refuses_a_message_that_it_cannot_reassemble() {
    let pair = Pair::new("");
    let listener = pair.engines[1].client().listen(1).unwrap();
    let options = Options::default().window(4096).unreliable(true).redundant(true);
    let mut near = pair.engines[0].client().connect_with("b", 1, &options).unwrap();
    assert_eq!([near.max_message(), listener.accept().unwrap().max_message()], [1024; 2]);
    assert_eq!(near.send(&[0; 1025]).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_timeout_ends_the_wait_of_a_thread_that_runs_the_engine() {
    let pair = Pair::new("");
    let (mut near, mut far) = pair.channel(4096).unwrap();
    far.set_timeout(Some(Duration::from_millis(20)));
    assert_eq!(far.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
    near.send(b"!").and_then(|()| near.flush()).unwrap();
    far.set_timeout(None);
    assert_eq!(far.read(&mut [0]).unwrap(), 1);
}
