//! Finds the longest prefix that holds an address, in one look-up for each length in use.

use std::net::IpAddr;

use ipnet::IpNet;
use rustc_hash::FxHashMap;

use crate::Prefix;

pub struct PrefixMap<T> {
    values: FxHashMap<IpNet, T>,
    /// Ascending.
    lengths: Vec<u8>,
}

impl<T> Default for PrefixMap<T> {
    fn default() -> Self {
        Self { values: FxHashMap::default(), lengths: Vec::new() }
    }
}

impl<T> PrefixMap<T> {
    pub fn insert(&mut self, prefix: Prefix, value: T) {
        if let Err(place) = self.lengths.binary_search(&prefix.net().prefix_len()) {
            self.lengths.insert(place, prefix.net().prefix_len());
        }
        self.values.insert(prefix.net(), value);
    }

    pub fn get(&self, prefix: Prefix) -> Option<&T> {
        self.values.get(&prefix.net())
    }

    #[inline]
    pub fn find(&self, ip: IpAddr) -> Option<&T> {
        self.lengths
            .iter()
            .rev()
            .find_map(|&len| self.values.get(&IpNet::new(ip, len).ok()?.trunc()))
    }
}
