//! Trials between two real hosts. The client decides what to run, and the server counts.
//!
//! The hosts coordinate over one TCP connection, with one line of JSON for each message. Their keys
//! are made for this run, and nobody is authenticated: the server serves the first client that
//! connects, and then exits.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use senic_host::Netlink;
use senic_lab::{Lab, Pattern, wait_until};
use senic_wire::PublicKey;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::trial::{Network, Rates, SETUP_TIMEOUT, Side, Trial, TrialState, join};
use crate::workload::Workload;

/// The TCP port of the control connection.
const PORT: u16 = 7363;
/// The version of the control messages. Both hosts must have the same.
const VERSION: u32 = 1;
const MAX_MESSAGE_BYTES: u64 = 64 << 10;
const MAX_TRIAL_TIME: Duration = Duration::from_secs(10);

/// The first message that each host sends.
#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    public_key: String,
    /// The first address of each of the host's rails.
    addresses: Vec<IpAddr>,
    /// The smallest MTU of the host's rails.
    mtu: usize,
}

/// One host's end of a benchmark between two hosts.
pub(crate) struct Remote {
    /// This host's node number: 0 for the client, and 1 for the server.
    node: usize,
    /// The keys and addresses of both nodes.
    lab: Lab,
    /// The smallest MTU of both hosts' rails.
    mtu: usize,
    control: ControlConnection,
}

/// Returns each rail's first address, and the smallest MTU of the rails.
fn read_rails(rails: &[String]) -> Result<(Vec<IpAddr>, usize)> {
    let (netlink, mut addresses, mut mtu) = (Netlink::new()?, Vec::new(), usize::MAX);
    for rail in rails {
        let link =
            netlink.link(rail).with_context(|| format!("rail {rail:?}: no such interface"))?;
        let first = netlink.subnets(link.index)?.first().map(|net| net.addr());
        addresses.push(first.with_context(|| format!("rail {rail} has no IP address"))?);
        mtu = mtu.min(link.mtu);
    }
    Ok((addresses, mtu))
}

/// Runs one client's trials.
pub(crate) fn serve(rails: &[String]) -> Result<()> {
    let address = *read_rails(rails)?.0.first().context("name a --rail")?;
    let listener = TcpListener::bind((address, PORT))
        .with_context(|| format!("cannot listen on port {PORT}"))?;
    eprintln!("waiting for: senic-bench --client {address} --rail ...");
    let mut remote = Remote::handshake(1, rails, listener.accept()?.0)?;
    drop(listener);
    while let Some(trial) = remote.control.receive::<Option<Trial>>()? {
        let size = if let Workload::Latency(size) | Workload::Rate(size) = trial.workload {
            size
        } else {
            1
        };
        let is_ok = trial.system.kind.runs_between_hosts()
            && trial.time <= MAX_TRIAL_TIME
            && (1..=Pattern::LONGEST).contains(&size);
        ensure!(is_ok, "the client asks for a trial that this release lacks");
        if let Err(error) = remote.run_own_side(&trial)? {
            eprintln!("{}: {error:#}", trial.system.name());
        }
    }
    Ok(())
}

impl Remote {
    pub(crate) fn connect(server: IpAddr, rails: &[String]) -> Result<Self> {
        read_rails(rails)?;
        let stream = TcpStream::connect_timeout(&SocketAddr::new(server, PORT), SETUP_TIMEOUT);
        let hint =
            || format!("cannot reach {server} on port {PORT}; start `senic-bench --server` there");
        Self::handshake(0, rails, stream.with_context(hint)?)
    }

    /// Exchanges a [`Hello`] with the other host, and records that host's key, addresses and MTU.
    fn handshake(node: usize, rails: &[String], stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(4 * SETUP_TIMEOUT))?;
        let ((addresses, mtu), lab) = (read_rails(rails)?, Lab::between_hosts(rails)?);
        let mut remote =
            Self { node, lab, mtu, control: ControlConnection(BufReader::new(stream)) };
        let own = &mut remote.lab.nodes[node];
        own.addresses.clone_from(&addresses);
        let public_key = own.public_key.clone();
        let theirs: Hello =
            remote.control.exchange(&Hello { version: VERSION, public_key, addresses, mtu })?;
        ensure!(
            theirs.version == VERSION,
            "the other host speaks version {}, and this one {VERSION}",
            theirs.version
        );
        ensure!(!theirs.addresses.is_empty(), "the other host has no rail");
        let other = &mut remote.lab.nodes[1 - node];
        other.public_key = theirs.public_key.parse::<PublicKey>()?.to_string();
        (other.addresses, remote.mtu) = (theirs.addresses, mtu.min(theirs.mtu));
        Ok(remote)
    }

    /// Runs this host's side of a trial. The outer error is the control connection's. The inner
    /// error is the trial's own, after which the hosts are still in step and can run another trial.
    fn run_own_side(&mut self, trial: &Trial) -> Result<Result<(Vec<f64>, Rates)>> {
        let (shared, control) = (&TrialState::default(), &mut self.control);
        let side = Side { node: self.node, core: None, lab: &self.lab, trial, shared };
        let (rates, returned) = thread::scope(|scope| {
            let thread = scope.spawn(|| side.run());
            let rates = control.synchronize_and_measure(&side);
            shared.stopped.store(true, Relaxed);
            (rates, join(thread))
        });
        let rates = rates?;
        let theirs =
            control.exchange(&returned.as_ref().err().map(|error| format!("{error:#}")))?;
        Ok(returned.and_then(|returned| match theirs {
            Some(cause) => bail!("on the other host: {cause:?}"),
            None => Ok((returned, rates.context("no byte arrived")?)),
        }))
    }
}

impl Network for Remote {
    fn run(&mut self, trial: &Trial) -> Result<Vec<f64>> {
        self.control.send(&Some(trial))?;
        let (returned, rates) = self.run_own_side(trial)??;
        trial.workload.metric_values(returned, rates)
    }

    fn real_mtu(&self) -> Option<usize> {
        Some(self.mtu)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // `None` in place of a trial tells the server to exit.
        let _ = self.control.send(&None::<Trial>);
    }
}

/// The TCP connection over which the hosts coordinate.
struct ControlConnection(BufReader<TcpStream>);

impl ControlConnection {
    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        let len = self
            .0
            .by_ref()
            .take(MAX_MESSAGE_BYTES)
            .read_line(&mut line)
            .context("the other host is silent")?;
        ensure!(len > 0, "the other host has hung up");
        serde_json::from_str(&line)
            .context("the other host is not a senic-bench that this one knows")
    }

    /// Sends a message, and returns the other host's message of the same type.
    fn exchange<T: Serialize + DeserializeOwned>(&mut self, message: &T) -> Result<T> {
        self.send(message).and_then(|()| self.receive())
    }

    /// Waits until both sides are ready and warmed up, measures, and returns the sum of both hosts'
    /// rates. Returns `None` if either side has failed to start.
    fn synchronize_and_measure(
        &mut self,
        side @ Side { node, shared, trial, .. }: &Side,
    ) -> Result<Option<Rates>> {
        let is_ready = || shared.ready[*node].load(Relaxed);
        let _ = wait_until("this side", SETUP_TIMEOUT, || {
            (is_ready() || side.is_stopped()).then_some(())
        });
        let mut is_ok = is_ready();
        is_ok &= self.exchange(&is_ok)?;
        shared.ready[1 - node].store(is_ok, Relaxed);
        is_ok = is_ok && (*node == 0 || shared.warm_up(trial.time).is_ok());
        if !self.exchange(&is_ok)? || !is_ok {
            return Ok(None);
        }
        let own = shared.measure(None, trial.time)?;
        let theirs = self.exchange(&own)?;
        Ok(Some(Rates {
            bytes: own.bytes + theirs.bytes,
            cpu_seconds: own.cpu_seconds + theirs.cpu_seconds,
        }))
    }
}
