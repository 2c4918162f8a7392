//! Trials between two real hosts. The client decides what to run, and the server counts.
//!
//! They agree over one TCP connection, a line of JSON at a time. Their keys are made for this run,
//! and nobody is authenticated: the server serves whoever comes first, and then ends.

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

use crate::trial::{PATIENCE, Rates, Shared, Side, Stage, Trial, join};
use crate::workload::Workload;

const PORT: u16 = 7363;
const VERSION: u32 = 1;
const LONGEST_LINE: u64 = 64 << 10;
const LONGEST_TRIAL: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    public_key: String,
    addresses: Vec<IpAddr>,
    mtu: usize,
}

pub(crate) struct Remote {
    /// The client is node 0.
    node: usize,
    lab: Lab,
    mtu: usize,
    line: Line,
}

/// Each rail's first address, and their least MTU.
fn survey(rails: &[String]) -> Result<(Vec<IpAddr>, usize)> {
    let (netlink, mut addresses, mut mtu) = (Netlink::new()?, Vec::new(), usize::MAX);
    for rail in rails {
        let link =
            netlink.link(rail).with_context(|| format!("rail {rail:?}: no such interface"))?;
        let first = netlink.addresses(link.index)?.first().copied();
        addresses.push(first.with_context(|| format!("rail {rail} has no IP address"))?);
        mtu = mtu.min(link.mtu);
    }
    Ok((addresses, mtu))
}

/// Runs one client's trials.
pub(crate) fn serve(rails: &[String]) -> Result<()> {
    let address = *survey(rails)?.0.first().context("name a --rail")?;
    let listener = TcpListener::bind((address, PORT))
        .with_context(|| format!("cannot listen on port {PORT}"))?;
    eprintln!("waiting for: senic-bench --client {address} --rail ...");
    let mut remote = Remote::greet(1, rails, listener.accept()?.0)?;
    drop(listener);
    while let Some(trial) = remote.line.hear::<Option<Trial>>()? {
        let size = if let Workload::Latency(size) | Workload::Rate(size) = trial.workload {
            size
        } else {
            1
        };
        let is_sound = trial.system.kind.runs_between_hosts()
            && trial.time <= LONGEST_TRIAL
            && (1..=Pattern::LONGEST).contains(&size);
        ensure!(is_sound, "the client asks for a trial that this release lacks");
        if let Err(error) = remote.play(&trial)? {
            eprintln!("{}: {error:#}", trial.system.name());
        }
    }
    Ok(())
}

impl Remote {
    pub(crate) fn connect(server: IpAddr, rails: &[String]) -> Result<Self> {
        survey(rails)?;
        let stream = TcpStream::connect_timeout(&SocketAddr::new(server, PORT), PATIENCE);
        let hint =
            || format!("cannot reach {server} on port {PORT}; start `senic-bench --server` there");
        Self::greet(0, rails, stream.with_context(hint)?)
    }

    fn greet(node: usize, rails: &[String], stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(4 * PATIENCE))?;
        let ((addresses, mtu), lab) = (survey(rails)?, Lab::between_hosts(rails)?);
        let mut remote = Self { node, lab, mtu, line: Line(BufReader::new(stream)) };
        let own = &mut remote.lab.nodes[node];
        own.addresses.clone_from(&addresses);
        let public_key = own.public_key.clone();
        let theirs: Hello =
            remote.line.swap(&Hello { version: VERSION, public_key, addresses, mtu })?;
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

    /// The inner error is the trial's own, after which the hosts are still in step.
    fn play(&mut self, trial: &Trial) -> Result<Result<(Vec<f64>, Rates)>> {
        let (shared, line) = (&Shared::default(), &mut self.line);
        let side = Side { node: self.node, core: None, lab: &self.lab, trial, shared };
        let (rates, returned) = thread::scope(|scope| {
            let thread = scope.spawn(|| side.run());
            let rates = line.conduct(&side);
            shared.stopped.store(true, Relaxed);
            (rates, join(thread))
        });
        let rates = rates?;
        let theirs = line.swap(&returned.as_ref().err().map(|error| format!("{error:#}")))?;
        Ok(returned.and_then(|returned| match theirs {
            Some(cause) => bail!("on the other host: {cause:?}"),
            None => Ok((returned, rates.context("no byte arrived")?)),
        }))
    }
}

impl Stage for Remote {
    fn run(&mut self, trial: &Trial) -> Result<Vec<f64>> {
        self.line.say(&Some(trial))?;
        let (returned, rates) = self.play(trial)??;
        trial.workload.figures(returned, rates)
    }

    fn real_mtu(&self) -> Option<usize> {
        Some(self.mtu)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.line.say(&None::<Trial>);
    }
}

struct Line(BufReader<TcpStream>);

impl Line {
    fn say(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        let len = self
            .0
            .by_ref()
            .take(LONGEST_LINE)
            .read_line(&mut line)
            .context("the other host is silent")?;
        ensure!(len > 0, "the other host has hung up");
        serde_json::from_str(&line)
            .context("the other host is not a senic-bench that this one knows")
    }

    fn swap<T: Serialize + DeserializeOwned>(&mut self, message: &T) -> Result<T> {
        self.say(message).and_then(|()| self.hear())
    }

    /// Keeps this side in step with the other. Gives nothing if either has failed to begin.
    fn conduct(&mut self, side @ Side { node, shared, trial, .. }: &Side) -> Result<Option<Rates>> {
        let is_ready = || shared.ready[*node].load(Relaxed);
        let _ =
            wait_until("this side", PATIENCE, || (is_ready() || side.is_stopped()).then_some(()));
        let mut is_sound = is_ready();
        is_sound &= self.swap(&is_sound)?;
        shared.ready[1 - node].store(is_sound, Relaxed);
        is_sound = is_sound && (*node == 0 || shared.warm_up(trial.time).is_ok());
        if !self.swap(&is_sound)? || !is_sound {
            return Ok(None);
        }
        let own = shared.measure(None, trial.time)?;
        let theirs = self.swap(&own)?;
        Ok(Some(Rates {
            bytes: own.bytes + theirs.bytes,
            cpu_seconds: own.cpu_seconds + theirs.cpu_seconds,
        }))
    }
}
