//! `senicctl cluster apply`: makes the cluster's folder match the host list, signs the list of peers,
//! hands it to the local daemon, and waits until the other nodes have fetched it.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use senic::Client;
use senic_config::{ListError, Peer, SignedList, Trust, UNSTATED_PORT, name_some, peer_file_text};
use senic_ipc::admin::{Admin, LIST_BYTES_PER_MESSAGE};
use senic_ipc::control::Request;
use senic_ipc::status::{self, List, State, Status};

use super::folder::{self, Auth, Folder, PEER_FILE, by_name};
use crate::daemon::{self, print_notice};
use crate::table::words;

/// How long the members that are up may take to fetch the list.
const SPREAD_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    #[command(flatten)]
    folder: folder::Arguments,
    /// Show the difference, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// A list of peers as the folder or the daemon has it.
struct Version {
    peers: Vec<Peer>,
    /// `None` unless the list is signed by a key that the folder trusts, and unchanged since.
    signed: Option<SignedList>,
}

impl Version {
    fn new(folder: &Folder, text: &str, trust: Option<&Trust>) -> Result<Self> {
        let signed = SignedList::parse(text).ok().zip(trust);
        let signed = signed.map(|(list, trust)| trust.check(&list).map(|()| list));
        ensure!(signed != Some(Err(ListError::OtherCluster)), "that folder is of another cluster");
        Ok(Self { peers: folder.check_list(text)?, signed: signed.and_then(Result::ok) })
    }

    fn serial(&self) -> u64 {
        self.signed.as_ref().map_or(0, |list| list.id().serial)
    }
}

pub(super) fn run(client: &Client, arguments: &Arguments) -> Result<()> {
    let (mut folder, hosts) = Folder::read(&arguments.folder, None)?;
    let file = folder.list.file.display().to_string();
    ensure!(!folder.peers.is_empty(), "there is no {file}; run `senicctl cluster init` first");
    let trust = folder.trust()?;
    let saved = Version::new(&folder, &folder.list.text, trust.as_ref())?;
    let running = running_list(client)?;
    let running = running.map(|text| Version::new(&folder, &text, trust.as_ref())).transpose()?;
    let saved_serial = SignedList::stated_serial(&folder.list.text);
    let newest =
        running.as_ref().filter(|running| running.serial() > saved_serial).unwrap_or(&saved);

    let peers = folder.entries(&hosts, &newest.peers)?;
    folder.check_list(&peer_file_text(&peers, UNSTATED_PORT))?;
    let before = &running.as_ref().unwrap_or(&saved).peers;
    print_difference(before, &peers)?;
    if arguments.dry_run {
        return Ok(());
    }

    let (trust, key) = (folder.save_keys()?, folder.admin_key()?);
    let running_id =
        running.as_ref().and_then(|running| running.signed.as_ref()).map(SignedList::id);
    let is_current = |list: &SignedList| {
        by_name(&newest.peers) == by_name(&peers)
            && Some(list.id()) >= running_id
            && key.as_ref().is_none_or(|key| key.public_key() == list.signer())
    };
    let list = match newest.signed.clone().filter(is_current) {
        Some(list) => list,
        None => folder.sign((&trust, key.as_ref()), saved_serial.max(newest.serial()), &peers)?,
    };
    if running.is_some() {
        hand_over(client, list.text()).context("senicd refuses the list")?;
    }
    folder.save_list(list.text())?;
    update_hosts(&folder, before, &peers)?;
    ensure!(
        running.is_some(),
        "list {} is signed, but no senicd runs here to pass it on; copy {PEER_FILE} to any one member, \
        and run `senicctl reload` there",
        list.id().serial
    );
    wait_for_members(client, &list, peers.len())
}

/// The daemon's list as text; `None` if no daemon runs.
fn running_list(client: &Client) -> Result<Option<String>> {
    match daemon::fetch(client, &Request::Admin(Admin::GetList)) {
        Err(error) if daemon::error_kind(&error) == Some(io::ErrorKind::NotConnected) => Ok(None),
        fetched => fetched.map(Some),
    }
}

fn print_difference(old: &[Peer], new: &[Peer]) -> Result<()> {
    let (out, old_by_name, new_by_name) = (&mut io::stdout().lock(), by_name(old), by_name(new));
    let fields = |peer: &Peer| {
        let addresses = peer.addresses.iter().map(|address| match address.port() {
            UNSTATED_PORT => address.ip().to_string(),
            _ => address.to_string(),
        });
        [words(&Vec::from_iter(addresses)), words(&peer.tunnel_ips), words(&peer.public_keys)]
    };
    for peer @ Peer { name, .. } in new {
        let now @ [addresses, tunnel, _] = &fields(peer);
        let Some(before) = old_by_name.get(name).map(|old| fields(old)) else {
            writeln!(out, "add {name}: {addresses}, tunnel {tunnel}")?;
            continue;
        };
        for (what, (before, now)) in
            ["addresses", "tunnel", "key"].iter().zip(before.iter().zip(now))
        {
            if before != now {
                writeln!(out, "change {name}: {what} from [{before}] to [{now}]")?;
            }
        }
    }
    let mut removed = old.iter().filter(|peer| !new_by_name.contains_key(&peer.name));
    removed.try_for_each(|peer| writeln!(out, "remove {}", peer.name))?;
    if old_by_name == new_by_name {
        print_notice("the hosts are as the list has them");
    }
    Ok(())
}

fn hand_over(client: &Client, text: &str) -> Result<()> {
    let characters = Vec::from_iter(text.chars());
    let part = |part: &[char]| Admin::ListPart { text: part.iter().collect() };
    let parts = characters.chunks(LIST_BYTES_PER_MESSAGE).map(part);
    daemon::administer_in_parts(client, parts.chain([Admin::SetList]))
}

/// Brings the hosts' own files into line with their entries, and names those that hosts have to be given.
/// `before` are the entries that were in force.
fn update_hosts(folder: &Folder, before: &[Peer], peers: &[Peer]) -> Result<()> {
    let (old, new) = (by_name(before), by_name(peers));
    for saved in &folder.peers {
        folder.update_config(saved, new.get(&saved.name).copied())?;
    }
    let removed = name_some(old.keys().filter(|name| !new.contains_key(name)));
    if folder.auth == Auth::Secret && !removed.is_empty() {
        print_notice(format_args!(
            "warning: {removed} can still pose as another node: replace the cluster's secret on all nodes"
        ));
    }
    folder.print_needs(peers.iter().filter(|&peer| old.get(&peer.name) != Some(&peer)))
}

/// Waits until the members that are up have the list, and names those that lack it.
fn wait_for_members(client: &Client, list: &SignedList, members: usize) -> Result<()> {
    let (wanted, serial, began) = (List::of(list.id()), list.id().serial, Instant::now());
    let Status { peers, blocked, .. } = loop {
        let status: Status = daemon::fetch(client, &Request::Status)?;
        ensure!(status.list == wanted, "another list has replaced list {serial}; run this again");
        let will_fetch = |peer: &status::Peer| {
            peer.state == State::Up && peer.list != wanted && peer.protocol != Some(1)
        };
        if !status.peers.iter().any(will_fetch) || began.elapsed() > SPREAD_TIMEOUT {
            break status;
        }
        std::thread::sleep(POLL_INTERVAL);
    };
    let holders = 1 + peers.iter().filter(|peer| peer.list == wanted).count();
    print_notice(format_args!("list {serial} is on {holders} of {members} nodes"));
    let [down, up] = [State::Down, State::Up].map(|state| {
        let lacking = peers.iter().filter(|peer| peer.state == state && peer.list != wanted);
        words(&Vec::from_iter(lacking.map(|peer| &peer.name)))
    });
    if !down.is_empty() {
        print_notice(format_args!("these are down, and get it when they reach a member: {down}"));
    }
    if !blocked.is_empty() {
        print_notice(format_args!(
            "these are blocked here, and were not asked: {}",
            words(&blocked)
        ));
    }
    if !up.is_empty() {
        bail!(
            "these are up and lack it: {up}; each needs senic 0.2 or later, and the folder's {} beside \
            its configuration, and then `senicctl reload`",
            Trust::FILE_NAME
        );
    }
    Ok(())
}
