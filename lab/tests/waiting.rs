//! Timeouts, blocking, non-blocking and async calls, and the examples, through daemons on loopback.
//! These tests need no privilege.

#![cfg(test)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use senic::{Channel, Client, Options};
use senic_lab::{Daemon, Lab, Pattern, Process, Setup, binary, wait_until};
use senic_wire::PREFIX_LEN;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// A timeout that is meant to expire.
const SHORT_TIMEOUT: Duration = Duration::from_millis(50);

/// The limit on waiting for what takes milliseconds, on a machine that may be very busy.
const LONG_TIMEOUT: Duration = Duration::from_secs(20);

/// Bytes in each ring of a channel.
const WINDOW: usize = 64 << 10;

/// Two daemons, the nodes `a` and `b`, that are each other's peer, and a client of each.
struct Pair {
    daemons: Vec<Daemon>,
    clients: [Client; 2],
    lab: Lab,
}

impl Pair {
    fn new() -> Self {
        let lab = Lab::loopback(1).unwrap();
        let daemons = lab.start_all(|_| Setup::new("udp", "window = \"64KiB\"")).unwrap();
        Self { daemons, clients: [0, 1].map(|node| lab.nodes[node].client()), lab }
    }

    /// Opens a channel from `a` to `b`, and returns its near end at `a` and its far end at `b`.
    fn channel(&self, port: u16) -> (Channel, Channel) {
        let listener = self.clients[1].listen(port).unwrap();
        (self.clients[0].connect("b", port).unwrap(), listener.accept().unwrap())
    }

    /// Sends a node's daemon SIGSTOP, and waits until all of its threads have stopped.
    fn suspend(&mut self, node: usize) {
        let pid = self.daemons[node].pid().unwrap();
        self.daemons[node].signal(Signal::SIGSTOP).unwrap();
        let stopped = || {
            let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
            threads.all(|thread| has_state(&thread.unwrap().path(), 'T')).then_some(())
        };
        wait_until("the daemon to stop", LONG_TIMEOUT, stopped).unwrap();
    }

    /// A command whose program uses that node's daemon.
    fn command(&self, node: usize, program: &Path) -> Command {
        let mut command = self.lab.nodes[node].command(program);
        command.env("SENIC_SOCKET", &self.lab.nodes[node].socket);
        command
    }

    /// Starts an example program on `b`, and waits until it listens on `port`.
    fn echo_server(&self, example: &str, port: u16) -> Process {
        let server =
            Process::spawn(self.command(1, &binary(example).unwrap()).arg(port.to_string()))
                .unwrap();
        self.daemons[1]
            .wait_for("the listener", |status| status.listeners.contains(&port))
            .map(|_| server)
            .unwrap()
    }
}

/// Whether the thread with this folder in `/proc` is in the state that `ps` shows by this letter.
fn has_state(thread: &Path, state: char) -> bool {
    fs::read_to_string(thread.join("stat")).is_ok_and(|stat| stat.contains(&format!(") {state} ")))
}

/// Runs `call` on a new thread, and returns once that thread sleeps in a system call. A wait for a
/// futex does not count, since any lock may cause one.
fn spawn_until_blocked<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let thread = std::thread::spawn(move || {
        sender.send(fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
        call()
    });
    let folder = receiver.recv().unwrap();
    let blocked = || {
        assert!(!thread.is_finished(), "the call has returned without blocking");
        let syscall = fs::read_to_string(folder.join("syscall")).ok()?;
        let number: libc::c_long = syscall.split(' ').next()?.parse().ok()?;
        (number != libc::SYS_futex && has_state(&folder, 'S')).then_some(())
    };
    wait_until("the call to block", LONG_TIMEOUT, blocked).unwrap();
    thread
}

/// Joins a thread, and fails if that takes longer than [`LONG_TIMEOUT`].
fn join<T>(thread: JoinHandle<T>) -> T {
    wait_until("the call to return", LONG_TIMEOUT, || thread.is_finished().then_some(())).unwrap();
    thread.join().unwrap()
}

fn error_kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn is_readable(descriptor: impl AsFd, limit: Duration) -> bool {
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::try_from(limit).unwrap()))
        == Ok(1)
}

/// Runs the command, and returns its standard output followed by its standard error.
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn a_call_that_times_out_loses_nothing_and_may_be_made_again() {
    let mut pair = Pair::new();
    let (mut near, mut far) = pair.channel(1);
    let (mut message, timed_out) = (Vec::new(), Some(ErrorKind::TimedOut));
    [&mut near, &mut far].into_iter().for_each(|channel| channel.set_timeout(Some(SHORT_TIMEOUT)));
    let start = Instant::now();
    assert_eq!(
        (error_kind(far.recv(&mut message)), error_kind(far.read(&mut [0]))),
        (timed_out, timed_out)
    );
    assert!(start.elapsed() >= 2 * SHORT_TIMEOUT);
    let sent =
        (0..).take_while(|&number| near.send(Pattern::piece(number, 40_000)).is_ok()).count();
    assert_eq!(error_kind(near.finish()), timed_out);
    [&mut near, &mut far].into_iter().for_each(|channel| channel.set_timeout(Some(LONG_TIMEOUT)));
    for number in 0..sent as u64 {
        assert!(far.recv(&mut message).unwrap() && message == Pattern::piece(number, 40_000));
    }
    assert!(!far.recv(&mut message).unwrap());
    near.finish().unwrap();

    // A message larger than the window cannot be taken back when its send times out half-way, so
    // the stream is cut off.
    far.set_timeout(Some(SHORT_TIMEOUT));
    assert_eq!(error_kind(far.send(Pattern::piece(0, 3 * WINDOW))), timed_out);
    assert_eq!(error_kind(near.recv(&mut message)), Some(ErrorKind::UnexpectedEof));

    let mut listener = pair.clients[1].listen(2).unwrap();
    listener.set_timeout(Some(SHORT_TIMEOUT));
    assert_eq!(error_kind(listener.accept()), timed_out);
    // A connect times out when the peer does not answer, and also when the local daemon does not.
    for node in [1, 0] {
        pair.suspend(node);
        assert_eq!(
            error_kind(pair.clients[0].connect_with(
                "b",
                2,
                &Options::default().timeout(SHORT_TIMEOUT)
            )),
            timed_out
        );
    }
}

#[test]
fn a_descriptor_tells_when_a_call_is_worth_making_again() {
    let (pair, blocked) = (Pair::new(), Some(ErrorKind::WouldBlock));
    let mut listener = pair.clients[1].listen(1).unwrap();
    listener.set_nonblocking(true);
    assert_eq!(error_kind(listener.accept()), blocked);
    let connecting = pair.clients[0].start_connect("b", 1, &Options::default()).unwrap();
    assert!(is_readable(&connecting, LONG_TIMEOUT) && is_readable(&listener, LONG_TIMEOUT));
    let (mut near, mut far) = (connecting.finish().unwrap(), listener.accept().unwrap());

    near.set_nonblocking(true);
    let (mut reader, mut writer) = near.split();
    assert_eq!(error_kind(writer.send(Pattern::piece(0, WINDOW))), Some(ErrorKind::InvalidInput));

    // These messages, with their prefixes, exactly fill the send ring and the far receive ring.
    let (count, len) = (8, WINDOW / 4 - PREFIX_LEN);
    for number in 0..count {
        let message = Pattern::piece(number * len as u64, len);
        while let Err(error) = writer.write(message).map(|written| assert_eq!(written, len)) {
            assert_eq!(Some(error.kind()), blocked);
            assert!(is_readable(writer.descriptor().unwrap(), LONG_TIMEOUT));
        }
    }
    let sent = count * len as u64;
    // A late doorbell may make a descriptor readable once more, until the next `WouldBlock`.
    let unreadable = || {
        assert_eq!(
            (error_kind(writer.write(&[0])), error_kind(reader.read(&mut [0]))),
            (blocked, blocked)
        );
        let descriptors = [reader.descriptor().unwrap(), writer.descriptor().unwrap()];
        descriptors.iter().all(|descriptor| !is_readable(descriptor, SHORT_TIMEOUT)).then_some(())
    };
    wait_until("both descriptors to stay unreadable", LONG_TIMEOUT, unreadable).unwrap();

    // A message larger than the window arrives in parts. The halves share a doorbell, and the
    // writer's calls in between must not make the reader miss a wake-up.
    let mut message = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..20).for_each(|number| far.send(Pattern::piece(number, 3 * WINDOW)).unwrap())
        });
        for number in 0..20 {
            while let Err(error) = reader.recv(&mut message) {
                assert_eq!(
                    (Some(error.kind()), error_kind(writer.send(&[0; 30_000]))),
                    (blocked, blocked)
                );
                assert!(is_readable(reader.descriptor().unwrap(), LONG_TIMEOUT));
            }
            assert!(message == Pattern::piece(number, 3 * WINDOW));
        }
    });
    assert_eq!(Pattern::read(far.take(sent), |_| {}).unwrap(), sent);
    assert!(is_readable(writer.descriptor().unwrap(), LONG_TIMEOUT));
}

#[tokio::test]
async fn async_channels_carry_streams_and_messages_and_a_cancelled_wait_loses_nothing() {
    let pair = Pair::new();
    let mut listener = senic::tokio::Listener::new(pair.clients[1].listen(1).unwrap()).unwrap();
    let options = Options::default();
    let (mut near, mut far) = tokio::try_join!(
        senic::tokio::connect(&pair.clients[0], "b", 1, &options),
        listener.accept()
    )
    .unwrap();
    let (long_message, mut message) = (Pattern::piece(0, Pattern::LONGEST), Vec::new());
    let receive = async {
        while tokio::time::timeout(Duration::ZERO, far.reader().recv(&mut Vec::new()))
            .await
            .is_err()
        {}
        far.reader().recv(&mut message).await
    };
    tokio::try_join!(
        async {
            near.writer().send(long_message).await.and(near.writer().send(long_message).await)
        },
        receive
    )
    .unwrap();
    assert!(message == long_message);

    let write = async { far.write_all(long_message).await.and(far.shutdown().await) };
    message.clear();
    tokio::try_join!(write, near.read_to_end(&mut message)).unwrap();
    assert!(message == long_message);
    let refused = senic::tokio::connect(&pair.clients[0], "b", 2, &options).await;
    assert_eq!(error_kind(refused), Some(ErrorKind::ConnectionRefused));
}

#[test]
fn every_waiting_call_fails_when_the_daemon_dies() {
    let mut pair = Pair::new();
    let [
        (mut reading, _a),
        (mut writing, _b),
        (mut finishing, _c),
        (mut polling, _d),
        (awaiting, _e),
    ] = [1, 2, 3, 4, 5].map(|port| pair.channel(port));
    let (client, listener) = (pair.clients[0].clone(), pair.clients[0].listen(1).unwrap());
    // With the peer suspended, nothing but the death of the local daemon ends the calls.
    pair.suspend(1);
    let options = Options::default().timeout(10 * LONG_TIMEOUT);
    let calls: [Box<dyn FnOnce() -> io::Result<()> + Send>; 7] = [
        Box::new(move || reading.read_exact(&mut [0])),
        Box::new(move || Pattern::write(&mut writing, 1 << 30)),
        Box::new(move || finishing.finish()),
        Box::new(move || listener.accept().map(drop)),
        Box::new(move || client.connect_with("b", 9, &options).map(drop)),
        Box::new(move || {
            polling.set_nonblocking(true);
            while error_kind(polling.read(&mut [0])) == Some(ErrorKind::WouldBlock) {
                assert!(is_readable(polling.reader().descriptor()?, LONG_TIMEOUT));
            }
            polling.read_exact(&mut [0])
        }),
        Box::new(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
            runtime
                .block_on(async { senic::tokio::Channel::new(awaiting)?.read_u8().await.map(drop) })
        }),
    ];
    let threads = calls.map(|call| spawn_until_blocked(|| (error_kind(call()), Instant::now())));
    let killed_at = Instant::now();
    pair.daemons[0].process.signal(Signal::SIGKILL).unwrap();
    for (error, returned_at) in threads.map(join) {
        assert_eq!(error, Some(ErrorKind::ConnectionAborted));
        assert!(returned_at >= killed_at);
    }
}

#[test]
#[expect(unsafe_code, reason = "the C API")]
fn no_call_of_the_c_api_hangs_behind_a_blocked_call_or_inside_a_callback() {
    /// A `senic_channel *`, which the C API allows several threads to use.
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    struct Handle(*mut c_void);
    // SAFETY: the library locks each half of the channel.
    unsafe impl Send for Handle {}
    unsafe extern "C" {
        fn senic_connect(
            socket: *const c_char,
            peer: *const c_char,
            port: u16,
            options: *const c_void,
            channel: *mut Handle,
        ) -> c_int;
        fn senic_read(channel: Handle, buffer: *mut u8, len: usize) -> isize;
        fn senic_write(channel: Handle, bytes: *const u8, len: usize) -> isize;
        fn senic_read_fd(channel: Handle) -> c_int;
        fn senic_write_fd(channel: Handle) -> c_int;
        fn senic_write_in_place(
            channel: Handle,
            fill: unsafe extern "C" fn(Handle, *mut u8, usize) -> usize,
            context: Handle,
        ) -> isize;
        fn senic_close(channel: Handle);
    }
    /// Fills in one byte, which says whether a write from inside the callback has failed.
    unsafe extern "C" fn write_inside(channel: Handle, space: *mut u8, _: usize) -> usize {
        // SAFETY: the channel is open, and the space has at least one byte.
        unsafe { space.write((senic_write(channel, [0].as_ptr(), 1) < 0).into()) };
        1
    }

    let pair = Pair::new();
    let listener = pair.clients[1].listen(1).unwrap();
    let socket = CString::new(pair.lab.nodes[0].socket.to_str().unwrap()).unwrap();
    let mut near = Handle(std::ptr::null_mut());
    // SAFETY: both strings end with a NUL, and the options may be null.
    let status = unsafe {
        senic_connect(socket.as_ptr(), c"b".as_ptr(), 1, std::ptr::null(), &raw mut near)
    };
    assert_eq!(status, 0);
    let mut far = listener.accept().unwrap();
    // SAFETY: the channel is open until every thread has been joined.
    let descriptors = move || unsafe { [senic_read_fd(near), senic_write_fd(near)] };

    // SAFETY: the channel is open, and the buffer has one byte.
    let read = spawn_until_blocked(move || unsafe { senic_read(near, [0].as_mut_ptr(), 1) });
    let during_read = join(std::thread::spawn(descriptors));
    assert!(during_read.iter().all(|&descriptor| descriptor >= 0) && !read.is_finished());
    far.send(b"!").unwrap();
    assert_eq!(join(read), 1);

    // The message is more than the send ring and the far receive ring hold together.
    let message = Pattern::piece(0, 3 * WINDOW);
    // SAFETY: the channel is open, and the message is static.
    let write = move || unsafe { senic_write(near, message.as_ptr(), message.len()) };
    let write = spawn_until_blocked(write);
    assert_eq!(join(std::thread::spawn(descriptors)), during_read);
    assert!(!write.is_finished());
    let mut received = Vec::new();
    assert!(far.recv(&mut received).unwrap() && received == message);
    assert_eq!(join(write), message.len().cast_signed());

    // SAFETY: the channel is open.
    let in_place = move || unsafe { senic_write_in_place(near, write_inside, near) };
    assert_eq!(join(std::thread::spawn(in_place)), 1);
    assert!(far.recv(&mut received).unwrap() && received == [1]);
    // SAFETY: no thread uses the channel any more.
    unsafe { senic_close(near) };
}

#[test]
fn the_rust_examples_work() {
    let pair = Pair::new();
    for (port, server) in [(1, "examples/echo"), (2, "examples/async_echo")] {
        let _server = pair.echo_server(server, port);
        let mut client = pair.command(0, &binary("examples/poll").unwrap());
        assert_eq!(
            output(client.args(["b", &port.to_string()])),
            "20000000 bytes came back intact\n"
        );
    }
}

#[test]
fn the_c_example_works_with_the_installed_shared_and_static_libraries() {
    let pair = Pair::new();
    let (_server, prefix) = (pair.echo_server("examples/echo", 1), pair.lab.file("usr"));
    let script = "deploy/install
        cc='cc -std=c99 -pedantic -Wall -Wextra -Werror client/examples/hello.c'
        $cc $(pkg-config --cflags --libs senic) -Wl,-rpath,$PREFIX/lib -o $PREFIX/shared
        $cc $(pkg-config --cflags senic) $PREFIX/lib/libsenic.a -o $PREFIX/static
        c++ -fsyntax-only -x c++ $PREFIX/include/senic.h";
    let mut build = Command::new("sh");
    build.args(["-ec", script]).current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    build
        .env("BUILD", binary("senicd").unwrap().parent().unwrap())
        .env("PREFIX", &prefix)
        .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    assert_eq!(output(&mut build), "");
    for program in ["shared", "static"].map(|name| prefix.join(name)) {
        assert_eq!(output(pair.command(0, &program).args(["b", "1"])), "b says hello, world\n");
        let refusal = output(pair.command(0, &program).args(["b", "2"]));
        assert_eq!(
            refusal,
            "the peer refused the channel: peer b, port 2: nothing listens on that port\n"
        );
    }
}
