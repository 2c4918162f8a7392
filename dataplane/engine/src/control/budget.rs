//! Charges each channel and its memory to its local user, and that memory to its peer.

use std::collections::HashMap;

use senic_config::Config;
use senic_ipc::Region;
use senic_ipc::control::{Failure, FailureKind};
use senic_transport::PeerId;
use senic_wire::{ChannelId, ChannelParams, Window};

/// A channel also takes a descriptor and a mapping, which small ones must not use up.
const LEAST_CHARGE: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Budget {
    channels: HashMap<Option<u32>, u64>,
    users: HashMap<Option<u32>, u64>,
    peers: HashMap<PeerId, u64>,
    charges: HashMap<ChannelId, Charge>,
}

pub(super) struct Charge {
    /// The tunnel is none.
    user: Option<u32>,
    peer: PeerId,
    bytes: u64,
}

impl Budget {
    pub(super) fn quote(
        &self,
        config: &Config,
        user: Option<u32>,
        peer: PeerId,
        window: Window,
        params: ChannelParams,
    ) -> Result<Charge, Failure> {
        let assembly = if params.unreliable { window.bytes() } else { 0 };
        let bytes = ((Region::size(window) + assembly) as u64).max(LEAST_CHARGE);
        let smaller = " or choose a smaller window";
        let limits = [
            (self.peers.get(&peer), bytes, config.memory_per_peer, "memory_per_peer", smaller),
            (self.channels.get(&user), 1, config.channels_per_user as u64, "channels_per_user", ""),
            (self.users.get(&user), bytes, config.memory_per_user, "memory_per_user", smaller),
        ];
        for (used, more, limit, key, remedy) in
            limits.into_iter().take(if user.is_some() { 3 } else { 1 }).rev()
        {
            if used.unwrap_or(&0) + more > limit {
                return Err(FailureKind::Exhausted.because(format!(
                    "the channel would pass senicd's limits.{key}; close others{remedy}"
                )));
            }
        }
        Ok(Charge { user, peer, bytes })
    }

    pub(super) fn book(&mut self, channel: ChannelId, charge: Charge) {
        *self.channels.entry(charge.user).or_default() += 1;
        *self.users.entry(charge.user).or_default() += charge.bytes;
        *self.peers.entry(charge.peer).or_default() += charge.bytes;
        self.charges.insert(channel, charge);
    }

    pub(super) fn release(&mut self, channel: ChannelId) {
        if let Some(Charge { user, peer, bytes }) = self.charges.remove(&channel) {
            self.channels.entry(user).and_modify(|used| *used -= 1);
            self.users.entry(user).and_modify(|used| *used -= bytes);
            self.peers.entry(peer).and_modify(|used| *used -= bytes);
        }
    }

    /// Users' only.
    pub(super) fn channels(&self) -> impl Iterator<Item = ChannelId> {
        self.charges.iter().filter(|(_, charge)| charge.user.is_some()).map(|(&id, _)| id)
    }
}
