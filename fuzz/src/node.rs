//! A real node, and a peer of it that holds the right keys and sends whatever it is given.

use std::cell::Cell;
use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::{
    Attempt, Credentials, Identity, Initiator, Keyring, PeerAuthenticator, Session, USAGE_LIMIT,
};
use senic_transport::{
    Control, ControlToEngine, Instant, Nic, PeerSetup, RailSetup, Rings, Route, Settings, Worker,
};
use senic_wire::*;

pub(crate) struct Node {
    control: Control<Echo>,
    worker: Worker<Echo>,
    now: Instant,
    sent: Sent,
    /// The peer's.
    pub(crate) credentials: Credentials,
    pub(crate) authenticator: PeerAuthenticator,
}

/// The peer, with a session, a path and a channel.
pub(crate) struct Peer {
    pub(crate) node: Node,
    session: Session,
    keys: Keyring,
    pub(crate) channel: ChannelId,
}

fn route() -> Route {
    Route::new(RailId(0), ([10, 0, 0, 2], 7364).into())
}

fn names() -> [Name; 2] {
    ["a", "b"].map(|name| name.parse().expect("a name"))
}

impl Node {
    pub(crate) fn new() -> Self {
        let (mut rng, [a, b]) = (StdRng::seed_from_u64(0), names());
        let [own, credentials] = [(); 2].map(|()| Credentials {
            identity: Identity::generate(&mut rng).into(),
            secrets: Vec::new(),
        });
        let authenticator = |own, names, other: &Credentials| {
            PeerAuthenticator::new(own, names, &[other.identity.public_key()]).expect("a real key")
        };
        let settings = Settings {
            name: a,
            workers: 1,
            rails: vec![RailSetup {
                enabled: true,
                workers: vec![WorkerId(0)],
                mtu: 1500,
                mac: [0; 6],
                kernel_paced: false,
            }],
            groups: Vec::new(),
            peer_timeout: Duration::from_secs(30),
            rekey_interval: Duration::from_secs(120),
            key_limit: USAGE_LIMIT,
            batches: 1,
            control_queue_packets: 4,
            ciphers: Cipher::ALL.into(),
            own_digest: 0,
        };
        let (mut control, mut workers) =
            Control::new(settings, own.identity.clone(), Box::new(rng));
        let setup = PeerSetup {
            name: b,
            authenticator: authenticator(&own, [a, b], &credentials),
            addresses: vec![route().address],
            digest: 0,
        };
        let peer = control.add_peer(setup);
        control.set_routes(Instant(0), peer, vec![route()]);
        let (worker, authenticator) =
            (workers.pop().expect("a worker"), authenticator(&credentials, [b, a], &own));
        Self {
            control,
            worker,
            now: Instant(0),
            sent: Sent(Vec::new()),
            credentials,
            authenticator,
        }
    }

    /// Gives it a packet and some time, and returns what it sends.
    pub(crate) fn exchange(&mut self, packet: &[u8]) -> Vec<Vec<u8>> {
        self.worker.receive(self.now, route(), false, &mut packet.to_vec());
        for _ in 0..2 {
            self.now = self.now + Duration::from_micros(200);
            self.worker
                .take_for_control()
                .for_each(|message| self.control.on_worker_message(self.now, message));
            self.control.poll(self.now);
            while let Some(notice) = self.control.take_for_engine() {
                if let ControlToEngine::Incoming(incoming) = notice {
                    // As a budget would.
                    let window =
                        Some(incoming.request.window).filter(|window| window.bytes() <= 1 << 20);
                    let rings = window.map(|window| Echo(window, Cell::default()));
                    self.control.answer(self.now, incoming, rings.ok_or(Refusal::Exhausted));
                }
            }
            for (_, message) in self.control.take_for_workers() {
                self.worker.on_control_message(self.now, message, &mut self.sent);
            }
            self.worker.poll(self.now, &mut self.sent);
        }
        std::mem::take(&mut self.sent.0)
    }

    /// Makes a handshake with it.
    pub(crate) fn session(&mut self, series: u32) -> Session {
        let (rng, [a, b]) = (&mut StdRng::seed_from_u64(1), names());
        let (hello, attempt) =
            (Hello::new(BootId([0; 16]), b, a, &Cipher::ALL), Attempt { series, count: 0 });
        let (mut initiator, first) = Initiator::start(
            &self.credentials.identity,
            &self.authenticator,
            None,
            hello,
            attempt,
            rng,
        )
        .expect("an initiation");
        let answers = self.exchange(&first[0]);
        let completed =
            answers.iter().find_map(|packet| initiator.complete(&self.authenticator, packet).ok());
        let (completed, third) = completed.expect("a response");
        self.exchange(&third);
        completed.session
    }
}

impl Peer {
    pub(crate) fn new(params: ChannelParams) -> Self {
        let mut node = Node::new();
        let (session, keys) =
            (node.session(0), Keyring::new(Kind::Data, PacketNumber(0), USAGE_LIMIT));
        let mut peer = Self { node, session, keys, channel: ChannelId(0) };

        let (pending_key, index) = (peer.session.pending_key(), KeyIndex(0));
        let offer = PathOffer {
            path: 0,
            serial: pending_key.serial(),
            index,
            max_packet: 1472,
            workers: 1,
            shards: [0; 2],
            rail: 0,
            mac: [0; 6],
        };
        let Some(&Message::AcceptPath { offer: theirs, .. }) =
            peer.say(Message::OpenPath(offer)).first()
        else {
            panic!("no path")
        };
        peer.keys.adopt(peer.session.pair(pending_key, index, theirs.serial, theirs.index));
        peer.send(Protection::Encrypt, &[]);

        let request = OpenRequest {
            port: 0,
            window: Window::new(4096).expect("a window"),
            params,
            user: User::default(),
        };
        let open = OpenChannel { sequence: 0, answered: 0, channel: ChannelId(0), request };
        let Some(&Message::AnswerChannel { answer: Ok(channel), .. }) =
            peer.say(Message::OpenChannel(open)).first()
        else {
            panic!("no channel")
        };
        Self { channel, ..peer }
    }

    pub(crate) fn say(&mut self, message: Message) -> Vec<Message> {
        let answers = self.node.exchange(&self.session.seal(message).expect("a fresh key"));
        answers.into_iter().filter_map(|mut packet| self.session.open(&mut packet).ok()).collect()
    }

    /// Seals the frames. Returns the number of the node's last packet, if it sent any.
    pub(crate) fn send(&mut self, protection: Protection, frames: &[u8]) -> Option<PacketNumber> {
        let mut packet = [&[0; HEADER_LEN], frames, &[0; TAG_LEN]].concat();
        self.keys.seal(protection, &mut packet).expect("a fresh key");
        let headers = self
            .node
            .exchange(&packet)
            .into_iter()
            .filter_map(|packet| Header::parse(&packet).ok());
        headers.filter(|header| header.kind == Kind::Data).map(|header| header.number).next_back()
    }
}

struct Sent(Vec<Vec<u8>>);

impl Nic for Sent {
    fn room(&mut self, _: Route, _: usize) -> usize {
        64
    }

    fn send(&mut self, _: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let mut packet = vec![0; size];
        self.0.extend(fill(&mut packet).map(|len| packet[..len].into()));
    }
}

/// An application that reads all that comes, and writes as many zeroes. It checks that the peer
/// can never make the node overwrite what it has not read.
struct Echo(Window, Cell<Progress>);

impl Rings for Echo {
    type FollowUp = ();

    fn window(&self) -> Window {
        self.0
    }

    fn read(&self, _: Offset, into: &mut [u8]) {
        into.fill(0);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        let filled = self.1.get().filled;
        assert!(filled <= at && at + bytes.len() <= filled + self.0.bytes());
    }

    fn application(&self) -> (Offset, ChannelState) {
        let Progress { freed, filled, .. } = self.1.get();
        (
            filled.min(freed + self.0.bytes()),
            ChannelState { consumed: filled, ..ChannelState::default() },
        )
    }

    fn publish(&self, _: Instant, _: ChannelId, progress: Progress, (): &mut ()) {
        let before = self.1.replace(progress);
        assert!(before.freed <= progress.freed && before.filled <= progress.filled);
    }

    fn park(&self) {}

    fn unpark(&self) {}
}
