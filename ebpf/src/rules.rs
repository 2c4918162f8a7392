//! The operator's rules, in the maps of `rules.h`.

use std::io;

use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, MapData};
use senic_wire::{Action, Rule, Selector};

use crate::{cause, octets};

pub struct Rules {
    pub(crate) trie: LpmTrie<MapData, [u8; 20], [u64; 2]>,
    pub(crate) classes: Array<MapData, u32>,
    /// By class.
    pub(crate) counts: [usize; 8],
}

impl Rules {
    /// No rule may have its selector yet.
    pub fn add(&mut self, rule: Rule) -> io::Result<()> {
        self.replace(rule)?;
        self.count(rule.selector, 1)
    }

    /// Takes the place of the rule with its selector, and counts from zero.
    pub fn replace(&mut self, Rule { action, selector }: Rule) -> io::Result<()> {
        let rank = u64::from(selector.rank()) << 1 | u64::from(action == Action::Deny);
        self.trie.insert(&key(selector), [0, rank], 0).map_err(cause)
    }

    pub fn remove(&mut self, selector: Selector) -> io::Result<()> {
        self.trie.remove(&key(selector)).map_err(cause)?;
        self.count(selector, -1)
    }

    /// The packets that the rule with this selector has decided.
    pub fn packets(&self, selector: Selector) -> u64 {
        self.trie.get(&key(selector), 0).map_or(0, |[packets, _]| packets)
    }

    fn count(&mut self, selector: Selector, change: isize) -> io::Result<()> {
        let in_use = |counts: [usize; 8]| {
            counts.iter().rfold(0, |set, &count| set << 1 | u32::from(count > 0))
        };
        let (before, count) = (in_use(self.counts), &mut self.counts[usize::from(class(selector))]);
        *count = count.saturating_add_signed(change);
        match in_use(self.counts) {
            after if after == before => Ok(()),
            after => self.classes.set(0, after, 0).map_err(cause),
        }
    }
}

fn class(selector: Selector) -> u8 {
    selector.class() | u8::from(selector.source.net().addr().is_ipv6()) << 2
}

fn key(selector: Selector) -> Key<[u8; 20]> {
    let (net, mut bytes) = (selector.source.net(), [0; 20]);
    let [high, low] = selector.port.unwrap_or(0).to_be_bytes();
    let protocol = selector.protocol.map_or(0, |protocol| protocol.0);
    bytes[..4].copy_from_slice(&[class(selector), protocol, high, low]);
    bytes[4..].copy_from_slice(&octets(net.addr()));
    Key::new(8 * bytes.len() as u32 - u32::from(net.max_prefix_len() - net.prefix_len()), bytes)
}
