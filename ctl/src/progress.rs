//! The progress bar of a transfer, which is drawn only if stderr is a terminal.

use indicatif::{ProgressBar, ProgressStyle};

/// Makes a bar, or a spinner if the number of bytes is unknown.
pub(crate) fn start(bytes: Option<u64>) -> anyhow::Result<ProgressBar> {
    let (bar, template) = match bytes {
        Some(bytes) => (
            ProgressBar::new(bytes),
            "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}

/// Leaves the bar as it stands, and ends its line.
pub(crate) fn end(bar: &ProgressBar) {
    bar.abandon();
    if !bar.is_hidden() {
        eprintln!();
    }
}
