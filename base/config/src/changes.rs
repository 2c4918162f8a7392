//! Compares a new configuration with the one in force.

use std::collections::{HashMap, HashSet};

use senic_wire::Name;

use crate::{Config, Membership, Peer};

/// Binding a port below this takes `CAP_NET_BIND_SERVICE`, unless the host has changed the limit.
pub const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// How many peers are named in a list of changes. Further ones are only counted.
const MAX_NAMED_PEERS: usize = 8;

impl Config {
    /// Gives the settings that only a restart can change their values from `running`. Returns the
    /// keys of those that differed, quoted for a message.
    pub fn hold_back(&mut self, running: &Self) -> Vec<&'static str> {
        let mut held = Vec::new();
        macro_rules! hold {
            ($($key:ident)*) => {$(
                if std::mem::replace(&mut self.$key, running.$key.clone()) != running.$key {
                    held.push(concat!("`", stringify!($key), "`"));
                }
            )*};
        }
        // A node under another name has other peers, since its own entry is left out of them.
        // That entry is unchecked, so it stays a peer only as the running node knows it.
        if self.name != running.name {
            let was_peer = running.peers.iter().find(|peer| peer.name == self.name);
            self.peers.extend(self.own_entry.as_ref().and(was_peer).cloned());
            self.own_entry = self.peers.extract_if(.., |peer| peer.name == running.name).next();
        }
        hold!(name socket metrics cipher_library cores tunnel dpdk_arguments filter_file);
        if self.membership.member_file != running.membership.member_file {
            let Membership { cluster_file, trust, list, .. } = std::mem::take(&mut self.membership);
            self.membership =
                Membership { cluster_file, trust, list, ..running.membership.clone() };
            held.push("`member_file`");
        }
        if self.port < FIRST_UNPRIVILEGED_PORT && self.port != running.port {
            // The new port has also become the default of the peers' addresses. An address that
            // had this port already has named it.
            let named =
                HashSet::<_>::from_iter(running.peers.iter().flat_map(|peer| &peer.addresses));
            let addresses = self
                .peers
                .iter_mut()
                .chain(&mut self.own_entry)
                .flat_map(|peer| &mut peer.addresses);
            addresses
                .filter(|address| address.port() == self.port && !named.contains(&**address))
                .for_each(|address| address.set_port(running.port));
            hold!(port);
        }
        if !self.dpdk_devices().all(|new| running.dpdk_devices().any(|known| known == new)) {
            (self.rails, self.groups) = (running.rails.clone(), running.groups.clone());
            held.push("`device`, `mtu` or `workers`");
        }
        held
    }

    /// The settings of each DPDK device that are fixed when DPDK starts: its name, MTU and number of
    /// workers.
    fn dpdk_devices(&self) -> impl Iterator<Item = (&str, usize, usize)> {
        self.rails.iter().filter_map(|rail| {
            rail.dpdk.as_ref().map(|dpdk| (&*dpdk.device, dpdk.mtu, rail.workers))
        })
    }

    /// Says in a few words each what differs from `old`, among the settings that a reload applies.
    pub fn changes_from(&self, old: &Self) -> Vec<String> {
        let [new_peers, old_peers] = [self, old].map(|config| {
            HashMap::<Name, &Peer>::from_iter(config.peers.iter().map(|peer| (peer.name, peer)))
        });
        let added_or_changed =
            self.peers.iter().filter_map(|peer| match old_peers.get(&peer.name) {
                None => Some((peer.name, "added")),
                Some(&before) => (before != peer).then_some((peer.name, "changed")),
            });
        let removed = old.peers.iter().filter(|peer| !new_peers.contains_key(&peer.name));
        let mut peers = added_or_changed.chain(removed.map(|peer| (peer.name, "removed")));
        let mut changes = Vec::from_iter(
            peers.by_ref().take(MAX_NAMED_PEERS).map(|(name, how)| format!("peer {name} {how}")),
        );
        changes.extend(
            Some(peers.count()).filter(|&more| more > 0).map(|more| format!("{more} more peers")),
        );
        let [new_list, old_list] = [self, old].map(|config| config.membership.list.as_ref());
        changes.extend((new_list != old_list).then(|| match new_list {
            Some(list) => format!("membership list {}", list.id().serial),
            None => "no membership list".into(),
        }));
        changes.extend(
            (self.membership.trust != old.membership.trust).then(|| "the cluster file".into()),
        );
        macro_rules! compare {
            ($($key:literal: $($field:ident)*;)*) => {$(
                changes.extend(($(self.$field != old.$field)||*).then(|| $key.into()));
            )*};
        }
        compare! {
            "`[[rail]]`": rails;
            "`[[group]]`": groups;
            "`[[filter]]`": rules;
            "`[[access]]`": access;
            "`[[endpoint_access]]`": endpoint_access;
            "`[limits]`": memory_per_user memory_per_peer channels_per_user;
            "`[coscheduling]`": policy application_spin;
            "`key_file`": key_file;
            "`secret_file`": secret_files;
            "`peer_file`": peer_file;
            "`ciphers`": ciphers;
            "`admin_group`": admin_group;
            "`port`": port;
            "`peer_timeout`": peer_timeout;
            "`rekey_interval`": rekey_interval;
            "`spin`": spin;
            "`window`": window;
        }
        changes
    }
}
