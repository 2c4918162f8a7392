//! Identifies other processes and their threads through `/proc`. Each is known by its id and its
//! start time, so that a later one which reuses the id is not mistaken for it.

use std::{fs, io};

/// A process, identified by its pid and start time.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Process {
    /// The pid in our own pid namespace.
    pub id: u32,
    /// The start time, in clock ticks since boot.
    pub(crate) start_time: u64,
}

/// A thread of a [`Process`], identified by its id and start time.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pub(crate) process: Process,
    /// The thread id in our own pid namespace.
    pub(crate) id: u32,
    /// The start time, in clock ticks since boot.
    pub(crate) start_time: u64,
}

/// The number of the `starttime` field in a `stat` file, as proc(5) counts.
const STAT_START_TIME: usize = 22;
/// The number of the `processor` field in a `stat` file: the core that the thread last ran on.
const STAT_PROCESSOR: usize = 39;

/// The most threads that are examined to find one thread of a process in another pid namespace. The
/// limit is needed because that process controls how many threads it has.
const MAX_THREADS_SEARCHED: usize = 64;

/// Reads a thread's start time and last core from its `stat` file.
fn read_stat(process: u32, thread: u32) -> io::Result<[u64; 2]> {
    let stat = fs::read(format!("/proc/{process}/task/{thread}/stat"))?;
    // The second field is the command name in parentheses, which may hold any character.
    let rest =
        String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next().unwrap_or_default());
    let field = |number: usize| rest.split_whitespace().nth(number - 3)?.parse().ok();
    field(STAT_START_TIME)
        .zip(field(STAT_PROCESSOR))
        .map(<[_; 2]>::from)
        .ok_or(io::ErrorKind::InvalidData.into())
}

/// The numbers on the line of a thread's `status` file that starts with `key`.
fn status_numbers(process: u32, thread: u32, key: &str) -> Vec<u32> {
    let status = fs::read(format!("/proc/{process}/task/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    line.split_whitespace().flat_map(str::parse).collect()
}

impl Process {
    /// Looks up a process. Returns `None` unless its effective uid is `user`, since the pid may
    /// already have been reused.
    pub fn find(id: u32, user: u32) -> Option<Self> {
        let [start_time, _] = read_stat(id, id).ok()?;
        (status_numbers(id, id, "Uid:").get(1) == Some(&user)).then_some(Self { id, start_time })
    }

    /// The process's command name. The process can set this to anything, so it must not be trusted.
    pub fn command(self) -> String {
        let name = fs::read(format!("/proc/{}/comm", self.id)).unwrap_or_default();
        String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into()
    }

    /// Finds the thread whose id is `inner_id` in the process's own pid namespace. Returns `None`
    /// if there is no such thread, or the process has ended.
    pub fn thread(self, inner_id: u32) -> Option<Thread> {
        let is_nested = status_numbers(self.id, self.id, "NSpid:").len() > 1;
        let id = if is_nested { self.search(inner_id)? } else { inner_id };
        let [start_time, _] = read_stat(self.id, id).ok()?;
        self.leader().core().map(|_| Thread { process: self, id, start_time })
    }

    /// Translates a thread id from the process's pid namespace into ours.
    fn search(self, inner_id: u32) -> Option<u32> {
        let all = fs::read_dir(format!("/proc/{}/task", self.id))
            .ok()?
            .take(MAX_THREADS_SEARCHED)
            .flatten();
        let mut all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        all.find(|&id| status_numbers(self.id, id, "NSpid:").last() == Some(&inner_id))
    }

    /// The main thread. Any thread that calls `execve` becomes the main thread.
    pub(crate) fn leader(self) -> Thread {
        Thread { process: self, id: self.id, start_time: self.start_time }
    }
}

impl Thread {
    /// The core that the thread last ran on; `None` once the thread has ended.
    pub fn core(self) -> Option<usize> {
        let [start_time, core] = read_stat(self.process.id, self.id).ok()?;
        (start_time == self.start_time).then_some(core as usize)
    }

    /// Whether the thread has certainly ended. Other failures to read `/proc`, such as running out
    /// of fds, give `false`.
    pub(crate) fn has_ended(self) -> bool {
        let is_gone =
            |error: io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH));
        read_stat(self.process.id, self.id)
            .map_or_else(is_gone, |[start_time, _]| start_time != self.start_time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_processs_own_threads_are_found_whatever_their_names() {
        let user = rustix::process::geteuid().as_raw();
        let own = Process::find(std::process::id(), user).unwrap();
        assert_eq!(Process::find(own.id, user + 1), None);
        let oddly_named =
            std::thread::Builder::new().name(") 1 2\nNSpid:\t1".into()).spawn(move || {
                let thread =
                    own.thread(rustix::thread::gettid().as_raw_nonzero().get() as u32).unwrap();
                assert!(crate::allowed_cores().unwrap().contains(&thread.core().unwrap()));
                assert!(Thread { start_time: 0, ..thread }.has_ended() && !thread.has_ended());
                assert_eq!(own.search(thread.id), Some(thread.id));
                assert!(Process { start_time: 0, ..own }.thread(thread.id).is_none());
                assert!(own.thread(std::os::unix::process::parent_id()).is_none());
            });
        oddly_named.unwrap().join().unwrap();
    }
}
