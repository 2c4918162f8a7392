//! `senicctl forward`. Each end is run by a user of that node, so no peer can choose what is reached.

mod socket;

use std::io::{self, BufRead, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use senic::{Channel, Client, Reader, Writer};
use socket2::Socket;

use self::socket::Address;
use crate::daemon::remark;

/// The pause after a failed accept, and between tries for a daemon that has stopped.
const RETRY: Duration = Duration::from_millis(200);

/// How often a direction that is idle looks whether the other has failed.
const GLANCE: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Listen on a local socket, and join each connection to a channel to a peer's port
    Out {
        /// PORT on 127.0.0.1, HOST:PORT, or a Unix socket's path
        local: Address,
        peer: String,
        port: u16,
    },
    /// Listen on a senic port, and join each channel to a connection to a local socket
    In {
        port: u16,
        /// PORT on 127.0.0.1, HOST:PORT, or a Unix socket's path
        local: Address,
        /// Refuse all peers but these
        #[arg(long, value_name = "PEER", value_delimiter = ',')]
        from: Vec<String>,
    },
}

/// Runs until it is killed, also through a restart of the daemon.
pub(crate) fn run(client: &Client, command: &Command) -> Result<()> {
    thread::scope(|scope| {
        let spawn = |job: Box<dyn FnOnce() -> Result<()> + Send>| {
            let report = || job().unwrap_or_else(|error| remark(format_args!("{error:#}")));
            thread::Builder::new().spawn_scoped(scope, report).map(drop)
        };
        match command {
            Command::Out { local, peer, port } => {
                let listener =
                    local.listen().with_context(|| format!("cannot listen on {local}"))?;
                remark(format_args!("forwarding {local} to {peer}, port {port}"));
                loop {
                    let serve = |(socket, _)| {
                        spawn(Box::new(move || join(&socket, client.connect(peer, *port))))
                    };
                    listener.accept().and_then(serve).unwrap_or_else(pause);
                }
            }
            Command::In { port, local, from } => {
                let listen = || crate::listen::listen(client, *port, from);
                let mut listener = listen()?;
                remark(format_args!("forwarding port {port} to {local}"));
                loop {
                    let serve = |channel| {
                        let connect = move || {
                            local.connect().with_context(|| format!("cannot connect to {local}"))
                        };
                        spawn(Box::new(move || join(&connect()?, Ok(channel))))
                    };
                    if let Err(error) = listener.accept().and_then(serve) {
                        pause(error);
                        listener = listen().unwrap_or(listener);
                    }
                }
            }
        }
    })
}

/// Says each error once, until another has come.
fn pause(error: io::Error) {
    thread_local!(static LAST: std::cell::Cell<Option<io::ErrorKind>> = const { std::cell::Cell::new(None) });
    if LAST.replace(Some(error.kind())) != Some(error.kind()) {
        remark(error);
    }
    thread::sleep(RETRY);
}

/// An end in either direction is passed on. After a failure, a TCP connection is reset and the
/// channel cut off, so that neither side takes a part for the whole.
fn join(socket: &Socket, channel: io::Result<Channel>) -> Result<()> {
    socket.set_linger(Some(Duration::ZERO))?;
    let _ = socket.set_tcp_nodelay(true);
    let ((mut reader, writer), failed) = (channel?.split(), &AtomicBool::new(false));
    let fail = |error| {
        let is_first = !failed.swap(true, SeqCst);
        let _ = socket.shutdown(Shutdown::Read);
        if is_first { Err(error) } else { Ok(()) }
    };
    reader.set_timeout(Some(GLANCE));
    thread::scope(|scope| {
        let outward = thread::Builder::new()
            .spawn_scoped(scope, || send(socket, writer, failed).or_else(fail))?;
        let inward = receive(socket, &mut reader, failed).or_else(fail);
        inward.and(outward.join().unwrap_or(Ok(())))
    })?;
    Ok(socket.set_linger(None)?)
}

fn send(mut socket: &Socket, mut writer: Writer, failed: &AtomicBool) -> io::Result<()> {
    while writer.write_in_place(|space| socket.read(space))? > 0 {}
    if failed.load(SeqCst) { Ok(()) } else { writer.shutdown() }
}

fn receive(mut socket: &Socket, reader: &mut Reader, failed: &AtomicBool) -> io::Result<()> {
    loop {
        let len = match reader.fill_buf() {
            Ok([]) => return socket.shutdown(Shutdown::Write),
            Ok(bytes) => socket.write_all(bytes).map(|()| bytes.len())?,
            Err(error) if error.kind() == io::ErrorKind::TimedOut && !failed.load(SeqCst) => 0,
            Err(error) => return Err(error),
        };
        reader.consume(len);
    }
}
