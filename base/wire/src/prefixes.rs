//! A table of IPv4 and IPv6 prefixes, with longest-prefix match.

use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::Prefix;

/// Maps IP prefixes of both families to values.
pub struct PrefixMap<T>(JointPrefixMap<IpNet, T>);

impl<T> Default for PrefixMap<T> {
    fn default() -> Self {
        Self(JointPrefixMap::new())
    }
}

impl<T> PrefixMap<T> {
    pub fn insert(&mut self, prefix: Prefix, value: T) {
        self.0.insert(prefix.net(), value);
    }

    /// Returns the value stored for exactly this prefix.
    pub fn get(&self, prefix: Prefix) -> Option<&T> {
        self.0.get(&prefix.net())
    }

    /// Returns the value of the longest prefix that contains `ip`.
    #[inline]
    pub fn find(&self, ip: IpAddr) -> Option<&T> {
        self.0.get_lpm(&ip.into()).map(|(_, value)| value)
    }
}
