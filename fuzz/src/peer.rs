//! The node's peer, as the fuzzer plays it. The peer holds the right keys, and seals whatever it is
//! given.

use std::ops::Range;
use std::time::Duration;

use senic_keymgr::{Keyring, Session, USAGE_LIMIT};
use senic_wire::limits::{MAX_ACK_RANGES, MAX_PACKET};
use senic_wire::{
    ChannelId, ChannelParams, HEADER_LEN, Header, KeyIndex, Kind, Message, OpenChannel,
    OpenRequest, PacketNumber, PathOffer, Protection, TAG_LEN, User, Window, Writer,
};

use crate::node::{Ingress, NewRings, Node, RAILS, WORKERS};

/// The peer opens one path to each of the node's workers. Path n belongs to worker n.
pub(crate) const PATHS: usize = WORKERS;

/// How many channels the peer opens. The peer's own id for channel n is n.
pub(crate) const CHANNELS: usize = 4;

/// Bytes in each ring of the peer's channels. The smallest window wraps around soonest.
pub(crate) const WINDOW: usize = 4096;

/// A peer that is connected to the node: it has a session, working paths and open channels.
pub(crate) struct Peer<R: NewRings> {
    pub(crate) node: Node<R>,
    session: Session,
    paths: Vec<Path>,
    pub(crate) channels: Vec<Channel>,
    /// While this is set, the node's data packets are lost before they reach the peer.
    pub(crate) drops_packets: bool,
}

/// The peer's half of a path.
struct Path {
    rail: usize,
    keys: Keyring,
    /// The numbers of the packets that have arrived from the node, oldest first.
    received: Vec<Range<PacketNumber>>,
}

/// A channel that the node has accepted.
#[derive(Clone, Copy)]
pub(crate) struct Channel {
    /// The node's id for the channel, which the peer's frames must name.
    pub(crate) id: ChannelId,
    pub(crate) params: ChannelParams,
}

impl<R: NewRings> Peer<R> {
    /// Starts a node and connects to it. The first channel has the parameters `first`, the second is
    /// unreliable, the third redundant, and the last has the defaults. Every worker owns a channel,
    /// and the first and the last channel have the same owner.
    pub(crate) fn connect(first: ChannelParams) -> Self {
        let mut node = Node::new();
        let session = node.handshake(0);
        let (paths, channels, drops_packets) = Default::default();
        let mut peer = Self { node, session, paths, channels, drops_packets };
        for (rail, workers) in RAILS.iter().enumerate() {
            (0..workers.len()).for_each(|shard| peer.open_path(rail, shard as u8));
        }
        let default = ChannelParams::default();
        peer.open_channel(0, first);
        peer.open_channel(1, ChannelParams { unreliable: true, ..default });
        peer.open_channel(1, ChannelParams { redundant: true, ..default });
        peer.open_channel(0, default);
        let owners = Vec::from_iter(peer.channels.iter().map(|channel| channel.id.worker().0));
        assert_eq!(owners, [0, 2, 1, 0]);
        peer
    }

    fn open_path(&mut self, rail: usize, shard: u8) {
        let (path, pending_key) = (self.paths.len(), self.session.pending_key());
        let index = KeyIndex(path as u32);
        let offer = PathOffer {
            path: path as u64,
            serial: pending_key.serial(),
            index,
            max_packet: 1472,
            workers: 1,
            shards: [0, shard],
            rail: rail as u8,
            mac: [0; 6],
        };
        let replies = self.send_message(Ingress { rail, worker: path }, Message::OpenPath(offer));
        let Some(&Message::AcceptPath { offer: accepted, .. }) = replies.first() else {
            panic!("no path")
        };
        assert_eq!(accepted.index.worker().0, path);
        let mut keys = Keyring::new(Kind::Data, PacketNumber(0), USAGE_LIMIT);
        keys.adopt(self.session.pair(
            Default::default(),
            pending_key,
            index,
            accepted.serial,
            accepted.index,
        ));
        self.paths.push(Path { rail, keys, received: Vec::new() });

        // The first packet makes the node use the keys, and the second acknowledges its probe.
        self.send_frames(path, path, Protection::Encrypt, &[]);
        self.send_with_ack(path, path, |_| {});
    }

    /// The node chooses the channel's owner among the workers of `rail`.
    fn open_channel(&mut self, rail: usize, params: ChannelParams) {
        let sequence = self.channels.len() as u64;
        let window = Window::new(WINDOW as u64).expect("a window");
        let request = OpenRequest { port: 0, window, params, user: User::default() };
        let open = OpenChannel { sequence, answered: 0, channel: ChannelId(sequence), request };
        let replies = self.send_message(Ingress { rail, worker: 0 }, Message::OpenChannel(open));
        let id = replies.into_iter().find_map(|reply| match reply {
            Message::AnswerChannel { answer, .. } => answer.ok(),
            _ => None,
        });
        self.channels.push(Channel { id: id.expect("a channel"), params });
    }

    /// Sends a control message, and returns the control messages that the node has sent meanwhile.
    pub(crate) fn send_message(&mut self, ingress: Ingress, message: Message) -> Vec<Message> {
        let packet = self.session.seal(message).expect("a fresh key");
        let mut replies = self.node.exchange(ingress, &packet);
        self.open_data_packets(&mut replies);
        replies.iter_mut().filter_map(|packet| self.session.open(packet).ok()).collect()
    }

    /// Sends `frames` in a data packet of `path`, which arrives at `worker`. Returns the bodies of
    /// the data packets that the node has sent meanwhile, on any path.
    pub(crate) fn send_frames(
        &mut self,
        path: usize,
        worker: usize,
        protection: Protection,
        frames: &[u8],
    ) -> Vec<Vec<u8>> {
        let Path { rail, keys, .. } = &mut self.paths[path];
        let mut packet = [&[0; HEADER_LEN], frames, &[0; TAG_LEN]].concat();
        keys.seal(protection, &mut packet).expect("a fresh key");
        let mut replies = self.node.exchange(Ingress { rail: *rail, worker }, &packet);
        self.open_data_packets(&mut replies)
    }

    /// Like [`send_frames`](Self::send_frames), with a truthful acknowledgement and then the frames
    /// that `write` adds.
    pub(crate) fn send_with_ack(
        &mut self,
        path: usize,
        worker: usize,
        write: impl FnOnce(&mut Writer),
    ) -> Vec<Vec<u8>> {
        let received = &self.paths[path].received;
        let newest = &received[received.len().saturating_sub(MAX_ACK_RANGES)..];
        let frames = crate::serialize::<MAX_PACKET>(|writer| {
            writer.ack(Duration::ZERO, 0, newest);
            write(writer);
        });
        self.send_frames(path, worker, Protection::Encrypt, &frames)
    }

    /// One more than the number of the newest packet that has arrived on `path`.
    pub(crate) fn next_packet_number(&self, path: usize) -> PacketNumber {
        self.paths[path].received.last().map_or(PacketNumber(0), |newest| newest.end)
    }

    /// Records the arrival of the data packets among `packets`, and returns their bodies.
    fn open_data_packets(&mut self, packets: &mut [Vec<u8>]) -> Vec<Vec<u8>> {
        let arrives = |header: &Header| header.kind == Kind::Data && !self.drops_packets;
        let open = |packet: &mut Vec<u8>| {
            let header = Header::parse(packet).ok().filter(arrives)?;
            let Path { keys, received, .. } = self.paths.get_mut(header.index.0 as usize)?;
            let body = keys.open(header, packet).ok()?.body.to_vec();
            let end = PacketNumber(header.number.0 + 1);
            match received.last_mut() {
                Some(newest) if newest.end == header.number => newest.end = end,
                _ => received.push(header.number..end),
            }
            Some(body)
        };
        packets.iter_mut().filter_map(open).collect()
    }
}
