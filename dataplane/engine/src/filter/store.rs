//! The JSON file that keeps live rules, which are those added at run time, across a restart.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use senic_config::PendingFile;
use senic_wire::Rule;
use senic_wire::limits::MAX_RULES;
use serde::{Deserialize, Serialize};

use crate::with_context;

/// The version of the file's format.
const VERSION: u32 = 1;

/// The size of the largest file that is read, in bytes.
const MAX_FILE_BYTES: u64 = 256 * MAX_RULES as u64;

/// A rule, and the time until it expires. `None` means that the rule is permanent.
pub(crate) type TimedRule = (Rule, Option<Duration>);

/// The whole file.
#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    rules: Vec<StoredRule>,
}

/// One rule in the file.
#[derive(Serialize, Deserialize)]
struct StoredRule {
    #[serde(flatten)]
    rule: Rule,
    /// When the rule expires, in milliseconds since 1970, as no other clock lasts through a reboot.
    /// `None` for a permanent rule.
    expires_ms: Option<u64>,
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Reads the rules that have not expired. A missing file means that there are none.
pub(crate) fn load(file: &Path) -> io::Result<Vec<TimedRule>> {
    let contents = match senic_config::read_text(file, MAX_FILE_BYTES) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        text => text.and_then(|text| parse(&text)),
    };
    let remedy =
        |error| io::Error::other(format!("{error}; remove it to start without live rules"));
    let contents = contents.map_err(|error| {
        with_context(format_args!("filter file {}", file.display()), remedy(error))
    })?;
    let now = wall_clock();
    let timed = |StoredRule { rule, expires_ms }| match expires_ms {
        Some(expires) => {
            Duration::from_millis(expires).checked_sub(now).map(|time_left| (rule, Some(time_left)))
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

/// Replaces the file atomically.
pub(super) fn save(file: &Path, rules: impl Iterator<Item = TimedRule>) -> io::Result<()> {
    let now = wall_clock();
    let stored = |(rule, time_left): TimedRule| StoredRule {
        rule,
        expires_ms: time_left.map(|time_left| (now + time_left).as_millis() as u64),
    };
    let json =
        serde_json::to_vec(&Contents { version: VERSION, rules: rules.map(stored).collect() })?;
    let saved = PendingFile::write(file, &json).and_then(PendingFile::publish);
    saved.map_err(|error| with_context(format_args!("filter file {}", file.display()), error))
}
