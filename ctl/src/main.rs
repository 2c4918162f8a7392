//! `senicctl`: a module for each command.

mod key;
mod listen;
mod ping;
mod send;
mod status;
mod table;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use senic::Client;
use senic_ipc::control::DEFAULT_SOCKET;

/// Steers senicd, and sends and receives through it. With no command, shows the status.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The daemon's control socket
    #[arg(long, global = true, value_name = "PATH", env = "SENIC_SOCKET", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Show rails, peers and paths
    Status(status::Arguments),
    /// Accept one channel, and write its bytes to stdout; succeeds only on a complete stream
    Listen(listen::Arguments),
    /// Send stdin; succeeds only when the listener has read every byte
    Send(send::Arguments),
    /// Measure the round-trip time to a peer, path by path
    Ping(ping::Arguments),
    /// Manage keys
    #[command(subcommand)]
    Key(key::Command),
}

fn main() -> ExitCode {
    let Arguments { socket, command } = Arguments::parse();
    let client = Client::new(socket);
    let outcome = match command.unwrap_or(Command::Status(status::Arguments::default())) {
        Command::Status(arguments) => status::run(&client, &arguments),
        Command::Listen(arguments) => listen::run(&client, &arguments),
        Command::Send(arguments) => send::run(&client, &arguments),
        Command::Ping(arguments) => ping::run(&client, &arguments),
        Command::Key(command) => key::run(&command),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = io::Write::write_all(&mut io::stderr(), format!("senicctl: {error:#}\n").as_bytes());
    ExitCode::FAILURE
}
