//! The control socket's file: taken from a dead daemon, never from a live one, and removed at exit.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail};
use senic_ipc::control::{Acceptor, Connection};

/// The pause after a failed accept, such as for want of descriptors.
pub(crate) const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) struct ControlSocket {
    path: PathBuf,
    acceptor: Arc<Acceptor>,
}

impl ControlSocket {
    pub(crate) fn bind(path: PathBuf) -> anyhow::Result<Self> {
        let acceptor = claim(&path).with_context(|| format!("socket {}", path.display()))?;
        Ok(Self { path, acceptor: acceptor.into() })
    }

    /// Passes each client to `admit`, on a thread that ends with the process.
    pub(crate) fn serve(&self, admit: impl Fn(Connection) + Send + 'static) -> io::Result<()> {
        let acceptor = self.acceptor.clone();
        let accept = move || {
            loop {
                acceptor.accept().map_or_else(|_| thread::sleep(ACCEPT_RETRY), &admit);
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

fn claim(path: &Path) -> anyhow::Result<Acceptor> {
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
    // Like the network itself, it is open to all users. Its folder's mode can narrow that.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(acceptor)
}
