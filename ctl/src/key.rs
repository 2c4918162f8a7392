//! `senicctl key`: generates key files, prints public keys, and rotates session keys.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic::Client;
use senic_ipc::admin::Admin;
use senic_keymgr::{AdminKey, Identity, KeyFileError, MAX_KEY_FILE, Secret};
use senic_wire::PublicKey;
use zeroize::Zeroizing;

use crate::daemon;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write a new private key to FILE, and print its public key
    Generate {
        file: PathBuf,
        /// Write a secret for a whole cluster instead of a private key, and print nothing
        #[arg(long)]
        secret: bool,
        /// Write an administrator's key, which signs a cluster's membership list
        #[arg(long, conflicts_with = "secret")]
        admin: bool,
    },
    /// Print the public key of the private key in FILE
    Public { file: PathBuf },
    /// Make a new handshake with every peer, and wait until all have new keys
    Rotate,
}

pub(crate) fn run(client: &Client, command: &Command) -> anyhow::Result<()> {
    let public_key = match command {
        Command::Generate { file, secret: true, .. } => return generate_secret(file),
        Command::Generate { file, admin: true, .. } => generate_admin(file)?,
        Command::Generate { file, .. } => generate(file)?,
        Command::Public { file } => read(file, |text| match AdminKey::from_text(text) {
            Ok(key) => Ok(key.public_key()),
            Err(_) => Identity::from_text(text).map(|identity| identity.public_key()),
        })?,
        Command::Rotate => return daemon::administer(client, Admin::Rotate),
    };
    Ok(writeln!(io::stdout(), "{public_key}")?)
}

/// Writes a new private key to `file`, and returns its public key.
fn generate(file: &Path) -> anyhow::Result<PublicKey> {
    let identity = Identity::generate(&mut UnwrapErr(SysRng));
    create(file, 0o600, &identity.to_text()).map(|()| identity.public_key())
}

/// Writes a new administrator's key to `file`, and returns its public key.
pub(crate) fn generate_admin(file: &Path) -> anyhow::Result<PublicKey> {
    let key = AdminKey::generate(&mut UnwrapErr(SysRng));
    create(file, 0o600, &key.to_text()).map(|()| key.public_key())
}

pub(crate) fn generate_secret(file: &Path) -> anyhow::Result<()> {
    create(file, 0o600, &Secret::generate(&mut UnwrapErr(SysRng)).to_text())
}

/// Returns the public key of the private key in `file`.
pub(crate) fn public(file: &Path) -> anyhow::Result<PublicKey> {
    Ok(read(file, Identity::from_text)?.public_key())
}

pub(crate) fn read<T>(
    file: &Path,
    parse: fn(&str) -> Result<T, KeyFileError>,
) -> anyhow::Result<T> {
    let read = || anyhow::Ok(parse(&Zeroizing::new(senic_config::read_text(file, MAX_KEY_FILE)?))?);
    read().with_context(|| file.display().to_string())
}

/// Creates a file with these permissions and contents. Fails if the file exists, and leaves no
/// partial file behind if the write fails.
pub(crate) fn create(path: &Path, mode: u32, text: &str) -> anyhow::Result<()> {
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
        let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
        written.inspect_err(|_| _ = fs::remove_file(path))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
