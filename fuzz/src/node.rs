//! The node under test: the real transport with several workers, driven by one thread in virtual
//! time.

use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::{
    Attempt, Credentials, Identity, Initiator, PeerAuthenticator, Session, USAGE_LIMIT,
};
use senic_transport::{
    Control, ControlToEngine, Instant, Nic, PeerSetup, RailSetup, Rings, Route, Settings, Worker,
};
use senic_wire::{BootId, ChannelId, Cipher, Hello, Name, RailId, Refusal, Window, WorkerId};

pub(crate) const WORKERS: usize = 3;

/// The workers of each rail, by shard.
pub(crate) const RAILS: [&[WorkerId]; 2] = [&[WorkerId(0)], &[WorkerId(1), WorkerId(2)]];

/// How often the control side and every worker are polled after a packet. That is enough for the
/// packet to be forwarded to its path's worker, and its frames to their channel's owner.
const POLLS_PER_PACKET: usize = 3;

/// The virtual time between two polls of a worker.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Bytes in the largest window that the node accepts. In the daemon, a memory limit does this.
const MAX_WINDOW: usize = 1 << 20;

/// Rings that the node can create when it accepts a channel.
pub(crate) trait NewRings: Rings {
    fn new(window: Window) -> Self;
}

/// Where a packet enters the node. A NIC may put a packet on any worker's queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ingress {
    pub(crate) rail: usize,
    pub(crate) worker: usize,
}

/// A node named `a`, with one configured peer named `b`. The node accepts every channel.
pub(crate) struct Node<R: Rings> {
    control: Control<R>,
    workers: Vec<Worker<R>>,
    now: Instant,
    /// The private key with which the fuzzer plays the peer.
    peer_credentials: Credentials,
    /// Makes the MACs that the node expects on the peer's handshake packets.
    pub(crate) peer_authenticator: PeerAuthenticator,
}

/// The node's route to the peer on this rail.
fn route(rail: usize) -> Route {
    Route::new(RailId(rail), ([10, 0, rail as u8, 2], 7364).into())
}

/// The names of the node and of its peer.
fn names() -> [Name; 2] {
    ["a", "b"].map(|name| name.parse().expect("a name"))
}

impl<R: NewRings> Node<R> {
    pub(crate) fn new() -> Self {
        let (mut rng, [a, b]) = (StdRng::seed_from_u64(0), names());
        let [credentials, peer_credentials] = [(); 2].map(|()| Credentials {
            identity: Identity::generate(&mut rng).into(),
            secrets: Vec::new(),
        });
        let authenticator = |own, names, other: &Credentials| {
            PeerAuthenticator::new(own, names, &[other.identity.public_key()]).expect("a real key")
        };
        let rail = |workers: &[WorkerId]| RailSetup {
            enabled: true,
            workers: workers.into(),
            mtu: 1500,
            mac: [0; 6],
            kernel_paced: false,
        };
        let settings = Settings {
            name: a,
            workers: WORKERS,
            rails: RAILS.map(rail).into(),
            groups: Vec::new(),
            peer_timeout: Duration::from_secs(30),
            rekey_interval: Duration::from_secs(120),
            key_limit: USAGE_LIMIT,
            batches: 1,
            control_queue_packets: 4,
            ciphers: Cipher::ALL.into(),
            cipher_library: Default::default(),
            own_digest: 0,
        };
        let (mut control, workers) =
            Control::new(settings, credentials.identity.clone(), Box::new(rng));
        let routes = Vec::from_iter((0..RAILS.len()).map(route));
        let peer = control.add_peer(PeerSetup {
            name: b,
            authenticator: authenticator(&credentials, [a, b], &peer_credentials),
            addresses: routes.iter().map(|route| route.address).collect(),
            digest: 0,
        });
        control.set_routes(Instant(0), peer, routes);
        let peer_authenticator = authenticator(&peer_credentials, [b, a], &credentials);
        Self { control, workers, now: Instant(0), peer_credentials, peer_authenticator }
    }

    /// Gives the node a packet, lets some time pass, and returns the packets that the node has sent.
    pub(crate) fn exchange(&mut self, ingress: Ingress, packet: &[u8]) -> Vec<Vec<u8>> {
        let (route, mut sent) = (route(ingress.rail), SentPackets(Vec::new()));
        self.workers[ingress.worker].receive(self.now, route, false, &mut packet.to_vec());
        for _ in 0..POLLS_PER_PACKET {
            self.now = self.now + POLL_INTERVAL;
            self.poll_control();
            for (worker, message) in self.control.take_for_workers() {
                self.workers[worker.0].on_control_message(self.now, message, &mut sent);
            }
            for worker in &mut self.workers {
                worker.poll(self.now, &mut sent);
            }
        }
        sent.0
    }

    fn poll_control(&mut self) {
        for message in self.workers.iter_mut().flat_map(Worker::take_for_control) {
            self.control.on_worker_message(self.now, message);
        }
        self.control.poll(self.now);
        while let Some(message) = self.control.take_for_engine() {
            if let ControlToEngine::Incoming(incoming) = message {
                let window = incoming.request.window;
                let rings = (window.bytes() <= MAX_WINDOW).then(|| R::new(window));
                self.control.answer(self.now, incoming, rings.ok_or(Refusal::Exhausted));
            }
        }
    }

    /// Makes a handshake with the node as its peer, and returns the peer's session. The node takes
    /// the handshake for a replay if it has seen this `series` of attempts before.
    pub(crate) fn handshake(&mut self, series: u32) -> Session {
        let (rng, [a, b]) = (&mut StdRng::seed_from_u64(1), names());
        let (mut initiator, initiations) = Initiator::start(
            &self.peer_credentials.identity,
            &self.peer_authenticator,
            None,
            Hello::new(BootId([0; 16]), b, a, &Cipher::ALL),
            Attempt { series, count: 0 },
            rng,
        )
        .expect("an initiation");
        let replies = self.exchange(Ingress::default(), &initiations[0]);
        let (completed, completion) = replies
            .iter()
            .find_map(|packet| initiator.complete(&self.peer_authenticator, packet).ok())
            .expect("a response");
        self.exchange(Ingress::default(), &completion);
        completed.session
    }

    /// The rings of a channel that is open.
    pub(crate) fn rings(&self, channel: ChannelId) -> &R {
        self.control.rings(channel).expect("an open channel")
    }

    /// Does what the daemon does when a channel's application rings the doorbell.
    pub(crate) fn ring_doorbell(&mut self, channel: ChannelId) {
        self.workers[channel.worker().0].mark_active(channel);
    }
}

/// A NIC that always has room, and collects the packets of all rails.
struct SentPackets(Vec<Vec<u8>>);

impl Nic for SentPackets {
    fn room(&mut self, _: Route, _: usize) -> usize {
        64
    }

    fn send(&mut self, _: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let mut packet = vec![0; size];
        self.0.extend(fill(&mut packet).map(|len| packet[..len].into()));
    }
}
