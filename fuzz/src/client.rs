//! Clients that write any bytes into their shared memory, while the peer keeps to the protocol.
//!
//! Each of the peer's channels has a client, and carries a known stream in both directions. The
//! input corrupts the memory of all clients but the last, whose streams must arrive intact.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use senic_ipc::{ControlBlock, Region, Ring, SchedHints};
use senic_transport::{Instant, Rings};
use senic_wire::{
    ChannelId, ChannelParams, ChannelState, Frame, Frames, Offset, PREFIX_LEN, Progress, Span,
    Window, Writer,
};

use crate::Record;
use crate::node::{NewRings, WORKERS};
use crate::peer::{CHANNELS, Channel, PATHS, Peer, WINDOW};

/// The index of the channel whose client is well-behaved.
const WELL_BEHAVED: usize = CHANNELS - 1;

/// Where the scheduling hints start in a region, in bytes. The control block starts at zero.
const HINTS_AT: usize = 2048;

/// Bytes in each message of the known stream, with its length prefix.
const MESSAGE_LEN: usize = 250;

/// Bytes that a client, or the peer, writes to one channel in one round at most.
const BYTES_PER_ROUND: usize = 4 * MESSAGE_LEN;

/// Rounds that the well-behaved channel gets after the input has ended. They last over two seconds
/// of virtual time, in which a path that has gone down comes up again.
const FINAL_ROUNDS: usize = 1000;

/// A part of the known stream: messages of equal length, whose bytes depend on their offset.
fn known_bytes(span: Span) -> Vec<u8> {
    let prefix = ((MESSAGE_LEN - PREFIX_LEN) as u32).to_be_bytes();
    let byte = |at: u64| prefix.get(at as usize % MESSAGE_LEN).copied().unwrap_or((at % 251) as u8);
    (span.start.0..span.end.0).map(byte).collect()
}

/// A channel's memory, which the node uses as the engine uses a client's.
struct SharedMemory {
    region: Region,
    memfd: File,
    /// The client has closed its end of the doorbell.
    gone: Cell<bool>,
    /// What the channel's owner has last published. No write to the memfd changes this copy.
    published: Cell<Progress>,
}

/// The node's reference to a channel's memory. The client's reference outlives the channel.
struct ClientRings(Rc<SharedMemory>);

impl NewRings for ClientRings {
    fn new(window: Window) -> Self {
        let (region, memfd) = Region::create(window).expect("a memfd");
        let (gone, published) = Default::default();
        Self(Rc::new(SharedMemory { region, memfd: memfd.into(), gone, published }))
    }
}

impl Rings for ClientRings {
    type FollowUp = ();

    fn window(&self) -> Window {
        self.0.region.window()
    }

    fn read(&self, at: Offset, into: &mut [u8]) {
        self.0.region.read(Ring::Send, at, into);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        self.0.region.write(Ring::Receive, at, bytes);
    }

    fn application(&self) -> (Offset, ChannelState) {
        let (written, state) = self.0.region.control_block().application();
        (written, ChannelState { gone: self.0.gone.get(), ..state })
    }

    fn publish(&self, _: Instant, _: ChannelId, progress: Progress, (): &mut ()) {
        let before = self.0.published.replace(progress);
        assert!(before.freed <= progress.freed && before.filled <= progress.filled);
        // No client sleeps or yields here, so the answers are not needed.
        let _ = self.0.region.control_block().publish(progress);
        self.0.region.hints().wants_core(&progress);
    }

    fn park(&self) {
        self.0.region.control_block().park();
    }

    fn unpark(&self) {
        self.0.region.control_block().unpark();
        self.0.region.hints().worker_runs_on(0);
    }
}

/// The application at the node's end of a channel.
struct Client {
    memory: Rc<SharedMemory>,
    is_well_behaved: bool,
    /// How far the client has really written and read, whatever the control block says.
    written: Offset,
    consumed: Offset,
}

impl Client {
    /// Reads all that has arrived, and writes more of the known stream, as the library would.
    fn read_and_write(&mut self) {
        let (region, mut progress) = (&self.memory.region, self.memory.published.get());
        if self.is_well_behaved {
            progress = region.control_block().progress();
            assert_eq!(progress.fault, None);
            let unread = Span { start: self.consumed, end: progress.filled };
            let mut bytes = vec![0; unread.len()];
            region.read(Ring::Receive, unread.start, &mut bytes);
            assert!(bytes == known_bytes(unread), "the client read a wrong byte in {unread:?}");
        }
        let free = Span { start: self.written, end: progress.freed + WINDOW }.take(BYTES_PER_ROUND);
        region.write(Ring::Send, free.start, &known_bytes(free));
        (self.written, self.consumed) = (free.end, progress.filled);
        region.control_block().set_written(self.written);
        region.control_block().set_consumed(self.consumed);
    }

    /// Writes as many of `bytes` as fit into the memfd, from the file offset `at`.
    fn overwrite(&self, at: usize, bytes: &[u8]) {
        let len = bytes.len().min(Region::size(self.memory.region.window()) - at);
        self.memory.memfd.write_all_at(&bytes[..len], at as u64).expect("a write to the memfd");
    }

    /// Adds `delta` to the 64-bit word at the file offset `at`. Unlike random bytes, that gives
    /// values near the limits which the node checks.
    fn add_to_word(&self, at: usize, delta: i16) {
        let mut word = [0; 8];
        self.memory.memfd.read_exact_at(&mut word, at as u64).expect("a read from the memfd");
        let sum = u64::from_ne_bytes(word).wrapping_add_signed(delta.into());
        self.overwrite(at, &sum.to_ne_bytes());
    }
}

/// The peer's end of a channel, whose application reads each byte as soon as it is in order.
#[derive(Default)]
struct PeerEnd {
    /// How far the peer has sent the known stream.
    sent: Offset,
    /// How far the node has said that its client has read.
    client_consumed: Offset,
    /// By offset, whether that byte has arrived from the node. Empty on an unreliable channel.
    arrived: Vec<bool>,
    /// The first byte that has not arrived.
    consumed: Offset,
}

impl PeerEnd {
    /// Gives the node credit, and sends as much of the known stream as the node's credit allows.
    fn write_frames(&mut self, Channel { id, params }: Channel, writer: &mut Writer) {
        writer.state(id, ChannelState { consumed: self.consumed, ..ChannelState::default() });
        let mut span = Span::new(self.sent, BYTES_PER_ROUND);
        if params.unreliable {
            writer.datagram(id, span, span).copy_from_slice(&known_bytes(span));
        } else {
            span.end = span.end.min(self.client_consumed + WINDOW);
            writer.stream(id, span).copy_from_slice(&known_bytes(span));
        }
        self.sent = span.end;
    }

    fn on_fragment(&mut self, span: Span) {
        assert!(span.end <= self.consumed + WINDOW, "the node sent {span:?} without credit");
        let [start, end] = [span.start, span.end].map(|at| at.0 as usize);
        self.arrived.resize(self.arrived.len().max(end), false);
        self.arrived[start..end].fill(true);
        while self.arrived.get(self.consumed.0 as usize) == Some(&true) {
            self.consumed += 1;
        }
    }

    fn on_state(&mut self, state: ChannelState) {
        assert!(state.consumed <= self.sent, "the node gave credit for bytes that were never sent");
        self.client_consumed = self.client_consumed.max(state.consumed);
    }
}

/// A node with its peer, and both ends of every channel, by the channel's index.
pub(crate) struct Scenario {
    peer: Peer<ClientRings>,
    clients: [Client; CHANNELS],
    peer_ends: [PeerEnd; CHANNELS],
    /// How many rounds have run. The paths and workers that packets take rotate with this.
    rounds: usize,
}

impl Scenario {
    /// `first` are the parameters of the first channel, which shares its owner with the
    /// well-behaved one.
    pub(crate) fn new(first: ChannelParams) -> Self {
        let peer = Peer::<ClientRings>::connect(first);
        let clients = std::array::from_fn(|index| Client {
            memory: peer.node.rings(peer.channels[index].id).0.clone(),
            is_well_behaved: index == WELL_BEHAVED,
            written: Offset(0),
            consumed: Offset(0),
        });
        Self { peer, clients, peer_ends: Default::default(), rounds: 0 }
    }

    /// Runs one round in which a client misbehaves. The record's selector chooses the client, and
    /// whether it rings its doorbell afterwards. The record's bytes are an action, a 16-bit
    /// argument, and the bytes to write.
    pub(crate) fn misbehave(&mut self, Record { mut selector, bytes }: Record) {
        let &[action, high, low, ref bytes @ ..] = bytes else { return };
        let argument = u16::from_be_bytes([high, low]);
        let (index, rings_doorbell) = (selector.choose(WELL_BEHAVED), selector.choose(2) == 0);
        self.run_clients();
        let (client, at) = (&self.clients[index], usize::from(argument));
        match action % 8 {
            0 => client.overwrite(at % size_of::<ControlBlock>(), bytes),
            1 => client.overwrite(HINTS_AT + at % size_of::<SchedHints>(), bytes),
            2 | 3 => client.overwrite(at % Region::size(client.memory.region.window()), bytes),
            // The control block starts with the client's `written`, `consumed` and flags.
            4 | 5 => client.add_to_word(8 * selector.choose(3), argument.cast_signed()),
            6 => self.peer.drops_packets = true,
            _ => client.memory.gone.set(true),
        }
        if rings_doorbell {
            self.peer.node.ring_doorbell(self.peer.channels[index].id);
        }
        self.run_peer();
        self.peer.drops_packets = false;
    }

    /// Panics unless the well-behaved channel carries two more windows in each direction.
    pub(crate) fn finish(mut self) {
        let delivered = |scenario: &Self| {
            [scenario.clients[WELL_BEHAVED].consumed, scenario.peer_ends[WELL_BEHAVED].consumed]
        };
        let goals = delivered(&self).map(|at| at + 2 * WINDOW);
        for _ in 0..FINAL_ROUNDS {
            self.run_clients();
            self.run_peer();
            if delivered(&self).iter().zip(&goals).all(|(at, goal)| at >= goal) {
                return;
            }
        }
        panic!("the well-behaved channel stalled at {:?}, short of {goals:?}", delivered(&self));
    }

    fn run_clients(&mut self) {
        for (client, channel) in self.clients.iter_mut().zip(&self.peer.channels) {
            client.read_and_write();
            if client.memory.region.control_block().take_worker_wake_request() {
                self.peer.node.ring_doorbell(channel.id);
            }
        }
    }

    /// Sends one packet for each channel, and reads the node's packets.
    fn run_peer(&mut self) {
        self.rounds += 1;
        for index in 0..CHANNELS {
            let (path, worker) = ((self.rounds + index) % PATHS, self.rounds / PATHS % WORKERS);
            let (channel, end) = (self.peer.channels[index], &mut self.peer_ends[index]);
            let bodies =
                self.peer.send_with_ack(path, worker, |writer| end.write_frames(channel, writer));
            for frame in bodies.iter().flat_map(|body| Frames::new(body)) {
                self.on_frame(frame.expect("a well-formed frame"));
            }
        }
    }

    fn on_frame(&mut self, frame: Frame) {
        match frame {
            Frame::Stream { channel, offset, bytes } => {
                let (index, span) = (channel.0 as usize, Span::new(offset, bytes.len()));
                assert!(
                    index != WELL_BEHAVED || bytes == known_bytes(span),
                    "the peer got a wrong byte in {span:?}"
                );
                self.peer_ends[index].on_fragment(span);
            }
            Frame::State { channel, state } => self.peer_ends[channel.0 as usize].on_state(state),
            Frame::Probe | Frame::Ack(_) | Frame::Datagram { .. } => {}
        }
    }
}
