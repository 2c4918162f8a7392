//! Runs the administrative commands of clients, and answers each when it is complete.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use senic_config::{ListError, SignedList};
use senic_ipc::admin::Admin;
use senic_ipc::cluster::LoadTest;
use senic_ipc::control::Reply;
use senic_transport::{DRAIN_TIME, Instant, PeerId};
use senic_wire::limits::MAX_RULES;

use super::table::{Client, ClientId, Clients, Task};
use crate::control::load::RunningLoad;
use crate::control::node::Node;
use crate::control::{admin, membership, peer_commands};

/// The reply to a command that has succeeded without a warning.
pub(super) const DONE: Reply = Reply::Done { warning: None, summary: None };

impl Clients {
    /// Runs a command from a client that is allowed to administer the node. Key rotation, disabling
    /// a rail, a load test and a question to a peer take time, and are answered later. A signed list, or
    /// the sources for a filter command, come ahead of their command in several messages.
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
        let (mut staged, list) = match std::mem::replace(task, Task::AwaitingRequest) {
            Task::Sources(staged) => (staged, String::new()),
            Task::List(list) => (Vec::new(), list),
            _ => Default::default(),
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
            Admin::AddPeer { entry } => warning = peer_commands::add(node, now, &entry)?,
            Admin::RemovePeer { name } => {
                let (done, warnings) = peer_commands::remove(node, now, &name)?;
                (summary, warning) = (Some(done), warnings);
            }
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
                let test = LoadTest { peer, path: Some((rail, worker, to)), lasts_ms, gap_ns };
                let load = RunningLoad::start(node, now, &test).map_err(io::Error::other)?;
                self.set_task(id, load.until, Task::Load { load, wants_document: false });
                return Ok(());
            }
            Admin::LoadFrom { node: name, test } => {
                return Ok(self.ask_for_load(now, node, id, (&name, test))?);
            }
            Admin::ReportOf { node: name } => return Ok(self.ask_for_report(now, node, id, &name)?),
            Admin::GetList => {
                return Ok(self.send_document_and_close(id, &&*membership::current_text(node))?);
            }
            Admin::ListPart { text } if list.len() + text.len() > SignedList::MAX_LEN => {
                return Err(io::Error::other(ListError::TooLong));
            }
            Admin::ListPart { text } => {
                *task = Task::List(list + &text);
                return connection.send(&DONE, &[]);
            }
            Admin::SetList => membership::set(node, now, &list)?,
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
