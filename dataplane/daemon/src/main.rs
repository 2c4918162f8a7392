//! `senicd`: runs the engine for all programs on a node.

mod endpoint;
mod heap;
mod metrics;
mod secrecy;
mod socket;

use std::io::stderr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use senic_config::{Config, plain};
use senic_engine::Threads;
use senic_host::BoostGuard;
use senic_ipc::control::DEFAULT_SOCKET;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::info;
use tracing_subscriber::fmt::format::debug_fn;

use self::endpoint::Endpoint;
use self::socket::ControlSocket;

/// Turns all of a node's NICs into one encrypted link. Runs in the foreground until SIGTERM;
/// SIGHUP reloads the configuration.
#[derive(Parser)]
#[command(name = "senicd", version)]
struct Arguments {
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Validate the configuration and its keys, and change nothing
    #[arg(long)]
    check: bool,
}

fn main() -> ExitCode {
    let is_guard = std::env::args_os().nth(1).is_some_and(|first| first == BoostGuard::FLAG);
    if is_guard { guard_boosts() } else { run(&senic_cli::parse()) }.map_or_else(
        |error| {
            eprintln!("senicd: {}", plain(format_args!("{error:#}")));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn guard_boosts() -> anyhow::Result<()> {
    // systemd signals all of a unit's processes, as when the main one has been killed.
    let _ignored = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    Ok(BoostGuard::run()?)
}

fn run(arguments: &Arguments) -> anyhow::Result<()> {
    secrecy::forbid_dumps()?;
    let config = Config::load(&arguments.config)?;
    if arguments.check {
        senic_engine::check(&config)?;
        eprintln!("{} is valid", arguments.config.display());
        return Ok(());
    }
    heap::map_large_blocks();
    let log = tracing_subscriber::fmt().with_writer(stderr).with_target(false).with_ansi(false);
    let one_line = debug_fn(|out, _, value| out.write_str(&plain(format_args!("{value:?}"))));
    log.fmt_fields(one_line).log_internal_errors(false).init();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    // Each channel takes a file descriptor, so raise the soft limit to the hard limit.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    // The control socket is bound before the engine starts, so that a client that connects while
    // the rails are opening waits instead of failing.
    let socket = ControlSocket::bind(config.socket.clone().unwrap_or(DEFAULT_SOCKET.into()))?;
    let endpoint = config.metrics.map(Endpoint::bind).transpose()?;
    let engine = Threads::start(&config)?;
    socket.serve(engine.client_sink())?;
    endpoint.map(|endpoint| endpoint.serve(engine.client_sink())).transpose()?;
    info!("node {} is running", config.name);
    sd_notify::notify(false, &[NotifyState::Ready]).context("cannot tell systemd")?;
    while signals.forever().next() == Some(SIGHUP) {
        engine.reload();
    }
    info!("stopping");
    drop(engine);
    Ok(())
}
