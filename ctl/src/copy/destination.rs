//! Puts the entries of a copy in place. The entries come from another node, so their names are checked, and
//! no link is followed below the destination.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::rc::Rc;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Stat, chmodat, fchmod, futimens, mkdirat, openat, readlinkat,
    renameat, statat, symlinkat, unlinkat, utimensat,
};
use rustix::io::Errno;

use super::partial::{Partial, Sync, file_mode, is_partial_name, partial_name, times_of};
use super::protocol::{BLOCK_BYTES, Entry, Kind, Name, Report, shown};
use super::root::{READ, READ_FOLDER, Root, open_folder_below, split};

/// Whole files wait for one sync until there are this many, or they have this many bytes.
const MAX_WAITING_FILES: usize = 256;
const MAX_WAITING_BYTES: u64 = 32 << 20;

pub(super) struct Destination {
    /// The folder in which the sources go.
    base: File,
    /// The sources' names.
    names: HashSet<Name>,
    /// The name that the only source gets, if the destination is not a folder that exists.
    new_name: Option<Name>,
    /// The destination ends in a slash, so only a folder can get `new_name`.
    must_be_folder: bool,
    /// The sources were asked for without `-r`, so a folder or a link is refused.
    pub(super) takes_only_files: bool,
    /// The folder that was last opened, with its path from `base`.
    current: Option<(Name, Rc<File>)>,
    /// The folders whose modes and times are set in the end, each with its path from `base`.
    folders: BTreeMap<Name, Entry>,
    /// The whole files that wait for a sync, and their bytes.
    waiting: (Vec<(Name, Partial)>, u64),
    pub(super) report: Report,
}

/// The name of an empty file beside a folder or a link that a copy has made under a new name, until the whole
/// command has succeeded. It keeps a second run from putting the source inside that folder.
fn marker(source: &[u8], new_name: &[u8]) -> String {
    partial_name(&[source, b"/", new_name].concat())
}

impl Destination {
    /// As with `cp`, the sources go into `path` if that is a folder, and otherwise the only source becomes it.
    pub(super) fn open(root: &Root, path: &[u8], names: Vec<Name>) -> io::Result<Self> {
        let (parent_path, last) = split(path);
        let parent =
            || root.open(if parent_path.is_empty() { b"." } else { parent_path }, READ_FOLDER);
        let only =
            Some(&names).filter(|names| names.len() == 1 && is_plain(last)).map(|names| &names[0]);
        let is_unfinished = only.is_some_and(|name| {
            parent().is_ok_and(|parent| {
                statat(parent, marker(name, last), AtFlags::SYMLINK_NOFOLLOW).is_ok()
            })
        });
        let opened = match root.open(path, READ_FOLDER) {
            Ok(_) if is_unfinished => parent().map(|parent| (parent, Some(last.into()))),
            Err(error)
                if only.is_some()
                    && [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                parent().map(|parent| (parent, Some(last.into())))
            }
            opened => opened.map(|folder| (folder, None)),
        };
        let (base, new_name) = opened
            .map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", shown(path))))?;
        let (current, folders, waiting, report) = Default::default();
        let (names, must_be_folder) = (names.into_iter().collect(), path.ends_with(b"/"));
        Ok(Self {
            base,
            names,
            new_name,
            must_be_folder,
            takes_only_files: false,
            current,
            folders,
            waiting,
            report,
        })
    }

    /// Makes a folder or a link. For a file, returns the offset from which its bytes are needed, if any are.
    pub(super) fn plan(&mut self, entry: &Entry) -> io::Result<Option<u64>> {
        let path = self.path_of(entry)?;
        let is_file = matches!(entry.kind, Kind::File { .. });
        if self.takes_only_files && !is_file || entry.path == b"." && entry.kind != Kind::Folder {
            return Err(io::Error::other("this is not what was asked for"));
        }
        if path.is_empty() {
            return Ok(None);
        }
        let (folder, name) = self.folder_of(&path)?;
        let existing = match statat(&*folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => None,
            stat => Some(stat?),
        };
        let is_source = !entry.path.contains(&b'/') && self.new_name.is_some();
        let kind = existing.as_ref().map(|stat| FileType::from_raw_mode(stat.st_mode));
        let mark = || {
            let flags = OFlags::CREATE | OFlags::NOFOLLOW | READ;
            is_source
                .then(|| openat(&*folder, marker(&entry.path, name), flags, Mode::RUSR))
                .transpose()
        };
        // Two small files that are written one after the other may have the same size and time.
        let may_skip = !is_source || name == entry.path || entry.size() > BLOCK_BYTES as u64;
        match (&entry.kind, kind) {
            (Kind::Folder, None | Some(FileType::Directory)) => {
                mark()?;
                make_folder(&folder, name, existing)?;
                self.folders.insert(path.clone(), entry.clone());
                Ok(None)
            }
            (Kind::Folder, Some(_)) => {
                Err(io::Error::other("a file or a link is in this folder's place"))
            }
            (_, Some(FileType::Directory)) => Err(io::Error::other("a folder is in its place")),
            _ if is_source && self.must_be_folder => {
                Err(io::Error::other("the destination is no folder"))
            }
            (_, Some(FileType::Symlink)) if is_source && is_file => {
                Err(io::Error::other("the destination is a link; name its target, or remove it"))
            }
            (_, Some(other)) if ![FileType::RegularFile, FileType::Symlink].contains(&other) => {
                Err(io::Error::other("a device, a FIFO or a socket is in its place"))
            }
            (Kind::Link { target }, _) => {
                mark()?;
                make_link(&folder, name, target, entry).map(|()| None)
            }
            _ if may_skip
                && existing.is_some_and(|stat| is_up_to_date(&folder, name, &stat, entry)) =>
            {
                Ok(None)
            }
            (&Kind::File { size }, _) => {
                Ok(Some(Partial::len(&folder, name)).filter(|&len| len <= size).or(Some(0)))
            }
        }
    }

    pub(super) fn open_file(&mut self, entry: &Entry, start: u64) -> io::Result<Partial> {
        let path = self.path_of(entry)?;
        // The contents of two sources may have a name in common, and the later file replaces the earlier.
        if self.waiting.0.iter().any(|(waiting, _)| *waiting == path) {
            self.publish()?;
        }
        let (folder, name) = self.folder_of(&path)?;
        Partial::open(folder, name, entry, start)
    }

    /// Takes a file that is whole and checked.
    pub(super) fn add_whole(&mut self, entry: &Entry, file: Partial) -> io::Result<()> {
        let path = self.path_of(entry)?;
        let (files, bytes) = &mut self.waiting;
        files.push((path, file));
        *bytes = bytes.saturating_add(entry.size());
        if files.len() < MAX_WAITING_FILES && *bytes < MAX_WAITING_BYTES {
            Ok(())
        } else {
            self.publish()
        }
    }

    /// Syncs the whole files, and gives them their names.
    pub(super) fn publish(&mut self) -> io::Result<()> {
        let (files, _) = std::mem::take(&mut self.waiting);
        let mut sync = Sync::for_count(files.len());
        let synced = files
            .iter()
            .try_for_each(|(_, partial)| sync.add(&partial.file))
            .and_then(|()| sync.finish());
        // After a failed sync, the files may read well and yet not be on disk.
        synced.inspect_err(|_| files.iter().for_each(|(_, partial)| partial.discard()))?;
        for (path, partial) in files {
            partial.publish().unwrap_or_else(|cause| self.report.add_error(&path, cause));
        }
        Ok(())
    }

    /// Gives the folders their modes and times, and puts all names on disk.
    pub(super) fn finish(&mut self) -> io::Result<Report> {
        self.publish()?;
        let mut sync = Sync::for_count(self.folders.len());
        for (path, entry) in std::mem::take(&mut self.folders).into_iter().rev() {
            let finished = open_folder_below(&self.base, &path).and_then(|folder| {
                let set = futimens(&folder, &times_of(&entry))
                    .and_then(|()| fchmod(&folder, Mode::from_raw_mode(entry.mode)));
                // A shared folder may be another user's.
                set.or_else(|error| if error == Errno::PERM { Ok(()) } else { Err(error) })?;
                sync.add(&folder)
            });
            finished.unwrap_or_else(|cause| self.report.add_error(&entry.path, cause));
        }
        sync.add(&self.base).and_then(|()| sync.finish())?;
        Ok(std::mem::take(&mut self.report))
    }

    /// Call it when the whole command has succeeded.
    pub(super) fn remove_marker(&self) {
        for (source, new_name) in self.names.iter().zip(&self.new_name) {
            let _ = unlinkat(&self.base, marker(source, new_name), AtFlags::empty());
        }
    }

    /// An entry's path from `base`, which is empty for `base` itself.
    fn path_of(&self, entry: &Entry) -> io::Result<Name> {
        let mut parts = entry.path.split(|&byte| byte == b'/');
        let source = parts.next().filter(|&source| self.names.contains(source));
        let first = source.map(|source| self.new_name.as_deref().unwrap_or(source));
        let parts = Vec::from_iter(first.into_iter().filter(|first| *first != b".").chain(parts));
        let is_allowed = source.is_some() && parts.iter().all(|part| is_plain(part));
        is_allowed
            .then(|| parts.join(&b'/'))
            .ok_or_else(|| io::Error::other("this name is not allowed"))
    }

    /// Opens the folder that a path is in, and returns it with the path's last name.
    fn folder_of<'a>(&mut self, path: &'a [u8]) -> io::Result<(Rc<File>, &'a [u8])> {
        let (parent, name) = split(path);
        let folder = match self.current.take().filter(|(open, _)| open == parent) {
            Some(current) => current,
            None => (parent.into(), open_folder_below(&self.base, parent)?.into()),
        };
        Ok((self.current.insert(folder).1.clone(), name))
    }
}

fn is_plain(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !is_partial_name(name)
}

/// Until the copy ends, the folder is writable, and a new one is its owner's alone.
fn make_folder(folder: &File, name: &[u8], existing: Option<Stat>) -> io::Result<()> {
    match existing.map(|stat| Mode::from_raw_mode(stat.st_mode)) {
        None => mkdirat(folder, name, Mode::RWXU)
            .or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?,
        Some(mode) if !mode.contains(Mode::RWXU) => {
            _ = chmodat(folder, name, mode | Mode::RWXU, AtFlags::empty())
        }
        Some(_) => {}
    }
    Ok(())
}

fn make_link(folder: &File, name: &[u8], target: &[u8], entry: &Entry) -> io::Result<()> {
    if readlinkat(folder, name, Vec::new()).is_ok_and(|old| old.as_bytes() == target) {
        return Ok(());
    }
    // No file's hidden name is this one, since no name has a slash.
    let hidden = partial_name(&[name, b"/"].concat());
    let _ = unlinkat(folder, &hidden, AtFlags::empty());
    symlinkat(target, folder, &hidden)?;
    let _ = utimensat(folder, &hidden, &times_of(entry), AtFlags::SYMLINK_NOFOLLOW);
    Ok(renameat(folder, &hidden, folder, name)?)
}

/// Whether a file has the entry's size and time, and has its mode or could be given it.
fn is_up_to_date(folder: &File, name: &[u8], stat: &Stat, entry: &Entry) -> bool {
    let (seconds, nanoseconds) = entry.modified;
    let set_mode =
        || fchmod(openat(folder, name, READ | OFlags::NOFOLLOW, Mode::empty())?, file_mode(entry));
    FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile
        && (stat.st_size as u64, stat.st_mtime) == (entry.size(), seconds)
        // Some file systems keep only whole seconds.
        && [0, nanoseconds].contains(&(stat.st_mtime_nsec as u32))
        && (Mode::from_raw_mode(stat.st_mode) == file_mode(entry) || set_mode().is_ok())
}
