//! Puts the tc program in front of the `auto` rails that use kernel sockets.
//!
//! The program stays on an interface while the interface's rail is closed, so that the filter rules
//! do not lapse.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;

use senic_config::Backend;
use senic_ebpf::{Program, TcAttachment};
use senic_nic::{RailInterface, UdpRail};

use super::Network;
use super::rail::{BackendState, RailKey, RailState, key_matches};

/// The interfaces that have the tc program, by index. Each comes with the key of the last rail that
/// was opened on it.
#[derive(Default)]
pub(super) struct TcNics(HashMap<u32, (RailKey, TcAttachment)>);

impl TcNics {
    /// Attaches the program unless the interface has it, and registers each worker's sockets.
    pub(super) fn open(
        &mut self,
        (key, interface): (RailKey, &RailInterface),
        program: &mut Program,
        sockets: &mut [UdpRail],
    ) -> io::Result<()> {
        interface.link.mac.ok_or(io::Error::other("it is not an Ethernet interface"))?;
        match self.0.entry(interface.link.index) {
            Entry::Occupied(entry) => entry.into_mut().0 = key,
            Entry::Vacant(entry) => {
                // The rail's sockets are bound, so no other process has a rail with this address and
                // port, and the next daemon with this configuration will.
                let address = format!("{:?}", interface.socket_addresses().first());
                let handle = senic_keymgr::digest(address.as_bytes()) as u32 | 1;
                entry.insert((key, program.attach_tc(&interface.interface, handle)?));
            }
        }
        let add = |shard| program.add_listeners(&interface.shard(shard).socket_addresses());
        let rings: io::Result<Vec<_>> = (0..sockets.len()).map(add).collect();
        let rings = rings.inspect_err(|_| close(interface, program))?;
        sockets.iter_mut().zip(rings).for_each(|(socket, ring)| socket.set_behind_tc(ring));
        Ok(())
    }
}

/// Tells the program that a rail's sockets are gone.
pub(super) fn close(interface: &RailInterface, program: &mut Program) {
    interface.socket_addresses().into_iter().for_each(|address| program.remove_listener(address));
}

impl Network {
    /// Detaches the tc program from each interface on which no rail uses it or waits to be opened.
    pub(super) fn release_unwanted_tc(&mut self, config: &senic_config::Config) {
        let is_closed = |entry: &&senic_config::Rail| {
            entry.backend == Backend::Auto && self.id(entry, config.port).is_none()
        };
        let closed = Vec::from_iter(config.rails.iter().filter(is_closed));
        self.tc.0.retain(|&index, (key, _)| {
            let uses_it = |state: &RailState| {
                matches!(&state.backend, BackendState::Udp(udp) if udp.has_tc)
                    && state.interface.link.index == index
            };
            self.rails.iter().flatten().any(uses_it)
                || closed.iter().any(|entry| key_matches(key, entry))
                    && self.netlink.link(&key.0).is_ok_and(|link| link.index == index)
        });
    }
}
