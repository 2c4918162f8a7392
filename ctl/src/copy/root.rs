//! Opens files, in such a way that no name or link leads out of a folder that is served or copied into.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, SeekFrom, openat, openat2, seek};
use rustix::io::Errno;

/// Opens a file for reading. A FIFO that has taken its place does not block that.
pub(super) const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);
pub(super) const READ_FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);

/// Where the paths on a command line start.
pub(super) enum Root {
    /// The paths are this user's own, and may lead anywhere.
    Local,
    /// The paths are a peer's. They may pass through links, but only within this folder.
    Served(File),
}

impl Root {
    pub(super) fn open(&self, path: &[u8], flags: OFlags) -> io::Result<File> {
        match self {
            Self::Local => Ok(openat(CWD, path, flags | OFlags::CLOEXEC, Mode::empty())?.into()),
            Self::Served(folder) => {
                match open_beneath(folder, path, flags, ResolveFlags::NO_MAGICLINKS) {
                    Err(Errno::XDEV) => Err(io::Error::new(
                        io::ErrorKind::PermissionDenied,
                        "a path must be relative to the served folder, and stay within it",
                    )),
                    opened => Ok(opened?),
                }
            }
        }
    }
}

/// Opens the folder at `path` below `base`, and follows no link on the way.
pub(super) fn open_folder_below(base: &File, path: &[u8]) -> io::Result<File> {
    Ok(open_beneath(base, path, READ_FOLDER, ResolveFlags::NO_SYMLINKS)?)
}

fn open_beneath(
    base: impl AsFd,
    path: &[u8],
    flags: OFlags,
    resolve: ResolveFlags,
) -> Result<File, Errno> {
    let (path, resolve) =
        (if path.is_empty() { b"." } else { path }, resolve | ResolveFlags::BENEATH);
    let open =
        || openat2(&base, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve).map(File::from);
    // The kernel asks for a retry if anything is renamed while it follows a `..`.
    (0..16)
        .map(|_| open())
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}

/// Splits a path into its folder, which may be empty, and its last name. Slashes at the end are ignored.
pub(super) fn split(mut path: &[u8]) -> (&[u8], &[u8]) {
    while let [rest @ .., b'/'] = path {
        path = rest;
    }
    path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
}

/// The parts of `range` that are not in holes of the file.
pub(super) fn extents(
    file: &File,
    range: Range<u64>,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut at = range.start;
    std::iter::from_fn(move || {
        let extent = match (at < range.end).then(|| seek(file, SeekFrom::Data(at)))? {
            Ok(start) => seek(file, SeekFrom::Hole(start))
                .map(|end| start..end.max(start + 1).min(range.end)),
            Err(Errno::NXIO) => return None,
            // The file system cannot tell holes.
            Err(Errno::INVAL) => Ok(at..range.end),
            Err(error) => Err(error),
        };
        at = extent.as_ref().map_or(range.end, |extent| extent.end);
        extent
            .as_ref()
            .map_or(true, |extent| !extent.is_empty())
            .then(|| extent.map_err(Into::into))
    })
}
