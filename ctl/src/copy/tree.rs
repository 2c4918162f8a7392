//! Lists the files, folders and links that a copy's sources stand for.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat, fstat, readlinkat, statat};

use super::partial::is_partial_name;
use super::protocol::{Entry, Kind, Name, Report};
use super::root::{READ, READ_FOLDER, Root, split};

pub(super) struct Tree<'a> {
    root: &'a Root,
    sources: &'a [Name],
    /// Whether folders are copied. If they are not, a source that is a link stands for its target.
    recursive: bool,
    /// Each entry after its folder, with the index of its source.
    pub(super) entries: Vec<(Entry, usize)>,
    /// The errors in listing.
    pub(super) report: Report,
}

/// The name that a source has at the destination; `.` if only its contents go there.
pub(super) fn name_of(source: &[u8]) -> &[u8] {
    match split(source).1 {
        b"" | b".." => b".",
        name => name,
    }
}

impl<'a> Tree<'a> {
    pub(super) fn list(root: &'a Root, sources: &'a [Name], recursive: bool) -> Self {
        let (entries, report) = Default::default();
        let (mut names, mut folders) = (HashSet::new(), HashSet::new());
        let mut tree = Self { root, sources, recursive, entries, report };
        for (index, source) in sources.iter().enumerate() {
            let name = name_of(source);
            // Any number of paths can name the contents of one folder, which are listed only once.
            let folder = (name == b".").then(|| tree.open(name, index, OFlags::PATH)?.metadata());
            if folder.and_then(Result::ok).is_some_and(|it| !folders.insert((it.dev(), it.ino()))) {
                continue;
            }
            let is_new = name == b"." || names.insert(name);
            let same_name = || Err(io::Error::other("an earlier source has the same name"));
            if let Err(cause) = if is_new { tree.add_source(index) } else { same_name() } {
                tree.report.add_error(source, cause);
            }
        }
        // Folders are listed in turn, so a deep tree takes no stack and no descriptors.
        let mut next = 0;
        while let Some((entry, source)) = tree.entries.get(next) {
            if entry.kind == Kind::Folder {
                let (path, source) = (entry.path.clone(), *source);
                tree.add_folder(&path, source)
                    .unwrap_or_else(|cause| tree.report.add_error(&path, cause));
            }
            next += 1;
        }
        tree
    }

    pub(super) fn total_bytes(&self) -> u64 {
        self.entries.iter().fold(0, |sum, (entry, _)| sum.saturating_add(entry.size()))
    }

    /// Opens a listed file, and fails if it has changed since.
    pub(super) fn open_file(&self, (entry, source): &(Entry, usize)) -> io::Result<(File, Stat)> {
        let file = self.open(&entry.path, *source, READ)?;
        let stat = fstat(&file)?;
        let is_same = to_entry(&file, b"", &stat, entry.path.clone())? == *entry;
        is_same.then_some((file, stat)).ok_or_else(changed)
    }

    fn open(&self, path: &[u8], source: usize, mut flags: OFlags) -> io::Result<File> {
        let source = &self.sources[source];
        let below = &path[name_of(source).len()..];
        flags.set(OFlags::NOFOLLOW, self.recursive);
        let start = if source.is_empty() { &b"."[..] } else { source };
        self.root.open(&[start, below].concat(), flags)
    }

    fn add_source(&mut self, source: usize) -> io::Result<()> {
        let name = name_of(&self.sources[source]);
        let file = self.open(name, source, OFlags::PATH)?;
        let entry = to_entry(&file, b"", &fstat(&file)?, name.into())?;
        if entry.kind == Kind::Folder && !self.recursive {
            return Err(io::Error::other("it is a folder; copy it with -r"));
        }
        self.entries.push((entry, source));
        Ok(())
    }

    fn add_folder(&mut self, path: &[u8], source: usize) -> io::Result<()> {
        let mut folder = Dir::new(self.open(path, source, READ_FOLDER)?)?;
        while let Some(found) = folder.read().transpose()? {
            let name = found.file_name().to_bytes();
            if name == b"." || name == b".." || is_partial_name(name) {
                continue;
            }
            let (folder, path) = (folder.fd()?, [path, b"/", name].concat());
            let stat = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).map_err(io::Error::from);
            match stat.and_then(|stat| to_entry(folder, name, &stat, path.clone())) {
                Ok(entry) => self.entries.push((entry, source)),
                Err(cause) => self.report.add_error(&path, cause),
            }
        }
        Ok(())
    }
}

/// Describes `name` in `folder`, or for an empty name that descriptor itself.
fn to_entry(folder: impl AsFd, name: &[u8], stat: &Stat, path: Name) -> io::Result<Entry> {
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Kind::File { size: stat.st_size as u64 },
        FileType::Directory => Kind::Folder,
        FileType::Symlink => {
            Kind::Link { target: readlinkat(folder, name, Vec::new())?.into_bytes() }
        }
        _ => return Err(io::Error::other("it is not a file, a folder or a link")),
    };
    Ok(Entry {
        path,
        kind,
        mode: stat.st_mode & 0o7777,
        modified: (stat.st_mtime, stat.st_mtime_nsec as u32),
    })
}

/// Fails if the file has changed since it had the status `before`.
pub(super) fn check_unchanged(file: &File, before: &Stat) -> io::Result<()> {
    let version =
        |it: &Stat| (it.st_size, it.st_mtime, it.st_mtime_nsec, it.st_ctime, it.st_ctime_nsec);
    (version(&fstat(file)?) == version(before)).then_some(()).ok_or_else(changed)
}

pub(super) fn changed() -> io::Error {
    io::Error::other("it has changed during the copy")
}
