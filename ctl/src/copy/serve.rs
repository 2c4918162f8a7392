//! `senicctl serve`: receives files into a folder and offers that folder's files, for the peers and users
//! that it is told to admit.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use senic::{Channel, Client};
use senic_config::name_some;

use super::destination::Destination;
use super::protocol::{Answer, GREETING, Link, Request, read_array, shown};
use super::receive::{Receiver, Stop};
use super::root::{READ_FOLDER, Root};
use super::send::{Sender, Target};
use super::tree::Tree;
use super::{DEFAULT_PORT, GREETING_TIMEOUT};
use crate::daemon::print_notice;
use crate::{accept, ranges};

/// How many copies may run at once. Each has a thread.
const MAX_COPIES: usize = 256;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    folder: PathBuf,
    /// Admit these peers, as a,b or node[1-8]; may be repeated
    #[arg(long, value_name = "PEER", required = true)]
    from: Vec<String>,
    /// Admit only these users of those peers, by name or uid [default: all]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    user: Vec<String>,
    /// The senic port to listen on
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Offer the files, and take none
    #[arg(long)]
    read_only: bool,
}

struct Server<'a> {
    client: &'a Client,
    arguments: &'a Arguments,
    root: Root,
}

/// Serves until the process is killed, also across a restart of the daemon.
pub(crate) fn run(client: &Client, arguments: &Arguments) -> Result<()> {
    let Arguments { folder, from, user, port, .. } = arguments;
    let peers = ranges::expand_list(&from.join(","))?;
    let opened = Root::Local.open(folder.as_os_str().as_bytes(), READ_FOLDER);
    let root = Root::Served(opened.with_context(|| folder.display().to_string())?);
    senic_host::raise_descriptor_limit()?;
    let channels = accept::for_ever(client, *port, &peers)?;
    let users = if user.is_empty() { "all users".into() } else { name_some(user) };
    print_notice(format_args!(
        "serving {} on port {port} to {users} of {}",
        folder.display(),
        name_some(&peers)
    ));
    // Each running copy holds a reference.
    let server = Arc::new(Server { client, arguments, root });
    thread::scope(|scope| {
        for channel in channels {
            let (server, is_busy) = (server.clone(), Arc::strong_count(&server) > MAX_COPIES);
            if is_busy {
                server.serve(channel, Some("it has too many copies running"));
            } else if let Err(error) =
                thread::Builder::new().spawn_scoped(scope, move || server.serve(channel, None))
            {
                print_notice(error);
            }
        }
    });
    Ok(())
}

impl Server<'_> {
    /// Runs one copy, or refuses it, and logs that.
    fn serve(&self, mut channel: Channel, refusal: Option<&str>) {
        let (uid, name) =
            (channel.peer_uid().map(|uid| uid.to_string()), channel.peer_user().map(String::from));
        let user = name.clone().or(uid.clone()).unwrap_or_default();
        let caller = format!("{user} on {}", channel.peer());
        let admitted = &self.arguments.user;
        let is_admitted =
            admitted.is_empty() || [uid, name].iter().flatten().any(|user| admitted.contains(user));
        let refusal = refusal
            .map(String::from)
            .or((!is_admitted).then(|| format!("it does not admit the user {user}")));
        channel.set_timeout(Some(GREETING_TIMEOUT));
        let mut link = Link::new(channel);
        let outcome = link.writer.write_all(GREETING).and_then(|()| match refusal {
            Some(cause) => refuse(&mut link, cause),
            None => self.answer(link),
        });
        print_notice(format_args!(
            "{caller}: {}",
            outcome.unwrap_or_else(|error| error.to_string())
        ));
    }

    /// Returns what has been done, for the log.
    fn answer(&self, mut link: Link) -> io::Result<String> {
        link.writer.flush()?;
        if read_array(&mut link.reader)? != *GREETING {
            return Err(io::Error::other("this is no `senicctl cp` of this version"));
        }
        let (request, progress) = (link.receive()?, ProgressBar::hidden());
        link.set_timeout(None);
        match request {
            Request::Put { .. } | Request::Complete { .. } if self.arguments.read_only => {
                refuse(&mut link, "its folder is read-only".into())
            }
            Request::Put { path, names } => {
                let mut destination = match Destination::open(&self.root, &path, names) {
                    Ok(destination) => destination,
                    Err(cause) => return refuse(&mut link, cause.to_string()),
                };
                link.send(&Answer::Ready)?;
                let (outcome, answer) =
                    match Receiver::new(&mut link, &mut destination, &progress, Some(self.client))
                        .run()
                    {
                        Ok((report, _)) => {
                            (format!("errors: {}", report.errors.len()), Answer::Done(report))
                        }
                        Err(Stop::Failed(cause)) => (cause.clone(), Answer::Failed(cause)),
                        Err(Stop::Interrupted(error)) => {
                            (error.to_string(), Answer::Interrupted(error.to_string()))
                        }
                    };
                let _ = link.send(&answer);
                Ok(format!("copy to {}; {outcome}", shown(&path)))
            }
            Request::Complete { path, names } => {
                Destination::open(&self.root, &path, names)?.remove_marker();
                link.send(&Answer::Ready).map(|()| format!("copy to {} is complete", shown(&path)))
            }
            Request::Get { paths, recursive } => {
                link.send(&Answer::Ready)?;
                let tree = Tree::list(&self.root, &paths, recursive);
                let errors = Sender::new(&tree, &mut [Target::new("", link)], &progress).run()?;
                Ok(format!(
                    "copy from {}; errors: {}",
                    name_some(paths.iter().map(|path| shown(path))),
                    errors.len()
                ))
            }
        }
    }
}

fn refuse(link: &mut Link, cause: String) -> io::Result<String> {
    link.send(&Answer::Failed(cause.clone())).map(|()| format!("refused: {cause}"))
}
