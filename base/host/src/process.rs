//! Another process, named so that one which takes over its id is not mistaken for it.

use std::{fs, io};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Process {
    pub id: u32,
    /// In clock ticks since boot.
    started: u64,
}

/// One of its threads, as this process's namespace knows it.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pub(crate) process: Process,
    pub(crate) id: u32,
    started: u64,
}

/// Fields of a `stat` file, as proc(5) counts them.
const STARTED: usize = 22;
const CORE: usize = 39;

/// Threads that are gone through to find one of a process in another namespace. It chooses how many
/// it has.
const SEARCHED: usize = 64;

fn fields(process: u32, thread: u32) -> io::Result<[u64; 2]> {
    let stat = fs::read(format!("/proc/{process}/task/{thread}/stat"))?;
    // The second is a name in brackets, which may hold anything.
    let rest =
        String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next().unwrap_or_default());
    let field = |number: usize| rest.split_whitespace().nth(number - 3)?.parse().ok();
    field(STARTED).zip(field(CORE)).map(<[_; 2]>::from).ok_or(io::ErrorKind::InvalidData.into())
}

/// The numbers on one line of a `status` file.
fn numbers(process: u32, thread: u32, key: &str) -> Vec<u32> {
    let status = fs::read(format!("/proc/{process}/task/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    line.split_whitespace().flat_map(str::parse).collect()
}

impl Process {
    /// Gives nothing unless it runs as this user, since the id may be another's already.
    pub fn find(id: u32, user: u32) -> Option<Self> {
        let [started, _] = fields(id, id).ok()?;
        (numbers(id, id, "Uid:").get(1) == Some(&user)).then_some(Self { id, started })
    }

    /// It chooses that itself.
    pub fn command(self) -> String {
        let name = fs::read(format!("/proc/{}/comm", self.id)).unwrap_or_default();
        String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into()
    }

    /// The one that has this id in the process's own namespace.
    pub fn thread(self, inner: u32) -> Option<Thread> {
        let is_nested = numbers(self.id, self.id, "NSpid:").len() > 1;
        let id = if is_nested { self.search(inner)? } else { inner };
        let [started, _] = fields(self.id, id).ok()?;
        self.leader().core().map(|_| Thread { process: self, id, started })
    }

    fn search(self, inner: u32) -> Option<u32> {
        let all = fs::read_dir(format!("/proc/{}/task", self.id)).ok()?.take(SEARCHED).flatten();
        let mut all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        all.find(|&id| numbers(self.id, id, "NSpid:").last() == Some(&inner))
    }

    /// Any thread becomes this one when it runs a new program.
    pub(crate) fn leader(self) -> Thread {
        Thread { process: self, id: self.id, started: self.started }
    }
}

impl Thread {
    /// Where it last ran. Gives nothing once it has ended.
    pub fn core(self) -> Option<usize> {
        let [started, core] = fields(self.process.id, self.id).ok()?;
        (started == self.started).then_some(core as usize)
    }

    /// For certain, and not just for want of a descriptor.
    pub(crate) fn has_ended(self) -> bool {
        let is_gone =
            |error: io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH));
        fields(self.process.id, self.id)
            .map_or_else(is_gone, |[started, _]| started != self.started)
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
        let odd = std::thread::Builder::new().name(") 1 2\nNSpid:\t1".into()).spawn(move || {
            let thread =
                own.thread(rustix::thread::gettid().as_raw_nonzero().get() as u32).unwrap();
            assert!(crate::allowed_cores().unwrap().contains(&thread.core().unwrap()));
            assert!(Thread { started: 0, ..thread }.has_ended() && !thread.has_ended());
            assert_eq!(own.search(thread.id), Some(thread.id));
            assert!(Process { started: 0, ..own }.thread(thread.id).is_none());
            assert!(own.thread(std::os::unix::process::parent_id()).is_none());
        });
        odd.unwrap().join().unwrap();
    }
}
