//! Enforces the limits on channels. Each channel counts against its local user's number of
//! channels, and its memory against both that user and its peer. An endpoint counts as a channel that
//! has no peer.

use std::collections::HashMap;

use senic_config::Config;
use senic_ipc::Region;
use senic_ipc::control::{Failure, FailureKind};
use senic_transport::PeerId;
use senic_wire::{ChannelId, ChannelParams, Window};

use crate::rings::RegionId;

/// The fewest bytes that a channel is charged. A channel also takes a descriptor and a mapping,
/// which many small channels must not use up.
const MIN_CHARGE: u64 = 1 << 20;

/// The peer that the channels within this node count against.
pub(super) const THIS_NODE: PeerId = PeerId(usize::MAX);

/// The resources in use. A user is a uid, or `None` for the tunnel and the trunks, which have no
/// per-user limits.
#[derive(Default)]
pub(super) struct Budget {
    /// How many channels each user has.
    channels_by_user: HashMap<Option<u32>, u64>,
    /// The bytes of channel memory charged to each user.
    bytes_by_user: HashMap<Option<u32>, u64>,
    /// The bytes of channel memory charged to each peer.
    bytes_by_peer: HashMap<Option<PeerId>, u64>,
    /// What each open channel was charged, so that it can be released.
    charges: HashMap<RegionId, Charge>,
}

/// The memory of one channel, and whom it counts against.
pub(super) struct Charge {
    /// The owner's uid; `None` for the tunnel's channels and for trunks.
    user: Option<u32>,
    /// `None` for an endpoint.
    peer: Option<PeerId>,
    bytes: u64,
}

impl Charge {
    pub(super) fn new(
        user: Option<u32>,
        peer: Option<PeerId>,
        window: Window,
        params: ChannelParams,
    ) -> Self {
        // An unreliable channel has a reassembly buffer as large as its window.
        let reassembly_bytes = if params.unreliable { window.bytes() } else { 0 };
        Self {
            user,
            peer,
            bytes: ((Region::size(window) + reassembly_bytes) as u64).max(MIN_CHARGE),
        }
    }
}

impl Budget {
    /// Works out the charge for a new channel, and fails if that would exceed a limit. Nothing is
    /// counted until [`book`](Self::book) is called.
    pub(super) fn quote(
        &self,
        config: &Config,
        user: Option<u32>,
        peer: Option<PeerId>,
        window: Window,
        params: ChannelParams,
    ) -> Result<Charge, Failure> {
        let charge @ Charge { bytes, .. } = Charge::new(user, peer, window, params);
        let smaller = " or choose a smaller window";
        let limits = [
            (
                self.bytes_by_peer.get(&peer),
                bytes,
                peer.map_or(u64::MAX, |_| config.memory_per_peer),
                "memory_per_peer",
                smaller,
            ),
            (
                self.channels_by_user.get(&user),
                1,
                config.channels_per_user as u64,
                "channels_per_user",
                "",
            ),
            (
                self.bytes_by_user.get(&user),
                bytes,
                config.memory_per_user,
                "memory_per_user",
                smaller,
            ),
        ];
        // The tunnel and the trunks are subject only to the first limit, which is the peer's.
        for (used, needed, limit, key, remedy) in
            limits.into_iter().take(if user.is_some() { 3 } else { 1 }).rev()
        {
            if used.unwrap_or(&0) + needed > limit {
                return Err(FailureKind::Exhausted.with_message(format!(
                    "the channel would pass senicd's limits.{key}; close others{remedy}"
                )));
            }
        }
        Ok(charge)
    }

    /// Counts a charge against its user and its peer, until the channel is released.
    pub(super) fn book(&mut self, region: RegionId, charge: Charge) {
        *self.channels_by_user.entry(charge.user).or_default() += 1;
        *self.bytes_by_user.entry(charge.user).or_default() += charge.bytes;
        *self.bytes_by_peer.entry(charge.peer).or_default() += charge.bytes;
        self.charges.insert(region, charge);
    }

    pub(super) fn release(&mut self, region: RegionId) {
        if let Some(Charge { user, peer, bytes }) = self.charges.remove(&region) {
            self.channels_by_user.entry(user).and_modify(|used| *used -= 1);
            self.bytes_by_user.entry(user).and_modify(|used| *used -= bytes);
            self.bytes_by_peer.entry(peer).and_modify(|used| *used -= bytes);
        }
    }

    /// The uid that a channel or an endpoint counts against.
    pub(super) fn user_of(&self, region: RegionId) -> Option<u32> {
        self.charges.get(&region)?.user
    }

    /// How many channels and endpoints there are, of all kinds.
    pub(super) fn len(&self) -> usize {
        self.charges.len()
    }

    /// The open channels of local users, without the tunnel's and the trunks.
    pub(super) fn channels(&self) -> impl Iterator<Item = ChannelId> {
        self.charges.iter().filter(|(_, charge)| charge.user.is_some()).filter_map(|(&id, _)| {
            match id {
                RegionId::Channel(channel) => Some(channel),
                RegionId::Endpoint(_) | RegionId::Local(_) => None,
            }
        })
    }
}
