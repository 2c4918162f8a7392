//! Writes the operator's filter rules into the maps of `rules.h`.

use std::io;

use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, MapData};
use senic_wire::{Action, Rule, Selector};

use crate::{octets, to_io_error};

/// The program's filter rules. A rule's class says whether it names a protocol, whether it names a
/// port, and whether it is for IPv6.
pub struct Rules {
    /// Maps each `struct selector` to its `struct rule`: the packet count and the rank. Of the rules
    /// that match a packet, the one with the highest rank, which is the most specific, decides.
    pub(crate) trie: LpmTrie<MapData, [u8; 20], [u64; 2]>,
    /// One bitmask, with a bit set for each class that has a rule.
    pub(crate) classes: Array<MapData, u32>,
    /// The number of rules in each class.
    pub(crate) counts: [usize; 8],
}

impl Rules {
    /// Adds a rule. No existing rule may have the same selector.
    pub fn add(&mut self, rule: Rule) -> io::Result<()> {
        self.replace(rule)?;
        self.adjust_count(rule.selector, 1)
    }

    /// Replaces the rule that has the same selector, and resets its packet count to zero.
    pub fn replace(&mut self, Rule { action, selector }: Rule) -> io::Result<()> {
        let rank = u64::from(selector.rank()) << 1 | u64::from(action == Action::Deny);
        self.trie.insert(&key(selector), [0, rank], 0).map_err(to_io_error)
    }

    pub fn remove(&mut self, selector: Selector) -> io::Result<()> {
        self.trie.remove(&key(selector)).map_err(to_io_error)?;
        self.adjust_count(selector, -1)
    }

    /// How many packets the rule with this selector has allowed or denied.
    pub fn packets(&self, selector: Selector) -> u64 {
        self.trie.get(&key(selector), 0).map_or(0, |[packets, _]| packets)
    }

    /// Adjusts the number of rules in the selector's class, and updates the bitmask if that changes
    /// it.
    fn adjust_count(&mut self, selector: Selector, change: isize) -> io::Result<()> {
        let in_use = |counts: [usize; 8]| {
            counts.iter().rfold(0, |set, &count| set << 1 | u32::from(count > 0))
        };
        let (before, count) = (in_use(self.counts), &mut self.counts[usize::from(class(selector))]);
        *count = count.saturating_add_signed(change);
        match in_use(self.counts) {
            after if after == before => Ok(()),
            after => self.classes.set(0, after, 0).map_err(to_io_error),
        }
    }
}

fn class(selector: Selector) -> u8 {
    selector.class() | u8::from(selector.source.net().addr().is_ipv6()) << 2
}

/// The trie key for a selector. The class, protocol and port must match exactly, and the source by
/// its prefix.
fn key(selector: Selector) -> Key<[u8; 20]> {
    let (net, mut bytes) = (selector.source.net(), [0; 20]);
    let [high, low] = selector.port.unwrap_or(0).to_be_bytes();
    let protocol = selector.protocol.map_or(0, |protocol| protocol.0);
    bytes[..4].copy_from_slice(&[class(selector), protocol, high, low]);
    bytes[4..].copy_from_slice(&octets(net.addr()));
    Key::new(8 * bytes.len() as u32 - u32::from(net.max_prefix_len() - net.prefix_len()), bytes)
}
