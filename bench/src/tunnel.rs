//! The `tunnel` scenario: runs unmodified programs through senic's IP tunnel, Nebula and
//! wireguard-go.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use senic_lab::{Daemon, Lab, Process, Setup, wait_until};

use crate::ping::Pings;
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::systems::iperf;
use crate::testbed::{LinkConfig, Shaping, Testbed};

/// The name and the metric of each case on the unshaped rail.
const CASES: [(&str, &str); 2] = [("iperf3", "gbit_s"), ("ping", "rtt_p50_us")];

/// The name of a case that only senic runs: iperf3 over two shaped rails of 500 Mb/s.
const SHAPED_CASE: &str = "2x500";

/// The UDP port of Nebula and wireguard-go.
const PORT: u16 = 4242;

/// The tunnel MTU of Nebula and wireguard-go: what fits a rail of 1,500 bytes beside their headers,
/// over IPv4.
const MTU: usize = 1440;

/// How long a tunnel may take to come up, or its process to exit.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(20);

/// The tunnels under comparison.
#[derive(Clone, Copy, PartialEq, Eq)]
enum System {
    Senic,
    /// senic with a worker that never sleeps.
    SenicPolling,
    Nebula,
    Wireguard,
}

/// The processes at both ends of a tunnel, which run until this value is dropped.
#[derive(Default)]
struct RunningTunnel {
    /// senic's daemons; empty for the other systems.
    daemons: Vec<Daemon>,
    /// The processes of Nebula or wireguard-go; empty for senic.
    others: Vec<Process>,
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let systems = [System::Senic, System::Nebula, System::Wireguard]
        .into_iter()
        .chain(effort.tunes_each_case.then_some(System::SenicPolling))
        .filter(|system| selection.has_system(system.name()));
    let trials = Vec::from_iter(systems.flat_map(|system| [(system, false), (system, true)]));
    let trials =
        if CASES.iter().any(|(case, _)| selection.has_case(case)) { trials } else { Vec::new() };
    let (cores, time) = (testbed.cores, effort.round.max(Duration::from_millis(500)));
    let rounds =
        effort.interleave(scenario, "iperf3 and ping", &trials, |&(system, threaded_napi)| {
            let lab = testbed.lab(LinkConfig {
                mtu: 1500,
                bridged: false,
                offload: true,
                threaded_napi,
            })?;
            let mut running = system.start(lab, cores).context(system.name())?;
            let values = measure_tunnel(lab, cores, time).context(system.name());
            running.stop().and(values)
        })?;

    let mut measurements = Vec::new();
    for (index, (case, metric)) in
        CASES.into_iter().enumerate().filter(|(_, (case, _))| selection.has_case(case))
    {
        for (trials, rounds) in trials.chunks(2).zip(rounds.chunks(2)) {
            let (system, version) = (trials[0].0, trials[0].0.version());
            let both = trials.iter().zip(rounds).flat_map(|(&(_, threaded_napi), rounds)| {
                let values = Vec::from_iter(rounds.iter().map(|round| vec![round[index]]));
                let tuning = format!(
                    "version {version}{}",
                    if threaded_napi { ", threaded NAPI" } else { "" }
                );
                Measurement::all(scenario, case, system.name(), &[metric], &values, &tuning)
            });
            let score = |measurement: &Measurement| {
                if index == 0 { measurement.median } else { -measurement.median }
            };
            measurements.extend(both.max_by(|one, other| score(one).total_cmp(&score(other))));
        }
    }
    if selection.has_case(SHAPED_CASE) && selection.has_system(System::Senic.name()) {
        let lab = testbed.shaped(Shaping::new(&[500, 500]))?;
        let rounds = effort.interleave(scenario, SHAPED_CASE, &[()], |()| {
            let _daemons = lab.start_all(|_| Setup::new("auto", "").with_tunnel())?;
            measure_tunnel(lab, cores, time)
        })?;
        measurements.extend(Measurement::all(
            scenario,
            SHAPED_CASE,
            System::Senic.name(),
            &[CASES[0].1],
            &rounds[0],
            "",
        ));
    }
    Ok(measurements)
}

/// Returns a value for each of [`CASES`]: iperf3's rate in Gb/s, and ping's median round trip in
/// microseconds.
fn measure_tunnel(lab: &Lab, cores: [usize; 2], time: Duration) -> Result<Vec<f64>> {
    let (client, server) = (lab.nodes[0].namespace()?, lab.nodes[1].tunnel[0]);
    let run = |command: String| client.sh(&format!("taskset -c {} {command}", cores[0]));
    wait_until("the tunnel", PROCESS_TIMEOUT, || run(format!("ping -c 1 -W 0.1 {server}")).ok())?;
    let pings = Pings::send(client, cores[0], server, time)?;

    Ok(vec![iperf::run_to(lab, cores, server, 2 * time)?.bytes * 8e-9, pings.median_us])
}

impl System {
    fn name(self) -> &'static str {
        match self {
            Self::Senic => "senic-daemon",
            Self::SenicPolling => "senic-polling",
            Self::Nebula => "nebula",
            Self::Wireguard => "wireguard-go",
        }
    }

    fn version(self) -> String {
        if matches!(self, Self::Senic | Self::SenicPolling) {
            return env!("CARGO_PKG_VERSION").into();
        }
        let output = std::process::Command::new(self.name())
            .arg("--version")
            .output()
            .map(|output| output.stdout);
        let output = String::from_utf8_lossy(&output.unwrap_or_default()).into_owned();
        output
            .lines()
            .next()
            .and_then(|line| line.split(' ').next_back())
            .unwrap_or_default()
            .into()
    }

    fn start(self, lab: &Lab, cores: [usize; 2]) -> Result<RunningTunnel> {
        if matches!(self, Self::Senic | Self::SenicPolling) {
            let spin = if self == Self::SenicPolling { "spin = \"forever\"" } else { "" };
            let daemons = lab.start_all(|node| {
                Setup::new("auto", format!("cores = [{}]\n{spin}", cores[node])).with_tunnel()
            })?;
            return Ok(RunningTunnel { daemons, ..RunningTunnel::default() });
        }
        let folder = lab.file(self.name()).display().to_string();
        if fs::create_dir(&folder).is_ok() {
            let made =
                lab.nodes[0].namespace()?.sh(&format!("cd {folder}; {}", self.key_script(lab)));
            made.context("cannot make its keys; `deploy/install-deps --test` installs it")?;
        }
        let start = if self == Self::Nebula { nebula } else { wireguard };
        let others =
            (0..2).map(|node| start(lab, node, cores[node], &folder)).collect::<Result<_>>()?;
        Ok(RunningTunnel { others, ..RunningTunnel::default() })
    }

    /// Returns the shell commands that make both nodes' keys for Nebula or WireGuard.
    fn key_script(self, lab: &Lab) -> String {
        let for_node = |node: usize| match self {
            Self::Nebula => {
                format!("; nebula-cert sign -name {node} -ip {}/24", lab.nodes[node].tunnel[0])
            }
            _ => format!("; wg genkey | tee {node}.key | wg pubkey > {node}.pub"),
        };
        let first = if self == Self::Nebula { "nebula-cert ca -name bench" } else { "umask 077" };
        [first.into(), for_node(0), for_node(1)].concat()
    }
}

/// Returns the other node's address in the tunnel, and its address on the rail.
fn peer_addresses(lab: &Lab, node: usize) -> (IpAddr, IpAddr) {
    (lab.nodes[1 - node].tunnel[0], lab.nodes[1 - node].addresses[0])
}

fn nebula(lab: &Lab, node: usize, core: usize, folder: &str) -> Result<Process> {
    let ((inner, outer), file) = (peer_addresses(lab, node), format!("{folder}/{node}.yml"));
    let anything = serde_json::json!([{"port": "any", "proto": "any", "host": "any"}]);
    // JSON is YAML too.
    let config = serde_json::json!({
        "pki": {"ca": format!("{folder}/ca.crt"), "cert": format!("{folder}/{node}.crt"), "key": format!("{folder}/{node}.key")},
        "static_host_map": {inner.to_string(): [format!("{outer}:{PORT}")]},
        "listen": {"host": "0.0.0.0", "port": PORT, "read_buffer": 10 << 20, "write_buffer": 10 << 20},
        "tun": {"dev": "nebula0", "mtu": MTU, "tx_queue": 5000},
        "firewall": {"outbound": anything, "inbound": anything},
    });
    fs::write(&file, config.to_string())?;
    lab.nodes[node].spawn(&format!("taskset -c {core} nebula -config {file}"))
}

fn wireguard(lab: &Lab, node: usize, core: usize, folder: &str) -> Result<Process> {
    // wireguard-go names its control socket after the interface, in a folder that all namespaces
    // share, so the name must be unique on the host.
    let ((inner, outer), name) =
        (peer_addresses(lab, node), format!("wg{}n{node}", std::process::id()));
    let (process, namespace) = (
        lab.nodes[node].spawn(&format!("taskset -c {core} wireguard-go -f {name}"))?,
        lab.nodes[node].namespace()?,
    );
    let peer = format!("peer $(cat {}.pub) endpoint {outer}:{PORT} allowed-ips {inner}", 1 - node);
    let set =
        format!("cd {folder}; wg set {name} listen-port {PORT} private-key {node}.key {peer}");
    wait_until("wireguard-go", PROCESS_TIMEOUT, || namespace.sh(&set).ok())?;
    namespace.sh(&format!(
        "ip address add {}/24 dev {name}; ip link set {name} mtu {MTU} up",
        lab.nodes[node].tunnel[0]
    ))?;
    Ok(process)
}

impl RunningTunnel {
    /// Stops the processes gracefully, so that each removes its socket files.
    fn stop(&mut self) -> Result<()> {
        self.daemons.iter_mut().try_for_each(Daemon::stop)?;
        self.others.iter_mut().try_for_each(|process| process.stop(PROCESS_TIMEOUT).map(drop))
    }
}
