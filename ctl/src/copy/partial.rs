//! A file that is being received. It has a hidden name until it is whole, checked and on disk. That name
//! follows from its own, so a later copy finds it, and goes on from its end.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, chmodat, fchmod, futimens,
    openat, renameat, statat, syncfs, unlinkat,
};
use rustix::io::Errno;

use super::protocol::{BLOCK_BYTES, Entry, Name};
use super::root::extents;

const PREFIX: &str = ".senic-";
const SUFFIX: &str = ".part";
/// Hex digits between those.
const DIGITS: usize = 32;

/// How long to wait for another copy to let go of the same file. One that has been cut off does so at once.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const LOCK_RETRY: Duration = Duration::from_millis(10);

/// Up to this many files are synced one by one. For more, one sync of the file system is faster.
const MAX_SINGLE_SYNCS: usize = 16;

const OWNER_READS_AND_WRITES: Mode = Mode::RUSR.union(Mode::WUSR);

/// A hidden name that depends only on `purpose`.
pub(super) fn partial_name(purpose: &[u8]) -> String {
    format!("{PREFIX}{:.DIGITS$}{SUFFIX}", blake3::hash(purpose).to_hex())
}

pub(super) fn is_partial_name(name: &[u8]) -> bool {
    let digits =
        name.strip_prefix(PREFIX.as_bytes()).and_then(|rest| rest.strip_suffix(SUFFIX.as_bytes()));
    digits.is_some_and(|digits| digits.len() == DIGITS && digits.iter().all(u8::is_ascii_hexdigit))
}

/// An entry's time of modification, which leaves the time of access alone.
pub(super) fn times_of(&Entry { modified: (tv_sec, nanoseconds), .. }: &Entry) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec, tv_nsec: nanoseconds.into() },
    }
}

/// A file's mode without the set-user-ID and set-group-ID bits, since its owner is not copied.
pub(super) fn file_mode(entry: &Entry) -> Mode {
    Mode::from_raw_mode(entry.mode & 0o1777)
}

pub(super) struct Partial {
    /// Locked, so that no other copy writes to it.
    pub(super) file: File,
    folder: Rc<File>,
    hidden: String,
    name: Name,
    mode: Mode,
}

impl Partial {
    /// How many bytes an earlier copy has left of the file with this name.
    pub(super) fn len(folder: &File, name: &[u8]) -> u64 {
        statat(folder, partial_name(name), AtFlags::SYMLINK_NOFOLLOW)
            .map_or(0, |stat| stat.st_size as u64)
    }

    /// Opens or makes the file, and cuts it to `start` bytes.
    pub(super) fn open(
        folder: Rc<File>,
        name: &[u8],
        entry: &Entry,
        start: u64,
    ) -> io::Result<Self> {
        let (hidden, began) = (partial_name(name), Instant::now());
        let flags =
            OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = || openat(&*folder, &hidden, flags, OWNER_READS_AND_WRITES).map(File::from);
        loop {
            let file = open().or_else(|error| match error {
                // A copy may have been cut off just after it had made the file read-only.
                Errno::ACCESS => {
                    chmodat(&*folder, &hidden, OWNER_READS_AND_WRITES, AtFlags::empty())
                        .or(Err(error))
                        .and_then(|()| open())
                }
                _ => Err(error),
            })?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_RETRY),
                // Some network file systems have no locks.
                Ok(()) | Err(TryLockError::Error(_)) => {
                    // The copy that had the lock may have given the file its real name.
                    let (opened, named) =
                        (file.metadata()?, statat(&*folder, &hidden, AtFlags::SYMLINK_NOFOLLOW));
                    let is_regular = |mode| FileType::from_raw_mode(mode) == FileType::RegularFile;
                    if named.is_ok_and(|named| {
                        named.st_ino == opened.ino() && is_regular(named.st_mode)
                    }) {
                        if opened.len() != start {
                            file.set_len(start)?;
                        }
                        return Ok(Self {
                            file,
                            folder,
                            hidden,
                            name: name.into(),
                            mode: file_mode(entry),
                        });
                    }
                }
            }
            if began.elapsed() > LOCK_TIMEOUT {
                return Err(io::Error::other("another copy is writing it"));
            }
        }
    }

    /// Whether the file has only zeroes in this range.
    pub(super) fn is_zero(&self, range: Range<u64>) -> io::Result<bool> {
        for extent in extents(&self.file, range) {
            let (extent, mut bytes) = (extent?, vec![0; BLOCK_BYTES]);
            for offset in extent.clone().step_by(BLOCK_BYTES) {
                let bytes = &mut bytes[..(extent.end - offset).min(BLOCK_BYTES as u64) as usize];
                self.file.read_exact_at(bytes, offset)?;
                if bytes.iter().any(|&byte| byte != 0) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Gives the file, whose data ends at `end`, its size and its time.
    pub(super) fn complete(&self, entry: &Entry, end: u64) -> io::Result<()> {
        if end != entry.size() {
            self.file.set_len(entry.size())?;
        }
        Ok(futimens(&self.file, &times_of(entry))?)
    }

    /// Gives the file its mode and its name. It must have been synced.
    pub(super) fn publish(self) -> io::Result<()> {
        let folder = &*self.folder;
        let published = fchmod(&self.file, self.mode)
            .and_then(|()| renameat(folder, &self.hidden, folder, &*self.name));
        Ok(published.inspect_err(|_| self.discard())?)
    }

    pub(super) fn discard(&self) {
        let _ = unlinkat(&*self.folder, &self.hidden, AtFlags::empty());
    }
}

/// Puts files or folders on disk.
pub(super) struct Sync {
    is_bulk: bool,
    /// A file on each file system that is to be synced as a whole, by device.
    devices: HashMap<u64, File>,
}

impl Sync {
    pub(super) fn for_count(files: usize) -> Self {
        Self { is_bulk: files > MAX_SINGLE_SYNCS, devices: HashMap::new() }
    }

    pub(super) fn add(&mut self, file: &File) -> io::Result<()> {
        if !self.is_bulk {
            return file.sync_all();
        }
        if let std::collections::hash_map::Entry::Vacant(slot) =
            self.devices.entry(file.metadata()?.dev())
        {
            slot.insert(file.try_clone()?);
        }
        Ok(())
    }

    pub(super) fn finish(self) -> io::Result<()> {
        Ok(self.devices.values().try_for_each(syncfs)?)
    }
}
