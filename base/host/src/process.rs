//! Another process, named so that one which takes over its id is not mistaken for it.

use std::fs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Process {
    pub id: u32,
    /// In clock ticks since boot.
    started: u64,
}

/// One of its threads, as this process's namespace knows it.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    process: u32,
    pub(crate) id: u32,
    started: u64,
}

/// Fields of a `stat` file, as proc(5) counts them.
const STARTED: usize = 22;
const CORE: usize = 39;

fn fields(folder: &str) -> Option<[u64; 2]> {
    let stat = fs::read(format!("{folder}/stat")).ok()?;
    // The second is a name in brackets, which may hold anything.
    let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let field = |number: usize| rest.split_whitespace().nth(number - 3)?.parse().ok();
    Some([field(STARTED)?, field(CORE)?])
}

impl Process {
    pub fn find(id: u32) -> Option<Self> {
        Some(Self { id, started: fields(&format!("/proc/{id}/task/{id}"))?[0] })
    }

    /// It chooses that itself.
    pub fn command(self) -> String {
        let name = fs::read(format!("/proc/{}/comm", self.id)).unwrap_or_default();
        String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into()
    }

    /// The one that has this id in the process's own namespace.
    pub fn thread(self, inner: u32) -> Option<Thread> {
        let is_it = |id: &u32| {
            let status =
                fs::read(format!("/proc/{}/task/{id}/status", self.id)).unwrap_or_default();
            let status = String::from_utf8_lossy(&status);
            let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
            ids.and_then(|ids| ids.split_whitespace().next_back()?.parse().ok()) == Some(inner)
        };
        let all = fs::read_dir(format!("/proc/{}/task", self.id)).ok()?.flatten();
        let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let id = std::iter::once(inner).chain(all).find(is_it)?;
        let [started, _] = fields(&format!("/proc/{}/task/{id}", self.id))?;
        (Self::find(self.id)? == self).then_some(Thread { process: self.id, id, started })
    }
}

impl Thread {
    /// Where it last ran. Gives nothing once it has ended.
    pub fn core(self) -> Option<usize> {
        let [started, core] = fields(&format!("/proc/{}/task/{}", self.process, self.id))?;
        (started == self.started).then_some(core as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_processs_own_threads_are_found_whatever_their_names() {
        let own = Process::find(std::process::id()).unwrap();
        let odd = std::thread::Builder::new().name(") 1 2\nNSpid:\t1".into()).spawn(move || {
            let thread =
                own.thread(rustix::thread::gettid().as_raw_nonzero().get() as u32).unwrap();
            assert!(crate::allowed_cores().unwrap().contains(&thread.core().unwrap()));
            assert!(Thread { started: 0, ..thread }.core().is_none());
            assert!(Process { started: 0, ..own }.thread(thread.id).is_none());
            assert!(own.thread(std::os::unix::process::parent_id()).is_none());
        });
        odd.unwrap().join().unwrap();
    }
}
