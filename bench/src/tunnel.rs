//! `tunnel`: unmodified programs through senic's tunnel and through others.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use senic_lab::{Daemon, Lab, Process, Setup, wait_until};

use crate::plan::{Effort, Scenario, Selection};
use crate::report::Figure;
use crate::systems::iperf;

use crate::testbed::{Testbed, Wiring};

/// Each with its metric.
const CASES: [(&str, &str); 2] = [("iperf3", "gbit_s"), ("ping", "rtt_p50_us")];

/// One more case, for senic alone: iperf3 over two shaped rails.
const SHAPED: &str = "2x500";

/// The others' port.
const PORT: u16 = 4242;

/// What fits a rail of 1,500 bytes beside their headers, over IPv4.
const MTU: usize = 1440;

const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum System {
    Senic,
    /// With a worker that never sleeps.
    SenicPolling,
    Nebula,
    Wireguard,
}

/// They run until this is dropped.
#[derive(Default)]
struct Running {
    daemons: Vec<Daemon>,
    others: Vec<Process>,
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Figure>> {
    let systems = [System::Senic, System::Nebula, System::Wireguard]
        .into_iter()
        .chain(effort.tunes_each_case.then_some(System::SenicPolling))
        .filter(|system| selection.has_system(system.name()));
    let trials = Vec::from_iter(systems.flat_map(|system| [(system, false), (system, true)]));
    let trials =
        if CASES.iter().any(|(case, _)| selection.has_case(case)) { trials } else { Vec::new() };
    let (cores, time) = (testbed.cores, effort.round.max(Duration::from_millis(500)));
    let rounds =
        effort.alternate(scenario, "iperf3 and ping", &trials, |&(system, threaded_napi)| {
            let lab = testbed.lab(Wiring { mtu: 1500, offload: true, threaded_napi })?;
            let mut running = system.start(lab, cores).context(system.name())?;
            let figures = exercise(lab, cores, time).context(system.name());
            running.stop().and(figures)
        })?;

    let mut figures = Vec::new();
    for (place, (case, metric)) in
        CASES.into_iter().enumerate().filter(|(_, (case, _))| selection.has_case(case))
    {
        for (trials, rounds) in trials.chunks(2).zip(rounds.chunks(2)) {
            let (system, version) = (trials[0].0, trials[0].0.version());
            let both = trials.iter().zip(rounds).flat_map(|(&(_, threaded_napi), rounds)| {
                let values = Vec::from_iter(rounds.iter().map(|round| vec![round[place]]));
                let tuning = format!(
                    "version {version}{}",
                    if threaded_napi { ", threaded NAPI" } else { "" }
                );
                Figure::all(scenario, case, system.name(), &[metric], &values, &tuning)
            });
            let merit = |figure: &Figure| if place == 0 { figure.median } else { -figure.median };
            figures.extend(both.max_by(|one, other| merit(one).total_cmp(&merit(other))));
        }
    }
    if selection.has_case(SHAPED) && selection.has_system(System::Senic.name()) {
        let lab = testbed.shaped(&[500, 500])?;
        let rounds = effort.alternate(scenario, SHAPED, &[()], |()| {
            let _daemons = lab.start_all(|_| Setup::new("xdp", "").with_tunnel())?;
            exercise(lab, cores, time)
        })?;
        figures.extend(Figure::all(
            scenario,
            SHAPED,
            System::Senic.name(),
            &[CASES[0].1],
            &rounds[0],
            "",
        ));
    }
    Ok(figures)
}

/// Returns a value for each case.
fn exercise(lab: &Lab, cores: [usize; 2], time: Duration) -> Result<Vec<f64>> {
    let (near, far) = (lab.nodes[0].namespace()?, lab.nodes[1].tunnel[0]);
    let run = |command: String| near.sh(&format!("taskset -c {} {command}", cores[0]));
    wait_until("the tunnel", PATIENCE, || run(format!("ping -c 1 -W 0.1 {far}")).ok())?;
    let pings = run(format!("ping -c {} -i 0.005 {far}", time.as_millis() / 5))?;
    let mut times: Vec<f64> = pings
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("time=")?.parse().ok())
        .collect();
    times.sort_by(f64::total_cmp);

    Ok(vec![
        iperf::run_to(lab, cores, far, 2 * time)?.bytes * 8e-9,
        times.get(times.len() / 2).context("no ping came back")? * 1e3,
    ])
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

    fn start(self, lab: &Lab, cores: [usize; 2]) -> Result<Running> {
        if matches!(self, Self::Senic | Self::SenicPolling) {
            let spin = if self == Self::SenicPolling { "spin = \"forever\"" } else { "" };
            let daemons = lab.start_all(|node| {
                Setup::new("xdp", format!("cores = [{}]\n{spin}", cores[node])).with_tunnel()
            })?;
            return Ok(Running { daemons, ..Running::default() });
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
        Ok(Running { others, ..Running::default() })
    }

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

/// The other node's address in the tunnel, and on the rail.
fn other(lab: &Lab, node: usize) -> (IpAddr, IpAddr) {
    (lab.nodes[1 - node].tunnel[0], lab.nodes[1 - node].addresses[0])
}

fn nebula(lab: &Lab, node: usize, core: usize, folder: &str) -> Result<Process> {
    let ((inner, outer), file) = (other(lab, node), format!("{folder}/{node}.yml"));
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
    // Its control socket is named after it, in a folder that all namespaces share.
    let ((inner, outer), name) = (other(lab, node), format!("wg{}n{node}", std::process::id()));
    let (process, namespace) = (
        lab.nodes[node].spawn(&format!("taskset -c {core} wireguard-go -f {name}"))?,
        lab.nodes[node].namespace()?,
    );
    let peer = format!("peer $(cat {}.pub) endpoint {outer}:{PORT} allowed-ips {inner}", 1 - node);
    let set =
        format!("cd {folder}; wg set {name} listen-port {PORT} private-key {node}.key {peer}");
    wait_until("wireguard-go", PATIENCE, || namespace.sh(&set).ok())?;
    namespace.sh(&format!(
        "ip address add {}/24 dev {name}; ip link set {name} mtu {MTU} up",
        lab.nodes[node].tunnel[0]
    ))?;
    Ok(process)
}

impl Running {
    /// So that each removes its sockets.
    fn stop(&mut self) -> Result<()> {
        self.daemons.iter_mut().try_for_each(Daemon::stop)?;
        self.others.iter_mut().try_for_each(|process| process.stop(PATIENCE).map(drop))
    }
}
