//! `senicctl key`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_keymgr::Identity;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write a new private key to FILE, and print its public key
    Generate { file: PathBuf },
}

pub(crate) fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Generate { file } => {
            let identity = Identity::generate(&mut UnwrapErr(SysRng));
            save(file, &identity).with_context(|| format!("cannot write {}", file.display()))?;
            Ok(writeln!(io::stdout(), "{}", identity.public_key())?)
        }
    }
}

fn save(path: &Path, identity: &Identity) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let written = file.write_all(identity.to_text().as_bytes()).and_then(|()| file.sync_all());
    written.inspect_err(|_| _ = fs::remove_file(path))
}
