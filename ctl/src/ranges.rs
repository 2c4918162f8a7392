//! Expands ranges in a host list, such as `node[01-16]` and `10.0.0.[1-4,9]`.

use anyhow::{Context, Result, ensure};
use senic_config::quote;
use senic_wire::limits::MAX_PEERS;

/// A name, an address or a key is shorter than this.
const MAX_WORD_LEN: usize = 1000;

/// Turns one line's words into the words of each host that it stands for. The words that have ranges
/// advance together, and the others are repeated. Fails for more than `limit` hosts.
pub(crate) fn expand_line(words: &[&str], limit: usize) -> Result<Vec<Vec<String>>> {
    let expand = |word: &&str| expand(word, limit).with_context(|| quote(word));
    let columns = words.iter().map(expand).collect::<Result<Vec<_>>>()?;
    let mut ranges = words.iter().zip(&columns).filter(|(word, _)| word.contains('['));
    let (first, hosts) = ranges.next().map_or(("", 1), |(word, column)| (word, column.len()));
    for (word, column) in ranges {
        let (first, word, count) = (quote(first), quote(word), column.len());
        ensure!(count == hosts, "{first} stands for {hosts} hosts, but {word} for {count}");
    }
    let host =
        |index: usize| columns.iter().map(|column| column[index % column.len()].clone()).collect();
    Ok((0..hosts).map(host).collect())
}

/// Expands a list of names such as `a,b,node[1-4,9]`.
pub(crate) fn expand_list(list: &str) -> Result<Vec<String>> {
    let (mut names, mut is_in_range) = (Vec::new(), false);
    let ends_name = |character| {
        is_in_range = character == '[' || is_in_range && character != ']';
        character == ',' && !is_in_range
    };
    for word in list.split(ends_name).map(str::trim) {
        ensure!(!word.is_empty(), "a name is missing in {}", quote(list));
        ensure!(names.len() <= MAX_PEERS, "the list has too many names");
        names.extend(expand(word, MAX_PEERS + 1 - names.len()).with_context(|| quote(word))?);
    }
    Ok(names)
}

/// Of several ranges in one word, the last advances fastest.
fn expand(word: &str, limit: usize) -> Result<Vec<String>> {
    ensure!(word.len() <= MAX_WORD_LEN, "it is too long");
    let (mut expanded, mut rest) = (vec![String::new()], word);
    while let Some((before, opened)) = rest.split_once('[') {
        let (ranges, after) = opened.split_once(']').context("its range lacks a ]")?;
        let numbers = numbers(ranges, limit / expanded.len())?;
        let extend = |start: &String| {
            Vec::from_iter(numbers.iter().map(|number| format!("{start}{before}{number}")))
        };
        (expanded, rest) = (expanded.iter().flat_map(extend).collect(), after);
    }
    Ok(expanded.into_iter().map(|start| start + rest).collect())
}

/// The numbers of a list such as `01-04,09`. Each has as many digits as its range's first, at least.
fn numbers(ranges: &str, limit: usize) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(str::trim);
        let bounds = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
        let (from, to) = bounds
            .filter(|(from, to)| from <= to)
            .context("expected a range such as [01-16], or a list such as [1-4,9]")?;
        ensure!(numbers.len() + ((to - from) as usize) < limit, "it stands for too many hosts");
        numbers.extend((from..=to).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(numbers)
}
