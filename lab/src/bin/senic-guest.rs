//! Runs commands inside an emulated machine as if they were children of the caller.
//!
//! `senic-guest serve` runs in the machine. `senic-guest run PROGRAM ARGUMENT...` runs in the
//! namespace of the lab's switch, and relays stdin, stdout, stderr, signals and the exit status.
//! Killing `run` kills the command.
//!
//! `run` opens a control connection to the server and sends one line of JSON: a TCP port and the
//! command line. The server connects to that port twice, first for stdin and stdout and then for
//! stderr. After that, each byte that `run` sends on the control connection is a signal number, and
//! the one byte that the server sends is the exit status.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// The machine's address on its `lab` interface, as `lab/guest/init` sets it.
const SERVER_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 79, 0, 2);

/// The TCP port on which the server accepts control connections.
const SERVER_PORT: u16 = 7363;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<ExitCode> {
    match Vec::from_iter(std::env::args().skip(1)).split_first() {
        Some((subcommand, [])) if subcommand == "serve" => serve(),
        Some((subcommand, command_line)) if subcommand == "run" => run(command_line),
        _ => bail!("usage: senic-guest serve | senic-guest run PROGRAM ARGUMENT..."),
    }
}

/// Accepts control connections inside the machine, and serves each on a thread of its own.
fn serve() -> Result<ExitCode> {
    let listener = TcpListener::bind((SERVER_ADDRESS, SERVER_PORT))?;
    loop {
        let (control, _) = listener.accept()?;
        thread::spawn(move || execute(&control).inspect_err(|error| eprintln!("{error:#}")));
    }
}

/// Runs the command that one control connection asks for, and sends back its exit status.
fn execute(mut control: &TcpStream) -> Result<()> {
    let (mut requests, mut line) = (BufReader::new(control.try_clone()?), String::new());
    requests.read_line(&mut line)?;
    let (port, command_line): (u16, Vec<String>) = serde_json::from_str(&line)?;
    let connect = || TcpStream::connect((control.peer_addr()?.ip(), port)).map(OwnedFd::from);
    let (data, errors) = (connect()?, connect()?);
    // The program is started through a shell, so that the caller is told if it is missing.
    let mut child = Command::new("sh")
        .args(["-c", r#"exec "$@""#, "sh"])
        .args(command_line)
        .stdin(data.try_clone()?)
        .stdout(data)
        .stderr(errors)
        .spawn()?;
    let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    thread::spawn(move || {
        let numbers = requests.bytes().map_while(Result::ok);
        for signal in numbers.filter_map(|number| Signal::from_named_raw(number.into())) {
            let _ = pidfd_send_signal(&process, signal);
        }
        let _ = pidfd_send_signal(&process, Signal::KILL);
    });
    let status = child.wait()?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(control.write_all(&[code.unwrap_or(255) as u8])?)
}

/// Has the server run a command, relays its streams and signals, and returns its exit status.
fn run(command_line: &[String]) -> Result<ExitCode> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let mut control =
        TcpStream::connect_timeout(&(SERVER_ADDRESS, SERVER_PORT).into(), CONNECT_TIMEOUT)
            .context("the emulated machine does not answer")?;
    let listener = TcpListener::bind((control.local_addr()?.ip(), 0))?;
    let request = serde_json::to_string(&(listener.local_addr()?.port(), command_line))? + "\n";
    control.write_all(request.as_bytes())?;
    let (mut data, mut errors) = (listener.accept()?.0, listener.accept()?.0);

    let (mut input, mut signal_writer) = (data.try_clone()?, control.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut input);
        input.shutdown(Shutdown::Write)
    });
    thread::spawn(move || {
        signals.forever().try_for_each(|signal| signal_writer.write_all(&[signal as u8]))
    });
    let errors = thread::spawn(move || io::copy(&mut errors, &mut io::stderr()));
    // This copy bypasses `Stdout`, whose line buffer would hold back an unfinished line.
    let _ = io::copy(&mut data, &mut File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let _ = errors.join();
    let mut code = [0];
    control.read_exact(&mut code).context("the emulated machine has stopped")?;
    Ok(code[0].into())
}
