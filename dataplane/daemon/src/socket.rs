//! The Unix socket on which clients reach the daemon. A socket file that a dead daemon left behind
//! is replaced, a running daemon's never is, and the file is removed at exit.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use senic_ipc::control::{Acceptor, Connection};

/// The pause after a failed `accept`, such as when file descriptors have run out.
pub(crate) const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How long to wait for a daemon that may have just been killed. Its socket goes on taking connections
/// while the kernel closes its other descriptors.
const EXIT_TIME: Duration = Duration::from_secs(2);

/// The listening control socket. Dropping this value removes the socket's file.
pub(crate) struct ControlSocket {
    path: PathBuf,
    acceptor: Arc<Acceptor>,
}

impl ControlSocket {
    pub(crate) fn bind(path: PathBuf) -> anyhow::Result<Self> {
        let acceptor =
            bind_replacing_stale(&path).with_context(|| format!("socket {}", path.display()))?;
        Ok(Self { path, acceptor: acceptor.into() })
    }

    /// Passes each accepted connection to `add_client`, on a thread that ends with the process.
    pub(crate) fn serve(&self, add_client: impl Fn(Connection) + Send + 'static) -> io::Result<()> {
        let acceptor = self.acceptor.clone();
        let accept = move || {
            loop {
                acceptor.accept().map_or_else(|_| thread::sleep(ACCEPT_RETRY), &add_client);
            }
        };
        thread::Builder::new().name("senic-accept".into()).spawn(accept).map(drop)
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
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
