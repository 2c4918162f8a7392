//! The key indexes that the XDP program accepts. Each data or control packet names its key by an
//! index in its header, and the program drops a packet whose index is unknown.

use std::collections::HashMap;
use std::io;

use aya::maps::{self, MapData};
use senic_wire::{KeyIndex, Kind};

use crate::to_io_error;

/// The low bits of a data key's index, which identify its path. The high bits count the path's
/// keys. Must match `PATH_BITS` in `steer.c`.
const PATH_MASK: u32 = (1 << 22) - 1;

/// The program's `keys` map.
pub struct Keys {
    /// Maps a packet kind and a path (for data) or session index (for control) to the newest key
    /// index.
    pub(crate) map: maps::HashMap<MapData, [u32; 2], u32>,
    /// How many sessions use each control key index. The index leaves the map with the last of
    /// them.
    pub(crate) sessions: HashMap<KeyIndex, usize>,
}

impl Keys {
    /// Sets a path's newest key index. The program also accepts the indexes just before it, up to
    /// `KEYS_IN_USE` in `steer.c`.
    pub fn add_path(&mut self, KeyIndex(newest): KeyIndex) -> io::Result<()> {
        self.map.insert([Kind::Data as u32, newest & PATH_MASK], newest, 0).map_err(to_io_error)
    }

    /// Removes a path, given any of its key indexes.
    pub fn remove_path(&mut self, KeyIndex(index): KeyIndex) {
        let _ = self.map.remove(&[Kind::Data as u32, index & PATH_MASK]);
    }

    /// Accepts control packets with this index, until a matching call to `remove_session`.
    pub fn add_session(&mut self, index: KeyIndex) -> io::Result<()> {
        *self.sessions.entry(index).or_default() += 1;
        self.map.insert([Kind::Control as u32, index.0], index.0, 0).map_err(to_io_error)
    }

    pub fn remove_session(&mut self, index: KeyIndex) {
        match self.sessions.remove(&index) {
            Some(count @ 2..) => _ = self.sessions.insert(index, count - 1),
            _ => _ = self.map.remove(&[Kind::Control as u32, index.0]),
        }
    }
}
