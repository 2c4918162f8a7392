//! The `upgrade` scenario: the longest stall of a bulk stream while `senicctl upgrade` replaces the
//! daemon at each of its ends. The scenario fails if any channel ends, or delivers a wrong byte.

use std::io::{Read, Write};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use senic::{Channel, Options};
use senic_lab::{Daemon, Lab, Node, Pattern, wait_until};
use senic_wire::Window;

use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::shaped::Bulk;
use crate::testbed::{LinkConfig, Testbed, start_pinned};

const SYSTEM: &str = "senic-daemon";

/// Each case's name, and its number of open channels. One channel carries the stream, and the others
/// are idle.
const CASES: [(&str, usize); 2] = [("1-channel", 1), ("4000-channels", 4000)];

const PORT: u16 = 1;

/// The window of an idle channel: the largest with which 4,000 channels fit the daemon's default
/// memory limits. The stream's channel has the default window.
const IDLE_WINDOW_BYTES: u64 = 1 << 20;

/// The length of a message on an idle channel, which fits one packet.
const MESSAGE_BYTES: usize = 1000;

/// An upgrade or a channel that makes no progress for this long has failed. The daemon gives up on a
/// successor sooner, and then `senicctl` reports the cause.
const TIMEOUT: Duration = Duration::from_secs(40);

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    if !selection.has_system(SYSTEM) {
        return Ok(Vec::new());
    }
    // This process holds a descriptor for each end of each channel.
    senic_host::raise_descriptor_limit()?;
    let (cores, mut measurements) = (testbed.cores, Vec::new());
    for (case, channels) in CASES.into_iter().filter(|(case, _)| selection.has_case(case)) {
        eprintln!("measuring {} {case}", scenario.name());
        let lab = testbed.lab(LinkConfig::UNTUNED)?;
        let mut daemons = start_pinned(lab, cores, "")?;
        let rounds = run_case(lab, &daemons, cores, channels, effort);
        let rounds = rounds.map_err(|error| with_logs(&error, lab, &daemons)).context(case)?;
        daemons.iter_mut().try_for_each(Daemon::stop)?;
        measurements.extend(Measurement::all(scenario, case, SYSTEM, &["stall_ms"], &rounds, ""));
    }
    Ok(measurements)
}

fn with_logs(error: &anyhow::Error, lab: &Lab, daemons: &[Daemon]) -> anyhow::Error {
    let log = |(node, daemon): (&Node, &Daemon)| format!("\nnode {}:\n{}", node.name, daemon.log());
    anyhow::anyhow!("{error:#}{}", String::from_iter(lab.nodes.iter().zip(daemons).map(log)))
}

/// Opens the channels, and returns each round's one value. The same channels live through all rounds.
fn run_case(
    lab: &Lab,
    daemons: &[Daemon],
    cores: [usize; 2],
    channels: usize,
    effort: Effort,
) -> Result<Vec<Vec<f64>>> {
    let (client, mut listener) = (lab.nodes[0].client(), lab.nodes[1].client().listen(PORT)?);
    listener.set_timeout(Some(TIMEOUT));
    let open = |options: Options| -> Result<[Channel; 2]> {
        let mut ends = [client.connect_with("b", PORT, &options)?, listener.accept()?];
        ends.iter_mut().for_each(|end| end.set_timeout(Some(TIMEOUT)));
        Ok(ends)
    };
    let idle = (1..channels).map(|_| open(Options::default().window(IDLE_WINDOW_BYTES)));
    let mut idle = IdleChannels(idle.collect::<Result<_>>().context("cannot open the channels")?);
    // Message 0 shows that the channels work, and message 1 waits unread through all upgrades.
    idle.send(0)?;
    idle.receive(0)?;
    idle.send(1)?;

    let [sender, receiver] = open(Options::default())?;
    let bulk = Bulk::start([Box::new(sender), Box::new(receiver)], cores);
    let rounds = stalls(lab, daemons, &bulk, effort);
    let rounds = bulk.stop().context("the stream has failed").and(rounds)?;

    idle.receive(1)?;
    idle.send(2)?;
    idle.receive(2)?;
    Ok(rounds)
}

/// Upgrades the sender and then the receiver in each round. Returns each round's longest time between
/// two reads, in milliseconds. No time passes uncounted between the rounds.
fn stalls(lab: &Lab, daemons: &[Daemon], bulk: &Bulk, effort: Effort) -> Result<Vec<Vec<f64>>> {
    watch(bulk, effort.round)?;
    bulk.take_stall();
    let round = |_| {
        for (node, daemon) in lab.nodes.iter().zip(daemons) {
            upgrade(node, daemon)
                .and_then(|()| watch(bulk, effort.round))
                .with_context(|| format!("the upgrade of node {}", node.name))?;
        }
        Ok(vec![bulk.take_stall().as_secs_f64() * 1e3])
    };
    (0..effort.rounds).map(round).collect()
}

/// Upgrades a node, and waits until the old daemon is gone, because its exit takes CPU time from the
/// stream too.
fn upgrade(node: &Node, daemon: &Daemon) -> Result<()> {
    let old = format!("/proc/{}", daemon.pid()?);
    let (status, errors) = node.ctl(&["upgrade"])?.finish(TIMEOUT)?;
    ensure!(status.success(), "senicctl ended with {status}: {}", errors.trim_end());
    wait_until("the old daemon's exit", TIMEOUT, || (!Path::new(&old).exists()).then_some(()))
}

/// Lets the stream run for `time`, and then until it has delivered more than the receiver's ring can
/// have held. So the stream is crossing the network when this returns, and no stall is cut in two.
fn watch(bulk: &Bulk, time: Duration) -> Result<()> {
    sleep(time);
    let target = bulk.received() + 2 * Window::DEFAULT.bytes() as u64;
    wait_until("the stream's next bytes", TIMEOUT, || (bulk.received() > target).then_some(()))
}

/// Both ends of each channel that is open beside the stream.
struct IdleChannels(Vec<[Channel; 2]>);

impl IdleChannels {
    /// Sends the message with this number from both ends of every channel.
    fn send(&mut self, number: usize) -> Result<()> {
        self.for_each_end(|channel, index, node| {
            Ok(channel.write_all(Pattern::piece(offset(index, node, number), MESSAGE_BYTES))?)
        })
        .with_context(|| format!("cannot send message {number}"))
    }

    /// Reads and checks the message with this number at both ends of every channel.
    fn receive(&mut self, number: usize) -> Result<()> {
        let mut message = [0; MESSAGE_BYTES];
        self.for_each_end(|channel, index, node| {
            channel.read_exact(&mut message)?;
            Ok(Pattern::check(offset(index, 1 - node, number), &message)?)
        })
        .with_context(|| format!("cannot receive message {number}"))
    }

    /// Calls `job` with each end, its channel's index and its node's number.
    fn for_each_end(
        &mut self,
        mut job: impl FnMut(&mut Channel, usize, usize) -> Result<()>,
    ) -> Result<()> {
        for (index, ends) in self.0.iter_mut().enumerate() {
            for (node, end) in ends.iter_mut().enumerate() {
                job(end, index, node)
                    .with_context(|| format!("idle channel {index} on node {node}"))?;
            }
        }
        Ok(())
    }
}

/// Where in the pattern a message starts. No two messages of a case start at the same byte, so one
/// that arrives twice or on the wrong channel fails its check.
fn offset(channel: usize, sender: usize, number: usize) -> u64 {
    const MESSAGES_PER_END: usize = 3;
    ((2 * channel + sender) * MESSAGES_PER_END + number) as u64
}
