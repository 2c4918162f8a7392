//! The `python` scenario: one program in Python on senic, in Rust on senic, and in Python on TLS.
//!
//! Node 0 sends a message from a buffer, and node 1 receives it into a buffer and replies. That is timed.
//! Then each checks what it has received. After a large message, node 1 replies again when it has done so.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;
use rand::Rng;
use senic::Channel;
use senic_lab::{Daemon, Lab, Process};

use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::{LinkConfig, Testbed, start_pinned};
use crate::trial::join;

const PROGRAM: &str = include_str!("side.py");
const PORT: u16 = 9000;
const REPLY_BYTES: usize = 64;
/// The size of the writes in Rust, which has been faster than one write for a whole array.
const WRITE_BYTES: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(60);

const RUST: &str = "senic-daemon";
const SYSTEMS: [&str; 3] = ["senic-python", RUST, "python-ssl"];

struct Case {
    name: &'static str,
    metric: &'static str,
    bytes: usize,
    /// How many messages a round has. The first quarter is the warm-up.
    count: usize,
    /// Makes the metric from the median time of a message, in seconds.
    value: fn(f64) -> f64,
}

const ARRAY_BYTES: usize = 64 << 20;
const CASES: [Case; 2] = [
    Case {
        name: "64B",
        metric: "rtt_p50_us",
        bytes: REPLY_BYTES,
        count: 20_000,
        value: |time| time * 1e6,
    },
    Case {
        name: "64MiB",
        metric: "gbit_s",
        bytes: ARRAY_BYTES,
        count: 12,
        value: |time| ARRAY_BYTES as f64 * 8e-9 / time,
    },
];

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let (cores, mut measurements) = (testbed.cores, Vec::new());
    let lab = testbed.lab(LinkConfig::UNTUNED)?;
    let mut systems = Vec::from_iter(SYSTEMS.into_iter().filter(|name| selection.has_system(name)));
    systems.retain(|&system| can_run(lab, system));
    let server = rcgen::generate_simple_self_signed(["b".into()])?;
    fs::write(
        lab.file("certificate.pem"),
        server.cert.pem() + &server.signing_key.serialize_pem(),
    )?;
    for case in CASES.iter().filter(|case| selection.has_case(case.name)) {
        // Each message starts one byte further into the pattern.
        let mut pattern = vec![0; case.bytes + case.count];
        rand::rng().fill_bytes(&mut pattern);
        fs::write(lab.file("pattern"), &pattern)?;
        let results = effort.compare(scenario, case.name, &systems, &[case.metric], |system| {
            let uses_senic = system.starts_with("senic");
            let mut daemons = if uses_senic { start_pinned(lab, cores, "")? } else { Vec::new() };
            let time = match system {
                RUST => run_rust(lab, cores, case, &pattern),
                _ => run_python(lab, cores, case, system),
            };
            daemons.iter_mut().try_for_each(Daemon::stop)?;
            Ok(vec![(case.value)(time.context(system)?)])
        })?;
        measurements.extend(results);
    }
    Ok(measurements)
}

/// Whether Python has what the system needs. Says so if not.
fn can_run(lab: &Lab, system: &str) -> bool {
    let script = if system == "python-ssl" { "import ssl" } else { "import senic" };
    let imports =
        || anyhow::Ok(lab.with_python_package(0, "python3")?.args(["-c", script]).output()?.status);
    let can_run = system == RUST || imports().is_ok_and(|status| status.success());
    if !can_run {
        eprintln!("left out: {system}, since python3 cannot {script}");
    }
    can_run
}

fn run_python(lab: &Lab, cores: [usize; 2], case: &Case, system: &str) -> Result<f64> {
    // Starts a side, and returns it with the first line that it prints.
    let start = |node: usize| {
        let mut command = lab.with_python_package(node, "taskset")?;
        command.args(["-c", &cores[node].to_string(), "python3", "-c", PROGRAM, system]);
        command.args([node.to_string(), lab.nodes[1].addresses[0].to_string()]).arg(lab.file(""));
        command.args([case.bytes, REPLY_BYTES, case.count].map(|number| number.to_string()));
        let (mut side, mut line) = (Process::spawn(command.stdout(Stdio::piped()))?, String::new());
        BufReader::new(side.0.stdout.take().context("no stdout")?).read_line(&mut line)?;
        anyhow::Ok((side, line))
    };
    let ((server, _), (client, time)) = (start(1)?, start(0)?);
    for mut side in [client, server] {
        ensure!(side.finish(TIMEOUT)?.0.success(), "python3 has failed");
    }
    Ok(time.trim().parse()?)
}

fn run_rust(lab: &Lab, cores: [usize; 2], case: &Case, pattern: &[u8]) -> Result<f64> {
    let listener = lab.nodes[1].client().listen(PORT)?;
    let ends = [(0, lab.nodes[0].client().connect("b", PORT)?), (1, listener.accept()?)];
    thread::scope(|scope| {
        let [client, server] = ends.map(|(node, channel)| {
            scope.spawn(move || {
                ensure!(
                    core_affinity::set_for_current(CoreId { id: cores[node] }),
                    "cannot pin a thread"
                );
                exchange(channel, node == 0, case, pattern)
            })
        });
        let mut times = join(server).and(join(client))?.split_off(case.count / 4);
        times.sort();
        Ok(times[times.len() / 2].as_secs_f64())
    })
}

/// Runs one side, and returns the time of each message.
fn exchange(
    mut channel: Channel,
    is_client: bool,
    case: &Case,
    pattern: &[u8],
) -> Result<Vec<Duration>> {
    let (mut received, mut times) =
        (vec![0; if is_client { REPLY_BYTES } else { case.bytes }], Vec::new());
    for number in 0..case.count {
        let (source, start) = (&pattern[number..], Instant::now());
        let (message, reply) = (&source[..case.bytes], &source[..REPLY_BYTES]);
        match is_client {
            true => {
                message.chunks(WRITE_BYTES).try_for_each(|piece| channel.write_all(piece))?;
                channel.read_exact(&mut received)?
            }
            false => channel.read_exact(&mut received).and_then(|()| channel.write_all(reply))?,
        }
        times.push(start.elapsed());
        ensure!(source.starts_with(&received), "a wrong byte has arrived");
        if case.bytes > REPLY_BYTES {
            if is_client { channel.read_exact(&mut received) } else { channel.write_all(reply) }?;
        }
    }
    Ok(times)
}
