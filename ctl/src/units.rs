//! Formats numbers for people: three significant digits and a unit.

/// The text that is shown for an unknown value.
const UNKNOWN: &str = "-";

/// Formats `value`, which is in the first of `units`. Each unit is 1,000 times the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    let decimals = if value == 0.0 || units[unit].is_empty() { 0 } else { decimals };
    format!("{value:.decimals$}{}", units[unit])
}

/// Formats a rate, given in Mb/s, as bits per second with an SI prefix.
pub(crate) fn rate(megabits: f64) -> String {
    scaled(megabits * 1e3, &["k", "M", "G", "T"])
}

pub(crate) fn time(microseconds: f64) -> String {
    scaled(microseconds, &["µs", "ms", "s"])
}

pub(crate) fn count(count: u64) -> String {
    scaled(count as f64, &["", "k", "M", "G", "T", "P"])
}

/// Formats a share between 0 and 1 as a percentage.
pub(crate) fn percent(share: f64) -> String {
    if share == 0.0 { "0".into() } else { format!("{:.1}%", 100.0 * share) }
}

/// Formats a value with `show`, or returns [`UNKNOWN`] for `None`.
pub(crate) fn or_unknown<T>(figure: Option<T>, show: impl FnOnce(T) -> String) -> String {
    figure.map_or(UNKNOWN.into(), show)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_keeps_three_digits() {
        assert_eq!([0.0, 0.0123, 999.6, 25_000.0].map(rate), ["0k", "12.3k", "1.00G", "25.0G"]);
        assert_eq!([9.996, 1500.0].map(time), ["10.0µs", "1.50ms"]);
        assert_eq!([7, 999, 1000].map(count), ["7", "999", "1.00k"]);
    }
}
