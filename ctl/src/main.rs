//! `senicctl`: parses the command line, and runs the command. Each command has its own module.

mod accept;
mod cluster;
mod connect;
mod copy;
mod daemon;
mod doctor;
mod events;
mod filter;
mod forward;
mod hosts;
mod jobs;
mod key;
mod latency;
mod lines;
mod listen;
mod parallel;
mod peer;
mod perf;
mod ping;
mod progress;
mod rail;
mod ranges;
mod send;
mod status;
mod table;
mod top;
mod tunnel;
mod units;
mod upgrade;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use senic::Client;
use senic_ipc::admin::Admin;
use senic_ipc::control::DEFAULT_SOCKET;

use self::daemon::Format;

/// Steers senicd, and sends and receives through it. With no command, shows the status.
#[derive(Parser)]
#[command(name = "senicctl", version)]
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
    Status(Format),
    /// Show what has happened to this node's rails, peers and paths
    Events(Format),
    /// Accept one channel, and write its bytes to stdout; succeeds only on a complete stream
    Listen(listen::Arguments),
    /// Send stdin; succeeds only when the listener has read every byte
    Send(send::Arguments),
    /// Join stdin and stdout to a channel, as ssh's ProxyCommand needs
    Connect(connect::Arguments),
    /// Copy files and folders to other nodes, or from one; goes on where an earlier copy has stopped
    Cp(copy::Arguments),
    /// Let peers copy files to and from a folder with `senicctl cp`
    Serve(copy::serve::Arguments),
    /// Measure the round-trip time to a peer, path by path
    Ping(ping::Arguments),
    /// Watch each rail's and path's rate, round-trip time, loss and state
    Top,
    /// Show each rail's recent round-trip times, as percentiles and a histogram
    Latency(latency::Arguments),
    /// Load each path to or from a peer in turn, and show what it carries
    Perf(perf::Arguments),
    /// Show the processes that have channels or endpoints, and how they wait
    Jobs(Format),
    /// Join local TCP or Unix sockets to a peer's, through channels
    #[command(subcommand)]
    Forward(forward::Command),
    /// Check this host and its NICs, and print the command that fixes each finding; changes nothing
    Doctor(doctor::Arguments),
    /// Manage keys
    #[command(subcommand)]
    Key(key::Command),
    /// Apply what has changed in the configuration, and say what waits for a restart; a bad file
    /// changes nothing
    Reload,
    /// Hand this node over to the installed senicd, with the current configuration; no channel ends
    Upgrade,
    /// Add, remove and list peers
    #[command(subcommand)]
    Peer(peer::Command),
    /// Add, remove, disable and enable rails
    #[command(subcommand)]
    Rail(rail::Command),
    /// Allow and deny packets on all rails; live rules outlast a reload and a restart
    #[command(subcommand)]
    Filter(filter::Command),
    /// Remove the tunnel's interface and routes, which outlive the daemon
    #[command(subcommand)]
    Tunnel(tunnel::Command),
    /// Print lines for /etc/hosts that name each tunnel address NAME.senic
    Hosts,
    /// Make a whole cluster's files, change its members, and find its faults
    #[command(subcommand)]
    Cluster(cluster::Command),
}

fn main() -> ExitCode {
    let Arguments { socket, command } = senic_cli::parse();
    let client = Client::new(socket);
    let command = command.unwrap_or(Command::Status(Format::default()));
    let prints_payload = matches!(command, Command::Listen(_) | Command::Connect(_));
    let outcome = match command {
        Command::Status(arguments) => status::run(&client, &arguments),
        Command::Events(format) => events::run(&client, &format),
        Command::Hosts => hosts::run(&client),
        Command::Listen(arguments) => listen::run(&client, &arguments),
        Command::Send(arguments) => send::run(&client, &arguments),
        Command::Connect(arguments) => connect::run(&client, &arguments),
        Command::Cp(arguments) => copy::run(&client, &arguments),
        Command::Serve(arguments) => copy::serve::run(&client, &arguments),
        Command::Ping(arguments) => ping::run(&client, &arguments),
        Command::Top => top::run(&client),
        Command::Latency(arguments) => latency::run(&client, &arguments),
        Command::Perf(arguments) => perf::run(&client, &arguments),
        Command::Jobs(format) => jobs::run(&client, &format),
        Command::Doctor(arguments) => doctor::run(&client, &arguments),
        Command::Key(command) => key::run(&client, &command),
        Command::Forward(command) => forward::run(&client, &command),
        Command::Reload => daemon::administer(&client, Admin::Reload),
        Command::Upgrade => upgrade::run(&client),
        Command::Peer(command) => peer::run(&client, command),
        Command::Rail(command) => rail::run(&client, command),
        Command::Filter(command) => filter::run(&client, command),
        Command::Tunnel(command) => tunnel::run(&command),
        Command::Cluster(command) => cluster::run(&client, &command),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all that it wants of a report.
    if !prints_payload && daemon::is_about_closed_stdout(&error) {
        return ExitCode::SUCCESS;
    }
    daemon::print_notice(format_args!("{error:#}"));
    ExitCode::FAILURE
}
