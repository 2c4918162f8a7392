//! A domain's registered memory. Every remote read, write and atomic operation is checked here.

use std::collections::hash_map::Entry;
use std::ffi::c_int;

use rustc_hash::FxHashMap;
use senic_messaging::{Access, Buffer, Regions, RemoteMemory};

use crate::abi::*;
use crate::entry::Memory;
use crate::error::{Errno, Result};

/// The regions that partners may reach, by key.
pub(crate) struct RegionTable {
    /// Partners name memory by its virtual address, not by its offset in a region.
    by_virtual_address: bool,
    /// The last key that the provider chose; `None` if the application chooses the keys.
    last_key: Option<u64>,
    regions: FxHashMap<u64, Region>,
}

struct Region {
    memory: Memory,
    /// The address by which partners name the region's first byte.
    first_address: u64,
    allows: Access,
}

/// What an application has got for registering memory.
pub(crate) struct Registration {
    pub(crate) domain: usize,
    pub(crate) key: u64,
    /// Whether the domain's table has the region. Memory for local use alone needs no entry.
    pub(crate) is_remote: bool,
}

impl RegionTable {
    pub(crate) fn new(mr_mode: c_int) -> Self {
        let has = |bit| mr_mode == FI_MR_BASIC || mr_mode & bit != 0;
        Self {
            by_virtual_address: has(FI_MR_VIRT_ADDR),
            last_key: has(FI_MR_PROV_KEY).then_some(0),
            regions: FxHashMap::default(),
        }
    }

    /// Returns the region's key, and whether partners can reach it. `access` has libfabric's flags.
    pub(crate) fn register(
        &mut self,
        memory: Memory,
        access: u64,
        requested_key: u64,
    ) -> Result<(u64, bool)> {
        self.last_key = self.last_key.map(|last| last + 1);
        let key = self.last_key.unwrap_or(requested_key);
        let allows =
            Access { read: access & FI_REMOTE_READ != 0, write: access & FI_REMOTE_WRITE != 0 };
        if !allows.read && !allows.write {
            return Ok((key, false));
        }
        let Entry::Vacant(entry) = self.regions.entry(key) else { return Err(Errno::NOKEY) };
        let first_address = if self.by_virtual_address { memory.address() as u64 } else { 0 };
        entry.insert(Region { memory, first_address, allows });
        Ok((key, true))
    }

    pub(crate) fn deregister(&mut self, key: u64) {
        self.regions.remove(&key);
    }
}

impl Regions<Memory> for RegionTable {
    fn find(&self, target: RemoteMemory, len: usize, access: Access) -> Option<Memory> {
        let Region { memory, first_address, allows } = self.regions.get(&target.key)?;
        let at = usize::try_from(target.address.checked_sub(*first_address)?).ok()?;
        let is_allowed = (allows.read || !access.read) && (allows.write || !access.write);
        let is_inside = at.checked_add(len)? <= memory.size();
        (is_allowed && is_inside).then(|| memory.part(at, len)).filter(Memory::is_addressable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: Access = Access { read: true, write: false };
    const WRITE: Access = Access { read: false, write: true };

    fn find(
        table: &RegionTable,
        key: u64,
        address: u64,
        len: usize,
        access: Access,
    ) -> Option<usize> {
        table.find(RemoteMemory { key, address }, len, access).map(|memory| memory.address())
    }

    #[test]
    fn a_partner_reaches_only_what_was_registered_and_only_as_allowed() {
        let (mut table, memory) = (RegionTable::new(0), Memory::leaked(100));
        let base = memory.address();
        assert_eq!(table.register(memory.clone(), FI_REMOTE_READ, 7), Ok((7, true)));
        assert_eq!(table.register(memory.clone(), FI_REMOTE_WRITE, 7), Err(Errno::NOKEY));
        assert_eq!(table.register(memory, FI_READ | FI_WRITE, 8), Ok((8, false)));
        assert_eq!(find(&table, 7, 90, 10, READ), Some(base + 90));
        for (key, address, len, access) in
            [(7, 90, 11, READ), (7, u64::MAX, 2, READ), (7, 0, 1, WRITE), (8, 0, 1, READ)]
        {
            assert_eq!(find(&table, key, address, len, access), None);
        }
        table.deregister(7);
        assert_eq!(find(&table, 7, 0, 1, READ), None);
    }

    #[test]
    fn the_basic_mode_has_virtual_addresses_and_the_providers_keys() {
        let (mut table, memory) = (RegionTable::new(FI_MR_BASIC), Memory::leaked(100));
        let base = memory.address();
        let keys =
            [0; 2].map(|key| table.register(memory.clone(), FI_REMOTE_WRITE, key).unwrap().0);
        assert_ne!(keys[0], keys[1]);
        assert_eq!(find(&table, keys[1], base as u64 + 5, 95, WRITE), Some(base + 5));
        assert_eq!(find(&table, keys[1], base as u64 - 1, 1, WRITE), None);
    }
}
