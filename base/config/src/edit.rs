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

/// The text of a configuration's files, read into memory for editing.
pub struct Files {
    main: Source,
    /// The peer file, if the main file names one.
    peers: Option<Source>,
}

/// The result of an edit: the changed file's new text, which is valid but not saved yet, and the
/// configuration that it gives.
pub type Edited = Result<(Source, Config), Error>;

impl Files {
    pub fn read(file: &Path) -> Result<(Self, Config), Error> {
        let (main, mut peers) = (Source::read(file)?, None);
        let config = Config::assemble(&main, |file| {
            Source::read(file).inspect(|read| peers = Some(read.clone()))
        })?;
        Ok((Self { main, peers }, config))
    }

    /// Appends a `[[peer]]` entry to the peer file, or to the main file if there is no peer file.
    pub fn add_peer(self, entry: &impl Serialize) -> Edited {
        let changed = self.peers.as_ref().unwrap_or(&self.main).with_entries("peer", &[entry])?;
        self.check(changed)
    }

    pub fn add_rail(self, entry: &impl Serialize) -> Edited {
        let changed = self.main.with_entries("rail", &[entry])?;
        self.check(changed)
    }

    /// Reads the files of a configuration that is in force, which may no longer be valid.
    pub fn read_unchecked(config: &Config) -> Result<Self, Error> {
        let peers = config.peer_file.as_deref().map(Source::read).transpose()?;
        Ok(Self { main: Source::read(&config.file)?, peers })
    }

    /// Removes the named peer from the peer file, or else from the main file.
    pub fn remove_peer(self, name: &str) -> Edited {
        let changed = self.without_peer(name)?;
        self.check(changed)
    }

    /// The new text of the file that has the named peer, without that peer. The file has to be TOML,
    /// and need not be a valid configuration.
    pub fn without_peer(&self, name: &str) -> Result<Source, Error> {
        let is_target = |_, entry: &DeValue| {
            entry.get("name").and_then(|name| name.get_ref().as_str()).map(str::trim) == Some(name)
        };
        match &self.peers {
            Some(peers) => peers
                .without_entry("peer", is_target)
                .or_else(|error| self.main.without_entry("peer", is_target).or(Err(error))),
            None => self.main.without_entry("peer", is_target),
        }
    }

    /// Removes the rail at `index` in [`Config::rails`].
    pub fn remove_rail(self, index: usize) -> Edited {
        let changed = self.main.without_entry("rail", |other, _| other == index)?;
        self.check(changed)
    }

    /// Validates the whole configuration, with `changed` in place of the file of the same path.
    fn check(self, changed: Source) -> Edited {
        let pick =
            |source: Source| if source.file == changed.file { changed.clone() } else { source };
        let peers = |file: &Path| self.peers.map_or_else(|| Source::read(file), Ok).map(pick);
        // Leave out the line number, which would refer to edited text that the user has never seen.
        let config = Config::assemble(&pick(self.main), peers)
            .map_err(|error| Error { line: None, ..error })?;
        Ok((changed, config))
    }
}

impl Source {
    /// Returns a copy of the text with a `[[table]]` appended for each entry.
    fn with_entries(&self, table: &str, entries: &[impl Serialize]) -> Result<Self, Error> {
        let written = entries
            .iter()
            .map(|entry| toml::to_string(entry).map(|fields| format!("\n[[{table}]]\n{fields}")));
        let written: String =
            written.collect::<Result<_, _>>().map_err(|error| self.error(error))?;
        Ok(self.with_text(&written))
    }

    /// Returns a copy of the text with these lines appended, which get the line ends that it has.
    #[must_use]
    pub fn with_text(&self, lines: &str) -> Self {
        let gap = if self.text.ends_with('\n') { "" } else { "\n" };
        let newline = if self.text.contains("\r\n") { "\r\n" } else { "\n" };
        let added = format!("{gap}{lines}").replace('\n', newline);
        Self { file: self.file.clone(), text: self.text.clone() + &added }
    }

    /// Returns a copy of the text without the first `[[table]]` entry for which `is_target`, given
    /// its index and value, is true. Comments that have a line to themselves are kept.
    fn without_entry(
        &self,
        table: &str,
        is_target: impl Fn(usize, &DeValue) -> bool,
    ) -> Result<Self, Error> {
        self.check_tables()?;
        let document = DeTable::parse(&self.text).map_err(|error| self.toml_error(&error))?;
        let entries =
            document.get_ref().get(table).and_then(|entries| entries.get_ref().as_array());
        let found = entries
            .into_iter()
            .flatten()
            .enumerate()
            .find(|(index, entry)| is_target(*index, entry.get_ref()));
        let (_, entry) = found.ok_or_else(|| self.error(format!("it has no such [[{table}]]")))?;
        let start = entry.span().start;
        if !self.text[start..].starts_with("[[") {
            return Err(self.error_at((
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

/// A file's new contents, synced to a temporary file in the same folder. Dropping the draft
/// discards them.
pub struct PendingFile {
    contents: NamedTempFile,
    /// The file that [`Self::publish`] replaces.
    file: PathBuf,
}

impl PendingFile {
    /// Writes the temporary file, with the mode and owner of `file`. If `file` is a symbolic link,
    /// the draft is for its target.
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

    /// Renames the draft over the file. A reader sees either the old contents or the new, even
    /// after a crash.
    pub fn publish(self) -> io::Result<()> {
        self.contents.persist(&self.file)?;
        // The rename has taken effect, so a failure to sync the folder is not reported.
        let _ = File::open(folder(&self.file)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

fn folder(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}
