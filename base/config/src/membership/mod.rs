//! Decides which signed list, if any, gives a node its peers. Once there is one, only a newer one
//! replaces it: the daemon stores the list in force apart from the files that operators copy.

mod list;
mod trust;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use senic_wire::{ListId, Name, PublicKey};

pub use self::list::{ListError, SignedList};
pub use self::trust::Trust;
use crate::peers::PeerList;
use crate::{Config, Error, PendingFile, Source};

/// A node's share in its cluster's signed membership list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub cluster_file: PathBuf,
    /// The file in which the daemon stores the list.
    pub member_file: PathBuf,
    /// `None` if there is no cluster file, so that the node takes no new list.
    pub trust: Option<Trust>,
    /// The list in force; `None` if the `[[peer]]` entries of the node's own files are.
    pub list: Option<SignedList>,
    /// The id of the list in `member_file`.
    pub stored: Option<ListId>,
    /// The highest serial that the node has stored from each signer. When a signer's key is withdrawn, the
    /// others' serials still keep their older lists out.
    pub serials: HashMap<PublicKey, u64>,
    /// The peers that `senicctl peer remove` keeps from this node, whatever a list says.
    pub blocked: BTreeSet<Name>,
    /// Why the peer file is not used, if it differs from the list in force.
    pub ignored_peer_file: Option<String>,
}

impl Membership {
    /// Reads the cluster file, the stored list and the blocks. `config_file` is the main file.
    pub(crate) fn read_files(&mut self, config_file: &Path) -> Result<(), Error> {
        let (signer_file, block_file) = (self.signer_file(), self.block_file());
        for file in [&self.cluster_file, &self.member_file, &signer_file, &block_file] {
            check_owner(file, config_file)?;
        }
        self.trust = Trust::read(&self.cluster_file)?;
        if let Some(source) = Source::read_if_present(&self.member_file)? {
            let damaged =
                |_| source.error("it is damaged; replace it with the cluster's signed list");
            self.list = Some(SignedList::parse(&source.text).map_err(damaged)?);
            self.stored = self.list.as_ref().map(SignedList::id);
        }
        if let Some(source) = Source::read_if_present(&signer_file)?.filter(|_| self.list.is_some())
        {
            let entry = |line: &str| {
                let (key, serial) = line.split_once(' ')?;
                key.parse().ok().zip(serial.parse().ok())
            };
            let serials = source.text.lines().map(entry).collect::<Option<_>>();
            self.serials = serials.ok_or_else(|| source.error("it is damaged; delete it"))?;
        }
        if let Some(source) = Source::read_if_present(&block_file)? {
            let names =
                source.text.trim_start_matches('\u{feff}').split_whitespace().map(str::parse);
            self.blocked = names.collect::<Result<_, _>>().map_err(|cause| source.error(cause))?;
        }
        Ok(())
    }

    /// Puts the peer file's list in force if it is signed and newer. Returns the peer file if there is
    /// no list, so that its entries count as they are.
    pub(crate) fn on_peer_file(
        &mut self,
        read: Result<Source, Error>,
    ) -> Result<Option<Source>, Error> {
        if self.trust.is_none() && self.list.is_none() {
            return read.map(Some);
        }
        let refusal = match read.map(|source| (SignedList::parse(&source.text), source)) {
            Err(error) => error,
            Ok((Err(ListError::Unsigned), source)) if self.list.is_none() => {
                return Ok(Some(source));
            }
            Ok((Err(cause), source)) => source.error(cause),
            Ok((Ok(list), _)) if self.list.as_ref() == Some(&list) => return Ok(None),
            Ok((Ok(list), source)) => match self.check_newer(&list) {
                Ok(()) => {
                    self.list = Some(list);
                    return Ok(None);
                }
                Err(cause) => source.error(cause),
            },
        };
        self.ignored_peer_file = Some(refusal.to_string());
        if self.list.is_some() { Ok(None) } else { Err(refusal) }
    }

    /// The id of the list that the node offers its peers. A list whose signer is no longer trusted stays
    /// in force, but has the default id, so that a trusted list can replace it.
    pub fn trusted_id(&self) -> ListId {
        let both = self.list.as_ref().zip(self.trust.as_ref());
        let trusted = both.filter(|(list, trust)| trust.check(list).is_ok());
        trusted.map(|(list, _)| list.id()).unwrap_or_default()
    }

    /// Checks that a list may replace the one in force, and otherwise says why not.
    pub fn check_newer(&self, list: &SignedList) -> Result<(), String> {
        let no_trust = || format!("this node has no {}", self.cluster_file.display());
        let trust = self.trust.as_ref().ok_or_else(no_trust)?;
        trust.check(list).map_err(|cause| cause.to_string())?;
        let own = match self.list.as_ref().map(|own| trust.check(own)) {
            Some(Err(ListError::Untrusted(_))) => {
                let serials = trust.admin_keys.iter().filter_map(|key| self.serials.get(key));
                ListId { serial: serials.copied().max().unwrap_or(0), digest: 0 }
            }
            _ => self.trusted_id(),
        };
        let offered = list.id();
        if offered > own {
            return Ok(());
        }
        Err(format!(
            "its list {} is not newer than this node's list {}",
            offered.serial, own.serial
        ))
    }

    /// Whether `member_file` lacks the list in force.
    pub fn needs_storing(&self) -> bool {
        self.list.as_ref().is_some_and(|list| Some(list.id()) != self.stored)
    }

    pub fn store_list(&mut self) -> io::Result<()> {
        if let Some(list) = &self.list {
            self.serials.insert(list.signer(), list.id().serial);
            let lines = self.serials.iter().map(|(key, serial)| format!("{key} {serial}\n"));
            PendingFile::write(&self.signer_file(), String::from_iter(lines).as_bytes())?
                .publish()?;
            PendingFile::write(&self.member_file, list.text().as_bytes())?.publish()?;
            self.stored = Some(list.id());
        }
        Ok(())
    }

    /// Blocks a peer, or lifts its block, and saves that. A failure changes nothing.
    pub fn set_blocked(&mut self, name: Name, is_blocked: bool) -> io::Result<()> {
        let mut blocked = self.blocked.clone();
        _ = if is_blocked { blocked.insert(name) } else { blocked.remove(&name) };
        let text = String::from_iter(blocked.iter().map(|name| format!("{name}\n")));
        PendingFile::write(&self.block_file(), text.as_bytes())?.publish()?;
        self.blocked = blocked;
        Ok(())
    }

    fn signer_file(&self) -> PathBuf {
        self.member_file.with_added_extension("signers")
    }

    pub fn block_file(&self) -> PathBuf {
        self.member_file.with_added_extension("blocked")
    }
}

impl Config {
    /// Takes the peers from this list in place of any others. A failure changes nothing.
    pub fn set_list(&mut self, list: SignedList) -> Result<(), Error> {
        let file = format!("membership list {}", list.id().serial).into();
        let mut peers = PeerList::for_node(self);
        Source { file, text: list.text().to_string() }.add_peers_to(&mut peers)?;
        self.membership.list = Some(list);
        self.set_peers(peers);
        Ok(())
    }

    /// Keeps the running node's list, if the files have lost it or have only an older one. Only the
    /// removal of the cluster file lets a node go back to its own `[[peer]]` entries.
    pub fn keep_list_of(&mut self, running: &Self) -> Result<(), Error> {
        let Membership { trust: Some(_), list: from_files, .. } = &self.membership else {
            return Ok(());
        };
        let is_kept =
            |list: &SignedList| from_files.is_none() || self.membership.check_newer(list).is_ok();
        running.membership.list.clone().filter(is_kept).map_or(Ok(()), |list| self.set_list(list))
    }
}

/// Refuses a file that any user may have put into a folder such as `/tmp`.
fn check_owner(file: &Path, config_file: &Path) -> Result<(), Error> {
    let owner = |file: &Path| file.symlink_metadata().ok().map(|metadata| metadata.uid());
    let is_shared = std::path::absolute(file)
        .is_ok_and(|file| file.with_file_name(".").metadata().is_ok_and(|it| it.mode() & 2 != 0));
    let trusted = [None, Some(0), Some(nix::unistd::geteuid().as_raw()), owner(config_file)];
    if !is_shared || trusted.contains(&owner(file)) {
        return Ok(());
    }
    let cause = "it is another user's, in a folder that anybody can write to".into();
    Err(Error { file: file.into(), line: None, cause })
}
