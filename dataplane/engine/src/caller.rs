//! Who a client is, and what the configuration lets it do.

use std::io;

use nix::unistd::{self, Uid};
use senic_config::Config;
use senic_host::Process;
use senic_ipc::control::{Connection, Failure, FailureKind};
use senic_wire::User;

pub(crate) struct Caller {
    pub(crate) user: User,
    pub(crate) process: Option<Process>,
    groups: Vec<u32>,
}

impl Caller {
    /// It may wait for a directory service, so the control thread must not call it.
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

    /// These two could change the configuration's files anyway.
    pub(crate) fn is_owner(&self) -> bool {
        self.user.id == 0 || self.user.id == Uid::effective().as_raw()
    }

    pub(crate) fn may_administer(&self, config: &Config) -> Result<(), Failure> {
        let may =
            self.is_owner() || config.admin_group.is_some_and(|group| self.groups.contains(&group));
        may.then_some(()).ok_or_else(|| {
            FailureKind::Denied
                .because("permission denied: this takes root, or a member of senicd's admin_group")
        })
    }

    /// To listen on it here, or to connect to it on a peer.
    pub(crate) fn may_use(&self, config: &Config, port: u16) -> Result<(), Failure> {
        let id = self.user.id;
        let may = config.access(port).is_none_or(|access| {
            access.is_for_everyone
                || id == 0
                || access.users.contains(&id)
                || access.groups.iter().any(|group| self.groups.contains(group))
        });
        may.then_some(()).ok_or_else(|| {
            FailureKind::Denied.because(format!(
                "permission denied: senicd's [[access]] keeps port {port} from user {id}"
            ))
        })
    }
}
