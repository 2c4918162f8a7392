//! Who a client is, and what the configuration lets it do.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::unistd::{self, Uid};
use senic_config::Config;
use senic_host::Process;
use senic_ipc::control::{Connection, Failure, FailureKind};
use senic_transport::Instant;
use senic_wire::User;

/// How long a client's process and user name are remembered.
const REMEMBER_FOR: Duration = Duration::from_millis(100);

/// The identity of the process at the other end of a control connection, as the kernel reports it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Caller {
    pub(crate) user: User,
    /// The client's process. `None` if the daemon cannot see it, as from another PID namespace, or
    /// if it no longer runs as `user`.
    pub(crate) process: Option<Process>,
    /// The ids of the client's primary and supplementary groups.
    groups: Vec<u32>,
}

/// Identifies clients. It remembers the last for a moment, since one process often opens many
/// channels in a row, and the look-ups are a fifth of the cost of each.
#[derive(Default)]
pub(crate) struct Identifier(Mutex<Option<(Instant, User, Process)>>);

impl Identifier {
    /// Identifies the client of a connection. Looking up the user's name may wait for a directory
    /// service, so the control thread must not call this.
    pub(crate) fn caller_of(&self, now: Instant, connection: &Connection) -> io::Result<Caller> {
        let (id, groups, process) = connection.credentials()?;
        let last = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((at, user, known)) = *last()
            && now < at + REMEMBER_FOR
            && (user.id, Some(known.id)) == (id, process)
        {
            return Ok(Caller { user, process: Some(known), groups });
        }
        let process = process.and_then(|process| Process::find(process, id));
        let entry = unistd::User::from_uid(Uid::from_raw(id)).ok().flatten();
        let user = User { id, name: entry.and_then(|entry| entry.name.parse().ok()) };
        *last() = process.map(|process| (now, user, process));
        Ok(Caller { user, process, groups })
    }
}

impl Caller {
    /// Whether the caller is root or the daemon's own user. Both are trusted, since they could
    /// change the configuration's files anyway.
    pub(crate) fn is_privileged(&self) -> bool {
        self.user.id == 0 || self.user.id == Uid::effective().as_raw()
    }

    /// Checks that the caller is privileged, or a member of the configured `admin_group`.
    pub(crate) fn may_administer(&self, config: &Config) -> Result<(), Failure> {
        let is_allowed = self.is_privileged()
            || config.admin_group.is_some_and(|group| self.groups.contains(&group));
        is_allowed.then_some(()).ok_or_else(|| {
            FailureKind::Denied.with_message(
                "permission denied: this takes root, or a member of senicd's admin_group",
            )
        })
    }

    /// Checks that the `[[access]]` rules let the caller listen on `port` on this node, or connect
    /// to `port` on a peer.
    pub(crate) fn may_use_port(&self, config: &Config, port: u16) -> Result<(), Failure> {
        let id = self.user.id;
        let is_allowed = config.access(port).is_none_or(|access| {
            access.is_for_everyone
                || id == 0
                || access.users.contains(&id)
                || access.groups.iter().any(|group| self.groups.contains(group))
        });
        is_allowed.then_some(()).ok_or_else(|| {
            FailureKind::Denied.with_message(format!(
                "permission denied: senicd's [[access]] keeps port {port} from user {id}"
            ))
        })
    }
}
