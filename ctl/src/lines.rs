//! Lists that people type, or export from a spreadsheet.

use std::path::Path;

use anyhow::Context;

/// Bytes in the longest list.
const MAX_FILE: u64 = 64 << 20;

/// `-` is stdin.
pub(crate) fn read(file: &Path) -> anyhow::Result<String> {
    let source = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
    let text =
        senic_config::read_text(source, MAX_FILE).with_context(|| file.display().to_string())?;
    Ok(text.replace("\r\n", "\n"))
}

/// Each line's number and words, if it has any. White space, commas, semicolons and quotes part
/// them, and `#` starts a comment.
pub(crate) fn words(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let is_gap = |letter: char| letter.is_whitespace() || ",;\"\u{feff}".contains(letter);
    let lines = text.split(['\n', '\r']).map(move |line| {
        let content = line.split('#').next().unwrap_or_default();
        content.split(is_gap).filter(|word| !word.is_empty()).collect::<Vec<_>>()
    });
    (1..).zip(lines).filter(|(_, words)| !words.is_empty())
}
