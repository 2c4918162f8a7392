//! Runs the administrative commands of clients, and answers each when it is complete.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use senic_ipc::admin::{Admin, MAX_LOAD_TIME};
use senic_ipc::control::Reply;
use senic_transport::{DRAIN_TIME, Instant, Load, PathView, PeerId};
use senic_wire::limits::MAX_RULES;

use super::table::{Client, ClientId, Clients, Task};
use crate::control::admin;
use crate::control::interval::Reading;
use crate::control::node::Node;

/// The reply to a command that has succeeded without a warning.
pub(super) const DONE: Reply = Reply::Done { warning: None, summary: None };

impl Clients {
    /// Runs a command from a client that is allowed to administer the node. Key rotation, disabling
    /// a rail and a load test take time, and are answered later. A long list of sources for a
    /// filter command comes ahead of it, in several `Sources` messages.
    pub(super) fn administer(
        &mut self,
        now: Instant,
        node: &mut Node,
        id: ClientId,
        command: Admin,
    ) -> io::Result<()> {
        let Some(Client { connection, task, .. }) = self.clients.get_mut(&id) else {
            return Ok(());
        };
        let mut staged = match std::mem::replace(task, Task::AwaitingRequest) {
            Task::Sources(staged) => staged,
            _ => Vec::new(),
        };
        let (mut warning, mut summary) = (None, None);
        match command {
            Admin::Sources { sources } if staged.len() + sources.len() > MAX_RULES => {
                return Err(io::Error::other(format!(
                    "a node is limited to {MAX_RULES} live rules"
                )));
            }
            Admin::Sources { sources } => {
                staged.extend(sources);
                *task = Task::Sources(staged);
                return connection.send(&DONE, &[]);
            }
            Admin::ListRules => {
                return connection
                    .send_document(&node.network.filter.list(now))
                    .map(|()| self.remove(id));
            }
            Admin::Rotate => {
                let is_connected =
                    |&peer: &PeerId| node.control.peer(peer).is_some_and(|view| view.connected);
                let peers: HashSet<_> = node.peers.ids().filter(is_connected).collect();
                peers.iter().for_each(|&peer| node.control.rekey(now, peer));
                if !peers.is_empty() {
                    *task = Task::Rotate(peers);
                    self.rotating.insert(id);
                    return Ok(());
                }
                warning = Some("no peer is connected".into());
            }
            Admin::Filter { action, protocol, port, lasts_ms } => {
                admin::set_rules(
                    node,
                    now,
                    staged,
                    (protocol, port),
                    action,
                    lasts_ms.map(Duration::from_millis),
                )?;
            }
            Admin::Upgrade if self.upgrading.is_some() => {
                return Err(io::Error::other("another upgrade is under way"));
            }
            Admin::Upgrade => {
                (*task, self.upgrading) = (Task::Upgrade, Some(id));
                self.set_deadline(id, Instant::NEVER);
                return Ok(());
            }
            Admin::Reload => summary = Some(admin::reload(node, now)?),
            Admin::AddPeer { entry } => warning = admin::add_peer(node, now, &entry)?,
            Admin::RemovePeer { name } => warning = admin::remove_peer(node, now, &name)?,
            Admin::AddRail { entry } => warning = admin::add_rail(node, now, &entry)?,
            Admin::RemoveRail { rail } => warning = admin::remove_rail(node, now, &rail)?,
            Admin::SetRail { rail, enabled: true } => {
                admin::set_rail_enabled(node, now, &rail, true)?
            }
            Admin::SetRail { rail, enabled: false } => {
                admin::set_rail_enabled(node, now, &rail, false)?;
                *task = Task::Drain;
                self.set_deadline(id, now + DRAIN_TIME);
                return Ok(());
            }
            Admin::Load { peer, rail, worker, to, lasts_ms, gap_ns } => {
                let (peer, rail) = (node.peers.find(&peer)?, node.network.find(&rail)?);
                let is_requested = |PathView { route, .. }: &PathView| {
                    (route.rail, route.shards[0].into(), route.destination()) == (rail, worker, to)
                };
                let path = node
                    .control
                    .peer(peer)
                    .into_iter()
                    .flat_map(|view| view.paths)
                    .find(is_requested);
                let path =
                    path.ok_or_else(|| io::Error::other(format!("the path to {to} has closed")))?;
                let (until, before) = (
                    now + Duration::from_millis(lasts_ms).min(MAX_LOAD_TIME),
                    Reading::of(now, &path.stats),
                );
                node.control.load(
                    now,
                    peer,
                    path.route,
                    Load::new(until, Duration::from_nanos(gap_ns)),
                );
                *task = Task::Load((path, before).into());
                self.set_deadline(id, until);
                return Ok(());
            }
        }
        self.reply_and_close(id, &Reply::Done { warning, summary });
        Ok(())
    }

    /// Records that the peer's session has been replaced or has ended, so that its old keys are
    /// gone. Answers the rotation commands that were waiting only for this peer.
    pub(in crate::control) fn on_session_end(&mut self, peer: PeerId) {
        for id in self.rotating.clone() {
            if let Some(Client { task: Task::Rotate(peers), .. }) = self.clients.get_mut(&id)
                && peers.remove(&peer)
                && peers.is_empty()
            {
                self.reply_and_close(id, &DONE);
            }
        }
    }
}
