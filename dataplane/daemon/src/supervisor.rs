//! The process that `senicd` starts as. It runs the daemon as its child, and starts each successor.
//!
//! A daemon gives its capabilities up for good, so its own child could not load BPF. The supervisor keeps
//! them. It reads no configuration, key or packet, and runs only the path that it was started from. It
//! passes signals on, ends as its daemon does, and takes the daemon along if it is killed.
//!
//! An upgrade does not replace the supervisor, so every release must accept [`FLAG`] as it is here.

#![expect(unsafe_code, reason = "inherited descriptors")]

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use sd_notify::NotifyState;
use senic_ipc::control::Connection;
use senic_ipc::hand_over::{Report, ToSupervisor, receive};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

/// The flag that makes `senicd` run as the daemon. Its value is the descriptor of the socket to the
/// supervisor, and for a successor a comma and that of the socket to the running daemon.
pub(crate) const FLAG: &str = "supervised";

/// The daemon's sockets to the other processes.
pub(crate) struct Sockets {
    pub(crate) supervisor: Arc<Connection>,
    /// `None` for the first daemon.
    pub(crate) predecessor: Option<Arc<Connection>>,
}

impl Sockets {
    /// Takes the descriptors that [`FLAG`] names, and has the supervisor's death kill this process. Call it
    /// before anything has opened a file.
    pub(crate) fn inherit(numbers: &[RawFd]) -> anyhow::Result<Self> {
        let mut sockets = Vec::new();
        for (index, &number) in numbers.iter().enumerate() {
            // SAFETY: the call only changes a flag, and fails if the descriptor is not open.
            let is_open = unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
            ensure!(
                is_open && number > 2 && !numbers[..index].contains(&number),
                "--{FLAG} is not for users"
            );
            // SAFETY: the descriptor is open, and nothing else in this process has taken it.
            sockets.push(Arc::new(Connection::from(unsafe { OwnedFd::from_raw_fd(number) })));
        }
        let supervisor = sockets.first().context("no socket to the supervisor")?.clone();
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let mut hang_up = [PollFd::new(&supervisor, PollFlags::RDHUP)];
        ensure!(poll(&mut hang_up, Some(&Timespec::default()))? == 0, "the supervisor has gone");
        Ok(Self { supervisor, predecessor: sockets.get(1).cloned() })
    }
}

/// The supervisor's state.
struct Daemons {
    /// The path that this process was started from, with its symbolic links unresolved.
    program: PathBuf,
    /// The daemons' end of the socket to this process.
    socket: Connection,
    /// The daemon that has been started to take over. It does so when the current one has exited, unless
    /// that has given up on it first.
    successor: Option<Child>,
}

/// Runs daemons until one ends without a successor, and returns that one's exit status.
pub(crate) fn run() -> anyhow::Result<ExitCode> {
    let (read, write) = UnixStream::pair()?;
    let mut signals =
        SignalDelivery::with_pipe(read, write, SignalOnly, [SIGTERM, SIGINT, SIGHUP, SIGCHLD])?;
    let (requests, socket) = Connection::pair()?;
    let program = OsStr::from_bytes(rustix::param::linux_execfn().to_bytes());
    let mut daemons = Daemons { program: std::path::absolute(program)?, socket, successor: None };
    let (mut current, mut is_ready) = (daemons.start(None)?, false);
    loop {
        let watched = [requests.as_fd(), signals.get_read().as_fd()];
        let _ = poll(&mut watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)), None);
        for signal in signals.pending().filter(|&signal| signal != SIGCHLD) {
            for daemon in [&current].into_iter().chain(&daemons.successor) {
                Signal::from_named_raw(signal)
                    .map(|signal| kill_process(Pid::from_child(daemon), signal));
            }
        }
        loop {
            // A request that is read after an exit was seen may have been sent before it.
            let status = current.try_wait()?;
            match (receive(&requests, Instant::now()).ok(), status) {
                (Some((ToSupervisor::Ready, _)), _) if is_ready => {}
                (Some((ToSupervisor::Ready, _)), _) => {
                    is_ready = true;
                    sd_notify::notify(false, &[NotifyState::Ready])
                        .context("cannot tell systemd")?
                }
                (Some((ToSupervisor::Abort, _)), _) => daemons.kill_successor(),
                (Some((ToSupervisor::Start, mut files)), _) => {
                    // Only the daemon that has the node asks, once its predecessor has exited.
                    if let Some(successor) = daemons.successor.take() {
                        let _ = std::mem::replace(&mut current, successor).wait();
                    }
                    if let Some(socket) = files.pop() {
                        daemons.start_successor(socket.into());
                    }
                }
                (None, Some(status)) => match daemons.successor.take() {
                    Some(successor) => current = successor,
                    None => return Ok(end_like(status)),
                },
                (None, None) => break,
            }
        }
    }
}

impl Daemons {
    /// Starts a daemon with this process's arguments.
    fn start(&self, predecessor: Option<&Connection>) -> anyhow::Result<Child> {
        let sockets = Vec::from_iter([&self.socket].into_iter().chain(predecessor));
        // This process has no other thread, so no other child inherits them.
        sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
        let numbers =
            Vec::from_iter(sockets.iter().map(|socket| socket.as_fd().as_raw_fd().to_string()));
        let mut arguments = std::env::args_os();
        Command::new(&self.program)
            .arg0(arguments.next().unwrap_or(OsString::from("senicd")))
            .arg(format!("--{FLAG}={}", numbers.join(",")))
            .args(arguments)
            .spawn()
            .with_context(|| format!("cannot start {}", self.program.display()))
    }

    fn start_successor(&mut self, socket: Connection) {
        match self.start(Some(&socket)) {
            Ok(successor) => self.successor = Some(successor),
            Err(error) => _ = socket.send(&Report::Failed { cause: format!("{error:#}") }, &[]),
        }
    }

    fn kill_successor(&mut self) {
        if let Some(mut successor) = self.successor.take() {
            let _ = successor.kill().and_then(|()| successor.wait());
        }
    }
}

/// Dies of the signal that has killed the daemon, or else returns the daemon's exit code.
fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8))
}
