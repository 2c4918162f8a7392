//! The `copy` scenario: the time of one command that copies between folders in memory, from its start until
//! every file is in place. The receivers are running before that, and each copy is compared afterwards.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::Rng;
use senic_lab::{Daemon, Lab, Process, Setup, binary};

use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::{LinkConfig, Shaping, Testbed, start_pinned};

const CP: &str = "senic-cp";
const SEND: &str = "senic-send";
const RSYNC: &str = "rsync";

const TIMEOUT: Duration = Duration::from_secs(20);

/// Two cores run all eight nodes. With a faster rail or a second one, they limit the copy to seven.
const SHAPING: Shaping = Shaping { nodes: 8, ..Shaping::new(&[100]) };

struct Case {
    name: &'static str,
    /// How many files there are, and the bytes in each.
    files: (usize, usize),
    /// How many nodes receive over shaped rails; `None` for one over an unshaped rail.
    shaped_receivers: Option<usize>,
    systems: &'static [&'static str],
}

const CASES: [Case; 4] = [
    Case {
        name: "large",
        files: (1, 256 << 20),
        shaped_receivers: None,
        systems: &[CP, SEND, RSYNC],
    },
    Case {
        name: "small-files",
        files: (20_000, 4 << 10),
        shaped_receivers: None,
        systems: &[CP, RSYNC],
    },
    Case { name: "1-node", files: (1, 16 << 20), shaped_receivers: Some(1), systems: &[CP, SEND] },
    Case { name: "7-nodes", files: (1, 16 << 20), shaped_receivers: Some(7), systems: &[CP, SEND] },
];

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let (cores, mut measurements) = (testbed.cores, Vec::new());
    for case in CASES.iter().filter(|case| selection.has_case(case.name)) {
        let mut systems =
            Vec::from_iter(case.systems.iter().copied().filter(|name| selection.has_system(name)));
        // Sending seven times takes too long for a quick run.
        systems.retain(|&system| {
            system != SEND || case.shaped_receivers.is_none() || effort.tunes_each_case
        });
        let folder = tempfile::tempdir_in("/dev/shm")?;
        write_files(&folder.path().join("data"), case.files).context("cannot write to /dev/shm")?;
        let (lab, cores) = match case.shaped_receivers {
            None => (testbed.lab(LinkConfig::UNTUNED)?, Some(cores)),
            Some(_) => (shape_uplinks(testbed.shaped(SHAPING)?)?, None),
        };
        let mut daemons = match cores {
            Some(cores) => start_pinned(lab, cores, "")?,
            None => lab.start_together(|_| Setup::new("auto", ""))?,
        };
        let run = Run { lab, daemons: &daemons, cores, folder: folder.path(), case };
        let results = effort.compare(scenario, case.name, &systems, &["seconds"], |system| {
            Ok(vec![run.time(system).context(system)?.as_secs_f64()])
        })?;
        daemons.iter_mut().try_for_each(Daemon::stop)?;
        measurements.extend(results);
    }
    Ok(measurements)
}

/// Writes random files, which are named by their numbers, 200 to a folder.
fn write_files(folder: &Path, (count, len): (usize, usize)) -> std::io::Result<()> {
    let mut bytes = vec![0; len];
    (0..count).try_for_each(|number| {
        let folder = folder.join((number / 200).to_string());
        rand::rng().fill_bytes(&mut bytes);
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(number.to_string()), &bytes))
    })
}

/// The switch limits only what a node receives. This limits what it sends too, as a NIC does.
fn shape_uplinks(lab: &Lab) -> Result<&Lab> {
    for (rail, rate) in SHAPING.rates.iter().enumerate() {
        let limit = format!(
            "tc qdisc replace dev r{rail} root tbf rate {rate}mbit burst 16kb latency 20ms"
        );
        lab.nodes.iter().try_for_each(|node| node.sh(&limit).map(drop))?;
    }
    Ok(lab)
}

/// Node 0 copies `data` in `folder` into a folder beside it for each receiver, which has that node's name.
struct Run<'a> {
    lab: &'a Lab,
    daemons: &'a [Daemon],
    /// Each node's core; `None` if there are too many nodes to pin.
    cores: Option<[usize; 2]>,
    folder: &'a Path,
    case: &'a Case,
}

impl Run<'_> {
    fn time(&self, system: &str) -> Result<Duration> {
        let nodes = 1..=self.case.shaped_receivers.unwrap_or(1);
        let names = Vec::from_iter(nodes.clone().map(|node| &*self.lab.nodes[node].name));
        let mut receivers =
            nodes.map(|node| self.start_receiver(system, node)).collect::<Result<Vec<_>>>()?;
        let commands = match system {
            CP => vec![format!("\"$0\" cp -r data {}:", names.join(","))],
            SEND => names.iter().map(|name| format!("\"$0\" send {name} 9000 <data/0/0")).collect(),
            _ => vec![format!("rsync -a data rsync://{}/folder", self.lab.nodes[1].addresses[0])],
        };
        let start = Instant::now();
        for mut sender in
            commands.iter().map(|command| self.spawn(0, command)).collect::<Result<Vec<_>>>()?
        {
            let (status, errors) = sender.0.wait().map(|_| sender.finish(TIMEOUT))??;
            ensure!(status.success(), "{errors}");
        }
        let time = start.elapsed();
        receivers.iter_mut().try_for_each(|receiver| receiver.stop(TIMEOUT).map(drop))?;
        let check = |name| {
            format!("cd {}; diff -rq data {name}/data >&2; rm -r {name}", self.folder.display())
        };
        names
            .iter()
            .try_for_each(|name| self.lab.nodes[0].sh(&check(name)).map(drop))
            .map(|()| time)
    }

    /// Returns when the receiver listens.
    fn start_receiver(&self, system: &str, node: usize) -> Result<Process> {
        let name = &self.lab.nodes[node].name;
        let target = self.folder.join(name);
        fs::create_dir_all(if system == SEND { target.join("data/0") } else { target.clone() })?;
        let has_listeners = |count| {
            self.daemons[node].wait_for("the port", |status| status.listeners.len() == count)
        };
        has_listeners(0)?;
        let receiver = match system {
            CP => self.spawn(node, &format!("\"$0\" serve {name} --from a"))?,
            SEND => self.spawn(node, &format!("\"$0\" listen 9000 >{name}/data/0/0"))?,
            _ => {
                let module = format!(
                    "[folder]\npath = {}\nread only = no\nuid = 0\ngid = 0\n",
                    target.display()
                );
                let settings = "reverse lookup = no\nforward lookup = no\nlog file = /dev/null\n";
                let config = self.folder.join("rsyncd.conf");
                fs::write(&config, format!("{settings}{module}"))?;
                let daemon = format!("rsync --daemon --no-detach --config {}", config.display());
                return self.lab.nodes[node].serve(&self.pinned(node, &daemon), 873);
            }
        };
        has_listeners(1).map(|_| receiver)
    }

    /// Confines a shell command to the node's core, if the node has one.
    fn pinned(&self, node: usize, command: &str) -> String {
        self.cores.map_or(command.into(), |cores| format!("taskset -c {} {command}", cores[node]))
    }

    /// Starts a shell command on a node and its core. `$0` stands for `senicctl`.
    fn spawn(&self, node: usize, command: &str) -> Result<Process> {
        let script = format!("cd \"$1\"; exec {}", self.pinned(node, command));
        let node = &self.lab.nodes[node];
        let mut shell = node.command("sh");
        shell
            .args(["-c", &script])
            .arg(binary("senicctl")?)
            .arg(self.folder)
            .env("SENIC_SOCKET", &node.socket);
        Process::spawn(shell.stderr(std::process::Stdio::piped()))
    }
}
