//! Reads lists of hosts or prefixes, as people type them or export them from a spreadsheet.

use std::path::Path;

use anyhow::Context;

/// The size of the largest list that is read.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// Reads a text file, and turns CRLF into LF. The file name `-` means stdin.
pub(crate) fn read(file: &Path) -> anyhow::Result<String> {
    let source = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
    let text = senic_config::read_text(source, MAX_FILE_BYTES)
        .with_context(|| file.display().to_string())?;
    Ok(text.replace("\r\n", "\n"))
}

/// Yields the number (from 1) and the words of each line that has any words. White space, commas,
/// semicolons and quotes separate words, except between square brackets, and `#` starts a comment.
pub(crate) fn words(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let lines = text.split(['\n', '\r']).map(|line| {
        let (content, mut is_in_range) = (line.split('#').next().unwrap_or_default(), false);
        let is_separator = move |letter: char| {
            is_in_range = letter == '[' || is_in_range && letter != ']';
            !is_in_range && (letter.is_whitespace() || ",;\"\u{feff}".contains(letter))
        };
        content.split(is_separator).filter(|word| !word.is_empty()).collect::<Vec<_>>()
    });
    (1..).zip(lines).filter(|(_, words)| !words.is_empty())
}
