//! A small process that ends the daemon's boosts if the daemon is killed.
//!
//! The daemon writes a record of each boost to a file in memory, before the boost begins. The guard
//! has that file as its stdout, and as its stdin a pipe that only the daemon holds open. When the pipe
//! closes, the guard ends each recorded boost that is still in force, and exits.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::Boost;
use crate::boost::RECORD_WORDS;

const RECORD_BYTES: usize = RECORD_WORDS * size_of::<u64>();

/// The daemon's handle to its guard. Dropping it ends the guard.
pub struct BoostGuard {
    process: Child,
    /// One record for each core, which has one boost at a time.
    records: Arc<File>,
}

/// The place for one boost's record. Dropping this value clears the record.
pub struct BoostRecord {
    records: Arc<File>,
    offset: u64,
}

impl BoostRecord {
    pub(crate) fn write(&self, words: [u64; RECORD_WORDS]) -> io::Result<()> {
        self.records.write_all_at(words.map(u64::to_ne_bytes).as_flattened(), self.offset)
    }
}

impl Drop for BoostRecord {
    fn drop(&mut self) {
        let _ = self.write([0; RECORD_WORDS]);
    }
}

impl BoostGuard {
    /// The flag with which the running program must call [`run`](Self::run).
    pub const FLAG: &str = "--guard-boosts";

    /// Starts the running program again as the guard, with the calling thread's `CAP_SYS_NICE`.
    pub fn start() -> io::Result<Self> {
        // Only root keeps a capability across `execve` without the ambient set.
        let inheritable = CapabilitySet::SYS_NICE;
        thread::set_capabilities(
            None,
            CapabilitySets { inheritable, ..thread::capabilities(None)? },
        )?;
        thread::configure_capability_in_ambient_set(inheritable, true)?;
        let records = File::from(memfd_create("senic-boosts", MemfdFlags::CLOEXEC)?);
        let process = Command::new("/proc/self/exe")
            .arg0("senic-boost-guard")
            .arg(Self::FLAG)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(records.try_clone()?)
            .spawn()?;
        Ok(Self { process, records: records.into() })
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// The place for the record of a boost on this core.
    pub fn record(&self, core: usize) -> BoostRecord {
        BoostRecord { records: self.records.clone(), offset: (core * RECORD_BYTES) as u64 }
    }

    /// The guard's whole work.
    pub fn run() -> io::Result<()> {
        io::stdin().read_to_end(&mut Vec::new())?;
        let mut records = Vec::new();
        File::from(io::stdout().as_fd().try_clone_to_owned()?).read_to_end(&mut records)?;
        let (words, _) = records.as_chunks();
        for record in words.as_chunks().0.iter().filter(|&record| *record != [[0; 8]; RECORD_WORDS])
        {
            drop(Boost::from_record(record.map(u64::from_ne_bytes)));
        }
        Ok(())
    }
}

impl Drop for BoostGuard {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.process.wait();
    }
}
