//! Copies to one or more nodes. They form a chain, so the data is sent once. If a node fails, the others
//! start another pass without it, in which they keep what they have.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use indicatif::ProgressBar;

use super::protocol::{Answer, Entry, Kind, Name, Order, Request, malformed, receive};
use super::root::Root;
use super::send::{Sender, Target};
use super::tree::{Tree, name_of};
use super::{Remote, Session};

/// How many passes may end unfinished with no node to blame. The first has a chain, and the rest have none.
const MAX_RETRIES: usize = 2;

/// How a pass has ended for one node.
enum Outcome {
    /// The node has all that it can get. These entries have failed.
    Done(Vec<String>),
    Failed(String),
    /// The node should be in another pass, for this reason.
    Unfinished(String),
}

pub(super) fn run(
    session: &mut Session,
    sources: &[Name],
    Remote { nodes, path }: &Remote,
    timeout: Duration,
) {
    let tree = Tree::list(&Root::Local, sources, session.recursive);
    let names = Vec::from_iter(sources.iter().map(|source| name_of(source).to_vec()));
    let request = Request::Put { path: path.clone(), names: names.clone() };
    run_passes(session, &tree, nodes.clone(), &request, timeout);
    let is_file = |(entry, _): &(Entry, _)| matches!(entry.kind, Kind::File { .. });
    let may_have_marker =
        sources.len() == 1 && !path.is_empty() && !tree.entries.iter().all(is_file);
    if may_have_marker && !session.has_failed {
        session.open_all(nodes, &Request::Complete { path: path.clone(), names });
    }
}

/// Runs passes until each node is done or left out.
fn run_passes(
    session: &mut Session,
    tree: &Tree,
    mut nodes: Vec<String>,
    request: &Request,
    timeout: Duration,
) {
    let (mut source_errors, mut retries) = (BTreeSet::from_iter(tree.report.errors.clone()), 0);
    session.progress.set_length(tree.total_bytes());
    while !nodes.is_empty() && !tree.entries.is_empty() {
        let mut targets = session.open_all(&nodes, request);
        // A node that stalls holds up the others. One that is alone is waited for, as `cp` waits for a disk.
        let limit = Some(timeout).filter(|_| targets.len() > 1);
        targets.iter_mut().for_each(|target| target.link.set_timeout(limit));
        let chained = if retries == 0 { make_chain(&mut targets, timeout) } else { Ok(()) };
        let sent = chained.and_then(|()| send(tree, &mut targets, &session.progress));
        source_errors.extend(sent.unwrap_or_default());
        let outcomes = collect_outcomes(targets);
        retries +=
            usize::from(!outcomes.iter().any(|(_, outcome)| matches!(outcome, Outcome::Failed(_))));
        nodes.clear();
        for (node, outcome) in outcomes {
            match outcome {
                Outcome::Done(errors) => {
                    errors.iter().for_each(|error| session.fail(Some(&node), error))
                }
                Outcome::Unfinished(_) if retries <= MAX_RETRIES => nodes.push(node),
                Outcome::Failed(cause) | Outcome::Unfinished(cause) => {
                    session.leave_out(&node, cause)
                }
            }
        }
    }
    source_errors.iter().for_each(|error| session.fail(None, error));
}

fn send(tree: &Tree, targets: &mut [Target], progress: &ProgressBar) -> io::Result<Vec<String>> {
    progress.set_position(0);
    Sender::new(tree, targets, progress).run()
}

/// Has each node pass the data on to the next. A node that the one before cannot reach gets it directly.
fn make_chain(targets: &mut [Target], timeout: Duration) -> io::Result<()> {
    for next in 1..targets.len() {
        let Ok([relay, target]) = targets.get_disjoint_mut([next - 1, next]) else { continue };
        target.link.send(&Order::Listen { from: relay.name.clone() })?;
        let Answer::Listening(place) = target.answer()? else { return Err(malformed()) };
        let Some((port, token)) = place else { continue };
        relay.link.send(&Order::Relay { to: target.name.clone(), port, token, timeout })?;
        if let Answer::Relaying(true) = relay.answer()? {
            target.link.send(&Order::Accept { timeout })?;
            target.is_relayed_to = true;
        }
    }
    Ok(())
}

/// Ends the pass, and reads each node's last answer.
fn collect_outcomes(targets: Vec<Target>) -> Vec<(String, Outcome)> {
    // All are cut off first, since one may be waiting for another.
    let ended = targets
        .into_iter()
        .map(|Target { name, link, last_answer, .. }| (name, link.into_reader(), last_answer));
    let outcome = |(name, mut reader, mut answer): (_, _, Option<Answer>)| loop {
        let outcome = match answer.take().map_or_else(|| receive(&mut reader), Ok) {
            Ok(Answer::Done(report)) if report.needs_another_pass => {
                Outcome::Unfinished("what an earlier copy has left there does not fit".into())
            }
            Ok(Answer::Done(report)) => Outcome::Done(report.errors),
            Ok(Answer::Interrupted(cause)) => Outcome::Unfinished(cause),
            Ok(Answer::Failed(cause)) => Outcome::Failed(cause),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                Outcome::Failed("it has stalled; if it is only slow, raise --timeout".into())
            }
            Err(error) => Outcome::Failed(super::explain(&error)),
            Ok(_) => continue,
        };
        return (name, outcome);
    };
    Vec::from_iter(ended).into_iter().map(outcome).collect()
}
