//! Puts the tc program in front of the `auto` rails that use kernel sockets.
//!
//! The program stays on an interface while the interface's rail is closed, so that the filter rules
//! do not lapse.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;

use senic_config::Backend;
use senic_ebpf::{Program, TcAttachment};
use senic_nic::{RailInterface, UdpRail};
use tracing::warn;

use super::Network;
use super::rail::{RailState, key_matches};

/// The interfaces that have the tc program, by index.
#[derive(Default)]
pub(super) struct TcNics(pub(super) HashMap<u32, TcNic>);

pub(super) struct TcNic {
    pub(super) name: String,
    /// The configured address, if any, of each rail that has been opened on the interface.
    pub(super) addresses: HashSet<Option<IpAddr>>,
    /// `None` until the previous daemon, which uses the interface without tc, has exited.
    pub(super) attachment: Option<TcAttachment>,
    /// The handle that a new filter gets before Linux 6.6.
    pub(super) handle: u32,
}

impl TcNics {
    /// Attaches the program unless the interface has it, and registers each worker's sockets. With
    /// `is_shared`, the previous daemon still uses the interface, whose packets the program would drop.
    pub(super) fn open(
        &mut self,
        (entry, interface): (&senic_config::Rail, &RailInterface),
        program: &mut Program,
        sockets: &mut [UdpRail],
        is_shared: bool,
    ) -> io::Result<()> {
        interface.link.mac.ok_or(io::Error::other("it is not an Ethernet interface"))?;
        let nic = match self.0.entry(interface.link.index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                // The rail's sockets are bound, so no other process has a rail with this address and
                // port, and the next daemon with this configuration will.
                let address = format!("{:?}", interface.socket_addresses().first());
                let handle = senic_keymgr::digest(address.as_bytes()) as u32 | 1;
                let attach =
                    || program.attach_tc((&interface.interface, interface.link.index), handle);
                let attachment = (!is_shared).then(attach).transpose()?;
                new.insert(TcNic {
                    name: interface.interface.clone(),
                    addresses: HashSet::new(),
                    attachment,
                    handle,
                })
            }
        };
        nic.addresses.insert(entry.address);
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
        if self.is_taking_over() {
            return;
        }
        let is_closed = |entry: &&senic_config::Rail| {
            entry.backend == Backend::Auto && self.id(entry, config.port).is_none()
        };
        let closed = Vec::from_iter(config.rails.iter().filter(is_closed));
        self.tc.0.retain(|&index, TcNic { name, addresses, .. }| {
            let uses_it = |state: &RailState| state.has_tc() && state.interface.link.index == index;
            let had_it = |entry| {
                addresses.iter().any(|&address| key_matches(&(name.clone(), address), entry))
            };
            self.rails.iter().flatten().any(uses_it)
                || closed.iter().copied().any(had_it)
                    && self.netlink.link(name).is_ok_and(|link| link.index == index)
        });
    }

    /// Attaches the tc program again where somebody has removed it. If that fails, the interface's
    /// rails are closed, so that they reopen with a true status. Returns whether any was closed.
    pub(super) fn restore_tc(&mut self) -> bool {
        let Ok(program) = self.filter.program() else { return false };
        let has_failed = |_: &u32, TcNic { name, attachment, .. }: &mut TcNic| {
            let Some(attachment) = attachment else { return self.inherited.is_none() };
            let restored = program.restore_tc(attachment);
            if restored
                .as_ref()
                .map_or_else(|_| self.netlink.link(name).is_ok(), |&was_missing| was_missing)
            {
                warn!("rail {name}: the filter was removed from tc, and is being attached again");
            }
            restored.is_err()
        };
        let failed = Vec::from_iter(self.tc.0.extract_if(has_failed).map(|(index, _)| index));
        let is_affected = |(_, state): &(_, &RailState)| {
            state.has_tc() && failed.contains(&state.interface.link.index)
        };
        let affected = Vec::from_iter(self.open_rails().filter(is_affected).map(|(id, _)| id));
        affected.iter().for_each(|&id| self.close(id));
        !affected.is_empty()
    }
}
