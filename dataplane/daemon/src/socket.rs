//! The Unix socket on which clients reach the daemon. A socket file that a dead daemon left behind
//! is replaced, a running daemon's never is, and the file is removed at exit.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail};
use senic_ipc::control::{Acceptor, Connection};

/// The pause after a failed `accept`, such as when file descriptors have run out.
pub(crate) const ACCEPT_RETRY: Duration = Duration::from_millis(100);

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
        match Connection::open(path) {
            _ if !found.file_type().is_socket() => bail!("a file that is not a socket is there"),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            _ => {
                bail!("another senicd is using it; stop that one, or set `socket` to another path")
            }
        }
    }
    let acceptor = Acceptor::bind(path)?;
    // The socket is open to all users, as the network itself is. The mode of the socket's folder
    // can restrict that.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(acceptor)
}
