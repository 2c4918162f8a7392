//! The configuration file. `docs/configuration.md` describes it for users.
//!
//! `schema` is the file as written, `validate` turns that into a [`Config`], and every refusal
//! names the file, the line and the cause.

mod schema;
mod validate;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use schema::Backend;
use senic_wire::{Name, PublicKey, RailId, Window};

/// Bytes in the largest file: 2 KiB for each of the most peers.
const MAX_FILE: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub name: Name,
    pub key_file: PathBuf,
    /// None is the default socket.
    pub socket: Option<PathBuf>,
    /// One for each worker. None leaves the choice to senic.
    pub cores: Option<Vec<usize>>,
    pub port: u16,
    pub peer_timeout: Duration,
    pub rekey_interval: Duration,
    /// How long an idle worker polls before it sleeps.
    pub spin: Duration,
    pub window: Window,
    pub memory_per_user: u64,
    pub memory_per_peer: u64,
    pub rails: Vec<Rail>,
    pub groups: Vec<Group>,
    /// Without this node itself.
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    pub interface: String,
    pub backend: Backend,
    /// None is the interface's first address of each family.
    pub address: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: Name,
    pub rails: Vec<RailId>,
    /// One for each rail.
    pub weights: Option<Vec<u16>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: Name,
    pub public_key: PublicKey,
    pub addresses: Vec<SocketAddr>,
}

#[derive(Debug, thiserror::Error)]
pub struct Error {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:", self.file.display())?;
        if let Some(line) = self.line {
            write!(f, "{line}:")?;
        }
        write!(f, " {}", self.cause)
    }
}

/// A cause, and the bytes of the text that it is about.
type Refusal = (Option<Range<usize>>, String);

impl Config {
    pub fn load(file: &Path) -> Result<Self, Error> {
        let text = read_text(file, MAX_FILE);
        let text = text.map_err(|cause| Error {
            file: file.into(),
            line: None,
            cause: cause.to_string(),
        })?;
        Self::parse(&text, file)
    }

    /// Relative paths start at the folder of `file`, which is not read.
    pub fn parse(text: &str, file: &Path) -> Result<Self, Error> {
        let refusal = |error: toml::de::Error| {
            // Messages quote keys and values, which may hold any character.
            (error.span(), error.message().replace(char::is_control, " "))
        };
        let folder = file.parent().unwrap_or(Path::new(""));
        let config =
            toml::from_str(text).map_err(refusal).and_then(|raw| validate::validate(raw, folder));
        config.map_err(|(span, cause)| {
            let line = |span: Range<usize>| {
                1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
            };
            Error { file: file.into(), line: span.map(line), cause }
        })
    }
}

/// Reads a UTF-8 file, and refuses one of over `limit` bytes without reading it all.
pub fn read_text(file: &Path, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    if File::open(file)?.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!(
            "the file is over the limit of {}",
            bytesize::ByteSize(limit)
        )));
    }
    String::from_utf8(bytes)
        .map_err(|error| io::Error::other(format!("save the file as UTF-8 text: {error}")))
}
