//! `senicd`: runs the engine for all programs on a node.

mod endpoint;
mod heap;
mod metrics;
mod secrecy;
mod socket;
mod supervisor;

use std::io::stderr;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use senic_config::{Config, Mistake, MistakeKind, plain};
use senic_engine::{Listeners, Predecessor, Supervised, Threads};
use senic_host::BoostGuard;
use senic_ipc::control::DEFAULT_SOCKET;
use senic_ipc::hand_over::{Report, ToSupervisor};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{info, warn};
use tracing_subscriber::fmt::format::debug_fn;

use self::endpoint::Endpoint;
use self::socket::ControlSocket;
use self::supervisor::Sockets;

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
    #[arg(long = supervisor::FLAG, hide = true, value_delimiter = ',')]
    supervised: Vec<RawFd>,
}

fn main() -> ExitCode {
    let is_guard = std::env::args_os().nth(1).is_some_and(|first| first == BoostGuard::FLAG);
    let outcome = if is_guard {
        guard_boosts().map(|()| ExitCode::SUCCESS)
    } else {
        run(&senic_cli::parse())
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("senicd: {}", plain(format_args!("{error:#}")));
        ExitCode::FAILURE
    })
}

fn guard_boosts() -> anyhow::Result<()> {
    // systemd signals all of a unit's processes, as when the main one has been killed.
    let _ignored = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    Ok(BoostGuard::run()?)
}

fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    secrecy::forbid_dumps()?;
    if arguments.check {
        check(&Config::load(&arguments.config)?)?;
        eprintln!("{} is valid", arguments.config.display());
    } else if arguments.supervised.is_empty() {
        return supervisor::run();
    } else {
        let sockets = Sockets::inherit(&arguments.supervised)?;
        serve(&arguments.config, &sockets).inspect_err(|error| {
            let cause = format!("{:.2000}", plain(format_args!("{error:#}")));
            let report = Report::Failed { cause };
            sockets.predecessor.iter().for_each(|socket| _ = socket.send(&report, &[]));
        })?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Fails for what is wrong on any host. The rest are warnings, as the files may be meant for another.
fn check(config: &Config) -> anyhow::Result<()> {
    senic_engine::check(config)?;
    for Mistake { kind, text } in senic_engine::mistakes(config)? {
        anyhow::ensure!(kind != MistakeKind::Key, "{}: {text}", config.file.display());
        eprintln!("senicd: warning: {text}");
    }
    if let Some(cause) = &config.membership.ignored_peer_file {
        eprintln!("senicd: warning: the peer file is not used: {}", plain(cause));
    }
    Ok(())
}

/// Runs the node until a signal stops it, or another daemon has taken it over.
fn serve(config: &Path, sockets: &Sockets) -> anyhow::Result<()> {
    let config = Config::load(config)?;
    heap::map_large_blocks();
    let log = tracing_subscriber::fmt().with_writer(stderr).with_target(false).with_ansi(false);
    let one_line = debug_fn(|out, _, value| out.write_str(&plain(format_args!("{value:?}"))));
    log.fmt_fields(one_line).log_internal_errors(false).init();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    senic_host::raise_descriptor_limit()?;

    let meet = |socket| Predecessor::meet(socket, &config);
    let mut predecessor = sockets.predecessor.clone().map(meet).transpose()?;
    let inherited = predecessor.as_mut().map(Predecessor::take_listeners).transpose()?;
    let (control, metrics) = inherited.map(|old| (old.control, old.metrics)).unzip();
    // The control socket is bound before the engine starts, so that a client that connects while
    // the rails are opening waits instead of failing.
    let path = config.socket.clone().unwrap_or(DEFAULT_SOCKET.into());
    let mut socket = ControlSocket::open(path, control)?;
    let endpoint = config.metrics.map(|address| Endpoint::open(address, metrics.flatten()));
    let endpoint = endpoint.transpose()?;
    let stop_waiting = signals.handle();
    let supervised = Supervised {
        supervisor: sockets.supervisor.clone(),
        listeners: Listeners {
            control: socket.listener(),
            metrics: endpoint.as_ref().map(Endpoint::duplicate).transpose()?,
        },
        on_handed_over: Box::new(move || stop_waiting.close()),
    };
    let engine = Threads::start(&config, Some(supervised), predecessor).inspect_err(|_| {
        // Another node's file also has rails that this host cannot open.
        senic_engine::mistakes(&config).into_iter().flatten().for_each(|it| warn!("{}", it.text));
    })?;
    socket.serve(engine.accept_lock(), engine.client_sink())?;
    if let Some(endpoint) = endpoint {
        endpoint.serve(engine.accept_lock(), engine.client_sink())?;
    }
    info!("node {} is running", config.name);
    sockets.supervisor.send(&ToSupervisor::Ready, &[])?;
    while let Some(signal) = signals.forever().next() {
        if signal != SIGHUP {
            info!("stopping");
            break;
        }
        engine.reload();
    }
    drop(engine);
    if signals.is_closed() {
        socket.leave_file();
    }
    Ok(())
}
