//! Timeouts, non-blocking and async calls, and the examples, through daemons on loopback. It needs
//! no privilege.

#![cfg(test)]

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use senic::{Channel, Client, Options};
use senic_lab::{Daemon, Lab, Pattern, Process, Setup, binary};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const SHORT: Duration = Duration::from_millis(50);
const LONG: Duration = Duration::from_secs(10);
const WINDOW: usize = 64 << 10;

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

    fn channel(&self, port: u16) -> (Channel, Channel) {
        let listener = self.clients[1].listen(port).unwrap();
        (self.clients[0].connect("b", port).unwrap(), listener.accept().unwrap())
    }

    fn command(&self, node: usize, program: &Path) -> Command {
        let mut command = self.lab.nodes[node].command(program);
        command.env("SENIC_SOCKET", &self.lab.nodes[node].socket);
        command
    }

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

fn kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn is_readable(descriptor: impl AsFd, limit: Duration) -> bool {
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::try_from(limit).unwrap()))
        == Ok(1)
}

/// All that it printed.
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn a_call_that_times_out_loses_nothing_and_may_be_made_again() {
    let mut pair = Pair::new();
    let (mut near, mut far) = pair.channel(1);
    let (mut message, timed_out) = (Vec::new(), Some(ErrorKind::TimedOut));
    [&mut near, &mut far].into_iter().for_each(|channel| channel.set_timeout(Some(SHORT)));
    let start = Instant::now();
    assert_eq!((kind(far.recv(&mut message)), kind(far.read(&mut [0]))), (timed_out, timed_out));
    assert!(start.elapsed() >= 2 * SHORT);
    let sent =
        (0..).take_while(|&number| near.send(Pattern::piece(number, 40_000)).is_ok()).count();
    assert_eq!(kind(near.finish()), timed_out);
    [&mut near, &mut far].into_iter().for_each(|channel| channel.set_timeout(Some(LONG)));
    for number in 0..sent as u64 {
        assert!(far.recv(&mut message).unwrap() && message == Pattern::piece(number, 40_000));
    }
    assert!(!far.recv(&mut message).unwrap());
    near.finish().unwrap();

    // The two cannot come apart, so the stream is cut off.
    far.set_timeout(Some(SHORT));
    assert_eq!(kind(far.send(Pattern::piece(0, 3 * WINDOW))), timed_out);
    assert_eq!(kind(near.recv(&mut message)), Some(ErrorKind::UnexpectedEof));

    let mut listener = pair.clients[1].listen(2).unwrap();
    listener.set_timeout(Some(SHORT));
    assert_eq!(kind(listener.accept()), timed_out);
    for stopped in [1, 0] {
        pair.daemons[stopped].process.signal(Signal::SIGSTOP).unwrap();
        assert_eq!(
            kind(pair.clients[0].connect_with("b", 2, &Options::default().timeout(SHORT))),
            timed_out
        );
    }
}

#[test]
fn a_descriptor_tells_when_a_call_is_worth_making_again() {
    let (pair, blocked) = (Pair::new(), Some(ErrorKind::WouldBlock));
    let mut listener = pair.clients[1].listen(1).unwrap();
    listener.set_nonblocking(true);
    assert_eq!(kind(listener.accept()), blocked);
    let connecting = pair.clients[0].start_connect("b", 1, &Options::default()).unwrap();
    assert!(is_readable(&connecting, LONG) && is_readable(&listener, LONG));
    let (mut near, mut far) = (connecting.finish().unwrap(), listener.accept().unwrap());

    near.set_nonblocking(true);
    let (mut reader, mut writer) = near.split();
    assert_eq!(kind(writer.send(Pattern::piece(0, WINDOW))), Some(ErrorKind::InvalidInput));
    let mut sent = 0;
    // Until both rings are full, and both descriptors quiet.
    while [reader.descriptor(), writer.descriptor()]
        .into_iter()
        .any(|fd| is_readable(fd.unwrap(), 4 * SHORT))
    {
        while let Ok(len) = writer.write(Pattern::piece(sent, 10_000)) {
            sent += len as u64;
        }
        assert_eq!(kind(reader.read(&mut [0])), blocked);
    }

    // A message larger than the window comes in parts, and the other half takes none of its rings.
    let mut message = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..20).for_each(|number| far.send(Pattern::piece(number, 3 * WINDOW)).unwrap())
        });
        for number in 0..20 {
            while let Err(error) = reader.recv(&mut message) {
                assert_eq!(
                    (Some(error.kind()), kind(writer.send(&[0; 30_000]))),
                    (blocked, blocked)
                );
                assert!(is_readable(reader.descriptor().unwrap(), LONG));
            }
            assert!(message == Pattern::piece(number, 3 * WINDOW));
        }
    });
    assert_eq!(Pattern::read(far.take(sent), |_| {}).unwrap(), sent);
    assert!(is_readable(writer.descriptor().unwrap(), LONG));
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
    let (long, mut message) = (Pattern::piece(0, Pattern::LONGEST), Vec::new());
    let receive = async {
        while tokio::time::timeout(Duration::ZERO, far.reader().recv(&mut Vec::new()))
            .await
            .is_err()
        {}
        far.reader().recv(&mut message).await
    };
    tokio::try_join!(
        async { near.writer().send(long).await.and(near.writer().send(long).await) },
        receive
    )
    .unwrap();
    assert!(message == long);

    let write = async { far.write_all(long).await.and(far.shutdown().await) };
    message.clear();
    tokio::try_join!(write, near.read_to_end(&mut message)).unwrap();
    assert!(message == long);
    let refused = senic::tokio::connect(&pair.clients[0], "b", 2, &options).await;
    assert_eq!(kind(refused), Some(ErrorKind::ConnectionRefused));
}

#[test]
fn every_waiting_call_fails_within_a_second_of_the_daemons_death() {
    let mut pair = Pair::new();
    let [
        (mut reading, _a),
        (mut writing, _b),
        (mut finishing, _c),
        (mut polling, _d),
        (awaiting, _e),
    ] = [1, 2, 3, 4, 5].map(|port| pair.channel(port));
    let (client, listener) = (pair.clients[0].clone(), pair.clients[0].listen(1).unwrap());
    pair.daemons[1].process.signal(Signal::SIGSTOP).unwrap();
    let calls: [Box<dyn FnOnce() -> io::Result<()> + Send>; 7] = [
        Box::new(move || reading.read_exact(&mut [0])),
        Box::new(move || Pattern::write(&mut writing, 1 << 30)),
        Box::new(move || finishing.finish()),
        Box::new(move || listener.accept().map(drop)),
        Box::new(move || client.connect("b", 9).map(drop)),
        Box::new(move || {
            polling.set_nonblocking(true);
            while kind(polling.read(&mut [0])) == Some(ErrorKind::WouldBlock) {
                assert!(is_readable(polling.reader().descriptor()?, LONG));
            }
            polling.read_exact(&mut [0])
        }),
        Box::new(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
            runtime
                .block_on(async { senic::tokio::Channel::new(awaiting)?.read_u8().await.map(drop) })
        }),
    ];
    let threads = calls.map(|call| std::thread::spawn(|| (kind(call()), Instant::now())));
    std::thread::sleep(4 * SHORT);
    let killed = Instant::now();
    pair.daemons[0].process.signal(Signal::SIGKILL).unwrap();
    for (kind, at) in threads.map(|thread| thread.join().unwrap()) {
        assert!(
            kind == Some(ErrorKind::ConnectionAborted)
                && (killed..killed + Duration::from_secs(1)).contains(&at),
            "{kind:?}"
        );
    }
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
