//! Who a client is, and what the configuration lets it do.

use std::io;

use nix::unistd::{self, Uid};
use senic_config::Config;
use senic_host::Process;
use senic_ipc::control::{Connection, Failure, FailureKind};
use senic_wire::User;

/// The identity of the process at the other end of a control connection, as the kernel reports it.
pub(crate) struct Caller {
    pub(crate) user: User,
    /// The client's process. `None` if the daemon cannot see it, as from another PID namespace, or
    /// if it no longer runs as `user`.
    pub(crate) process: Option<Process>,
    /// The ids of the client's primary and supplementary groups.
    groups: Vec<u32>,
}

impl Caller {
    /// Identifies the client of a connection. Looking up the user's name may wait for a directory
    /// service, so the control thread must not call this.
    pub(crate) fn of(connection: &Connection) -> io::Result<Self> {
        let (id, groups, process) = connection.credentials()?;
        let process = process.and_then(|process| Process::find(process, id));
        let entry = unistd::User::from_uid(Uid::from_raw(id)).ok().flatten();
        Ok(Self {
            user: User { id, name: entry.and_then(|entry| entry.name.parse().ok()) },
            process,
            groups,
        })
    }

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
