//! The `opens` scenario: how many connections a second one client makes, one after another. On each
//! it sends a byte, reads the server's answer, and closes.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use core_affinity::CoreId;
use senic_lab::{Lab, Setup};

use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::testbed::{LinkConfig, Testbed};

const CASE: &str = "echo";
const SYSTEMS: [&str; 2] = ["senic-daemon", "tcp"];

/// The byte that the client sends on all connections but the last, on which it sends zero.
const MORE: u8 = 1;

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    if !selection.has_case(CASE) {
        return Ok(Vec::new());
    }
    let systems = Vec::from_iter(SYSTEMS.into_iter().filter(|name| selection.has_system(name)));
    let cores = testbed.cores;
    let lab = testbed.lab(LinkConfig {
        mtu: 1500,
        bridged: true,
        offload: true,
        threaded_napi: false,
    })?;
    effort.compare(scenario, CASE, &systems, &["opens_s"], |system| {
        let run = if system == "tcp" { tcp } else { senic };
        Ok(vec![run(lab, cores, effort.round)?])
    })
}

fn senic(lab: &Lab, cores: [usize; 2], time: Duration) -> Result<f64> {
    let _daemons =
        lab.start_all(|node| Setup::new("auto", format!("cores = [{}]", cores[node])))?;
    let (client, listener) = (lab.nodes[0].client(), lab.nodes[1].client().listen(1)?);
    opens_per_second(lab, cores, time, || client.connect("b", 1), move || listener.accept())
}

fn tcp(lab: &Lab, cores: [usize; 2], time: Duration) -> Result<f64> {
    let server = &lab.nodes[1];
    let listener = server.namespace()?.run(|| Ok(TcpListener::bind((server.addresses[0], 0))?))?;
    let address = listener.local_addr()?;
    opens_per_second(
        lab,
        cores,
        time,
        || TcpStream::connect(address),
        move || Ok(listener.accept()?.0),
    )
}

/// Runs the client in node 0 and the server on a thread of its own, each on its node's core.
fn opens_per_second<S: Read + Write>(
    lab: &Lab,
    cores: [usize; 2],
    time: Duration,
    connect: impl Fn() -> io::Result<S> + Send + Sync,
    accept: impl Fn() -> io::Result<S> + Send + 'static,
) -> Result<f64> {
    let server = thread::spawn(move || {
        core_affinity::set_for_current(CoreId { id: cores[1] });
        let mut byte = [MORE];
        while byte == [MORE] {
            let mut stream = accept()?;
            stream.read_exact(&mut byte)?;
            stream.write_all(&byte)?;
        }
        io::Result::Ok(())
    });
    let rate = lab.nodes[0].namespace()?.run(|| {
        core_affinity::set_for_current(CoreId { id: cores[0] });
        let (start, mut count, mut answer) = (Instant::now(), 0.0, [MORE]);
        while answer == [MORE] {
            let (mut stream, byte) = (connect()?, [u8::from(start.elapsed() < time)]);
            stream.write_all(&byte)?;
            stream.read_exact(&mut answer)?;
            ensure!(answer == byte, "a wrong byte came back");
            count += 1.0;
        }
        Ok(count / start.elapsed().as_secs_f64())
    })?;
    server.join().map_err(|_| anyhow!("a thread panicked"))??;
    Ok(rate)
}
