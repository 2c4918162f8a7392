//! The file that keeps live rules across a restart.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use senic_config::Draft;
use senic_wire::Rule;
use senic_wire::limits::MAX_RULES;
use serde::{Deserialize, Serialize};

use crate::about;

const VERSION: u32 = 1;

/// Bytes in the largest file.
const MAX_FILE: u64 = 256 * MAX_RULES as u64;

/// A rule, and the time that it has left.
pub(super) type Timed = (Rule, Option<Duration>);

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    rules: Vec<Stored>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    rule: Rule,
    /// Since 1970: no other clock lasts through a reboot.
    expires_ms: Option<u64>,
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// No file is no rules.
pub(crate) fn load(file: &Path) -> io::Result<Vec<Timed>> {
    let contents = match senic_config::read_text(file, MAX_FILE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        text => text.and_then(|text| parse(&text)),
    };
    let remedy =
        |error| io::Error::other(format!("{error}; remove it to start without live rules"));
    let contents = contents
        .map_err(|error| about(format_args!("filter file {}", file.display()), remedy(error)))?;
    let now = wall_clock();
    let timed = |Stored { rule, expires_ms }| match expires_ms {
        Some(expires) => {
            Duration::from_millis(expires).checked_sub(now).map(|left| (rule, Some(left)))
        }
        None => Some((rule, None)),
    };
    Ok(contents.rules.into_iter().filter_map(timed).collect())
}

fn parse(text: &str) -> io::Result<Contents> {
    let contents: Contents = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let is_known = contents.version == VERSION;
    is_known.then_some(contents).ok_or_else(|| io::Error::other("a later release wrote it"))
}

pub(super) fn save(file: &Path, rules: impl Iterator<Item = Timed>) -> io::Result<()> {
    let now = wall_clock();
    let stored = |(rule, left): Timed| Stored {
        rule,
        expires_ms: left.map(|left| (now + left).as_millis() as u64),
    };
    let json =
        serde_json::to_vec(&Contents { version: VERSION, rules: rules.map(stored).collect() })?;
    let saved = Draft::write(file, &json).and_then(Draft::publish);
    saved.map_err(|error| about(format_args!("filter file {}", file.display()), error))
}
