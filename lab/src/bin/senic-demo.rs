//! The demo: two nodes, one transfer, and a rail that is cut half-way through it.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use senic_ipc::status::State;
use senic_lab::{Lab, Layout, Setup, Transfer, binary};
use signal_hook::consts::{SIGINT, SIGTERM};

/// The size of the transfer.
const TRANSFER_MIB: u64 = 256;
/// The rate of each rail in Mb/s. Rails are shaped only when the demo runs as root.
const RAIL_MEGABITS: u32 = 500;

/// Sends a file between two nodes, and cuts one of their rails half-way.
#[derive(Parser)]
#[command(name = "senic-demo", version)]
struct Arguments {}

fn main() -> ExitCode {
    Arguments::parse();
    let interrupted = Arc::new(AtomicBool::new(false));
    // Ctrl-C also reaches the child processes. When they exit, the demo returns an error and cleans
    // up on the way.
    let registered =
        [SIGINT, SIGTERM].map(|signal| signal_hook::flag::register(signal, interrupted.clone()));
    let outcome = registered.into_iter().try_for_each(|registered| registered.map(drop));
    match outcome.map_err(Into::into).and_then(|()| demo()) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(_) if interrupted.load(Relaxed) => eprintln!("\ninterrupted; everything is removed"),
        Err(error) => eprintln!("senic-demo: {error:#}"),
    }
    ExitCode::FAILURE
}

fn demo() -> Result<()> {
    let (lab, backend) = if senic_lab::is_root() {
        println!(
            "Starting nodes a and b in network namespaces: two {RAIL_MEGABITS} Mb/s rails, AF_XDP."
        );
        let lab = Lab::wired(Layout { switched: true, ..Layout::default() })?;
        (0..2).try_for_each(|rail| lab.switch()?.shape(rail, RAIL_MEGABITS))?;
        (lab, "xdp")
    } else {
        println!("Starting nodes a and b on loopback: two rails, UDP. As root this uses AF_XDP.");
        (Lab::loopback(2)?, "udp")
    };
    let mut daemons = lab.start_all(|_| Setup::new(backend, ""))?;

    println!("\nb$ senicctl listen 9000\na$ senicctl send b 9000    # {TRANSFER_MIB} MiB\n");
    let transfer = Transfer::start(&lab.nodes[0], &lab.nodes[1], &daemons[1], 9000, &[])?;
    let (len, mut eighths, mut last_report) = (TRANSFER_MIB << 20, 0, Instant::now());
    std::thread::scope(|scope| {
        let mut cut_thread = None;
        transfer.run(len, |arrived| {
            if arrived * 8 / len > eighths {
                eighths += 1;
                let seconds =
                    std::mem::replace(&mut last_report, Instant::now()).elapsed().as_secs_f64();
                println!(
                    "{:4} MiB checked, {:5.0} Mb/s",
                    arrived >> 20,
                    len as f64 / seconds / 1e6
                );
                if eighths == 4 {
                    println!("     cutting the first rail");
                    cut_thread = Some(scope.spawn(|| lab.set_cut(0, true)));
                }
            }
        })?;
        cut_thread.and_then(|cut_thread| cut_thread.join().ok()).unwrap_or(Ok(()))
    })?;
    println!("\nEvery byte arrived intact.\n\na$ senicctl status");

    daemons[0].wait_for("the cut to show", |status| {
        status.peers.iter().flat_map(|peer| &peer.paths).any(|path| path.state == State::Down)
    })?;
    lab.nodes[0].command(binary("senicctl")?).arg("--socket").arg(&lab.nodes[0].socket).status()?;
    daemons.iter_mut().try_for_each(|daemon| daemon.stop())
}
