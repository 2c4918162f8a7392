//! Version negotiation: which versions of a format a release supports, and which one two releases
//! use with each other.

use std::fmt;

/// This build's release number, such as `0.2.0`.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// A set of versions of one format. Bit n stands for version n + 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Versions(pub u16);

impl Versions {
    /// The set that holds only version 1.
    pub const FIRST: Self = Self(1);

    /// The highest version in both sets; `None` if they have none in common.
    pub fn highest_shared(self, other: Self) -> Option<u32> {
        (self.0 & other.0).checked_ilog2().map(|bit| bit + 1)
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let members = (0..u16::BITS).filter(|bit| self.0 >> bit & 1 != 0);
        let words = Vec::from_iter(members.map(|bit| (bit + 1).to_string()));
        match &words[..] {
            [] => f.write_str("no version"),
            [one] => write!(f, "version {one}"),
            several => write!(f, "versions {}", several.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_shared_version_is_used() {
        assert_eq!(Versions(0b0111).highest_shared(Versions(0b1110)), Some(3));
        assert_eq!(Versions::FIRST.highest_shared(Versions(0b11)), Some(1));
        assert_eq!(Versions::FIRST.highest_shared(Versions(0b10)), None);
        assert_eq!(Versions(0b110).to_string(), "versions 2, 3");
    }

    #[test]
    fn the_release_is_a_valid_name() {
        assert_eq!(RELEASE.parse(), Ok(crate::Name::release()));
    }
}
