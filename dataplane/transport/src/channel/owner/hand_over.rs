//! Takes a channel's snapshot, and makes the channel go on from one.

use senic_wire::{ChannelState, Offset, Span};

use super::OwnedChannel;
use crate::Rings;
use crate::snapshot::ChannelSnapshot;

/// No stream and no bundle reaches this offset, and sums of lower ones do not overflow.
const MAX_OFFSET: Offset = Offset(1 << 63);

impl<R: Rings> OwnedChannel<R> {
    /// No worker may be running.
    pub(crate) fn snapshot(&mut self) -> ChannelSnapshot {
        let reassembler = self.unreliable.as_deref().map(|(_, reassembler)| reassembler);
        ChannelSnapshot {
            id: self.channel.id,
            remote: self.channel.remote.get().copied(),
            params: self.channel.steering.params,
            send_from: self.first_unsent_bundle().unwrap_or(self.acked.front()),
            written: self.written,
            filled: self.received.front(),
            latest_bundle_end: reassembler.map_or(Offset(0), |reassembler| reassembler.highest()),
            received: self.received.ranges(),
            local: self.local,
            announced: self.announced,
            last_state_acked: self.last_state_acked,
            peer: self.peer,
            fault: self.fault,
            published: self.published,
        }
    }

    /// On an unreliable channel, where the first bundle begins of which no byte has been sent. Earlier
    /// messages must not be bundled again, or the peer could deliver one twice.
    fn first_unsent_bundle(&self) -> Option<Offset> {
        let (bundles, offsets) = (self.channel.bundles.as_ref()?, &self.channel.offsets);
        let unsent = offsets.next_unclaimed(0).max(offsets.next_unclaimed(1));
        let begun = bundles.containing(unsent).filter(|bundle| bundle.start < unsent);
        Some(begun.map_or(unsent, |bundle| bundle.end))
    }

    /// Puts a new channel into the snapshot's state, without touching its rings. Returns `None` if the
    /// offsets do not fit those.
    pub(crate) fn restore(&mut self, snapshot: &ChannelSnapshot) -> Option<()> {
        let &ChannelSnapshot { send_from, written, filled, latest_bundle_end, .. } = snapshot;
        let &ChannelSnapshot { local, announced, peer, published, .. } = snapshot;
        let is_in_window = |span: &Span| filled < span.start && span.end - filled <= self.window;
        let offsets = [written, filled, latest_bundle_end, local.consumed, peer.consumed];
        let is_valid = offsets.iter().all(|&offset| offset < MAX_OFFSET)
            && (published.freed..=written).contains(&send_from)
            && written - published.freed <= self.window
            && snapshot.received.iter().all(is_in_window);
        is_valid.then_some(())?;

        (self.written, self.local, self.announced, self.peer) = (written, local, announced, peer);
        (self.last_state_acked, self.fault) = (snapshot.last_state_acked, snapshot.fault);
        self.published = published;
        self.acked.start_at(send_from);
        self.channel.offsets.set_freed(send_from);
        self.received.start_at(filled);
        snapshot.received.iter().for_each(|&span| self.received.insert(span));
        if let Some(((bundler, reassembler), bundles)) =
            self.unreliable.as_deref_mut().zip(self.channel.bundles.as_ref())
        {
            bundler.start_at(bundles, send_from);
            reassembler.start_at(latest_bundle_end);
        }
        if let Some(remote) = snapshot.remote {
            self.channel.remote.get_or_init(|| remote);
        }
        if peer.gone {
            self.channel.set_peer_gone();
        }
        // The last state frame may have been in flight.
        if announced != ChannelState::default() {
            self.channel.announce(announced);
        }
        self.update_limit();
        Some(())
    }
}
