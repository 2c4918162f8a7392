//! A node that runs the real transport, but whose rails are lists of packets in memory. One worker
//! serves all the rails.

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_keymgr::{Credentials, Identity, PeerAuthenticator, USAGE_LIMIT};
use senic_transport::{
    Control, ControlToEngine, Instant, Nic, PeerId, PeerSetup, RailSetup, Rings, Route, Settings,
    Worker,
};
use senic_wire::{
    ChannelId, ChannelState, Cipher, Name, Offset, Progress, RailId, Window, WorkerId,
};

pub(super) const RAILS: usize = 2;

/// One node's control state and workers, which the caller drives from a single thread.
pub(super) struct Node {
    /// The node's index, from which its name and its addresses are derived.
    number: usize,
    credentials: Credentials,
    pub(super) control: Control<Stream>,
    /// The worker that serves the rails.
    pub(super) worker: Worker<Stream>,
    /// An optional second worker, which has no rail and only owns channels.
    pub(super) owner_worker: Option<Worker<Stream>>,
    /// The channel that the node accepted last; `None` before the first.
    pub(super) accepted: Option<ChannelId>,
}

/// A simulated application's end of a channel. A reader consumes all bytes as soon as they arrive,
/// and a writer writes up to `write_target`.
pub(super) struct Stream {
    window: Window,
    /// The receive ring; empty for a writer.
    ring: RefCell<Vec<u8>>,
    /// How far the transport has freed the send ring and filled the receive ring.
    progress: Cell<Progress>,
    /// The stream offset up to which the application writes, as far as the window has room.
    pub(super) write_target: Cell<Offset>,
}

/// A UDP payload in flight. `from` and `to` are node numbers.
#[derive(Clone)]
pub(super) struct Packet {
    pub(super) from: usize,
    pub(super) to: usize,
    rail: RailId,
    pub(super) bytes: Vec<u8>,
}

/// A NIC that appends each packet that node `from` sends to `packets`.
pub(super) struct MemoryNic<'a> {
    pub(super) from: usize,
    pub(super) packets: &'a mut Vec<Packet>,
}

fn name(node: usize) -> Result<Name> {
    Ok(format!("n{node}").parse()?)
}

/// The route to a node on a rail. The IPv4 address is the node's number, and the port the rail's.
fn route(node: usize, rail: RailId) -> Route {
    Route::new(rail, (Ipv4Addr::from(node as u32), rail.0 as u16).into())
}

impl Node {
    pub(super) fn new(
        number: usize,
        control_queue_packets: usize,
        has_owner_worker: bool,
    ) -> Result<Self> {
        let rail = RailSetup {
            enabled: true,
            workers: vec![WorkerId(0)],
            mtu: 1500,
            mac: [0; 6],
            kernel_paced: false,
        };
        let settings = Settings {
            name: name(number)?,
            workers: 1 + usize::from(has_owner_worker),
            rails: vec![rail; RAILS],
            groups: Vec::new(),
            peer_timeout: Duration::from_secs(30),
            rekey_interval: Duration::from_secs(3600),
            key_limit: USAGE_LIMIT,
            batches: 64,
            control_queue_packets,
            ciphers: Cipher::ALL.into(),
            cipher_library: senic_keymgr::CipherLibrary::available()[0],
            own_digest: 0,
        };
        let credentials = Credentials {
            identity: Identity::generate(&mut UnwrapErr(SysRng)).into(),
            secrets: Vec::new(),
        };
        let (control, mut workers) =
            Control::new(settings, credentials.identity.clone(), Box::new(UnwrapErr(SysRng)));
        let (owner_worker, worker) =
            (workers.pop_if(|_| has_owner_worker), workers.pop().context("no worker")?);
        Ok(Self { number, credentials, control, worker, owner_worker, accepted: None })
    }

    pub(super) fn add_peer(&mut self, now: Instant, peer: &Self) -> Result<PeerId> {
        let (names, key) =
            ([name(self.number)?, name(peer.number)?], peer.credentials.identity.public_key());
        let routes = Vec::from_iter((0..RAILS).map(|rail| route(peer.number, RailId(rail))));
        let addresses = routes.iter().map(|route| route.address).collect();
        let id = self.control.add_peer(PeerSetup {
            name: names[1],
            authenticator: PeerAuthenticator::new(&self.credentials, names, &[key])?,
            addresses,
            digest: 0,
        });
        self.control.set_routes(now, id, routes);
        Ok(id)
    }

    #[inline]
    pub(super) fn receive(&mut self, now: Instant, packet: &mut Packet) {
        self.worker.receive(now, route(packet.from, packet.rail), false, &mut packet.bytes);
    }

    pub(super) fn receive_all(&mut self, now: Instant, batch: &mut [Packet]) {
        batch.iter_mut().for_each(|packet| self.receive(now, packet));
    }

    /// Does one turn of the control thread's work and of the rail worker's, and appends the packets
    /// that they send. Accepts every incoming channel.
    pub(super) fn run(&mut self, now: Instant, packets: &mut Vec<Packet>) {
        for worker in std::iter::once(&mut self.worker).chain(&mut self.owner_worker) {
            worker
                .take_for_control()
                .for_each(|message| self.control.on_worker_message(now, message));
        }
        self.control.poll(now);
        while let Some(notice) = self.control.take_for_engine() {
            if let ControlToEngine::Incoming(incoming) = notice {
                let stream = Stream::new(incoming.request.window, true);
                self.accepted = self.control.answer(now, incoming, Ok(stream));
            }
        }
        let nic = &mut MemoryNic { from: self.number, packets };
        for (id, message) in self.control.take_for_workers() {
            let owner = self.owner_worker.as_mut().filter(|_| id != WorkerId(0));
            owner.unwrap_or(&mut self.worker).on_control_message(now, message, nic);
        }
        self.worker.poll(now, nic);
    }
}

impl Stream {
    pub(super) fn new(window: Window, reads: bool) -> Self {
        let ring = vec![1; if reads { window.bytes() } else { 0 }];
        Self { window, ring: ring.into(), progress: Cell::default(), write_target: Cell::default() }
    }
}

impl Rings for Stream {
    /// No application thread has to be woken, so `publish` leaves the worker nothing to do.
    type FollowUp = ();

    fn window(&self) -> Window {
        self.window
    }

    fn read(&self, _: Offset, into: &mut [u8]) {
        into.fill(1);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        let (mut ring, start) = (self.ring.borrow_mut(), at.0 as usize % self.window.bytes());
        let (head, tail) = bytes.split_at(bytes.len().min(ring.len() - start));
        ring[start..][..head.len()].copy_from_slice(head);
        ring[..tail.len()].copy_from_slice(tail);
    }

    fn application(&self) -> (Offset, ChannelState) {
        let Progress { freed, filled, .. } = self.progress.get();
        let written = self.write_target.get().min(freed + self.window.bytes());
        (written, ChannelState { consumed: filled, ..ChannelState::default() })
    }

    fn publish(&self, _: Instant, _: ChannelId, progress: Progress, (): &mut ()) {
        self.progress.set(progress);
    }

    fn park(&self) {}

    fn unpark(&self) {}
}

impl Nic for MemoryNic<'_> {
    fn room(&mut self, _: Route, _: usize) -> usize {
        usize::MAX
    }

    fn send(&mut self, route: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let (mut buffer, SocketAddr::V4(to)) = ([0; 1500], route.address) else { return };
        if let Some(len) = fill(&mut buffer[..size]) {
            self.packets.push(Packet {
                from: self.from,
                to: to.ip().to_bits() as usize,
                rail: route.rail,
                bytes: buffer[..len].into(),
            });
        }
    }
}
