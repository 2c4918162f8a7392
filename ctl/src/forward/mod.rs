//! `senicctl forward`: carries local TCP or Unix connections over senic channels. Each end is run
//! by a user of that node, so no peer can choose which local socket is reached.

mod socket;
mod splice;

use std::io;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use senic::Client;
use socket2::Socket;

use self::socket::Address;
use self::splice::splice;
use crate::accept;
use crate::daemon::print_notice;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Listen on a local socket, and join each connection to a channel to a peer's port
    Out {
        /// PORT on 127.0.0.1, HOST:PORT, or a Unix socket's path
        local: Address,
        /// The peer's name
        peer: String,
        /// The senic port on the peer
        port: u16,
    },
    /// Listen on a senic port, and join each channel to a connection to a local socket
    In {
        /// The senic port to listen on
        port: u16,
        /// PORT on 127.0.0.1, HOST:PORT, or a Unix socket's path
        local: Address,
        /// Accept channels only from these peers
        #[arg(long, value_name = "PEER", value_delimiter = ',')]
        from: Vec<String>,
    },
}

/// Forwards connections until the process is killed, also across a restart of the daemon.
pub(crate) fn run(client: &Client, command: &Command) -> Result<()> {
    let mut pause = accept::pause_after_error();
    thread::scope(|scope| {
        let spawn = |job: Box<dyn FnOnce() -> Result<()> + Send>| {
            let report = || job().unwrap_or_else(|error| print_notice(format_args!("{error:#}")));
            thread::Builder::new().spawn_scoped(scope, report).map(drop)
        };
        match command {
            Command::Out { local, peer, port } => {
                let listener =
                    local.listen().with_context(|| format!("cannot listen on {local}"))?;
                print_notice(format_args!("forwarding {local} to {peer}, port {port}"));
                loop {
                    let serve = |socket| {
                        spawn(Box::new(move || Ok(splice(&socket, client.connect(peer, *port)?)?)))
                    };
                    listener
                        .accept()
                        .and_then(|(socket, _)| reset_on_close(socket))
                        .and_then(serve)
                        .unwrap_or_else(&mut pause);
                }
            }
            Command::In { port, local, from } => {
                let channels = accept::for_ever(client, *port, from)?;
                print_notice(format_args!("forwarding port {port} to {local}"));
                for channel in channels {
                    let connect = move || {
                        let socket = local.connect().and_then(reset_on_close);
                        socket.with_context(|| format!("cannot connect to {local}"))
                    };
                    spawn(Box::new(move || Ok(splice(&connect()?, channel)?)))
                        .unwrap_or_else(&mut pause);
                }
                Ok(())
            }
        }
    })
}

/// Turns on `TCP_NODELAY`, and sets a linger time of zero so that closing the socket resets a TCP
/// connection. [`splice`] restores the normal close once it has succeeded.
fn reset_on_close(socket: Socket) -> io::Result<Socket> {
    let _ = socket.set_tcp_nodelay(true);
    socket.set_linger(Some(Duration::ZERO)).map(|()| socket)
}
