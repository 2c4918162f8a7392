//! `senicctl cp`: copies files and folders to the `senicctl serve` of one or more nodes, or from that of one.

mod destination;
mod digest;
mod partial;
mod protocol;
mod push;
mod receive;
mod root;
mod send;
pub(crate) mod serve;
mod tree;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use indicatif::ProgressBar;
use senic::{Client, Options};
use senic_config::name_some;

use self::destination::Destination;
use self::protocol::{Answer, GREETING, Link, Name, Request, read_array};
use self::receive::{Receiver, Stop};
use self::root::Root;
use self::send::Target;
use self::tree::name_of;
use crate::daemon::print_notice;
use crate::{parallel, progress, ranges};

/// The senic port of `senicctl serve`, unless another is chosen.
const DEFAULT_PORT: u16 = 7365;

/// The window of a copy's channels. The orders for a node that is relayed to must fit in it for as
/// long as their data waits in a buffer.
const WINDOW: u64 = 2 << 20;

/// How long each side waits for the other's greeting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// How many nodes are connected to at once.
const THREADS: usize = 64;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The sources, and then the destination. One side is PEER:PATH, with PATH relative to the served
    /// folder; a destination may name several peers, as a,b or node[1-8]
    #[arg(value_name = "PATH", num_args = 2.., required = true)]
    paths: Vec<OsString>,
    /// Copy folders, and copy links as links
    #[arg(short, long, visible_short_aliases = ['R', 'a'])]
    recursive: bool,
    /// The senic port of `senicctl serve`
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Of several nodes, leave out one that makes no progress for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

/// A path on other nodes.
struct Remote {
    nodes: Vec<String>,
    path: Name,
}

/// One run of the command.
struct Session<'a> {
    client: &'a Client,
    port: u16,
    recursive: bool,
    progress: ProgressBar,
    has_failed: bool,
    /// The nodes that have been left out.
    failed_nodes: Vec<String>,
}

pub(crate) fn run(
    client: &Client,
    &Arguments { ref paths, recursive, port, timeout }: &Arguments,
) -> Result<()> {
    let (mut local, mut remote) = (Vec::new(), Vec::new());
    let Some((destination, sources)) = paths.split_last() else { return Ok(()) };
    for source in sources.iter().map(|source| source.as_bytes()) {
        ensure!(!source.is_empty(), "a source is empty");
        Remote::parse(source)?
            .map_or_else(|| local.push(source.into()), |source| remote.push(source));
    }
    senic_host::raise_descriptor_limit()?;
    let progress = progress::start(Some(0))?;
    let mut session =
        Session { client, port, recursive, progress, has_failed: false, failed_nodes: Vec::new() };
    let outcome = match (Remote::parse(destination.as_bytes())?, remote.first()) {
        (Some(destination), None) => {
            push::run(&mut session, &local, &destination, timeout);
            Ok(())
        }
        (None, Some(first)) if local.is_empty() => {
            let is_one_node = remote.iter().all(|source| source.nodes == first.nodes[..1]);
            ensure!(is_one_node, "the sources must all be on one peer");
            let paths = remote.iter().map(|source| source.path.clone()).collect();
            session.pull(&first.nodes[0], paths, destination.as_bytes())
        }
        _ => bail!(
            "either the sources or the destination must be PEER:PATH; write a local name with a colon as ./NAME"
        ),
    };
    progress::end(&session.progress);
    outcome?;
    ensure!(
        session.failed_nodes.is_empty(),
        "the copy has failed on {}",
        name_some(&session.failed_nodes)
    );
    ensure!(!session.has_failed, "not everything has been copied");
    Ok(())
}

fn options() -> Options {
    Options::default().window(WINDOW)
}

/// Rewords a channel's error for the user.
fn explain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe => {
            "its `senicctl serve` has stopped".into()
        }
        io::ErrorKind::ConnectionRefused => format!("{error}; is `senicctl serve` running there?"),
        _ => error.to_string(),
    }
}

impl Remote {
    /// As for scp, a word names other nodes if it has a colon before any slash.
    fn parse(word: &[u8]) -> Result<Option<Self>> {
        let colon = word
            .iter()
            .position(|byte| b":/".contains(byte))
            .filter(|&at| at > 0 && word[at] == b':');
        let Some(colon) = colon else { return Ok(None) };
        let (mut nodes, mut seen) =
            (ranges::expand_list(&String::from_utf8_lossy(&word[..colon]))?, HashSet::new());
        nodes.retain(|node| seen.insert(node.clone()));
        Ok(Some(Self { nodes, path: word[colon + 1..].into() }))
    }
}

impl Session<'_> {
    /// Prints an error, on `node` or on this one, and goes on.
    fn fail(&mut self, node: Option<&str>, error: impl std::fmt::Display) {
        let place = node.map(|node| format!("{node}: ")).unwrap_or_default();
        self.progress.suspend(|| print_notice(format_args!("{place}{error}")));
        self.has_failed = true;
    }

    fn leave_out(&mut self, node: &str, cause: String) {
        self.fail(Some(node), cause);
        self.failed_nodes.push(node.into());
    }

    /// Makes the request of each node, and leaves out those that do not take it.
    fn open_all(&mut self, nodes: &[String], request: &Request) -> Vec<Target> {
        let opened = parallel::map(nodes, THREADS, |node| self.open(node, request));
        let target = |(node, link): (&String, io::Result<Link>)| {
            link.map(|link| Target::new(node, link))
                .map_err(|error| self.leave_out(node, explain(&error)))
                .ok()
        };
        nodes.iter().zip(opened).filter_map(target).collect()
    }

    fn open(&self, node: &str, request: &Request) -> io::Result<Link> {
        let mut channel = self.client.connect_with(node, self.port, &options())?;
        channel.set_timeout(Some(GREETING_TIMEOUT));
        // A server that refuses may have closed the channel already, so only the reads decide.
        let _ = channel.write_all(GREETING);
        if read_array(&mut channel)? != *GREETING {
            return Err(io::Error::other(
                "what listens on that port is no `senicctl serve` of this version",
            ));
        }
        channel.set_timeout(None);
        let mut link = Link::new(channel);
        link.send(request).or_else(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => Ok(()),
            _ => Err(error),
        })?;
        match link.receive()? {
            Answer::Failed(cause) => Err(io::Error::other(cause)),
            _ => Ok(link),
        }
    }

    fn pull(&mut self, node: &str, paths: Vec<Name>, destination: &[u8]) -> Result<()> {
        let names = Vec::from_iter(paths.iter().map(|path| name_of(path).to_vec()));
        let request = Request::Get { paths, recursive: self.recursive };
        for is_last_pass in [false, true] {
            let mut destination = Destination::open(&Root::Local, destination, names.clone())?;
            destination.takes_only_files = !self.recursive;
            let Some(Target { mut link, .. }) = self.open_all(&[node.into()], &request).pop()
            else {
                break;
            };
            self.progress.set_position(0);
            match Receiver::new(&mut link, &mut destination, &self.progress, None).run() {
                Ok((report, _)) if report.needs_another_pass && !is_last_pass => continue,
                Ok((report, servers_errors)) => {
                    servers_errors.iter().for_each(|error| self.fail(Some(node), error));
                    report.errors.iter().for_each(|error| self.fail(None, error));
                    self.has_failed |= report.needs_another_pass;
                }
                Err(Stop::Failed(cause)) => self.fail(None, cause),
                Err(Stop::Interrupted(error)) => self.fail(Some(node), explain(&error)),
            }
            if !self.has_failed {
                destination.remove_marker();
            }
            break;
        }
        Ok(())
    }
}
