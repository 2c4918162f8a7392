//! Keeps the node's signed membership list the newest that a peer has: stores and announces the list
//! in force, fetches a newer one, and serves it to peers.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use senic_config::{SignedList, Trust, peer_file_text};
use senic_transport::{Gossip, Instant, NoAnswer, PeerId, QuestionId};
use senic_wire::ListId;

use super::configure;
use super::history::{Severity, Subject};
use super::node::Node;
use super::questions::{self, Ask};

/// How long one fetch may take. The longest list needs 3,300 round trips.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

/// How soon to try again to store the list.
const STORE_RETRY: Duration = Duration::from_secs(5);

const CONFLICT: &str = "two different lists have that serial, and every node picks the same one; \
    check it with `senicctl cluster apply --dry-run`";

#[derive(Default)]
pub(super) struct ListKeeper {
    gossip: Gossip,
    /// The fetches that are under way.
    fetches: HashMap<QuestionId, PeerId>,
    /// The texts that have been fetched and not checked yet, each with the peer that it is from.
    fetched: Vec<(PeerId, Vec<u8>)>,
    /// The list that the node offers its peers, and whom it trusted when it last looked.
    offered: (ListId, Option<Trust>),
    /// When to try to store the list, if it needs that.
    store_at: Instant,
    store_error: Option<String>,
    /// Why the node has last refused a peer's list, since it has had its own.
    refusal: Option<String>,
    /// The node's revision when `offered` was last compared with the configuration.
    reviewed: u64,
}

impl ListKeeper {
    /// What is wrong with the node's list.
    pub(super) fn mistakes(&self) -> impl Iterator<Item = String> {
        self.store_error.iter().chain(&self.refusal).cloned()
    }
}

/// Does what is due, and returns the next deadline.
pub(super) fn advance(node: &mut Node, now: Instant) -> Instant {
    // Pending events may still use the ids of the peers that a list removes, so only one is applied before
    // those are handled.
    if let Some((peer, bytes)) = node.lists.fetched.pop() {
        on_fetched(node, now, peer, &bytes);
    }
    let store_at = store(node, now);
    let membership = &node.config.membership;
    if node.lists.reviewed != node.revision {
        node.lists.reviewed = node.revision;
        let current = (membership.trusted_id(), membership.trust.clone());
        // A changed configuration may have room for a list that was refused.
        if node.lists.offered != current || node.lists.refusal.is_some() {
            review(node, now, current);
        }
    }
    // The list is stored before a peer hears that this node has it.
    if !node.config.membership.needs_storing() {
        node.control.announce_list(node.lists.offered.0);
    }
    while let Some(peer) = node.lists.gossip.next_fetch(now, &mut rand::rng()) {
        match questions::ask(node, now, peer, &Ask::List, FETCH_TIMEOUT) {
            Ok(id) => _ = node.lists.fetches.insert(id, peer),
            Err(_) => node.lists.gossip.on_fetch_ended(now, peer),
        }
    }
    if node.lists.fetched.is_empty() { store_at.min(node.lists.gossip.deadline()) } else { now }
}

/// Stores the list if it needs that. Returns when to try again.
fn store(node: &mut Node, now: Instant) -> Instant {
    let (membership, lists) = (&mut node.config.membership, &mut node.lists);
    if membership.needs_storing() && lists.store_at <= now {
        let error = membership.store_list().err().map(|cause| {
            let file = membership.member_file.display();
            format!("cannot store the membership list in {file}, so a restart loses it: {cause}")
        });
        if let Some(error) = error.as_ref().filter(|_| error != lists.store_error) {
            node.history.log(Severity::Warning, Subject::node(), error);
        }
        (lists.store_at, lists.store_error) = (now + STORE_RETRY, error);
    }
    if !membership.needs_storing() {
        (lists.store_at, lists.store_error) = (Instant(0), None);
        return Instant::NEVER;
    }
    lists.store_at
}

/// Takes note of the node's list, and looks again at what the peers have announced.
fn review(node: &mut Node, now: Instant, current: (ListId, Option<Trust>)) {
    let (lists, own) = (&mut node.lists, current.0);
    let earlier = std::mem::replace(&mut lists.offered, current).0;
    lists.gossip.reset(own);
    lists.refusal = None;
    if own != earlier && own != ListId::default() {
        let what = format!("membership list {} is in force", own.serial);
        node.history.log(Severity::Info, Subject::node(), &what);
        if own.serial == earlier.serial {
            node.history.log(Severity::Warning, Subject::node(), CONFLICT);
        }
    }
    let announced = |peer| Some((peer, node.control.peer(peer)?.signed_list));
    for (peer, list) in Vec::from_iter(node.peers.ids().filter_map(announced)) {
        on_announced(node, now, peer, list);
    }
}

/// Takes a peer's claim to have a list. A peer that has gone claims the default id.
pub(super) fn on_announced(node: &mut Node, now: Instant, peer: PeerId, list: ListId) {
    if node.config.membership.trust.is_some() {
        node.lists.gossip.on_announced(now, peer, list);
    } else if list != ListId::default() && node.lists.refusal.is_none() {
        let file = node.config.membership.cluster_file.display();
        refuse(node, peer, list, format!("this node has no {file}"));
    }
}

fn refuse(node: &mut Node, peer: PeerId, list: ListId, cause: String) {
    let peer = node.peers.display(peer);
    let what = format!("cannot take membership list {} from {peer}: {cause}", list.serial);
    if node.lists.refusal.is_none() {
        node.history.log(Severity::Warning, Subject::node(), &what);
    }
    node.lists.refusal = Some(what);
}

/// Takes the outcome of a question, if that is a fetch.
pub(super) fn on_answer(
    node: &mut Node,
    now: Instant,
    id: QuestionId,
    answer: &Result<Vec<u8>, NoAnswer>,
) {
    let Some(peer) = node.lists.fetches.remove(&id) else { return };
    node.lists.gossip.on_fetch_ended(now, peer);
    node.lists.fetched.extend(answer.as_ref().ok().map(|bytes| (peer, bytes.clone())));
}

fn on_fetched(node: &mut Node, now: Instant, peer: PeerId, bytes: &[u8]) {
    let claimed = node.control.peer(peer).map(|view| view.signed_list).unwrap_or_default();
    match SignedList::parse(&String::from_utf8_lossy(bytes)) {
        Err(cause) => refuse(node, peer, claimed, cause.to_string()),
        // Another fetch has been faster.
        Ok(list) if list.id() <= node.config.membership.trusted_id() => {}
        Ok(list) => {
            let id = list.id();
            if let Err(cause) = put_in_force(node, now, list) {
                node.lists.gossip.on_refused(id);
                refuse(node, peer, id, cause.to_string());
            }
        }
    }
}

/// The answer to a peer that asks for the list, which is empty if the peer is to ask another node.
pub(super) fn serve(node: &mut Node, now: Instant, peer: PeerId) -> Arc<[u8]> {
    let list = node.config.membership.list.as_ref();
    let list = list.filter(|list| list.id() == node.lists.offered.0);
    let text = list
        .map(SignedList::text)
        .filter(|text| node.lists.gossip.may_serve(now, peer, text.len()));
    text.cloned().unwrap_or_default().into()
}

/// The signed list in force, or else the node's peers as the text of a peer file.
pub(super) fn current_text(Node { config, .. }: &Node) -> Arc<str> {
    let unsigned = || peer_file_text(config.own_entry.iter().chain(&config.peers), config.port);
    config.membership.list.as_ref().map_or_else(|| unsigned().into(), |list| list.text().clone())
}

/// Puts an administrator's list in force. It must let this node pass it on.
pub(super) fn set(node: &mut Node, now: Instant, text: &str) -> io::Result<()> {
    let list = SignedList::parse(text).map_err(io::Error::other)?;
    if node.config.membership.list.as_ref() == Some(&list) {
        return Ok(());
    }
    let (mut config, name) = (node.config.clone(), node.config.name);
    config.set_list(list.clone()).map_err(io::Error::other)?;
    let own_key = node.credentials.identity.public_key();
    let cause = match config.own_entry.map(|entry| entry.public_keys) {
        None => format!("it lacks this node, {name}; run the command on a node that stays"),
        Some(keys) if !keys.is_empty() && !keys.contains(&own_key) => {
            format!("it gives {name} another key than this node's, {own_key}")
        }
        Some(_) => return put_in_force(node, now, list),
    };
    Err(io::Error::other(cause))
}

fn put_in_force(node: &mut Node, now: Instant, list: SignedList) -> io::Result<()> {
    node.config.membership.check_newer(&list).map_err(io::Error::other)?;
    let mut config = node.config.clone();
    config.set_list(list).map_err(io::Error::other)?;
    configure::replace_peers(node, now, config)
}
