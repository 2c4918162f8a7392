//! A file's text, and errors that point into it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;

/// Bytes in the largest file: 2 KiB for each of the most peers.
const MAX_FILE: u64 = 16 << 20;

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
pub(crate) type Refusal = (Option<Range<usize>>, String);

pub(crate) fn refuse<T, U>(value: &Spanned<T>, cause: String) -> Result<U, Refusal> {
    Err((Some(value.span()), cause))
}

#[derive(Clone)]
pub struct Source {
    pub file: PathBuf,
    pub text: String,
}

impl Source {
    pub fn read(file: &Path) -> Result<Self, Error> {
        let unread =
            |cause: io::Error| Error { file: file.into(), line: None, cause: cause.to_string() };
        Ok(Self { file: file.into(), text: read_text(file, MAX_FILE).map_err(unread)? })
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        toml::from_str(&self.text).map_err(|error| self.misread(&error))
    }

    pub(crate) fn misread(&self, error: &toml::de::Error) -> Error {
        // Messages quote keys and values, which may hold any character.
        self.blame((error.span(), crate::plain(error.message())))
    }

    pub(crate) fn blame(&self, (span, cause): Refusal) -> Error {
        let line = |span: Range<usize>| {
            1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
        };
        Error { file: self.file.clone(), line: span.map(line), cause }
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
