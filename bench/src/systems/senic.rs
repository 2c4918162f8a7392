//! senic with its default settings, embedded or through `senicd` on the application's own core.

use std::fs::File;
use std::io::BufRead;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use senic::{Channel, Client};
use senic_engine::Engine;
use senic_lab::{Pattern, Process, Setup, binary, wait_until};

use super::PORT;
use crate::trial::{SETUP_TIMEOUT, Side};
use crate::workload::Connection;

/// DPDK gets ordinary memory, enough for the buffers of every device that a run opens.
const DPDK_ARGUMENTS: [&str; 3] = ["--no-huge", "-m", "512"];

/// The input of `senicctl send`: far more than the CPU's caches hold, and in memory, as a cached
/// file is.
static FILE: LazyLock<Result<File>> = LazyLock::new(|| {
    let file = File::from(memfd_create("senic-bench", MemfdFlags::CLOEXEC)?);
    Ok(Pattern::write(&file, 512 << 20).map(|()| file)?)
});

/// Runs one side of a trial on an engine that is embedded in this process.
pub(super) fn embedded(side: &Side, setup: &Setup) -> Result<Vec<f64>> {
    // A memif client cannot start before its server.
    let may_start = || {
        setup.backend != "dpdk"
            || side.node == 1
            || side.shared.ready[1].load(Relaxed)
            || side.is_stopped()
    };
    wait_until("the other node", SETUP_TIMEOUT, || may_start().then_some(()))?;
    let config = side.lab.config(side.node, setup);
    let engine = Engine::embed(side.lab.save_config(side.node, &config)?)?;
    run(side, &engine.client())
}

/// Returns the setup of a `dpdk` rail over memif. DPDK never releases a device, so each MTU has its
/// own pair of devices.
pub(super) fn memif(side @ Side { node, lab, trial, .. }: &Side) -> Setup {
    let (mtu, role, socket) = (trial.mtu, ["client", "server"][*node], lab.file("memif"));
    let options = format!("role={role},rsize=8,socket-abstract=no,socket={}", socket.display());
    dpdk_rail(side, &format!("net_memif{mtu}{node},{options}"))
}

/// Returns the setup of a `dpdk` rail on one of two ports that are joined by rings.
pub(super) fn ring_pair(side: &Side) -> Result<Setup> {
    senic_nic::start_dpdk(&[], &DPDK_ARGUMENTS.map(String::from))?;
    Ok(dpdk_rail(side, &super::ring_pair::devices(side.trial.mtu)?[side.node]))
}

fn dpdk_rail(Side { node, lab, trial, .. }: &Side, device: &str) -> Setup {
    let (address, mtu) = (lab.nodes[*node].addresses[0], trial.mtu);
    Setup::new("dpdk", format!("dpdk_arguments = {DPDK_ARGUMENTS:?}"))
        .with_rail(format!("device = {device:?}\naddress = \"{address}\"\nmtu = {mtu}"))
}

/// Starts a daemon, calls `work` with a client of it, and stops the daemon. The daemon's threads
/// other than its worker inherit the calling thread's core.
pub(super) fn with_daemon(
    side: &Side,
    backend: &'static str,
    work: fn(&Side, &Client) -> Result<Vec<f64>>,
) -> Result<Vec<f64>> {
    let cores = side.core.map(|core| format!("cores = [{core}]"));
    let setup = Setup::new(backend, cores.unwrap_or_default());
    let mut daemon = side.lab.start(side.node, &side.lab.config(side.node, &setup))?;
    let values = work(side, &side.lab.nodes[side.node].client());
    daemon.stop().and(values)
}

/// Opens a channel between the nodes, and runs the trial's workload on it.
pub(super) fn run(side: &Side, client: &Client) -> Result<Vec<f64>> {
    let mut listener = client.listen(PORT)?;
    listener.set_timeout(Some(SETUP_TIMEOUT));
    side.wait_for_other_side()?;
    let channel = if side.node == 0 { client.connect("b", PORT) } else { listener.accept() }?;
    side.trial.workload.run(side, &mut Senic { channel, received: 0 })
}

/// Runs the system `senicctl-send`: node 0 sends [`FILE`] again and again with `senicctl send`, and
/// node 1 receives and checks it.
pub(super) fn send_files(side: &Side, client: &Client) -> Result<Vec<f64>> {
    let file = FILE.as_ref().map_err(|error| anyhow!("{error}"))?;
    let (mut listener, node, mut total) = (client.listen(PORT)?, &side.lab.nodes[side.node], 0);
    listener.set_timeout(Some(Duration::from_millis(100)));
    side.wait_for_other_side()?;
    while !side.is_stopped() {
        if side.node == 0 {
            let mut command = node.command(binary("senicctl")?);
            command.arg("--socket").arg(&node.socket).args(["send", "b", &PORT.to_string()]);
            command.stdin(File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?);
            let status = Process::spawn(command.stderr(std::process::Stdio::null()))?.0.wait()?;
            ensure!(status.success(), "senicctl send ended with {status}");
        } else if let Ok(channel) = listener.accept() {
            let (mut connection, mut before) = (Senic { channel, received: 0 }, None);
            while before.replace(connection.received) != Some(connection.received)
                && !side.is_stopped()
            {
                connection.receive(|offset, bytes| Ok(Pattern::check(offset, bytes)?))?;
                side.shared.goodput.0.store(total + connection.received, Relaxed);
            }
            total += connection.received;
            connection.channel.shutdown()?;
        }
    }
    Ok(Vec::new())
}

/// One end of a senic channel.
struct Senic {
    channel: Channel,
    /// Bytes received so far, which is the stream offset of the next byte.
    received: u64,
}

impl Connection for Senic {
    #[inline]
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.channel.send(bytes)?)
    }

    #[inline]
    fn receive(&mut self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let bytes = self.channel.fill_buf()?;
        take(self.received, bytes)?;
        let len = bytes.len();
        self.received += len as u64;
        self.channel.consume(len);
        Ok(())
    }
}
