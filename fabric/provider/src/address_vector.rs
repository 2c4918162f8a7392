//! Endpoints' addresses as applications exchange them, and the address vector that numbers them.
//!
//! `FI_AV_MAP` and `FI_AV_TABLE` are the same here: an `fi_addr_t` is an index.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use senic_messaging::{EndpointAddress, NodeId};

use crate::abi::FI_ADDR_UNSPEC;
use crate::error::{Errno, Result};

/// What every address starts with. The last byte is the version of the format.
const MAGIC: [u8; 8] = *b"senic\0\0\x01";

/// An address as `fi_getname` gives it: [`MAGIC`], the node and the number, both little-endian.
pub(crate) type RawAddress = [[u8; 8]; 3];

pub(crate) fn encode(address: EndpointAddress) -> RawAddress {
    [MAGIC, address.node.0.to_le_bytes(), address.number.to_le_bytes()]
}

/// Fails for an address that is not this provider's.
pub(crate) fn decode([magic, node, number]: RawAddress) -> Result<EndpointAddress> {
    Errno::INVAL.unless(magic == MAGIC)?;
    let (node, number) = (NodeId(u64::from_le_bytes(node)), u64::from_le_bytes(number));
    Ok(EndpointAddress { node, number })
}

#[derive(Default)]
pub(crate) struct AddressVector {
    pub(crate) domain: usize,
    addresses: Vec<Option<EndpointAddress>>,
    /// The indices that were removed. The lowest is used next.
    vacant: BTreeSet<usize>,
    /// For each node, the index of each of its endpoints, by the endpoint's number.
    indices: FxHashMap<NodeId, FxHashMap<u64, u64>>,
}

impl AddressVector {
    pub(crate) fn new(domain: usize) -> Self {
        Self { domain, ..Default::default() }
    }

    /// Returns the address's new index. An address that is inserted twice has two, and is reported
    /// as a source under the first.
    pub(crate) fn insert(&mut self, address: EndpointAddress) -> u64 {
        let index = self.vacant.pop_first().unwrap_or_else(|| {
            self.addresses.push(None);
            self.addresses.len() - 1
        });
        self.addresses[index] = Some(address);
        self.indices.entry(address.node).or_default().entry(address.number).or_insert(index as u64);
        index as u64
    }

    pub(crate) fn remove(&mut self, index: u64) -> Result<()> {
        let address = self.lookup(index)?;
        self.addresses[index as usize] = None;
        self.vacant.insert(index as usize);
        if self.index_of(address) == index {
            let other = self.addresses.iter().position(|&other| other == Some(address));
            let on_node = self.indices.entry(address.node).or_default();
            match other {
                Some(other) => on_node.insert(address.number, other as u64),
                None => on_node.remove(&address.number),
            };
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn lookup(&self, index: u64) -> Result<EndpointAddress> {
        self.addresses.get(index as usize).copied().flatten().ok_or(Errno::INVAL)
    }

    /// The address's index, or `FI_ADDR_NOTAVAIL`.
    pub(crate) fn index_of(&self, address: EndpointAddress) -> u64 {
        let index =
            self.indices.get(&address.node).and_then(|on_node| on_node.get(&address.number));
        index.copied().unwrap_or(FI_ADDR_UNSPEC)
    }

    /// How many other endpoints on the node of `own` are here.
    pub(crate) fn count_on_node_of(&self, own: EndpointAddress) -> usize {
        let on_node = self.indices.get(&own.node);
        on_node.map_or(0, |all| all.len() - usize::from(all.contains_key(&own.number)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(node: u64, number: u64) -> EndpointAddress {
        EndpointAddress { node: NodeId(node), number }
    }

    #[test]
    fn only_an_address_of_this_provider_is_decoded() {
        assert_eq!(decode(encode(address(1, 2))), Ok(address(1, 2)));
        assert_eq!(decode([[2; 8]; 3]), Err(Errno::INVAL));
    }

    #[test]
    fn the_lowest_index_that_was_removed_is_used_again() {
        let mut vector = AddressVector::new(0);
        assert_eq!([1, 2, 3].map(|number| vector.insert(address(7, number))), [0, 1, 2]);
        assert_eq!(
            [2, 0, 0].map(|index| vector.remove(index)),
            [Ok(()), Ok(()), Err(Errno::INVAL)]
        );
        assert_eq!(vector.index_of(address(7, 1)), FI_ADDR_UNSPEC);
        assert_eq!([4, 5, 6].map(|number| vector.insert(address(7, number))), [0, 2, 3]);
    }

    #[test]
    fn an_address_that_was_inserted_twice_counts_once_and_outlives_one_removal() {
        let mut vector = AddressVector::new(0);
        let [own, twice, remote] = [address(7, 1), address(7, 2), address(8, 3)];
        assert_eq!([own, twice, twice, remote].map(|address| vector.insert(address)), [0, 1, 2, 3]);
        assert_eq!((vector.count_on_node_of(own), vector.index_of(twice)), (1, 1));
        vector.remove(1).unwrap();
        assert_eq!((vector.count_on_node_of(own), vector.index_of(twice)), (1, 2));
    }
}
