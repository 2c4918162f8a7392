//! The Unix socket on which clients reach the daemon. A socket file that a dead daemon left behind
//! is replaced, a running daemon's never is, and the file is removed at exit.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionbio;
use senic_ipc::control::{Acceptor, Connection};

/// The pause after a failed `accept`, such as when file descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How long to wait for a daemon that may have just been killed. Its socket goes on taking connections
/// while the kernel closes its other descriptors.
const EXIT_TIME: Duration = Duration::from_secs(2);

/// The listening control socket.
pub(crate) struct ControlSocket {
    path: PathBuf,
    acceptor: Arc<Acceptor>,
    /// Dropping this value removes the socket's file, unless another daemon serves the socket.
    owns_file: bool,
    /// The running daemon's socket, if that has another path.
    replaces: Option<PathBuf>,
}

impl ControlSocket {
    /// Uses the running daemon's socket, `inherited`, if that is at `path`, and otherwise binds one.
    pub(crate) fn open(
        path: PathBuf,
        inherited: Option<(PathBuf, Arc<Acceptor>)>,
    ) -> anyhow::Result<Self> {
        let is_at_path = |old: &Path| {
            old.canonicalize().is_ok_and(|old| path.canonicalize().is_ok_and(|new| old == new))
        };
        let (acceptor, owns_file, replaces) = match inherited {
            Some((old, socket)) if is_at_path(&old) => (socket, false, None),
            other => {
                let bound = bind_replacing_stale(&path);
                let bound = bound.with_context(|| format!("socket {}", path.display()))?;
                (bound.into(), true, other.map(|(old, _)| old).filter(|old| *old != path))
            }
        };
        Ok(Self { path, acceptor, owns_file, replaces })
    }

    /// The socket and its path, for the next daemon.
    pub(crate) fn listener(&self) -> (PathBuf, Arc<Acceptor>) {
        (self.path.clone(), self.acceptor.clone())
    }

    /// Passes each accepted connection to `add_client`, on a thread that ends with the process.
    pub(crate) fn serve(
        &mut self,
        accept_lock: Arc<RwLock<()>>,
        add_client: impl Fn(Connection) + Send + 'static,
    ) -> io::Result<()> {
        self.owns_file = true;
        self.replaces.iter().for_each(|old| _ = fs::remove_file(old));
        let acceptor = self.acceptor.clone();
        let accept = move || {
            loop {
                accept_one(&acceptor, &accept_lock, || acceptor.accept().map(&add_client));
            }
        };
        ioctl_fionbio(&self.acceptor, true)?;
        thread::Builder::new().name("senic-accept".into()).spawn(accept).map(drop)
    }

    /// Closes the socket, and leaves its file to the daemon that has taken over.
    pub(crate) fn leave_file(mut self) {
        self.owns_file = false;
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.owns_file {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Waits for a connection to a non-blocking listener, and calls `accept` with the engine's accept lock held.
pub(crate) fn accept_one<T>(
    listener: impl AsFd,
    accept_lock: &RwLock<()>,
    accept: impl FnOnce() -> io::Result<T>,
) -> Option<T> {
    let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
    let accepted = {
        let _no_hand_over = accept_lock.read();
        accept()
    };
    if accepted.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
        thread::sleep(ACCEPT_RETRY);
    }
    accepted.ok()
}

/// Binds a socket at `path`, after removing any socket file there on which nothing listens.
fn bind_replacing_stale(path: &Path) -> anyhow::Result<Acceptor> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)
            .context("cannot make its folder; set `socket` to another path")?;
    }
    if let Ok(found) = fs::symlink_metadata(path) {
        ensure!(found.file_type().is_socket(), "a file that is not a socket is there");
        let deadline = Instant::now() + EXIT_TIME;
        let is_free =
            |kind| matches!(kind, io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound);
        while !Connection::open(path).is_err_and(|error| is_free(error.kind())) {
            ensure!(
                Instant::now() < deadline,
                "another senicd is using it; stop that one, or set `socket` to another path"
            );
            thread::sleep(EXIT_TIME / 100);
        }
        // A daemon that has just stopped has removed the file itself.
        let _ = fs::remove_file(path);
    }
    let acceptor = Acceptor::bind(path)?;
    // The socket is open to all users, as the network itself is. The mode of the socket's folder
    // can restrict that.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(acceptor)
}
