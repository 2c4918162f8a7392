//! Takes a [`Snapshot`] of a node, and makes a new instance of the node go on from it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use senic_wire::{ChannelId, Fault, Offset};

use super::channels::Channels;
use super::peer::Peer;
use super::{Control, ControlToEngine, PeerId};
use crate::channel::{Channel, OwnedChannel, Steering};
use crate::messages::ControlToWorker;
use crate::snapshot::{RestoredChannel, Snapshot};
use crate::{Instant, Rings, Worker};

/// The peer of an association that is restored only to be ended.
const NO_PEER: PeerId = PeerId(usize::MAX);

impl<R: Rings> Control<R> {
    /// Takes a snapshot, and changes nothing, so that the node can also go on itself. Once it has gone
    /// on, the snapshot must not be used.
    ///
    /// No message may be left between the control side, the workers and the engine: see
    /// [`Worker::drain_queues`]. `export` is given each channel's id, its rings, and the end of the last
    /// bytes in its receive ring.
    pub fn snapshot<'a, H>(
        &self,
        workers: impl IntoIterator<Item = &'a mut Worker<R>>,
        mut export: impl FnMut(ChannelId, &R, Offset) -> io::Result<H>,
    ) -> io::Result<Snapshot<H>>
    where
        R: 'a,
    {
        let mut channels = HashMap::<_, Vec<_>>::new();
        for owned in workers.into_iter().flat_map(Worker::owned_channels) {
            let snapshot = owned.snapshot();
            let handle = export(snapshot.id, &owned.channel.rings, snapshot.received_end())?;
            channels.entry(owned.channel.association.id).or_default().push((handle, snapshot));
        }
        let peer = |(_, peer): (_, &Peer)| {
            peer.snapshot(|association| channels.remove(&association).unwrap_or_default())
        };
        Ok(Snapshot {
            generation: self.node.channels.generation(),
            peer_list_version: self.node.peer_list.version(),
            peers: self.peers.iter().map(peer).collect(),
        })
    }

    /// Makes a node go on from a snapshot. The node must have its peers, and must not have sent or
    /// received anything. It may have other rails and another number of workers than before. After an
    /// error it must not be run.
    ///
    /// `import` returns each channel's rings, which are not touched before [`Worker::mark_all_active`]. The
    /// channels with a peer that the node no longer has are going to fail.
    pub fn restore<'a, H>(
        &mut self,
        now: Instant,
        snapshot: Snapshot<H>,
        workers: impl IntoIterator<Item = &'a mut Worker<R>>,
        mut import: impl FnMut(H, RestoredChannel) -> io::Result<R>,
    ) -> io::Result<()>
    where
        R: 'a,
    {
        let invalid = |what| io::Error::new(io::ErrorKind::InvalidData, what);
        let ids: HashMap<_, _> = self.peers.iter().map(|(id, peer)| (peer.name, id)).collect();
        let mut by_owner = Vec::from_iter((0..self.node.settings.workers).map(|_| Vec::new()));
        let (node, mut channels) = (&mut self.node, Vec::new());
        // The handshakes that have begun show boot ids which are about to be replaced.
        node.for_workers.retain(|(_, message)| !matches!(message, ControlToWorker::Send(..)));
        for mut state in snapshot.peers {
            let peer = ids.get(&state.name).copied().map(PeerId);
            let association = node.new_association(now, peer.unwrap_or(NO_PEER));
            let has_channels = !state.channels.is_empty();
            for (handle, state) in state.channels.drain(..) {
                let (id, params) = (state.id, state.params);
                let rings = import(handle, RestoredChannel { id, peer, params })?;
                let steering = Steering::new(params, &node.settings.groups);
                let channel = Arc::new(Channel::new(id, association.clone(), steering, rings));
                let mut owned = OwnedChannel::new(channel.clone());
                owned.restore(&state).ok_or_else(|| invalid("a channel has impossible offsets"))?;
                by_owner[id.owner(node.settings.workers).0].push(*owned);
                channels.push(channel);
                node.for_engine.push_back(ControlToEngine::Installed(id));
            }
            if let Some(peer) = peer {
                self.peers[peer.0].restore(now, node, association, state);
            } else if has_channels {
                association.end();
                node.command_all(|| ControlToWorker::End(association.id, Fault::Revoked));
            }
        }
        node.channels = Channels::restored(snapshot.generation, channels)
            .ok_or_else(|| invalid("two channels have one slot"))?;
        node.peer_list.follow_version(snapshot.peer_list_version);
        // No message does this: a worker acknowledges and ignores frames for a channel that it lacks.
        workers.into_iter().zip(by_owner).for_each(|(worker, own)| worker.install_restored(own));
        self.schedule_all_peers(now);
        Ok(())
    }
}
