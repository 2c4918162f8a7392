//! Adds an entry to a file or removes one, and leaves every other byte as it is.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::NamedTempFile;
use toml::de::{DeTable, DeValue};

use crate::{Config, Error, Source};

/// A configuration's files, in memory.
pub struct Files {
    main: Source,
    peers: Option<Source>,
}

/// A changed text that has been found valid, and the configuration with it.
pub type Edited = Result<(Source, Config), Error>;

impl Files {
    pub fn read(file: &Path) -> Result<(Self, Config), Error> {
        let (main, mut peers) = (Source::read(file)?, None);
        let config = Config::assemble(&main, |file| {
            Source::read(file).inspect(|read| peers = Some(read.clone()))
        })?;
        Ok((Self { main, peers }, config))
    }

    /// To the peer file, if there is one.
    pub fn add_peer(self, entry: &impl Serialize) -> Edited {
        let changed = self.peers.as_ref().unwrap_or(&self.main).with_entries("peer", &[entry])?;
        self.check(changed)
    }

    pub fn add_rail(self, entry: &impl Serialize) -> Edited {
        let changed = self.main.with_entries("rail", &[entry])?;
        self.check(changed)
    }

    pub fn remove_peer(self, name: &str) -> Edited {
        let is_it = |_, entry: &DeValue| {
            entry.get("name").and_then(|name| name.get_ref().as_str()).map(str::trim) == Some(name)
        };
        let changed = match &self.peers {
            Some(peers) => peers
                .without_entry("peer", is_it)
                .or_else(|error| self.main.without_entry("peer", is_it).or(Err(error))),
            None => self.main.without_entry("peer", is_it),
        };
        self.check(changed?)
    }

    /// By its place in [`Config::rails`].
    pub fn remove_rail(self, place: usize) -> Edited {
        let changed = self.main.without_entry("rail", |other, _| other == place)?;
        self.check(changed)
    }

    fn check(self, changed: Source) -> Edited {
        let pick =
            |source: Source| if source.file == changed.file { changed.clone() } else { source };
        let peers = |file: &Path| self.peers.map_or_else(|| Source::read(file), Ok).map(pick);
        // Its lines are those of a text that nobody has seen.
        let config = Config::assemble(&pick(self.main), peers)
            .map_err(|error| Error { line: None, ..error })?;
        Ok((changed, config))
    }
}

impl Source {
    /// With a `[[table]]` for each entry, at the end.
    pub fn with_entries(&self, table: &str, entries: &[impl Serialize]) -> Result<Self, Error> {
        let written = entries
            .iter()
            .map(|entry| toml::to_string(entry).map(|fields| format!("\n[[{table}]]\n{fields}")));
        let written: String = written
            .collect::<Result<_, _>>()
            .map_err(|error| self.blame((None, error.to_string())))?;
        let gap = if self.text.ends_with('\n') { "" } else { "\n" };
        let newline = if self.text.contains("\r\n") { "\r\n" } else { "\n" };
        let added = format!("{gap}{written}").replace('\n', newline);
        Ok(Self { file: self.file.clone(), text: self.text.clone() + &added })
    }

    /// Comments that have a line to themselves stay.
    fn without_entry(
        &self,
        table: &str,
        is_it: impl Fn(usize, &DeValue) -> bool,
    ) -> Result<Self, Error> {
        let document = DeTable::parse(&self.text).map_err(|error| self.misread(&error))?;
        let entries =
            document.get_ref().get(table).and_then(|entries| entries.get_ref().as_array());
        let found = entries
            .into_iter()
            .flatten()
            .enumerate()
            .find(|(place, entry)| is_it(*place, entry.get_ref()));
        let (_, entry) =
            found.ok_or_else(|| self.blame((None, format!("it has no such [[{table}]]"))))?;
        let start = entry.span().start;
        if !self.text[start..].starts_with("[[") {
            return Err(self.blame((
                Some(entry.span()),
                format!("only a [[{table}]] can be removed, not an inline table"),
            )));
        }
        let fields = entry.get_ref().as_table().into_iter().flatten();
        let mut spans =
            Vec::from_iter(fields.map(|(key, value)| key.span().start..value.span().end));
        spans.push(start..start + 1);

        let (mut text, mut at) = (String::new(), 0);
        for line in self.text.split_inclusive('\n') {
            let touches = |span: &Range<usize>| span.start < at + line.len() && at < span.end;
            let is_gap = line.trim().is_empty() && at + line.len() == start;
            if !spans.iter().any(touches) && !is_gap {
                text.push_str(line);
            }
            at += line.len();
        }
        Ok(Self { file: self.file.clone(), text })
    }
}

/// A file's next contents, safe on the disk beside it.
pub struct Draft {
    contents: NamedTempFile,
    file: PathBuf,
}

impl Draft {
    /// It takes the mode and owner of the file, and follows a link to it.
    pub fn write(file: &Path, contents: &[u8]) -> io::Result<Self> {
        let file = fs::canonicalize(file).or_else(|_| std::path::absolute(file))?;
        let mut draft = tempfile::Builder::new().prefix(".senic").tempfile_in(folder(&file))?;
        let old = fs::metadata(&file).ok();
        let mode =
            old.as_ref().map_or(fs::Permissions::from_mode(0o644), fs::Metadata::permissions);
        draft.as_file().set_permissions(mode)?;
        old.iter().try_for_each(|old| fchown(&draft, Some(old.uid()), Some(old.gid())))?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        Ok(Self { contents: draft, file })
    }

    /// A reader sees the old contents or the new, also after a crash.
    pub fn publish(self) -> io::Result<()> {
        self.contents.persist(&self.file)?;
        // The change has been made, whatever this says.
        let _ = File::open(folder(&self.file)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

fn folder(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}
