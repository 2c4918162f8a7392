//! Prints text tables whose columns are as wide as their contents.

use std::io::{self, Write};

/// A longer cell does not widen its column further.
const MAX_WIDTH: usize = 200;

/// Prints the titles and the rows. The columns from index `first_number` on hold numbers, and are
/// aligned to the right.
pub(crate) fn write<const N: usize>(
    out: &mut dyn Write,
    titles: [&str; N],
    first_number: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0).min(MAX_WIDTH));
    for row in &rows {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if column < first_number { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        });
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

/// Joins several values with spaces, for one cell.
pub(crate) fn words(values: &[impl ToString]) -> String {
    values.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}
