//! A file's text, and errors that point into it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml_parser::lexer::TokenKind;

/// The size limit of a configuration or peer file, in bytes: 2 KiB for each of the 8,192 peers that
/// a node may have.
pub(crate) const MAX_FILE_BYTES: u64 = 16 << 20;

/// How many dots a file may have outside its strings and comments. Each dot in a key makes the parser
/// allocate a table of 1 KiB, and a valid file has no more than a dozen.
const MAX_DOTS: usize = 1000;

/// How many `{` a file may have, together with the `[` that follow no `=`. These open the tables, which
/// take 1 KiB each. A file with the most rules, peers and access entries has 672,000.
const MAX_BRACKETS: usize = 700_000;

/// How many characters of each end of a long cause are shown. A cause may quote any key or value.
const CAUSE_END_CHARS: usize = 400;

/// An error in a configuration file, displayed as `file:line: cause`.
#[derive(Debug, thiserror::Error)]
pub struct Error {
    pub file: PathBuf,
    /// The line number, counted from 1; `None` if the error is not about one line.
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

/// A validation error that is not tied to a file yet: the byte range of the offending text, if
/// there is one, and the cause.
pub(crate) type Invalid = (Option<Range<usize>>, String);

/// Returns a validation error that points at `value`.
pub(crate) fn invalid<T, U>(value: &Spanned<T>, cause: String) -> Result<U, Invalid> {
    Err((Some(value.span()), cause))
}

/// A file's path and its text.
#[derive(Clone)]
pub struct Source {
    pub file: PathBuf,
    pub text: String,
}

impl Source {
    pub fn read(file: &Path) -> Result<Self, Error> {
        let read_error =
            |cause: io::Error| Error { file: file.into(), line: None, cause: cause.to_string() };
        Ok(Self { file: file.into(), text: read_text(file, MAX_FILE_BYTES).map_err(read_error)? })
    }

    /// Returns `None` if there is no such file.
    pub fn read_if_present(file: &Path) -> Result<Option<Self>, Error> {
        // Any other failure to look for the file shows when it is read.
        file.try_exists().unwrap_or(true).then(|| Self::read(file)).transpose()
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.check_tables()?;
        toml::from_str(&self.text).map_err(|error| self.toml_error(&error))
    }

    /// Refuses a file whose tables would take too much memory to parse.
    pub(crate) fn check_tables(&self) -> Result<(), Error> {
        let (mut dots, mut brackets, mut follows_equals) = (0, 0, false);
        for token in toml_parser::Source::new(&self.text).lex() {
            match token.kind() {
                TokenKind::Whitespace => continue,
                TokenKind::Dot => dots += 1,
                TokenKind::LeftCurlyBracket => brackets += 1,
                TokenKind::LeftSquareBracket if !follows_equals => brackets += 1,
                _ => {}
            }
            follows_equals = token.kind() == TokenKind::Equals;
            let limit = if dots > MAX_DOTS {
                format!("{MAX_DOTS} dots outside strings and comments; put addresses in quotes")
            } else if brackets > MAX_BRACKETS {
                format!("{MAX_BRACKETS} brackets that open tables")
            } else {
                continue;
            };
            let span = token.span().start()..token.span().end();
            return Err(self.error_at((Some(span), format!("a file is limited to {limit}"))));
        }
        Ok(())
    }

    /// Converts a TOML syntax or type error into an [`Error`] in this file.
    pub(crate) fn toml_error(&self, error: &toml::de::Error) -> Error {
        // Messages quote keys and values, which may hold any character.
        self.error_at((error.span(), crate::plain(error.message())))
    }

    /// An error about this file as a whole.
    pub(crate) fn error(&self, cause: impl ToString) -> Error {
        self.error_at((None, cause.to_string()))
    }

    /// Converts a validation error into an [`Error`] with this file's path and a line number.
    pub(crate) fn error_at(&self, (span, cause): Invalid) -> Error {
        let line = |span: Range<usize>| {
            1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
        };
        Error { file: self.file.clone(), line: span.map(line), cause: shorten(cause) }
    }
}

/// Cuts the middle out of a long cause. Its start says what is wrong, and its end what was expected.
fn shorten(mut cause: String) -> String {
    let from = cause.char_indices().nth(CAUSE_END_CHARS);
    let to = cause.char_indices().nth_back(CAUSE_END_CHARS);
    if let Some(((from, _), (to, _))) = from.zip(to).filter(|(from, to)| from.0 < to.0) {
        cause.replace_range(from..to, "…");
    }
    cause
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
