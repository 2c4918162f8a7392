//! `senicd`: runs the engine for all programs on a node.

mod secrecy;
mod socket;

use std::io::stderr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use senic_config::Config;
use senic_engine::Threads;
use senic_ipc::control::DEFAULT_SOCKET;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::info;

use self::socket::ControlSocket;

/// Turns all of a node's NICs into one encrypted link. Runs in the foreground until SIGTERM;
/// SIGHUP reloads the configuration.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Validate the configuration and its keys, and change nothing
    #[arg(long)]
    check: bool,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).map_or_else(
        |error| {
            eprintln!("senicd: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(arguments: &Arguments) -> anyhow::Result<()> {
    secrecy::forbid_dumps()?;
    let config = Config::load(&arguments.config)?;
    if arguments.check {
        senic_engine::check(&config)?;
        eprintln!("{} is valid", arguments.config.display());
        return Ok(());
    }
    let log = tracing_subscriber::fmt().with_writer(stderr).with_target(false).with_ansi(false);
    log.log_internal_errors(false).init();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    // Each channel takes a descriptor.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    // Bound first, so that clients which come while the rails open wait instead of failing.
    let socket = ControlSocket::bind(config.socket.clone().unwrap_or(DEFAULT_SOCKET.into()))?;
    let engine = Threads::start(&config)?;
    socket.serve(engine.entrance())?;
    info!("node {} is running", config.name);
    while signals.forever().next() == Some(SIGHUP) {
        engine.reload();
    }
    info!("stopping");
    drop(engine);
    Ok(())
}
