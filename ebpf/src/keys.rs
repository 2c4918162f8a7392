//! The key indexes that the program lets through.

use std::collections::HashMap;
use std::io;

use aya::maps::{self, MapData};
use senic_wire::{KeyIndex, Kind};

use crate::cause;

/// The bits of an index that name its path.
const PATH: u32 = (1 << 22) - 1;

pub struct Keys {
    pub(crate) map: maps::HashMap<MapData, [u32; 2], u32>,
    /// How many sessions have each index.
    pub(crate) sessions: HashMap<KeyIndex, usize>,
}

impl Keys {
    /// The path's earlier indexes stay valid for a while.
    pub fn add_path(&mut self, KeyIndex(newest): KeyIndex) -> io::Result<()> {
        self.map.insert([Kind::Data as u32, newest & PATH], newest, 0).map_err(cause)
    }

    /// By any of its indexes.
    pub fn remove_path(&mut self, KeyIndex(index): KeyIndex) {
        let _ = self.map.remove(&[Kind::Data as u32, index & PATH]);
    }

    pub fn add_session(&mut self, index: KeyIndex) -> io::Result<()> {
        *self.sessions.entry(index).or_default() += 1;
        self.map.insert([Kind::Control as u32, index.0], index.0, 0).map_err(cause)
    }

    pub fn remove_session(&mut self, index: KeyIndex) {
        match self.sessions.remove(&index) {
            Some(count @ 2..) => _ = self.sessions.insert(index, count - 1),
            _ => _ = self.map.remove(&[Kind::Control as u32, index.0]),
        }
    }
}
